"""Finding the tensors among the calls in torch.save's pickle, as named views of storages."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import quoted
from ..qtype import QType
from .input_file import MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS, Cursor, InputFile
from .safetensors import BITS
from .torch_pickle import MAX_INSTRUCTIONS, Call, Name, Reference

_MAX_DEPTH = 32
_MAX_REPEATED_ELEMENTS = 1 << 20  # of a tensor that `expand` made larger than its storage

_STORAGES = {
    "torch.DoubleStorage": "F64", "torch.FloatStorage": "F32", "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16", "torch.LongStorage": "I64", "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16", "torch.CharStorage": "I8", "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL", "torch.ComplexFloatStorage": "C64",
    "torch.storage.UntypedStorage": "U8",
}  # fmt: skip
_STORAGES |= {name.replace("torch.", "torch.cuda."): dtype for name, dtype in _STORAGES.items()}
_DTYPES = {
    "torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16",
    "torch.bfloat16": "BF16", "torch.float8_e4m3fn": "F8_E4M3", "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ", "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0", "torch.int64": "I64", "torch.int32": "I32",
    "torch.int16": "I16", "torch.int8": "I8", "torch.uint64": "U64", "torch.uint32": "U32",
    "torch.uint16": "U16", "torch.uint8": "U8", "torch.bool": "BOOL",
}  # fmt: skip
_REBUILD_WITH_DTYPE = "torch._utils._rebuild_tensor_v3"
_REBUILDS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", _REBUILD_WITH_DTYPE)
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_TENSORS = frozenset((*_REBUILDS, *_PARAMETERS, *_WITH_ATTRIBUTES))
_PLAIN_VALUES = (
    "torch.Tensor", "torch.nn.parameter.Parameter", "torch.Size", "torch.device",
    "__builtin__.set", "__builtin__.frozenset", "__builtin__.bytes", "builtins.set",
    "builtins.frozenset", "_codecs.encode",  # the last is how protocol 2 spells bytes
)  # fmt: skip
_KNOWN_NAMES = frozenset((*_STORAGES, *_DTYPES, *_TENSORS, *_PLAIN_VALUES))

# Where training scripts put the weights, beside the optimizer and the step.
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net")
# What may have weights of its own there, and yet serves only in training.
_TRAINING_KEY = re.compile(r"optim|(?<![a-z])ema|callback|loss|criterion|disc|teacher", re.I)

_Path = tuple[str, ...]


@dataclass(frozen=True)
class Storage:
    key: str
    element_bytes: int
    nbytes: int


@dataclass(frozen=True)
class View:
    name: str
    storage: Storage
    dtype: str
    offset: int  # in bytes, from the storage's start
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


def find_views(file: InputFile, root: Any) -> tuple[list[View], list[str]]:
    """Return the model's tensors, and the keys beside a wrapper whose tensors are left out."""
    if not isinstance(root, dict):
        _refuse_objects(file, [root])
        raise file.error("holds no dictionary of tensors; save the model's state_dict")
    found = dict(_CallFinder(file).calls(root, ()))
    beside: list[_Path] = []
    while wrapper := _wrapper_key([path for path, call in found.items() if call.name in _TENSORS]):
        beside += [p for p, call in found.items() if p[0] != wrapper and call.name in _TENSORS]
        found = {path[1:]: call for path, call in found.items() if path[0] == wrapper}
    tensors = {path: call for path, call in found.items() if call.name in _TENSORS}
    _refuse_objects(file, _among_weights(found, list(tensors)))
    views = [_view(file, ".".join(path), call) for path, call in tensors.items()]
    if not views:
        raise file.error("holds no tensors; give the file that has the model's weights")
    if len({view.name for view in views}) != len(views):
        raise file.error("has two tensors whose nested keys spell one name; save a flat state_dict")
    names = {view.name for view in views}
    for key, *rest in beside:
        is_copy = ".".join(rest).removeprefix("module.") in names
        if (key, *rest)[-1].endswith("weight") and not (is_copy or _TRAINING_KEY.search(key)):
            raise file.error(
                f"has more weights under {quoted(key)}, beside the model's; save those that are "
                "meant as one state_dict"
            )
    return views, list(dict.fromkeys(path[0] for path in beside))


def _among_weights(calls: dict[_Path, Call], tensors: list[_Path]) -> list[Call]:
    """Return the calls that must be plain tensors.

    Where each model has a key of its own, other keys are passed over unless they hold arrays.
    """
    models, is_flat = {path[0] for path in tensors}, any(len(path) == 1 for path in tensors)
    others = (call for path, call in calls.items() if path[0] not in models)
    arrays = (name.endswith(("Storage", ".ndarray", "._frombuffer")) for name in _names_in(others))
    if is_flat or not tensors or any(arrays):
        return list(calls.values())
    return [call for path, call in calls.items() if path[0] in models]


def _names_in(values: Iterable[Any]) -> Iterator[str]:
    """Yield every name that the values hold, however deep, with the outer ones first."""
    pending, seen = list(values)[::-1], set[int]()
    while pending:
        value = pending.pop()
        if isinstance(value, (int, str)) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Name):
            yield value.text
        elif isinstance(value, Call):
            yield value.name
            pending += (value.arguments, value.state)
        elif isinstance(value, Reference):
            pending.append(value.fields)
        elif isinstance(value, (dict, list, tuple)):
            pending += value.values() if isinstance(value, dict) else value


def _refuse_objects(file: InputFile, values: Iterable[Any]) -> None:
    for name in _names_in(values):
        if name not in _KNOWN_NAMES:
            raise file.error(
                f"is a pickle that names {quoted(name)} where weights belong. That is no plain "
                "tensor, and nothing in the file was run. If you trust it, load it with torch and "
                "save its state_dict alone, or as safetensors"
            )


def _wrapper_key(paths: list[_Path]) -> str | None:
    nested = {path[0] for path in paths if len(path) > 1}
    return next((key for key in _WRAPPER_KEYS if key in nested), None)


class _CallFinder:
    """A bounded walk over containers, which a pickle may repeat or put inside themselves."""

    def __init__(self, file: InputFile) -> None:
        self._bounded = Cursor(file).bounded
        # No container that is held only once has more items than the file has bytes.
        self._most_values = min(MAX_INSTRUCTIONS, 16 * file.size)
        self._values = self._tensors = self._name_bytes = 0

    def calls(self, value: Any, path: _Path) -> Iterator[tuple[_Path, Call]]:
        self._values = self._bounded(self._values + 1, self._most_values, "the number of values")
        self._bounded(len(path), _MAX_DEPTH, "the depth of its containers")
        if isinstance(value, Call):
            self._tensors = self._bounded(self._tensors + 1, MAX_TENSORS, "the tensor count")
            length = self._bounded(sum(map(len, path)), MAX_NAME_BYTES // 8, "a name's length")
            self._name_bytes += length
            self._bounded(self._name_bytes, 256 * MAX_TENSORS, "the length of all names")
            yield path, value
        elif isinstance(value, (dict, list, tuple)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.calls(item, (*path, str(key)))


def _is_natural(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_extents(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) <= MAX_RANK and all(map(_is_natural, value))


def read_storage(file: InputFile, reference: Any) -> tuple[Storage, str, int]:
    """Return a storage, its dtype, and the byte offset that views had before PyTorch 0.4."""
    match reference:
        case Reference(("storage", Name(kind), str(key), _, count, *rest)) if (
            kind in _STORAGES and _is_natural(count)
        ):
            size = BITS[_STORAGES[kind]] // 8
            storage = Storage(key, size, count * size)
            match rest:
                case [] | [None]:
                    return storage, _STORAGES[kind], 0
                case [(_, first, _)] if _is_natural(first):
                    return storage, _STORAGES[kind], first * size
    raise file.error("is corrupt: its pickle describes a storage wrongly")


def _unwrapped(call: Any) -> Any:
    """Return the plain tensor's call inside that of a parameter or a tensor with attributes."""
    for _ in range(_MAX_DEPTH):
        match call:
            case Call(name, (inner, *_)) if name in _PARAMETERS:
                call = inner
            case Call(name, (Name(inner), _, tuple(arguments), _)) if name in _WITH_ATTRIBUTES:
                call = Call(inner, arguments)
            case _:
                break
    return call


def _view(file: InputFile, name: str, wrapped: Call) -> View:
    label, call = f"tensor {quoted(name)}", _unwrapped(wrapped)
    if not (isinstance(call, Call) and call.name in _REBUILDS and 4 <= len(call.arguments) <= 8):
        raise file.error(f"is corrupt: {label} is not built as torch builds tensors")
    if wrapped.state or call.state:
        raise file.error(f"is corrupt: {label} is changed after it is built")
    reference, first, shape, strides = call.arguments[:4]
    extras = list(call.arguments[6:])  # after requires_grad and the hooks
    storage, dtype, offset = read_storage(file, reference)
    if call.name == _REBUILD_WITH_DTYPE:
        given = extras.pop(0) if extras else None
        if not (isinstance(given, Name) and given.text in _DTYPES):
            raise file.error(f"is corrupt: {label} has no dtype")
        dtype = _DTYPES[given.text]
    if any(extras):
        raise file.error(f"has {label} as a negated or conjugated view; save its clone()")
    valid = _is_natural(first) and _is_extents(shape) and _is_extents(strides)
    if not valid or len(shape) != len(strides):
        raise file.error(
            f"is corrupt: {label} lacks a valid offset, shape or strides, of rank up to {MAX_RANK}"
        )
    view = View(name, storage, dtype, offset + first * BITS[dtype] // 8, shape, strides)
    _check_bounds(file, view, label)
    return view


def _check_bounds(file: InputFile, view: View, label: str) -> None:
    Cursor(file).check_shape(view.shape, QType.I8, label)
    count, size = math.prod(view.shape), BITS[view.dtype] // 8
    last = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    end = view.offset + (last + 1) * size
    if count and end > view.storage.nbytes:
        raise file.error(
            f"is corrupt: {label} reaches byte {end} of a storage that has {view.storage.nbytes}. "
            "If it was saved from FSDP or DeepSpeed ZeRO, gather the weights first"
        )
    if count > max(view.storage.nbytes // size, _MAX_REPEATED_ELEMENTS):
        raise file.error(
            f"has {label} of shape {view.shape}, which repeats a far smaller storage; save its "
            "contiguous() copy"
        )
