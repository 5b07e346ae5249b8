"""Reading and checking array arguments, for the kernels and the NumPy reference alike.

Neither torch nor gguf is imported here: a caller who has their tensors has loaded them.
"""

import math
import sys
from contextlib import suppress
from functools import cache
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ..errors import BadTypeError, BadValueError
from ..qtype import QType, nbytes, types_that_fit

Effort = Literal["fast", "normal", "best"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_STORED_AS_NUMBERS = {
    QType.F32: "f4",
    QType.F16: "f2",
    QType.F64: "f8",
    QType.I8: "i1",
    QType.I16: "i2",
    QType.I32: "i4",
    QType.I64: "i8",
}
_FLOAT_TYPES = {"f": QType.F32, "e": QType.F16, "d": QType.F64}
_DECODED_TYPES = {"float32": QType.F32, "float16": QType.F16, "bfloat16": QType.BF16}
_LEAST_IMPORTANCE = 2.0**-30
_LARGEST_CORRELATION_NORM = 1.01  # rounding to 16 bits may take a norm of 1 a little higher
# These go by name, since numpy.ma is slow to import, and many programs carry a copy of gguf.
_REFUSED_CLASSES = {
    "MaskedArray": "a masked array; use its .filled() instead",
    "LazyChunkedTensor": "read only in chunks; set `gguf.quants.quantize = ggmlq.quantize_array`, "
    "and call its own .quantize(qtype)",
}


def is_tensor(value: object) -> bool:
    """Say whether this is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def lazy_module(value: object) -> Any:
    """Return the `gguf.lazy` that made this lazy tensor, or None for any other value."""
    for base in type(value).__mro__:
        if base.__name__ == "LazyBase" and hasattr(base, "to_eager"):
            return sys.modules[base.__module__]
    return None


def evaluated(value: Any) -> Any:
    return value.to_eager(value) if lazy_module(value) else value


def check_class(value: object, role: str) -> None:
    for base in type(value).__mro__:
        if reason := _REFUSED_CLASSES.get(base.__name__):
            raise BadTypeError(f"{role} is {reason}.")


def as_array(value: Any, role: str) -> tuple[NDArray[Any], bool]:
    """Return the values without a copy, and whether they are bfloat16's bits as 16-bit integers."""
    value = evaluated(value)
    if _is_fp8(value):
        raise BadTypeError(
            f"{role} is FP8, which only quantize_array takes; make it float32 first."
        )
    if is_tensor(value):
        array, is_bfloat16 = _from_torch(value, role), str(value.dtype) == "torch.bfloat16"
    else:
        array = _from_numpy(value, role)
        is_bfloat16 = array.dtype.kind not in "fui" and array.dtype.name == "bfloat16"
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape != array.shape:
        raise BadTypeError(
            f"{role} is a {type(value).__name__} of shape {tuple(shape)}, but gives NumPy one of "
            f"{array.shape}. If it is sparse or packed, make a dense array of it first."
        )
    if is_bfloat16:
        return array.view(np.dtype(np.uint16).newbyteorder(array.dtype.byteorder)), True
    return array, False


def _is_fp8(value: object) -> bool:
    """Say whether this is a torch tensor of FP8, or an array of ml_dtypes'."""
    if is_tensor(value):
        return dtype_name(getattr(value, "dtype", None)).startswith("float8_")
    return isinstance(value, np.ndarray) and value.dtype.type.__name__.startswith("float8_")


@cache
def dtype_name(dtype: object) -> str:
    """Return a name that is the same for torch's dtype and NumPy's."""
    return str(dtype).removeprefix("torch.")


def _from_numpy(value: Any, role: str) -> NDArray[Any]:
    value = evaluated(value)
    check_class(value, role)
    if isinstance(value, (list, tuple)):
        value = [v if isinstance(v, (int, float)) else _from_numpy(v, role) for v in value]
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadTypeError(f"{role} is not an array: {error}") from None
    # A lazy class may forward NumPy's questions to a placeholder, which repeats a single value.
    is_proxy = hasattr(type(value), "__getattr__") and not hasattr(type(value), "__array__")
    if is_proxy and array.size > 1 and not any(array.strides):
        raise BadTypeError(
            f"{role} is a {type(value).__name__}, which gives NumPy a placeholder instead of its "
            "values; evaluate it first."
        )
    return array


def _from_torch(tensor: Any, role: str) -> NDArray[Any]:
    if tensor.device.type == "meta":
        raise BadTypeError(f"{role} is a meta tensor, which has no values; load the weights first.")
    if tensor.device.type != "cpu":
        raise BadTypeError(f"{role} is on {tensor.device}; call .cpu() on it first.")
    torch = sys.modules["torch"]
    try:
        tensor = tensor.detach().resolve_neg()
        bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        return np.asarray((tensor.view(torch.uint8) if _is_fp8(tensor) else bits).numpy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadTypeError(f"{role} cannot be read as an array: {error}") from None


def effort_number(effort: object) -> int:
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise BadValueError(f"effort must be 'fast', 'normal' or 'best', not {effort!r}.")
    return EFFORTS.index(effort)


def stored_form(qtype: QType, shape: tuple[int, ...]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and dtype that the `gguf` package uses for a tensor's data."""
    if qtype in _STORED_AS_NUMBERS:
        return shape, np.dtype(_STORED_AS_NUMBERS[qtype])
    return (*shape[:-1], nbytes(qtype, shape[-1] if shape else 1)), np.dtype(np.uint8)


def widen_bfloat16(bits: NDArray[Any]) -> Floats:
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def as_weights(x: Any, qtype: QType) -> tuple[NDArray[Any], QType]:
    """Return `x` as an array whose rows fit `qtype`, and the type of its elements."""
    array, bfloat16 = as_array(x, "x")
    source = QType.BF16 if bfloat16 else _FLOAT_TYPES.get(array.dtype.char)
    if source is None:
        raise BadTypeError(
            f"x has dtype {array.dtype}, which is not weights: pass float32, float16, bfloat16 or "
            "float64. For blocks that are already quantized, use dequantize_array first."
        )
    _check_rows(array.shape, qtype)
    return array, source


def as_weights_or_fp8(x: Any, qtype: QType) -> tuple[NDArray[Any], QType, Floats | None]:
    """Return what `as_weights` does, and None. For FP8, return its codes, F32 and their values."""
    x = evaluated(x)
    if not _is_fp8(x):
        return *as_weights(x, qtype), None
    every_code = np.arange(256, dtype=np.uint8)
    if is_tensor(x):
        torch = sys.modules["torch"]
        codes = _from_torch(x, "x")
        values = torch.from_numpy(every_code).view(x.dtype).float().numpy()
    else:
        codes = _from_numpy(x, "x").view(np.uint8)
        with np.errstate(all="ignore"):
            values = every_code.view(x.dtype).astype(np.float32)
    _check_rows(codes.shape, qtype)
    return codes, QType.F32, values


def _check_rows(shape: tuple[int, ...], qtype: QType) -> None:
    columns = shape[-1] if shape else 1
    if columns % qtype.block_size:
        raise _unfit_rows(
            f"Shape {shape} has rows of {columns}, and {qtype.name} needs a multiple of "
            f"{qtype.block_size}. Types that fit: {types_that_fit(columns)}."
        )


def _unfit_rows(message: str) -> Exception:
    """Return an error that is also gguf's QuantError, on which converters fall back."""
    theirs = getattr(sys.modules.get("gguf.quants"), "QuantError", None)
    return BadValueError(message) if theirs is None else _error_that_is_also(theirs)(message)


@cache
def _error_that_is_also(theirs: type[Exception]) -> type[Exception]:
    picklable = {"__reduce__": lambda error: (_unfit_rows, error.args)}
    return type("UnfitRowsError", (BadValueError, theirs), picklable)


def as_blocks(blocks: Any, qtype: QType) -> tuple[NDArray[Any], tuple[int, ...]]:
    """Return quantized data as an array, and the shape of the weights that it holds."""
    if isinstance(blocks, (bytes, bytearray)):
        blocks = np.frombuffer(blocks, np.uint8)
    array, bfloat16 = as_array(blocks, "blocks")
    if qtype is QType.BF16 and (bfloat16 or array.dtype.char == "H"):
        return array, array.shape
    if _FLOAT_TYPES.get(array.dtype.char) is qtype:
        return array, array.shape
    if array.dtype != np.uint8 or array.ndim == 0:
        expected = stored_form(qtype, ())[1]
        raise BadTypeError(f"{qtype.name} data is an array of {expected}, not of {array.dtype}.")
    count, rest = divmod(array.shape[-1], qtype.block_bytes)
    if rest:
        raise BadValueError(
            f"Rows of {array.shape[-1]} bytes are not whole {qtype.name} blocks, which have "
            f"{qtype.block_bytes} bytes each. Is that the type they were quantized to?"
        )
    return array, (*array.shape[:-1], count * qtype.block_size)


def is_torch_dtype(dtype: object) -> bool:
    return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))


def decoded_type(dtype: Any) -> tuple[QType, Any]:
    """Return the type that `dtype` asks for, and that as a dtype of NumPy's or of torch's."""
    with suppress(TypeError, ValueError):
        known = dtype if is_torch_dtype(dtype) else np.dtype(np.float32 if dtype is None else dtype)
        if (qtype := _DECODED_TYPES.get(dtype_name(known))) is not None:
            return qtype, known
    raise BadTypeError(
        f"dtype must be float32 or float16, or the bfloat16 of torch or ml_dtypes, not {dtype!r}."
    )


def as_importance(importance: Any, shape: tuple[int, ...]) -> Floats:
    """Return the importance, checked and normalised, with one row per expert."""
    values, bfloat16 = as_array(importance, "importance")
    if values.dtype.kind not in "fuib":
        raise BadTypeError(f"importance must hold numbers, not {values.dtype}.")
    columns = shape[-1] if shape else 1
    allowed = [(columns,), *([(shape[0], columns)] if len(shape) == 3 else [])]
    if values.shape not in (*allowed, (1, columns), (math.prod(allowed[-1]),)):
        raise BadValueError(
            f"importance has shape {values.shape}, but weights of shape {shape} need "
            f"{' or '.join(map(str, allowed))}."
        )
    values = widen_bfloat16(values) if bfloat16 else values
    if problem := importance_problem(values):
        raise BadValueError(
            f"importance of shape {values.shape}, for weights of shape {shape}, {problem}."
        )
    return normalised_importance(values.reshape(values.size // max(columns, 1), columns))


def importance_problem(values: NDArray[Any]) -> str | None:
    usable = np.isfinite(values) & (values >= 0)
    if usable.all():
        return None
    index = int(np.argmin(usable))
    return f"has {values.flat[index]} at index {index}; it must be finite and not negative"


def normalised_importance(values: NDArray[Any]) -> Floats:
    """Scale each row to a maximum of 1. A zero means unseen, so it gets a modest share."""
    if values.dtype == np.float32 and len(values) == 1 and values.size:
        least, most = float(values.min()), float(values.max())
        if least > most * _LEAST_IMPORTANCE:  # the usual case, in a fifth of the steps
            scaled: Floats = np.divide(values, np.float32(most), order="C")
            return scaled
    result = np.ones(values.shape, np.float32)
    for row, out in zip(values, result, strict=True):
        seen = row[row > 0].astype(np.float64)
        if seen.size:
            unseen = np.partition(seen, seen.size // 2)[seen.size // 2] / 16
            with np.errstate(under="ignore"):
                shares = np.where(row > 0, row, unseen) / seen.max()
                out[:] = np.maximum(shares, _LEAST_IMPORTANCE)
    return result


def as_correlations(correlations: Any, shape: tuple[int, ...]) -> Floats:
    """Return the correlations as float32, checked against weights of `shape`."""
    values, bfloat16 = as_array(correlations, "correlations")
    if not bfloat16 and values.dtype.kind != "f":
        raise BadTypeError(f"correlations must hold floats, not {values.dtype}.")
    columns = shape[-1] if shape else 1
    if values.ndim != 2 or values.shape[0] != columns or values.shape[1] == 0:
        raise BadValueError(
            f"correlations has shape {values.shape}, but weights of shape {shape} need "
            f"({columns}, rank), with a rank of at least 1."
        )
    with np.errstate(all="ignore"):
        factors = np.ascontiguousarray(widen_bfloat16(values) if bfloat16 else values, np.float32)
        norms = np.sqrt(np.einsum("ij,ij->i", factors, factors))
    usable = norms <= _LARGEST_CORRELATION_NORM
    if not usable.all():
        row = int(np.argmin(usable))
        raise BadValueError(
            f"Row {row} of correlations has norm {norms[row]:.4g}; it must be finite and at most "
            "1. Divide each column of the inputs by its RMS before factoring them."
        )
    return factors


def as_calibration(
    importance: Any, correlations: Any, shape: tuple[int, ...]
) -> tuple[Floats | None, Floats | None]:
    """Check importance and correlations. With the latter alone, all columns count equally."""
    weighting = None if importance is None else as_importance(importance, shape)
    if correlations is None:
        return weighting, None
    factors = as_correlations(correlations, shape)
    if weighting is None:
        weighting = np.ones((1, len(factors)), np.float32)
    return weighting, factors


def refused_value(value: float, index: int, shape: tuple[int, ...], qtype: QType) -> str:
    """Say why a weight cannot be encoded, and what to do."""
    position = tuple(int(i) for i in np.unravel_index(index, shape)) if shape else ()
    where = f"at index {position[0] if len(position) == 1 else position}"
    if not math.isfinite(value):
        name = "NaN" if math.isnan(value) else "infinity"
        for_masks = ", or keep a mask in a float type" if value < 0 else ""
        return f"{name} {where} cannot be stored in {qtype.name}; repair it{for_masks}."
    limits = ((8.3e6, "Q8_0 or BF16"), (3.38e38, "BF16 or F32"), (3.4028235e38, "F32"))
    for limit, holder in limits:
        if abs(value) <= limit:
            holder = "BF16 or F32" if qtype is QType.F16 else holder
            return f"{value:.6g} {where} is too large for {qtype.name}; {holder} would hold it."
    return f"{value:.6g} {where} is too large for {qtype.name}, and even for F32; rescale it."
