"""Optimizer state that lives in files, and streams through a few buffers."""
