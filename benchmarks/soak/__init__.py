"""Endurance: a long mixed load, kills, overload and slow connections, all on loopback."""
