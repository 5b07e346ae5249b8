"""Choosing types by rule: recipes, flags and training configs."""
