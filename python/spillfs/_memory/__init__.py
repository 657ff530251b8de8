"""Clients' memory, and the pool of shared buffers."""
