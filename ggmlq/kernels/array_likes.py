"""Reading array-likes as NumPy arrays, also those of which `np.asarray` would make something else.

Neither torch nor gguf is imported here: a caller who has their tensors has loaded them.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadTypeError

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
        return np.asarray(bits.numpy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadTypeError(f"{role} cannot be read as an array: {error}") from None
