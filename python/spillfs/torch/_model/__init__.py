"""Offloading a whole model: its weights, gradients, optimizer state and activations, within one budget."""
