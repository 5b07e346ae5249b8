"""Whole files and whole processes: CPU time and peak memory."""

import compileall
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggmlq
from testkit.cache import download
from testkit.peers import UnavailableError, program
from testkit.real import real_file, real_imatrix
from testkit.weights import REAL, synthetic

from .tables import print_table

# A child inherits its parent's peak memory, so a small process starts it.
_LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
per_mebibyte = 2**20 if sys.platform == "darwin" else 2**10
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / per_mebibyte)
sys.exit(status != 0)
"""
Command = Sequence[object]


class Usage(NamedTuple):
    seconds: float
    mebibytes: float

    @property
    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{self.mebibytes:.0f}"]


def usages(*commands: Command, rounds: int = 3) -> list[Usage]:
    """The commands take turns; each one's least time and greatest memory count."""
    if not hasattr(os, "wait4"):
        raise UnavailableError("measuring a process needs wait4")
    compileall.compile_dir(Path(ggmlq.__file__).parent, quiet=2)  # as pip does on installing
    runs: list[list[Usage]] = [[] for _ in commands]
    for _ in range(rounds):
        for command, results in zip(commands, runs, strict=True):
            launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
            results.append(Usage(*map(float, subprocess.check_output(launch).split())))
    return [Usage(min(u.seconds for u in r), max(u.mebibytes for u in r)) for r in runs]


def ours(*arguments: object, threads: int = 1) -> Command:
    return [sys.executable, "-m", "ggmlq", "quantize", *arguments, "--force", "--threads", threads]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def beside_peers() -> None:
    rows = []
    for name, target in (
        ("whisper-tiny-f16.bin", "q5_0"),
        ("gpt2-f16.gguf", "q8_0"),
        ("gpt2-f16.gguf", "q4_k_m"),
    ):
        with scratch() as folder:
            source, legacy = real_file(name), name.endswith(".bin")
            commands = [ours(source, folder / "ours", target)]
            with suppress(UnavailableError):
                peer = program("whisper-quantize" if legacy else "llama-quantize")
                commands.append([peer, source, folder / "theirs", target, *([] if legacy else [1])])
            mine, *theirs = usages(*commands, rounds=7 if legacy else 3)
        cells = (
            [*theirs[0].cells, f"{theirs[0].seconds / mine.seconds:.1f}x"] if theirs else [""] * 3
        )
        rows.append([f"{name} to {target}", *mine.cells, *cells])
    print_table(
        "Files, one thread", ["job", "CPU s", "MiB", "peer's CPU s", "peer's MiB", "speed-up"], rows
    )


def _write_synthetic_gguf(path: Path, rows: int, columns: int = 16384) -> None:
    name, block = b"blk.0.ffn_up.weight", synthetic("normal", 256, columns).astype(np.float16)
    head = (
        b"GGUF"
        + struct.pack("<IQQQ", 3, 1, 0, len(name))
        + name
        + struct.pack("<IQQIQ", 2, columns, rows, 1, 0)
    )
    with path.open("wb") as file:
        file.write(head + bytes(-len(head) % 32))
        for _ in range(rows // len(block)):
            file.write(block.data)


def _write_tenfold_whisper(path: Path, source: Path) -> None:
    """The real file, with its embedding repeated as further tensors."""
    with ggmlq.open_model(source) as model, path.open("wb") as file:
        data = max(model.tensors, key=lambda tensor: tensor.nbytes).read_raw()
        file.write(source.read_bytes())
        while file.tell() < 10 * source.stat().st_size:
            name = f"decoder.extra.{file.tell()}.weight".encode()
            file.write(
                struct.pack("<5i", 2, len(name), 1, *reversed(data.shape)) + name + data.tobytes()
            )


def large_files() -> None:
    rows = []

    def measure(label: str, source: Path, target: str) -> None:
        (usage,) = usages(ours(source, folder / "out", target, threads=2), rounds=1)
        gigabytes = source.stat().st_size / 1e9
        rows.append(
            [
                f"{label} to {target}",
                f"{gigabytes:.2f}",
                *usage.cells,
                f"{usage.seconds / gigabytes:.1f}",
            ]
        )

    with scratch() as folder:
        with suppress(UnavailableError):
            measure("whisper-tiny", real_file("whisper-tiny-f16.bin"), "q5_0")
            _write_tenfold_whisper(folder / "in", real_file("whisper-tiny-f16.bin"))
            measure("ten times that", folder / "in", "q5_0")
            measure("GPT-2", real_file("gpt2-f16.gguf"), "q4_k_m")
        for count in (15_360, 153_600):
            _write_synthetic_gguf(folder / "in", count)
            measure(f"one tensor of {count * 16384 / 2**31:.2f} x 2^31", folder / "in", "q4_k_s")
    print_table("Large files, two threads", ["job", "GB", "CPU s", "MiB", "CPU s per GB"], rows)


def checkpoints() -> None:
    rows = []
    for model, repository in (
        ("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("GPT-2", "openai-community/gpt2"),
    ):
        gguf = real_file(REAL[model])
        with scratch() as folder:
            direct, converted = usages(
                *(ours(s, folder / "out", "q4_k_m") for s in (download(repository), gguf))
            )
        rows.append([model, *direct.cells, f"{direct.seconds / converted.seconds:.2f}"])
    print_table(
        "Checkpoints to q4_k_m, one thread",
        ["model", "CPU s", "MiB", "time over the float GGUF's"],
        rows,
    )


def planning() -> None:
    rows = []
    for model, name in REAL.items():
        imatrices = [None]
        with suppress(UnavailableError):
            imatrices.append(real_imatrix(name))
        for imatrix in imatrices:
            with scratch() as folder:
                job = (real_file(name), folder / "out", "5.5bpw")
                options = {"imatrix": imatrix, "threads": 1, "force": True}
                plan, whole = (
                    min(ggmlq.quantize_file(*job, dry_run=dry, **options).seconds for _ in range(3))
                    for dry in (True, False)
                )
            rows.append(
                [
                    model + (", imatrix" if imatrix else ""),
                    f"{plan:.2f}",
                    f"{plan / (whole - plan):.2f}",
                ]
            )
    print_table("Planning 5.5bpw, one thread", ["model", "seconds", "over the quantizing"], rows)
