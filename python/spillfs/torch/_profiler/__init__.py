"""The profile by operator, and its timeline."""
