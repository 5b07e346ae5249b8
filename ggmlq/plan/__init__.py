"""Choosing each tensor's type, from a recipe and the options. Planning writes no file."""
