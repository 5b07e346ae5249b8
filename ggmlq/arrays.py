"""The public functions on arrays: quantizing, decoding, and fake quantization."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import BadTypeError, BadValueError
from .kernels import array_checks as checks
from .kernels import lazy_results, pieces
from .kernels.array_checks import (
    Bytes,
    Effort,
    Floats,
    as_array,
    evaluated,
    is_tensor,
    lazy_module,
)
from .kernels.codec import Conversion, decode
from .kernels.cpu import backend, usable_cpus
from .kernels.feedback import Feedback
from .kernels.pieces import Piece
from .kernels.threads import check_threads, run_jobs
from .kernels.uniform import Uniform, UniformPass, checked_seed
from .qtype import (
    ALWAYS_SEARCHED,
    CODEBOOKS,
    COPY_ONLY,
    SEARCHED,
    QType,
    as_encodable,
    is_quantized,
    nbytes,
)

# So many floats push the output out of the cache anyway, so it is written past it.
STREAMING_BYTES = 32 << 20
# A piece empties the caches, after which Python takes as long as a formula does for a million
# weights. So the quicker the work, the larger the pieces.
_FORMULA_SCALE, _SEARCH_SCALE, _SLOW_SEARCH_SCALE = 128, 16, 2
_LEAST_FORMULA_SCALE = 4  # less is not worth a thread
_PIECES_PER_THREAD = 4


def quantize_array(
    x: ArrayLike,
    qtype: QType | str | int,
    *,
    importance: ArrayLike | None = None,
    correlations: ArrayLike | None = None,
    effort: Effort = "normal",
    threads: int | None = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Encode `x` in blocks along its last axis.

    The result is uint8, of shape `(*x.shape[:-1], bytes per row)`; for F32 and F16 it has that
    dtype and `x`'s shape. `importance` has one value per column, or per expert and column for a
    3-D `x`. `correlations` is F of shape (columns, rank), where F Fᵀ approximates the inputs'
    correlation matrix; it turns on error feedback. `threads=None` means every CPU that this
    process may use. A lazy tensor of gguf's gives a lazy result, unless `out` is given.
    """
    target, level = as_encodable(qtype), checks.effort_number(effort)
    check_threads(threads)
    if out is None and lazy_module(x):
        quantize = partial(quantize_array, effort=effort, threads=threads)
        return lazy_results.quantized(quantize, x, target, importance, correlations)
    array, source, fp8_values = checks.as_weights_or_fp8(x, target)
    weighting, feedback = _calibration(importance, correlations, array.shape)
    streaming = _is_worth_streaming(out, array.nbytes)
    conversion = Conversion(array.shape, source, target, weighting, level, streaming, feedback)
    result, its_array = _output(out, *checks.stored_form(target, array.shape), array)
    _convert(array, conversion, threads, its_array, fp8_values)
    return cast(NDArray[Any], result)


def dequantize_array(
    blocks: ArrayLike,
    qtype: QType | str | int,
    *,
    dtype: Any = None,
    threads: int | None = None,
    out: Any = None,
) -> Any:
    """Decode blocks to float32, float16 or bfloat16: the inverse of `quantize_array`.

    `dtype` is by default that of `out`, or else float32. One of torch's gives a torch tensor, and
    `out` may be such a tensor on the CPU.
    """
    source = as_encodable(qtype)
    target, dtype = checks.decoded_type(getattr(out, "dtype", None) if dtype is None else dtype)
    check_threads(threads)
    if out is None and lazy_module(blocks) and not checks.is_torch_dtype(dtype):
        dequantize = partial(dequantize_array, threads=threads)
        return lazy_results.dequantized(dequantize, blocks, source, dtype)
    array, shape = checks.as_blocks(blocks, source)
    streaming = _is_worth_streaming(out, 4 * math.prod(shape))
    out, its_array = _output(out, shape, dtype, array)
    _convert(array, Conversion(shape, source, target, streaming=streaming), threads, its_array)
    return out


def fake_quantize_array(
    x: ArrayLike,
    scheme: Uniform | QType | str | int,
    *,
    importance: ArrayLike | None = None,
    correlations: ArrayLike | None = None,
    seed: int | None = None,
    threads: int | None = None,
    out: Any = None,
) -> Any:
    """Move each value of `x` onto a grid. The result has its shape and dtype.

    `scheme` is a `Uniform`, or a block type: then the result is what `quantize_array` stores,
    decoded. `seed` fixes stochastic rounding, whatever the thread count. A torch tensor on the CPU
    gives a torch tensor, without gradients; `ggmlq.training` has those.
    """
    check_threads(threads)
    if out is None and lazy_module(x):
        fake_quantize = partial(fake_quantize_array, threads=threads)
        return lazy_results.fake_quantized(fake_quantize, x, scheme, importance, correlations, seed)
    x = evaluated(x)
    chosen = scheme if isinstance(scheme, Uniform) else as_encodable(scheme)
    array, source = checks.as_weights(x, QType.F32 if isinstance(chosen, Uniform) else chosen)
    seed = checked_seed(seed, chosen, importance, correlations)
    weighting, feedback = _calibration(importance, correlations, array.shape)
    dtype = array.dtype.newbyteorder("=")
    if is_tensor(x) or source is QType.BF16:  # whose array holds only its bits
        dtype = (x if is_tensor(x) else np.asarray(x)).dtype
    result, its_array = _output(out, array.shape, dtype, array)
    if array.size == 0:
        return result
    read, written = _piece_reader(array, source), _flat_bytes(its_array)
    if isinstance(chosen, Uniform):
        streaming = source is QType.F32 and _is_worth_streaming(out, written.size)
        UniformPass(chosen, array.shape, source, read, written, seed, threads, streaming).run()
        return result

    there = Conversion(array.shape, source, chosen, weighting, feedback=feedback)
    back = Conversion(array.shape, chosen, source)

    def work(piece: Piece) -> None:
        blocks = there.convert(read(piece), piece)
        part = written[nbytes(source, piece.start) : nbytes(source, piece.start + piece.size)]
        if source is QType.F64:
            part.view(np.float64)[:] = decode(blocks, chosen)
        else:
            back.convert(blocks, piece, part)

    run_jobs(work, there.pieces(), threads)
    return result


def histogram(blocks: ArrayLike, qtype: QType | str | int) -> NDArray[np.int64]:
    """Count the stored codes, one per weight, in 16 bins."""
    source = as_encodable(qtype)
    if not is_quantized(source):
        raise BadValueError(f"{source.name} stores floats, not codes, so it has no histogram.")
    array, shape = checks.as_blocks(blocks, source)
    read = _piece_reader(array, source)
    counts = np.zeros(16, np.int64)
    for piece in pieces.pieces(shape):
        counts += backend().histogram(read(piece), source)
    return counts


def _calibration(
    importance: ArrayLike | None, correlations: ArrayLike | None, shape: tuple[int, ...]
) -> tuple[Floats | None, Feedback | None]:
    weighting, factors = checks.as_calibration(importance, correlations, shape)
    return weighting, None if weighting is None or factors is None else Feedback(weighting, factors)


def _is_worth_streaming(out: object, float_bytes: int) -> bool:
    """Say whether to write past the cache, through which a new array is zeroed anyway."""
    return out is not None and float_bytes >= STREAMING_BYTES


def _convert(
    array: NDArray[Any],
    conversion: Conversion,
    threads: int | None,
    out: NDArray[Any],
    fp8_values: Floats | None = None,
) -> None:
    target, total = conversion.target, math.prod(conversion.shape)
    if total == 0:
        return
    written, is_fp8 = _flat_bytes(out), fp8_values is not None
    read = _piece_reader(array, QType.I8 if is_fp8 else conversion.source)

    def work(piece: Piece) -> None:
        part = written[nbytes(target, piece.start) : nbytes(target, piece.start + piece.size)]
        data = read(piece) if fp8_values is None else fp8_values[read(piece)].view(np.uint8)
        conversion.convert(data, piece, part)

    if total <= pieces.PIECE_WEIGHTS and not conversion.by_matrix:
        work(Piece(0, total))
    else:
        threads = threads or usable_cpus()
        scale = 1 if is_fp8 else _piece_scale(array, conversion, threads)
        run_jobs(work, conversion.pieces(scale), threads)


def _piece_scale(array: NDArray[Any], conversion: Conversion, threads: int) -> int:
    if not _is_read_in_place(array) or conversion.source in COPY_ONLY:
        return 1
    target, is_best = conversion.target, conversion.effort == checks.effort_number("best")
    if target in CODEBOOKS or (is_best and target in SEARCHED):
        scale = _SLOW_SEARCH_SCALE
    elif target in ALWAYS_SEARCHED or (target in SEARCHED and conversion.importance is not None):
        scale = _SEARCH_SCALE
    else:
        scale = _FORMULA_SCALE
    if threads == 1:
        return scale
    share = math.prod(conversion.shape) // (threads * _PIECES_PER_THREAD * pieces.PIECE_WEIGHTS)
    fewest = _LEAST_FORMULA_SCALE if scale == _FORMULA_SCALE else 1
    return max(min(scale, share), fewest)


def _is_read_in_place(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


def _output(
    out: Any, shape: tuple[int, ...], dtype: Any, source: NDArray[Any]
) -> tuple[Any, NDArray[Any]]:
    """Return `out`, or else a new array or tensor of this dtype, and its memory as an array."""
    if out is None and not checks.is_torch_dtype(dtype):
        out = np.empty(shape, dtype)
        return out, out
    if out is None:
        out = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    is_known = is_tensor(out) or isinstance(out, np.ndarray)
    if not is_known or checks.dtype_name(out.dtype) != checks.dtype_name(dtype):
        found = out.dtype if is_known else f"a {type(out).__name__}"
        raise BadTypeError(
            f"out must be an array or a tensor of {checks.dtype_name(dtype)}, not {found}."
        )
    if is_tensor(out) and out.device.type != "cpu":
        raise BadTypeError(f"out must be on the CPU, not on {out.device}.")
    if is_tensor(out) and out.is_neg():  # its array would be a copy
        raise BadTypeError("out is a negated view; pass a plain tensor.")
    array = as_array(out, "out")[0]
    if array.shape != shape:
        raise BadValueError(f"out must have shape {shape}, not {array.shape}.")
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise BadValueError("out must be C-contiguous and writable.")
    if np.may_share_memory(array, source):
        raise BadValueError("out must not overlap the input.")
    return out, array


def _flat_bytes(array: NDArray[Any]) -> Bytes:
    return np.asarray(array).reshape(-1).view(np.uint8)


def _piece_reader(array: NDArray[Any], qtype: QType) -> Callable[[Piece], Bytes]:
    """Return a reader of pieces as bytes: views where the layout allows, else small copies."""
    if _is_read_in_place(array):
        data = _flat_bytes(array)
        return lambda p: data[nbytes(qtype, p.start) : nbytes(qtype, p.start + p.size)]

    def gather(piece: Piece) -> Bytes:
        items = np.empty(nbytes(qtype, piece.size) // array.itemsize, array.dtype.newbyteorder("="))
        _copy_flat(np.atleast_1d(array), nbytes(qtype, piece.start) // array.itemsize, items)
        return items.view(np.uint8)

    return gather


def _copy_flat(array: NDArray[Any], start: int, out: NDArray[Any]) -> None:
    """Fill `out` from `array.flat[start:]`, at the speed of slicing."""
    if array.ndim == 1:
        out[:] = array[start : start + len(out)]
        return
    inner = array[0].size
    first, skipped = divmod(start, inner)
    if skipped:
        _copy_flat(array[first], skipped, out[: inner - skipped])
        out, first = out[inner - skipped :], first + 1
    whole, rest = divmod(len(out), inner)
    out[: whole * inner].reshape(whole, *array.shape[1:])[...] = array[first : first + whole]
    if rest:
        _copy_flat(array[first + whole], 0, out[whole * inner :])
