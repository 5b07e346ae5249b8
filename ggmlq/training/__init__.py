"""Quantization-aware training of a torch model, on the very weights that will be shipped."""

from importlib.util import find_spec as _find_spec

from ..errors import MissingExtraError as _MissingExtraError

if _find_spec("torch") is None:
    raise _MissingExtraError("ggmlq.training needs ggmlq's `torch` extra: pip install torch")

from .quantization import Quantization, prepare

__all__ = ["Quantization", "prepare"]
