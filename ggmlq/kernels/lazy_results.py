"""Lazy results for gguf's lazy tensors, so that a converter holds one tensor at a time.

The arguments are checked at once, since a converter falls back to another type on an error. The
function that is given runs when the result is written or evaluated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ..qtype import QType, as_encodable
from . import array_checks as checks
from .array_checks import is_tensor, lazy_module
from .uniform import Uniform, checked_seed, group_length


def quantized(
    quantize: Callable[..., Any], x: Any, target: QType, importance: Any, correlations: Any
) -> NDArray[Any]:
    shape = checks.as_weights_or_fp8(_placeholder(x), target)[0].shape
    work = partial(quantize, qtype=target, **_own_calibration(importance, correlations, shape))
    return _later(work, x, *checks.stored_form(target, shape))


def dequantized(
    dequantize: Callable[..., Any], blocks: Any, source: QType, dtype: np.dtype[Any]
) -> NDArray[Any]:
    shape = checks.as_blocks(_placeholder(blocks), source)[1]
    return _later(partial(dequantize, qtype=source, dtype=dtype), blocks, shape, dtype)


def fake_quantized(
    fake_quantize: Callable[..., Any],
    x: Any,
    scheme: Any,
    importance: Any,
    correlations: Any,
    seed: int | None,
) -> NDArray[Any]:
    """Return a lazy result, which is a torch tensor if `x` is one."""
    seed, placeholder = checked_seed(seed, scheme, importance, correlations), _placeholder(x)
    qtype = QType.F32 if isinstance(scheme, Uniform) else as_encodable(scheme)
    shape = checks.as_weights(placeholder, qtype)[0].shape
    if isinstance(scheme, Uniform) and 0 not in shape:
        group_length(scheme, shape)
    calibration = _own_calibration(importance, correlations, shape)
    work = partial(fake_quantize, scheme=scheme, seed=seed, **calibration)
    if is_tensor(placeholder):
        return _later(work, x, shape, x.dtype, type(x))
    return _later(work, x, shape, x.dtype.newbyteorder("="))


def _own_calibration(importance: Any, correlations: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return checked copies as keywords, since the caller may reuse its buffers."""
    weighting, factors = checks.as_calibration(importance, correlations, shape)
    return {"importance": weighting, "correlations": None if factors is None else factors.copy()}


def _placeholder(lazy: Any) -> Any:
    """Return zeros of the tensor's shape and dtype, which take no memory."""
    meta = lazy.meta_with_dtype_and_shape(lazy.dtype, lazy.shape)
    return meta.new_zeros((), device="cpu").expand(meta.shape) if is_tensor(meta) else meta


def _later(
    work: Callable[[Any], Any], x: Any, shape: tuple[int, ...], dtype: Any, kind: Any = None
) -> NDArray[Any]:
    """Return a lazy tensor. It is typed as the array that it stands for, as it is in gguf."""
    kind = kind or lazy_module(x).LazyNumpyTensor
    meta = kind.meta_with_dtype_and_shape(dtype, shape)
    return cast(NDArray[Any], kind(meta=meta, args=(x,), func=work))
