"""The share of a run's CPU time that holds the GIL, which bounds the gain from more cores."""

import ctypes
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ggmlq
from testkit.cache import download
from testkit.peers import UnavailableError

from .files import scratch
from .subjects import SUBJECTS
from .tables import print_table

_INTERVAL_MICROSECONDS = 499  # a prime, so that it keeps step with nothing
_ADAPTER_RANK = 16


def _sampler(folder: Path) -> Callable[[int], int]:
    if sys.platform != "linux":
        raise UnavailableError("sampling the GIL needs Linux")
    source, library = Path(__file__).with_name("gil_sampler.c"), folder / "sampler.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.PyDLL(str(library)).sample_every


def _write_adapter(folder: Path, checkpoint: Path) -> None:
    """On every matrix of every layer."""
    from safetensors import safe_open
    from safetensors.numpy import save_file

    rng, factors = np.random.default_rng(0), {}
    with safe_open(checkpoint / "model.safetensors", "numpy") as weights:
        for name in filter(lambda name: name.endswith("_proj.weight"), weights.keys()):
            rows, columns = weights.get_slice(name).get_shape()
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for factor, shape in (("A", (_ADAPTER_RANK, columns)), ("B", (rows, _ADAPTER_RANK))):
                values = rng.normal(0, 0.02, shape).astype(np.float32)
                factors[f"{module}.lora_{factor}.weight"] = values
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _ADAPTER_RANK, "lora_alpha": _ADAPTER_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _measure(sample_every: Callable[[int], int], *job: Any, **options: Any) -> list[str]:
    """From the first piece to the last. What comes before is serial, and is given apart."""
    ggmlq.quantize_file(*job, force=True, **options)  # a cold cache would add time without the GIL
    marks = [(time.process_time(), 0)]

    def progress(done: int, total: int) -> None:
        if done in (0, total):
            held = sample_every(0 if done else _INTERVAL_MICROSECONDS)
            marks.append((time.process_time(), held))

    ggmlq.quantize_file(*job, threads=1, progress=progress, force=True, **options)
    (opened, _), (started, before), (ended, after) = marks
    share = (after - before) * _INTERVAL_MICROSECONDS / 1e6 / (ended - started)
    return [f"{started - opened:.2f}", f"{ended - started:.1f}", f"{share:.1%}"]


def gil_share() -> None:
    subject = SUBJECTS["SmolLM2-1.7B"]
    gguf, checkpoint = subject.path(), download(subject.repository)
    with scratch() as folder:
        sample_every, out = _sampler(folder), folder / "out"
        _write_adapter(folder, checkpoint)
        rows = [
            ["GGUF", *_measure(sample_every, gguf, out, "q4_k_m")],
            ["checkpoint", *_measure(sample_every, checkpoint, out, "q4_k_m")],
            ["with a LoRA", *_measure(sample_every, checkpoint, out, "q4_k_m", lora=folder)],
        ]
    heads = ["source", "opening, CPU s", "encoding, CPU s", "of that, with the GIL"]
    print_table("SmolLM2-1.7B to q4_k_m, one thread", heads, rows)
