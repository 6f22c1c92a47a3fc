"""Decide whether an installed or a stored build can be reused."""
