"""The former place of `unpacked`."""

from .stage import unpacked as as_tensors

__all__ = ["as_tensors"]
