"""Choosing each tensor's type. Planning knows names and shapes, and writes no file."""
