"""Files as torch.save writes them, made without torch."""

import io
import pickle
import struct
import zipfile
from typing import NamedTuple

import numpy as np

_STORAGE_KINDS = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16",
    "int64": "Long", "int32": "Int", "uint8": "Byte", "bool": "Bool",
}  # fmt: skip


class Named(NamedTuple):
    text: str


class Called(NamedTuple):
    name: str
    arguments: tuple


class Persistent(NamedTuple):
    fields: tuple


class Raw(NamedTuple):
    opcodes: bytes


def dumps(value):
    return b"\x80\x02" + _opcodes(value) + b"."


def _opcodes(value):
    match value:
        case Raw(opcodes):
            return opcodes
        case Named(text):
            return "c{0}\n{2}\n".format(*text.rpartition(".")).encode()
        case Called(name, arguments):
            return _opcodes(Named(name)) + _opcodes(arguments) + b"R"
        case Persistent(fields):
            return _opcodes(fields) + b"Q"
        case tuple():
            return b"(" + b"".join(map(_opcodes, value)) + b"t"
        case list():
            return b"](" + b"".join(map(_opcodes, value)) + b"e"
        case dict():
            items = b"".join(_opcodes(key) + _opcodes(item) for key, item in value.items())
            return _opcodes(Called("collections.OrderedDict", ())) + b"(" + items + b"u"
        case str():
            return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def _count(storage):
    return storage.size if storage.dtype.name in _STORAGE_KINDS else storage.nbytes


class Saver:
    """An array that is a view of another shares its storage, as in torch."""

    def __init__(self, old_form=False):
        self.old_form, self.storages = old_form, []

    def tensor(self, array, **changes):
        base = array if array.base is None else array.base
        if not any(base is storage for storage in self.storages):
            self.storages.append(base)
        key = next(str(n) for n, storage in enumerate(self.storages) if storage is base)
        kind = _STORAGE_KINDS.get(array.dtype.name)
        name = f"torch.{kind}Storage" if kind else "torch.storage.UntypedStorage"
        fields = ("storage", Named(name), key, "cuda:0", _count(base))
        arguments = {
            "storage": Persistent((*fields, None) if self.old_form else fields),
            "offset": (array.ctypes.data - base.ctypes.data) // array.itemsize,
            "shape": array.shape,
            "strides": tuple(stride // array.itemsize for stride in array.strides),
            "requires_grad": False,
            "hooks": {},
        }
        if not kind:
            arguments["dtype"] = Named(f"torch.{array.dtype.name}")
        name = f"torch._utils._rebuild_tensor_v{2 if kind else 3}"
        return Called(name, tuple((arguments | changes).values()))

    def _with_tensors(self, value):
        if isinstance(value, dict):
            return {key: self._with_tensors(item) for key, item in value.items()}
        return self.tensor(value) if isinstance(value, np.ndarray) else value

    def bytes(self, value, members=None, compression=zipfile.ZIP_STORED):
        """`members` adds to the archive's, or replaces them; None leaves one out."""
        pickled = dumps(self._with_tensors(value))
        data = {str(n): storage.tobytes("A") for n, storage in enumerate(self.storages)}
        if self.old_form:
            parts = [dumps(0x1950A86A20F9469CFC6C), dumps(1001), dumps({"little_endian": True})]
            parts += [pickled, dumps(sorted(data))]
            for key in sorted(data):
                parts += [struct.pack("<q", _count(self.storages[int(key)])), data[key]]
            return b"".join(parts)
        contents = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
        contents |= {f"data/{key}": content for key, content in data.items()}
        out = io.BytesIO()
        with zipfile.ZipFile(out, "w") as archive:
            for name, content in (contents | (members or {})).items():
                if content is not None:
                    archive.writestr(zipfile.ZipInfo(f"model/{name}"), content, compression)
        return out.getvalue()


def torch_save(value, path, old_form=False):
    path.write_bytes(Saver(old_form).bytes(value))
    return path
