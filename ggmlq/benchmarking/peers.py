"""The installed peers of `quantize_array` and `dequantize_array`, behind one signature each."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .. import reference
from ..kernels.array_checks import Bytes, Floats
from ..qtype import QType

PEERS = ("ggml", "libgguf", "gguf", "reference")
Encoder = Callable[[Floats, Floats | None, Any], Any]  # weights, importance, a buffer it may use
Decoder = Callable[[Any], Any]

_GGUF_ENCODES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4")
_NOT_IN_LIBGGUF = ("Q8_1", "Q8_K", "Q2_0")
_LIBRARY_NAMES = ("libggml-base.so*", "libggml-base*.dylib", "*ggml-base.dll")


class Ggml:
    """ggml's own kernels, from llama.cpp's installation."""

    def __init__(self, path: Path) -> None:
        self.path, self.library = path, ctypes.CDLL(str(path))
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        signature: list[Any] = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
        self.library.ggml_quantize_chunk.argtypes = signature

    def _row_function(self, template: str, qtype: QType) -> Any:
        name = qtype.name.lower().replace("_k", "_K")
        function = getattr(self.library, template.format(name), None)
        if function is not None:
            function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        return function

    def encodes(self, qtype: QType) -> bool:
        return qtype.block_size == 1 or self.decodes(qtype) or qtype is QType.Q8_1

    def decodes(self, qtype: QType) -> bool:
        return self._row_function("dequantize_row_{}", qtype) is not None

    def quantize(
        self, x: Floats, qtype: QType, importance: Floats | None = None, out: Bytes | None = None
    ) -> Bytes:
        x = np.ascontiguousarray(x, np.float32)
        rows, columns = x.shape
        if out is None:
            out = np.zeros((rows, columns // qtype.block_size * qtype.block_bytes), np.uint8)
        if qtype in (QType.Q8_1, QType.Q8_K):
            self._row_function("quantize_row_{}_ref", qtype)(x.ctypes.data, out.ctypes.data, x.size)
            return out
        weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
        address = None if weights is None else weights.ctypes.data
        self.library.ggml_quantize_chunk(
            qtype, x.ctypes.data, out.ctypes.data, 0, rows, columns, address
        )
        return out

    def dequantize(self, blocks: Bytes, qtype: QType, out: Floats | None = None) -> Floats:
        if out is None:
            columns = blocks.shape[-1] // qtype.block_bytes * qtype.block_size
            out = np.empty((len(blocks), columns), np.float32)
        decode = self._row_function("dequantize_row_{}", qtype)
        decode(blocks.ctypes.data, out.ctypes.data, out.size)
        return out


def libraries_beside(program: str | Path) -> Iterator[Path]:
    """Yield the copies of ggml's library that belong to a program's installation."""
    programs = Path(program).resolve().parent
    for folder in (programs.parent / "lib", programs / "lib", programs):
        for name in _LIBRARY_NAMES:
            yield from sorted(folder.glob(name))


@cache
def installed_ggml() -> Ggml | None:
    """Return the ggml of llama-quantize, or else that of llama-cpp-python."""
    prefix, package = os.environ.get("GGMLQ_LLAMA_CPP"), find_spec("llama_cpp")
    program = shutil.which("llama-quantize", path=os.path.join(prefix, "bin") if prefix else None)
    for owner in filter(None, (program, package.origin if package else None)):
        for path in libraries_beside(owner):
            with suppress(OSError):  # it may be built for another machine
                return Ggml(path)
    return None


def peer_encoders(qtype: QType, weighted: bool) -> dict[str, Encoder]:
    found: dict[str, Encoder] = {}
    if (library := installed_ggml()) and library.encodes(qtype):
        found["ggml"] = lambda x, importance, out: library.quantize(x, qtype, importance, out)
    with suppress(ImportError, AttributeError):  # a mere folder of that name imports too
        quantize_rows = import_module("libgguf").quantize_rows
        if qtype.name not in _NOT_IN_LIBGGUF:
            found["libgguf"] = lambda x, importance, _: quantize_rows(x, int(qtype), importance)
    if qtype.name in _GGUF_ENCODES and not weighted and (encode := _in_gguf("quantize", qtype)):
        found["gguf"] = lambda x, *_: encode(x)
    found["reference"] = lambda x, importance, _: reference.quantize_array(
        x, qtype, importance=importance
    )
    return found


def numpy_decoders(qtype: QType) -> dict[str, Decoder]:
    found: dict[str, Decoder] = {"reference": partial(reference.dequantize_array, qtype=qtype)}
    if decode := _in_gguf("dequantize", qtype):
        found["gguf"] = decode
    return found


def _in_gguf(action: str, qtype: QType) -> Callable[[Any], Any] | None:
    """Return the gguf package's function for a type, if the version that is installed has it."""
    try:
        gguf = import_module("gguf")
        function = partial(getattr(gguf.quants, action), qtype=gguf.GGMLQuantizationType(qtype))
        if action == "quantize":
            function(np.zeros((1, qtype.block_size), np.float32))
        else:
            function(np.zeros((1, qtype.block_bytes), np.uint8))
    except (ImportError, AttributeError, NotImplementedError, ValueError):
        return None
    return function
