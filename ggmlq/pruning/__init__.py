"""Pruning: removing or zeroing a model's neurons, heads, rows, channels or single weights."""
