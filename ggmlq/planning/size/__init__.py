"""Choosing types to fit a size."""
