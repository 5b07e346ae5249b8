"""Finding and driving the programs that ggmlq is measured against.

GGMLQ_LLAMA_CPP and GGMLQ_WHISPER_CPP name their installation prefixes; otherwise PATH is searched.
"""

import ctypes
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggmlq import QType

_TRIES = 20


class UnavailableError(Exception):
    """A peer or a download cannot be had here."""


def program(name: str) -> Path:
    variable = "GGMLQ_WHISPER_CPP" if name.startswith("whisper") else "GGMLQ_LLAMA_CPP"
    prefix = os.environ.get(variable)
    found = shutil.which(name, path=os.path.join(prefix, "bin") if prefix else None)
    if found is None:
        raise UnavailableError(f"{name} is not installed; put it on PATH, or set {variable}")
    return Path(found)


def run(name: str, *arguments: object, last_words: str = "") -> subprocess.CompletedProcess[str]:
    """Most of llama.cpp's programs print from a thread that they do not wait for, so on a busy
    machine the end of their output can be lost. A run that lacks its `last_words` is repeated."""
    command = [str(program(name)), *map(str, arguments)]
    for _ in range(_TRIES):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        if last_words in done.stdout + done.stderr:
            return done
    raise RuntimeError(f"{' '.join(command)} never said {last_words!r}:\n{done.stderr[-2000:]}")


def complete(model: object, prompt: str, *flags: object) -> subprocess.CompletedProcess[str]:
    """llama-completion, whose timings follow the text."""
    return run("llama-completion", "-m", model, "-p", prompt, *flags, last_words="sampling time")


class Ggml:
    """ggml's own kernels, from llama.cpp's installation."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        signature = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
        library.ggml_quantize_chunk.argtypes = signature

    def _row_function(self, template: str, qtype: QType) -> Any:
        name = qtype.name.lower().replace("_k", "_K")
        function = getattr(self._library, template.format(name), None)
        if function is not None:
            function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        return function

    def encodes(self, qtype: QType) -> bool:
        return qtype.block_size == 1 or self.decodes(qtype) or qtype is QType.Q8_1

    def decodes(self, qtype: QType) -> bool:
        return self._row_function("dequantize_row_{}", qtype) is not None

    def quantize(
        self,
        x: NDArray[np.float32],
        qtype: QType,
        importance: NDArray[np.float32] | None = None,
        out: NDArray[np.uint8] | None = None,
    ) -> NDArray[np.uint8]:
        x = np.ascontiguousarray(x, np.float32)
        rows, columns = x.shape
        if out is None:
            out = np.zeros((rows, columns // qtype.block_size * qtype.block_bytes), np.uint8)
        if qtype in (QType.Q8_1, QType.Q8_K):
            self._row_function("quantize_row_{}_ref", qtype)(x.ctypes.data, out.ctypes.data, x.size)
            return out
        weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
        address = None if weights is None else weights.ctypes.data
        self._library.ggml_quantize_chunk(
            qtype, x.ctypes.data, out.ctypes.data, 0, rows, columns, address
        )
        return out

    def dequantize(
        self, blocks: NDArray[np.uint8], qtype: QType, out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        if out is None:
            columns = blocks.shape[-1] // qtype.block_bytes * qtype.block_size
            out = np.empty((len(blocks), columns), np.float32)
        decode = self._row_function("dequantize_row_{}", qtype)
        decode(blocks.ctypes.data, out.ctypes.data, out.size)
        return out

    def accepts(self, blocks: NDArray[np.uint8], qtype: QType) -> bool:
        validate = self._library.ggml_validate_row_data
        validate.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
        validate.restype = ctypes.c_bool
        return bool(validate(qtype, blocks.ctypes.data, blocks.nbytes))


@cache
def ggml() -> Ggml:
    programs = program("llama-quantize").resolve().parent
    for folder in (programs.parent / "lib", programs):
        for library in sorted(folder.glob("libggml-base.*")):
            return Ggml(ctypes.CDLL(str(library)))
    raise UnavailableError("libggml-base is not beside llama-quantize")
