"""Ray against local threads, and resuming.

    python -m benchmarks.scale [--source FILE] [--imatrix FILE] [--target PRESET]

The measurements run in a network namespace with only loopback.
"""

import argparse
import filecmp
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ggmlq
from ggmlq.run import ray_cluster
from ggmlq.run import ray_cluster as ray_batches
from testkit.builders import transformer, write_gguf
from testkit.peers import UnavailableError
from testkit.ray_cluster import cluster_of, isolated

from .files import scratch
from .subjects import SUBJECTS
from .tables import print_table

_TARGET = "iq3_m"
_ROUNDS = 5
_KILLED = """
import os, sys, ggmlq
def kill(done, total):
    if done >= 0.7 * total:
        os.kill(os.getpid(), 9)
ggmlq.quantize_file(*sys.argv[1:], threads=2, resume=True, progress=kill)
"""


class Run(NamedTuple):
    wall: float
    encoding: float  # the wall time from the first task on
    cpu: float  # of this process, during that
    report: ggmlq.Report


def _timed(*job: Any, **options: Any) -> Run:
    marks: list[tuple[float, float]] = []

    def progress(done: int, total: int) -> None:
        if not marks:
            marks.append((time.perf_counter(), time.process_time()))

    Path(job[1]).unlink(missing_ok=True)  # `force` would also discard the work to resume
    started = time.perf_counter()
    report = ggmlq.quantize_file(*job, progress=progress, **options)
    ended, cpu = time.perf_counter(), time.process_time()
    return Run(ended - started, ended - marks[0][0], cpu - marks[0][1], report)


def _require_same(first: Path, second: Path) -> None:
    if not filecmp.cmp(first, second, shallow=False):
        raise SystemExit(f"{second.name} differs from the plain run's file.")
    second.unlink()


def _resumed(source: Path, out: Path, target: str) -> Run:
    out.unlink(missing_ok=True)
    killed = subprocess.run([sys.executable, "-c", _KILLED, source, out, target])
    if killed.returncode != -9:
        raise SystemExit("The run that was to be killed ended by itself.")
    return _timed(source, out, target, threads=2, resume=True)


@contextmanager
def _workers_running(folder: Path, address: str) -> Iterator[None]:
    """Ray starts workers for each connection, when its first tasks come."""
    with ray_cluster.connected(address, packs=False):
        ggmlq.quantize_file(folder / "small", folder / "small out", "q8_0", ray=address, force=True)
        yield


def _cost_per_task(folder: Path, address: str) -> tuple[float, float]:
    """Wall and driver's CPU seconds, for batches that hold next to no work."""
    with mock.patch.object(ray_batches, "_BATCH_BYTES", 0):
        runs = [_timed(folder / "small", folder / "out", "q8_0", ray=address) for _ in range(2)]
    tasks = len(runs[-1].report.tensors)
    return runs[-1].encoding / tasks, runs[-1].cpu / tasks


def _mean_wall(runs: list[Run]) -> float:
    return sum(run.wall for run in runs) / len(runs)


def _measure(source: Path, target: str, imatrix: Path | None) -> None:
    jobs = {"no imatrix": None} | ({"calibrated": imatrix} if imatrix else {})
    local, connecting, connected, resumed = (defaultdict(list) for _ in range(4))
    with scratch() as folder:
        out = folder / "out"

        def run_jobs(runs: dict[str, list[Run]], **options: Any) -> None:
            for job, path in jobs.items():
                runs[job].append(_timed(source, out, target, imatrix=path, **options))
                _require_same(folder / job, out)

        for job, path in jobs.items():  # which also fills the page cache
            ggmlq.quantize_file(source, folder / job, target, imatrix=path)
        write_gguf(folder / "small", *transformer(layers=40))
        with cluster_of(2) as cluster:
            for _ in range(_ROUNDS):  # in turns, since the machine's speed drifts
                run_jobs(connecting, ray=cluster.address)
                run_jobs(local, threads=2)
                with _workers_running(folder, cluster.address):
                    run_jobs(connected, ray=cluster.address)
                resumed["no imatrix"].append(_resumed(source, out, target))
                _require_same(folder / "no imatrix", out)
            with _workers_running(folder, cluster.address):
                task_wall, task_cpu = _cost_per_task(folder, cluster.address)
                heavy = _timed(source, out, "q8_0", ray=cluster.address)

    def cells(runs: dict[str, list[Run]]) -> list[str]:
        walls = ((_mean_wall(runs[job]), _mean_wall(local[job])) for job in jobs if job in runs)
        return [f"{wall:.1f} ({wall / base:.2f})" for wall, base in walls]

    rows = [
        ["two local threads", *cells(local)],
        ["two one-core nodes, their workers running", *cells(connected)],
        ["the same, with connecting and starting workers", *cells(connecting)],
        ["resumed after SIGKILL at 70%", *cells(resumed), *[""] * bool(imatrix)],
    ]
    print_table(f"{source.name} to {target}", ["wall s (over local)", *jobs], rows)
    ceiling = heavy.report.nbytes / heavy.cpu
    rows = [
        ["an empty task, wall ms", f"{1e3 * task_wall:.1f}"],
        ["an empty task, the driver's CPU ms", f"{1e3 * task_cpu:.1f}"],
        ["the driver's ceiling, tasks a CPU second", f"{1 / task_cpu:.0f}"],
        ["the driver's ceiling, MB of q8_0 a CPU second", f"{ceiling / 1e6:.0f}"],
    ]
    print_table("Ray's costs; the driver's leave out its node's raylet", ["cost", "value"], rows)


def on_a_cluster(
    source: Path | None = None, target: str = _TARGET, imatrix: Path | None = None
) -> None:
    if find_spec("ray") is None:
        raise UnavailableError("it needs the `ray` extra")
    if source is None:
        subject = SUBJECTS["SmolLM2-1.7B"]
        source, imatrix = subject.path(), imatrix or subject.calibration()
    flags = ["--source", source, "--target", target, *(["--imatrix", imatrix] if imatrix else [])]
    subprocess.run(isolated(sys.executable, "-m", __spec__.name, "--isolated", *flags), check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale")
    parser.add_argument("--source", type=Path, metavar="FILE", help="by default SmolLM2-1.7B")
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="by default that model's")
    parser.add_argument("--target", default=_TARGET, metavar="PRESET")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    run = _measure if arguments.isolated else on_a_cluster
    run(arguments.source, arguments.target, arguments.imatrix)


if __name__ == "__main__":
    main()
