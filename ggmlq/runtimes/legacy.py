"""The runtimes of legacy GGML files."""

from .legacy_loaders import refuse_missing_tensors

__all__ = ["refuse_missing_tensors"]
