"""`fake_quantize_array`: floats in, and floats on a grid out."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..encoding import array_checks as checks
from ..encoding import lazy_results
from ..encoding.array_likes import as_array, evaluated, is_tensor, lazy_module
from ..encoding.codec import Conversion, decode
from ..encoding.pieces import Piece
from ..encoding.threads import check_threads, run_jobs
from ..encoding.uniform import Uniform, checked_seed
from ..encoding.uniform_pieces import UniformPass
from ..errors import BadTypeError
from ..qtype import QType, as_encodable, nbytes
from .arrays import STREAMING_BYTES, check_out, flat_bytes, piece_reader


def fake_quantize_array(
    x: ArrayLike,
    scheme: Uniform | QType | str | int,
    *,
    importance: ArrayLike | None = None,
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
        return lazy_results.fake_quantized(fake_quantize, x, scheme, importance, seed)
    x = evaluated(x)
    chosen = scheme if isinstance(scheme, Uniform) else as_encodable(scheme)
    array, source = checks.as_weights(x, QType.F32 if isinstance(chosen, Uniform) else chosen)
    seed = checked_seed(seed, chosen, importance)
    weighting = None if importance is None else checks.as_importance(importance, array.shape)
    result, its_array = _output(x, array, source, out)
    if array.size == 0:
        return result
    read, written = piece_reader(array, source), flat_bytes(its_array)
    if isinstance(chosen, Uniform):
        streaming = out is not None and source is QType.F32 and written.size >= STREAMING_BYTES
        UniformPass(chosen, array.shape, source, read, written, seed, threads, streaming).run()
        return result

    there = Conversion(array.shape, source, chosen, weighting)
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


def _output(x: Any, array: NDArray[Any], source: QType, out: Any) -> tuple[Any, NDArray[Any]]:
    """What is returned, and the same memory as an array."""
    if is_tensor(x) and (out is None or is_tensor(out)):
        out = x.new_empty(x.shape) if out is None else out
        if out.dtype != x.dtype:
            raise BadTypeError(f"out must be a tensor of {x.dtype}, not {out.dtype}.")
        if out.is_neg():  # its array would be a copy
            raise BadTypeError("out is a negated view; pass a plain tensor.")
        its_array, dtype = as_array(out, "out")[0], array.dtype
    else:
        is_ml_dtypes = source is QType.BF16 and not is_tensor(x)
        dtype = np.asarray(x).dtype if is_ml_dtypes else array.dtype.newbyteorder("=")
        its_array = out = np.empty(array.shape, dtype) if out is None else out
    check_out(its_array, array.shape, dtype, array)
    return out, its_array
