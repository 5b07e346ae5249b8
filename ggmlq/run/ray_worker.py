"""What runs in a Ray worker. It opens the source once, and keeps it for the next batches."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError, GgmlqError, option_spelling, printable
from ..files.input_file import Stamp, source_stamps
from ..kernels.array_checks import Bytes, Floats
from ..kernels.codec import Measured
from ..model.model import LazyModel
from ..plan.importance import ImportanceKind
from ..plan.plan import Plan, Source
from .tasks import SideInput, Task, TaskEncoder, run_tasks


@dataclass(frozen=True)
class Assignment:
    """What the driver tells every worker."""

    spec: Source
    stamps: list[Stamp]
    folder: str  # the driver's, that relative paths start from
    spelling: Callable[[str, str | bool], str]
    plans: Sequence[Plan] = ()  # without an imatrix, whose parts come with the batches


class Encoded(NamedTuple):
    pieces: list[list[Measured]]  # by task, then by plan
    seconds: float


class _Opened:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._key = ""
        self._found: tuple[Assignment, TaskEncoder] | None = None

    def get(self, key: str, pickled: Bytes) -> tuple[Assignment, TaskEncoder]:
        if self._found is None or key != self._key:
            self._stack.close()
            self._found, job = None, pickle.loads(pickled.data)
            source = self._stack.enter_context(_verified_source(job))
            inputs = self._stack.enter_context(job.plans[0].inputs.open(source))
            self._key, self._found = key, (job, TaskEncoder(job.plans, inputs))
        return self._found


_opened = _Opened()


@contextmanager
def _verified_source(job: Assignment) -> Iterator[LazyModel]:
    with ExitStack() as stack:
        with chdir(job.folder) if os.path.isdir(job.folder) else nullcontext():
            source = stack.enter_context(closing(job.spec.open()))
            differing = set(source_stamps(source)) ^ set(job.stamps)
        if differing:
            raise BadValueError(
                f"{printable(min(differing).name)} is not the driver's file: its size, time of "
                "change or contents differ. Use a shared folder, or copy with `rsync -a`."
            )
        yield source


def check(key: str, pickled: Bytes) -> None:
    with _verified_source(pickle.loads(pickled.data)):
        pass


def estimate(key: str, pickled: Bytes, tensor: int) -> Floats:
    """Estimate a tensor's importance. If this fails, its batches try again and report it."""
    return _opened.get(key, pickled)[1].load(tensor, ImportanceKind.ESTIMATED)


def encode(
    key: str,
    pickled: Bytes,
    tasks: list[Task],
    names: list[tuple[int, SideInput]],
    *side_inputs: object,
) -> Encoded | Exception:
    """Encode a batch. A fault is returned, so that the driver raises it as a local run would."""
    job, encoder = _opened.get(key, pickled)
    option_spelling.set(job.spelling)
    started, pieces = perf_counter(), list[list[Measured]]()
    given = zip(names, side_inputs, strict=True)
    encoder.supplied = {name: kind for name, kind in given if isinstance(kind, np.ndarray)}
    try:
        run_tasks(encoder, tasks, 1, lambda _, found: list(found), lambda _, of: pieces.append(of))
    except (GgmlqError, OSError) as error:
        return error
    finally:
        encoder.supplied = {}  # which would pin them in Ray's store
    return Encoded(pieces, perf_counter() - started)
