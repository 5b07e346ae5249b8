"""Removing neurons and heads from a model, and zeroing weights and channels."""
