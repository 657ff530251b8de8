"""Tensors by name, in the safetensors format."""
