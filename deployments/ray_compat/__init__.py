"""All that leans on what Ray does not promise to keep. Check this folder when upgrading Ray."""
