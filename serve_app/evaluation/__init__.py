"""The work behind `tagserve evaluate`."""
