"""Running a task in a child process, since llama.cpp aborts on some models."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import IO, TypeVar, cast

import numpy as np

from ..errors import GgmlqError, KilledError, MissingExtraError, RuntimeFailedError, printable
from ..remarks import advance, collecting, warn, watching
from .loaded_model import ModelFile

Result = TypeVar("Result")

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_COMPLAINT = re.compile(r"assert|error|what\(\)|\.(c|cpp|h):[0-9]+:", re.I)


class TokenCounter:
    """A task's count of the tokens that it has run, which it reports as a stage's progress."""

    def __init__(self, stage: str, total: int, done: int = 0) -> None:
        self._stage, self._total, self.done = stage, total, done
        self.add(0)

    def add(self, tokens: int) -> None:
        self.done += tokens
        advance(self._stage, self.done, self._total)


def require_llama() -> None:
    if find_spec("llama_cpp") is None:
        raise MissingExtraError(
            "Running a model needs ggmlq's `llama` extra: pip install llama-cpp-python"
        )


def run_model(task: Callable[[ModelFile], Result], file: ModelFile) -> Result:
    """Run a task where the file is placed, and again on the CPU if it fails on a GPU."""
    try:
        return run_in_child(partial(task, file), file.name)
    except RuntimeFailedError as error:
        if not file.placement.gpu_layers:
            raise
        warn(f"The model ran on the CPU, since it failed on the GPU. {error}")
    on_cpu = replace(file, placement=replace(file.placement, gpu_layers=0))
    return run_in_child(partial(task, on_cpu), file.name)


def run_in_child(task: Callable[[], Result], model_name: str) -> Result:
    """Call `task` in a child that never outlives this call, and pass on its remarks and progress.

    The task and its result must pickle.
    """
    command, pipe = [sys.executable, "-c", _START, *sys.path], subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=_environment()) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        try:
            with suppress(OSError), child.stdin:  # a child that died is reported below
                pickle.dump(task, child.stdin)
            while True:
                try:
                    kind, content = pickle.load(child.stdout)
                except (EOFError, pickle.UnpicklingError):
                    raise _crash(model_name, child.wait(), log) from None
                if kind == "error":
                    raise content
                if kind == "result":
                    result, remarks = content
                    remarks.pass_on()
                    return cast(Result, result)
                advance(*content)
        finally:
            child.kill()


def _environment() -> dict[str, str]:
    # The task's own threads share out NumPy's work; a BLAS pool would spin against llama.cpp's.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    environment["GGML_NO_BACKTRACE"] = "1"  # or an abort starts a debugger
    # llama.cpp's threads would otherwise spin for milliseconds whenever one of them lacks a core.
    environment.setdefault("GOMP_SPINCOUNT", "10000")
    # OpenBLAS goes by a CPU's model, and runs at half the speed on one that it does not know.
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", ())
    if {"AVX512_SKX", "X86_V4"} & set(extensions):
        environment.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
    return environment


def _crash(model_name: str, status: int, log: IO[bytes]) -> GgmlqError:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    complaints = [line for line in lines if _COMPLAINT.search(line)]
    if status == -9:
        reason = "it was killed, most likely for lack of memory"
    elif complaints:
        reason = complaints[-1].strip()[-300:]
    else:
        reason = f"it ended with status {status}"
    kind = KilledError if status == -9 else RuntimeFailedError
    return kind(f"llama.cpp stopped on {printable(model_name)}: {printable(reason)}.")


def serve() -> None:
    """Run the task that the parent sends. If the parent is gone, the next message ends this."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print must stay out of the channel

    def send(kind: str, content: object) -> None:
        pickle.dump((kind, content), channel, pickle.HIGHEST_PROTOCOL)
        channel.flush()

    try:
        task = pickle.load(sys.stdin.buffer)
        with collecting() as remarks, watching(lambda *progress: send("progress", progress)):
            send("result", (task(), remarks))
    except (GgmlqError, OSError, MemoryError) as error:
        send("error", error)
    except Exception:
        send(
            "error", RuntimeError(f"In the process that runs llama.cpp:\n{traceback.format_exc()}")
        )
