"""Errors, sizes and work under way, which every other part uses."""
