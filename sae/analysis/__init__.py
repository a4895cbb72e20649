"""Measuring, indexing, probing and steering with a trained dictionary."""
