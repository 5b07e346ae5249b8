"""What this machine offers: the best instruction set, and how many CPUs may be used."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache

from ..errors import BadValueError, quoted
from . import _kernels


@cache
def backend() -> _kernels.Backend:
    """Return the fastest kernels that this CPU runs, unless GGMLQ_ISA names others."""
    available = {kernels.name: kernels for kernels in _kernels.backends()}
    wanted = os.environ.get("GGMLQ_ISA", "").strip().lower() or next(iter(available))
    if wanted not in available:
        raise BadValueError(
            f"GGMLQ_ISA is {quoted(wanted)}, but this CPU runs only {' and '.join(available)}."
        )
    return available[wanted]


def usable_cpus() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(visible or 1, cpu_quota() or sys.maxsize)


@cache
def cpu_quota(root: str = "/") -> int | None:
    """Return the tightest CPU limit of this process's cgroups. A container sees all the CPUs."""
    return min(filter(None, map(_quota_in, cgroup_folders("cpu", root))), default=None)


def cgroup_folders(controller: str, root: str = "/") -> Iterator[str]:
    """Yield the folders that may hold this process's limits for a controller, such as "cpu"."""
    for membership in read_system_file(root, "proc/self/cgroup").splitlines():
        controllers, _, group = membership.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        # A container has only the last part of its group's path mounted, so try each ancestor.
        parts = group.split("/")
        for depth in range(len(parts)):
            yield os.path.join(root, "sys/fs/cgroup", controllers, *parts[: depth + 1])


def _quota_in(folder: str) -> int | None:
    words = read_system_file(folder, "cpu.max").split()
    if not words:  # cgroup version 1
        names = "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [read_system_file(folder, name).strip() for name in names]
    try:
        quota, period = map(int, words)
    except ValueError:  # "max", or no such files
        return None
    return math.ceil(quota / period) if quota > 0 and period > 0 else None


def read_system_file(folder: str, name: str) -> str:
    """Return the text of a file of /proc or /sys, or none if this system lacks it."""
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
