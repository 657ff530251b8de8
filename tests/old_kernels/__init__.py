"""Tests on older kernels, in guests under software emulation."""
