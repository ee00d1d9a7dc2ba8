"""This machine: its cores, memory and cards, its processes, and the libraries that are slow to import."""
