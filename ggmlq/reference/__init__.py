"""Every format in plain NumPy: its readable definition, and the benchmarks' baseline.

Decoders and formulas give the kernels' exact bits. A search is the kernels' method in float64, so
near ties may fall differently; the tests hold its error to within 1% of theirs.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..encoding import array_checks as checks
from ..encoding.array_checks import Bytes, Effort, Floats
from ..errors import BadValueError
from ..qtype import ALWAYS_SEARCHED, FLOATS, SEARCHED_ON_REQUEST, QType, as_encodable
from . import _decoding, _floats, _formulas, _layouts, _searches

__all__ = ["dequantize_array", "quantize_array"]

_SEARCH_WEIGHTS = 1 << 14  # at a time, since a search's temporaries are many times its input


def quantize_array(
    x: ArrayLike,
    qtype: QType | str | int,
    *,
    importance: ArrayLike | None = None,
    effort: Effort = "normal",
) -> NDArray[Any]:
    """As `ggmlq.quantize_array`."""
    target, level = as_encodable(qtype), checks.effort_number(effort)
    array, source = checks.as_weights(x, target)
    weighting = None
    if importance is not None:
        by_expert = checks.as_importance(importance, array.shape)
        spread = by_expert[:, None] if len(by_expert) > 1 else by_expert.reshape(array.shape[-1:])
        weighting = np.broadcast_to(spread, array.shape).reshape(-1, target.block_size)
    with np.errstate(all="ignore"):
        blocks = _floats.widen(array, source).reshape(-1, target.block_size)
        originals = array.reshape(blocks.shape) if source is QType.F64 else blocks
        if target in FLOATS:
            data = _floats.narrow(blocks, target)
            held = np.isfinite(_floats.from_bytes(data, target)) | ~np.isfinite(originals)
            _refuse_first(~held.ravel(), originals, array.shape, target)
        else:
            requested = target in SEARCHED_ON_REQUEST and (
                importance is not None or effort == "best"
            )
            searched = requested or target in ALWAYS_SEARCHED
            holds = _searches.holds if searched else _formulas.holds
            refused = ~(np.isfinite(blocks).all(axis=1) & holds(blocks, target))
            _refuse_first(refused, originals, array.shape, target)
            data = (
                _search(blocks, target, weighting, level)
                if searched
                else _layouts.pack(_formulas.encode(blocks, target), target)
            )
    shape, dtype = checks.stored_form(target, array.shape)
    return data.reshape(-1).view(dtype).reshape(shape)


def dequantize_array(
    blocks: ArrayLike, qtype: QType | str | int, *, dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """As `ggmlq.dequantize_array`."""
    source, target = as_encodable(qtype), checks.decoded_type(dtype)
    array, shape = checks.as_blocks(blocks, source)
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    data = native.reshape(-1).view(np.uint8).reshape(-1, source.block_bytes)
    with np.errstate(all="ignore"):
        if source in FLOATS:
            weights = _floats.from_bytes(data, source)
        else:
            weights = _decoding.decode(_layouts.unpack(data, source), source)
    return quantize_array(weights.reshape(shape), target)


def _search(blocks: Floats, qtype: QType, importance: Floats | None, effort: int) -> Bytes:
    data = np.empty((len(blocks), qtype.block_bytes), np.uint8)
    step = _SEARCH_WEIGHTS // qtype.block_size
    for part in (slice(start, start + step) for start in range(0, len(blocks), step)):
        weighting = None if importance is None else importance[part]
        data[part] = _layouts.pack(_searches.encode(blocks[part], qtype, weighting, effort), qtype)
    return data


def _refuse_first(
    refused: NDArray[np.bool_], blocks: NDArray[Any], shape: tuple[int, ...], qtype: QType
) -> None:
    if refused.any():
        block = int(np.argmax(refused))
        at = int(np.argmax(np.where(np.isfinite(blocks[block]), np.abs(blocks[block]), np.inf)))
        index = block * qtype.block_size + at
        raise BadValueError(checks.refused_value(float(blocks[block, at]), index, shape, qtype))
