"""Classifiers on pooled codes."""
