"""Turning weights that another tool has packed into tensors of GGML's types."""
