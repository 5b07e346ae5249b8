"""Ray against local threads, resuming, and from those an estimate for larger clusters.

    python -m benchmarks.scale [--source FILE] [--target PRESET]

The measurements run in a network namespace with only loopback.
"""

import argparse
import filecmp
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ggmlq
from ggmlq.run import ray_batches
from testkit.builders import transformer, write_gguf
from testkit.peers import UnavailableError
from testkit.ray_cluster import cluster_of, isolated

from .files import scratch
from .subjects import SUBJECTS
from .tables import print_table

_TARGET, _FAST_TARGET = "iq3_m", "q4_k_m"
_CORES_PER_MACHINE = 16
_LINK_BYTES_PER_SECOND = 1.25e9  # 10 Gbit/s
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

    started = time.perf_counter()
    report = ggmlq.quantize_file(*job, progress=progress, **options)
    ended, cpu = time.perf_counter(), time.process_time()
    return Run(ended - started, ended - marks[0][0], cpu - marks[0][1], report)


def _require_same(first: Path, second: Path) -> None:
    if not filecmp.cmp(first, second, shallow=False):
        raise SystemExit(f"{second.name} differs from the plain run's file.")
    second.unlink()


def _resumed(source: Path, out: Path, target: str) -> Run:
    killed = subprocess.run([sys.executable, "-c", _KILLED, source, out, target])
    if killed.returncode != -9:
        raise SystemExit("The run that was to be killed ended by itself.")
    return _timed(source, out, target, threads=2, resume=True)


def _cost_per_task(folder: Path, address: str) -> tuple[float, float]:
    """Wall and driver's CPU seconds, for batches that hold next to no work."""
    write_gguf(folder / "small", *transformer(layers=40))
    with mock.patch.object(ray_batches, "_BATCH_BYTES", 0):
        runs = [_timed(folder / "small", folder / "out", "q8_0", ray=address) for _ in range(2)]
    tasks = len(runs[-1].report.tensors)
    return runs[-1].encoding / tasks, runs[-1].cpu / tasks


def _print_estimate(runs: dict[str, Run], ceiling: float) -> None:
    rows, limit = [], min(ceiling, _LINK_BYTES_PER_SECOND)
    bound = "the driver's CPU" if ceiling == limit else "the driver's link"
    for target, run in runs.items():
        per_core = run.report.nbytes / run.cpu
        for machines in (10, 100):
            supply = per_core * _CORES_PER_MACHINE * machines
            output = min(supply, limit)
            read = output * run.report.source_nbytes / run.report.nbytes
            figures = [f"{rate / 1e6:.0f}" for rate in (supply, output, read)]
            limited_by = bound if supply > limit else "the workers"
            rows.append([target, str(machines), *figures, limited_by, f"{limit / per_core:.0f}"])
    heads = ["target", "machines", "workers' MB/s", "output MB/s", "source MB/s", "limited by"]
    title = f"An ESTIMATE, for machines of {_CORES_PER_MACHINE} such cores and 10 Gbit/s"
    print_table(title, [*heads, "cores to reach the limit"], rows)


def _measure(source: Path, target: str) -> None:
    with scratch() as folder:
        plain, out = folder / "plain", folder / "out"
        fast = _timed(source, out, _FAST_TARGET, threads=2)  # which also fills the page cache
        out.unlink()
        local = _timed(source, plain, target, threads=2)
        resumed = _resumed(source, out, target)
        _require_same(plain, out)
        with cluster_of(2) as cluster:
            on_ray = _timed(source, out, target, ray=cluster.address)
            _require_same(plain, out)
            cluster.connect()
            task_wall, task_cpu = _cost_per_task(folder, cluster.address)
            heavy = _timed(source, out, "q8_0", ray=cluster.address)
    runs = {
        "two local threads": local.wall,
        "two one-core nodes, with connecting and starting workers": on_ray.wall,
        "of that, from the first task on": on_ray.encoding,
        "resumed after SIGKILL at 70%": resumed.wall,
    }
    rows = [[name, f"{wall:.1f}", f"{wall / local.wall:.2f}"] for name, wall in runs.items()]
    print_table(f"{source.name} to {target}", ["run", "wall s", "over local"], rows)
    ceiling = heavy.report.nbytes / heavy.cpu
    rows = [
        ["an empty task, wall ms", f"{1e3 * task_wall:.1f}"],
        ["an empty task, the driver's CPU ms", f"{1e3 * task_cpu:.1f}"],
        ["the driver's ceiling, tasks a CPU second", f"{1 / task_cpu:.0f}"],
        ["the driver's ceiling, MB of q8_0 a CPU second", f"{ceiling / 1e6:.0f}"],
    ]
    print_table("Ray's costs; the driver's leave out its node's raylet", ["cost", "value"], rows)
    _print_estimate({target: local, _FAST_TARGET: fast}, ceiling)


def on_a_cluster(source: Path | None = None, target: str = _TARGET) -> None:
    if find_spec("ray") is None:
        raise UnavailableError("it needs the `ray` extra")
    flags = ["--source", source or SUBJECTS["SmolLM2-1.7B"].path(), "--target", target]
    subprocess.run(isolated(sys.executable, "-m", __spec__.name, "--isolated", *flags), check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale")
    parser.add_argument("--source", type=Path, metavar="FILE", help="by default SmolLM2-1.7B")
    parser.add_argument("--target", default=_TARGET, metavar="PRESET")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (_measure if arguments.isolated else on_a_cluster)(arguments.source, arguments.target)


if __name__ == "__main__":
    main()
