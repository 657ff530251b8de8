"""Choosing each transfer's route, and the routes themselves."""
