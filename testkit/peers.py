"""Finding and driving the programs that ggmlq is measured against.

GGMLQ_LLAMA_CPP and GGMLQ_WHISPER_CPP name their installation prefixes; otherwise PATH is searched.
"""

import ctypes
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggmlq import QType
from ggmlq.benchmarking.peers import Ggml, libraries_beside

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


class ValidatingGgml(Ggml):
    def accepts(self, blocks: NDArray[np.uint8], qtype: QType) -> bool:
        validate = self.library.ggml_validate_row_data
        validate.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
        validate.restype = ctypes.c_bool
        return bool(validate(qtype, blocks.ctypes.data, blocks.nbytes))


@cache
def ggml() -> ValidatingGgml:
    for library in libraries_beside(program("llama-quantize")):
        return ValidatingGgml(library)
    raise UnavailableError("libggml-base is not beside llama-quantize")
