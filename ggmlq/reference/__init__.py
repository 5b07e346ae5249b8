"""Every format in plain NumPy: its readable definition, and the benchmarks' baseline.

Decoders and formulas give the kernels' exact bits. A search is the kernels' method in float64, so
near ties may fall differently; the tests hold its error to within 1% of theirs.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..errors import BadTypeError, BadValueError
from ..kernels import array_checks as checks
from ..kernels import lazy_results
from ..kernels.array_checks import Bytes, Effort, Floats, evaluated, is_tensor, lazy_module
from ..kernels.uniform import Uniform, checked_seed
from ..qtype import ALWAYS_SEARCHED, FLOATS, SEARCHED_ON_REQUEST, QType, as_encodable
from . import _decoding, _feedback, _formulas, _layouts, _searches, _uniform

__all__ = ["dequantize_array", "fake_quantize_array", "quantize_array"]

_SEARCH_WEIGHTS = 1 << 14  # at a time, since a search's temporaries are many times its input


def quantize_array(
    x: ArrayLike,
    qtype: QType | str | int,
    *,
    importance: ArrayLike | None = None,
    correlations: ArrayLike | None = None,
    effort: Effort = "normal",
) -> NDArray[Any]:
    """Encode `x` as `ggmlq.quantize_array` does, in plain NumPy."""
    target, level = as_encodable(qtype), checks.effort_number(effort)
    if lazy_module(x):
        quantize = partial(quantize_array, effort=effort)
        return lazy_results.quantized(quantize, x, target, importance, correlations)
    array, source, fp8_values = checks.as_weights_or_fp8(x, target)
    array = array if fp8_values is None else np.asarray(fp8_values[array])
    weighting, factors = checks.as_calibration(importance, correlations, array.shape)
    with np.errstate(all="ignore"):
        blocks = _formulas.widen(array, source).reshape(-1, target.block_size)
        originals = array.reshape(blocks.shape) if source is QType.F64 else blocks
        if target in FLOATS:
            data = _formulas.narrow(blocks, target)
            overflowed = np.isfinite(originals) & ~np.isfinite(_formulas.from_bytes(data, target))
            _refuse_first(overflowed.ravel(), originals, array.shape, target)
        elif _is_searched(target, weighting is not None or effort == "best"):
            held = np.isfinite(blocks).all(axis=1) & _searches.holds(blocks, target)
            _refuse_first(~held, originals, array.shape, target)
            if weighting is None or factors is None or blocks.size == 0:
                data = _search(blocks, target, _per_weight(weighting, array.shape), level)
            else:
                data = _search_with_feedback(blocks, target, weighting, factors, level)
        else:
            held = np.isfinite(blocks).all(axis=1) & _formulas.holds(blocks, target)
            _refuse_first(~held, originals, array.shape, target)
            data = _layouts.pack(_formulas.encode(blocks, target), target)
    shape, dtype = checks.stored_form(target, array.shape)
    return data.reshape(-1).view(dtype).reshape(shape)


def dequantize_array(
    blocks: ArrayLike, qtype: QType | str | int, *, dtype: DTypeLike | None = None
) -> NDArray[Any]:
    """Decode blocks as `ggmlq.dequantize_array` does, in plain NumPy."""
    source, (target, decoded) = as_encodable(qtype), checks.decoded_type(dtype)
    if checks.is_torch_dtype(decoded):
        raise BadTypeError(f"The reference gives NumPy's arrays, so dtype cannot be {dtype}.")
    if lazy_module(blocks):
        return lazy_results.dequantized(dequantize_array, blocks, source, decoded)
    array, shape = checks.as_blocks(blocks, source)
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    data = native.reshape(-1).view(np.uint8).reshape(-1, source.block_bytes)
    with np.errstate(all="ignore"):
        if source in FLOATS:
            weights = _formulas.from_bytes(data, source)
        else:
            weights = _decoding.decode(_layouts.unpack(data, source), source)
    return np.asarray(quantize_array(weights.reshape(-1), target).view(decoded)).reshape(shape)


def fake_quantize_array(
    x: ArrayLike,
    scheme: Uniform | QType | str | int,
    *,
    importance: ArrayLike | None = None,
    correlations: ArrayLike | None = None,
    seed: int | None = None,
) -> NDArray[Any]:
    """Move values onto a grid as `ggmlq.fake_quantize_array` does, for NumPy's arrays."""
    if lazy_module(x) and isinstance(getattr(x, "dtype", None), np.dtype):
        return lazy_results.fake_quantized(
            fake_quantize_array, x, scheme, importance, correlations, seed
        )
    x, seed = evaluated(x), checked_seed(seed, scheme, importance, correlations)
    array, source = checks.as_weights(x, QType.F32)
    if source is QType.BF16 and is_tensor(x):
        raise BadTypeError("NumPy has no bfloat16 of its own; call .float() on x first.")
    dtype = np.asarray(x).dtype if source is QType.BF16 else array.dtype
    if isinstance(scheme, Uniform):
        with np.errstate(all="ignore"):
            values = _uniform.on_levels(_formulas.widen(array, source), scheme, seed)
        values = np.clip(values, -65504, 65504) if source is QType.F16 else values
    else:
        blocks = quantize_array(x, scheme, importance=importance, correlations=correlations)
        values = dequantize_array(blocks, scheme)
    return np.asarray(values).reshape(array.shape).astype(dtype.newbyteorder("="))


def _is_searched(qtype: QType, requested: bool) -> bool:
    return qtype in ALWAYS_SEARCHED or (requested and qtype in SEARCHED_ON_REQUEST)


def _per_weight(importance: Floats | None, shape: tuple[int, ...]) -> Floats | None:
    """Spread the importance, which has one row or one for each expert, over all weights."""
    if importance is None:
        return None
    if len(importance) > 1:
        return np.broadcast_to(importance[:, None], shape)
    return np.broadcast_to(importance.reshape(shape[-1:]), shape)


def _search(blocks: Floats, qtype: QType, importance: Floats | None, effort: int) -> Bytes:
    data = np.empty((len(blocks), qtype.block_bytes), np.uint8)
    if importance is not None:
        importance = importance.reshape(blocks.shape)
    step = _SEARCH_WEIGHTS // qtype.block_size
    for start in range(0, len(blocks), step):
        part = slice(start, start + step)
        weighting = None if importance is None else importance[part]
        data[part] = _layouts.pack(_searches.encode(blocks[part], qtype, weighting, effort), qtype)
    return data


def _search_with_feedback(
    blocks: Floats, qtype: QType, importance: Floats, correlations: Floats, effort: int
) -> Bytes:
    experts = blocks.reshape(len(importance), -1, len(correlations))
    return np.stack(
        [
            _feedback.encode(matrix, qtype, weighting, correlations, effort)
            for matrix, weighting in zip(experts, importance, strict=True)
        ]
    )


def _refuse_first(
    refused: NDArray[np.bool_], blocks: NDArray[Any], shape: tuple[int, ...], qtype: QType
) -> None:
    if refused.any():
        block = int(np.argmax(refused))
        magnitudes = np.where(np.isfinite(blocks[block]), np.abs(blocks[block]), np.inf)
        at = int(np.argmax(magnitudes))
        index = block * qtype.block_size + at
        raise BadValueError(checks.refused_value(float(blocks[block, at]), index, shape, qtype))
