"""The servers that tagserve is raced against, each as its users would write it."""
