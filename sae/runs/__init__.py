"""A run directory and its files."""
