"""Running tasks on a Ray cluster, in batches. The driver writes what comes back."""

import logging
import os
import pickle
import re
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from .. import __version__
from ..errors import (
    BadValueError,
    ClusterError,
    MissingExtraError,
    option,
    option_spelling,
    printable,
    quoted,
)
from ..files.input_file import source_stamps
from ..kernels.codec import Measured
from ..model.model import LazyModel
from ..plan.importance import ImportanceKind
from ..plan.plan import Inputs, Plan, Source
from ..remarks import advance
from .ray_worker import Assignment
from .tasks import CORRELATIONS, Outcome, SideInput, Task, TaskEncoder

_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})")
_CONNECTING_SECONDS = 20
_FIRST_WORKER_MINUTES = 30  # a cloud may take long to supply a machine
_POLL_SECONDS = 0.2  # so that Ctrl-C lands
_RETRIES = 8  # of a task whose worker or node was lost
_BATCH_SECONDS = 0.5
_BATCH_BYTES = 8 << 20  # of output
_STRETCH = 2  # of both, to finish a tensor whose feedback another worker would prepare again
_BATCHES_PER_CPU = 2  # one runs while the other travels
_MOST_AHEAD = 32  # times those in flight; of batches that wait for a lost one, as outcomes only
_SECONDS_BETWEEN_COUNTS = 5  # of the CPUs, since nodes come and go


def _entry_point() -> Callable[..., Any]:
    """Make the task. Ray sends it by value, so it runs even where ggmlq is absent or older."""

    def ggmlq_task(version: str, name: str, *arguments: Any) -> Any:
        """Call a function of ray_worker.py, or return a string that says why this node cannot."""
        refusal = f"The Ray node {socket.gethostname()} cannot do the work:"
        try:
            package = import_module("ggmlq")
        except ImportError as error:
            return f"{refusal} ggmlq cannot be imported there ({error}); install {version}."
        # Only the commits are compared, since a shallow clone miscounts those before its own.
        if (found := package.__version__).split("+")[-1] != version.split("+")[-1]:
            return f"{refusal} it has ggmlq {found}, and the driver {version}; install that."
        try:
            return getattr(import_module("ggmlq.run.ray_worker"), name)(*arguments)
        except package.GgmlqError as error:
            return f"{refusal} {error}"
        except OSError as error:
            return f"{refusal} {error}. Each node needs the source at the driver's path."

    return ggmlq_task


class Cluster:
    def __init__(self, ray: Any, *, packs: bool) -> None:
        self.ray = ray
        strategy = "DEFAULT" if packs else "SPREAD"
        options = {"num_cpus": 1, "max_retries": _RETRIES, "scheduling_strategy": strategy}
        self._task = ray.remote(**options)(_entry_point())

    def cpus(self) -> int:
        return max(int(self.ray.cluster_resources().get("CPU", 0)), 1)

    def share(self, spec: Source, source: LazyModel, plans: Sequence[Plan] = ()) -> tuple[str, Any]:
        """Store the assignment in Ray, and return the first arguments of its tasks."""
        bare = [replace(p, inputs=p.inputs._replace(imatrix=None), layouts=[]) for p in plans]
        stamps, spelling = source_stamps(source), option_spelling.get()
        job = Assignment(spec.pinned(source), stamps, os.getcwd(), spelling, bare)
        return os.urandom(16).hex(), self.ray.put(np.frombuffer(pickle.dumps(job), np.uint8))

    def submit(self, name: str, *arguments: object) -> Any:
        """Start the function of this name in ray_worker.py."""
        return self._task.remote(__version__, name, *arguments)

    def ready(self, references: list[Any]) -> list[Any]:
        """Return one finished task, or none after a short wait."""
        return list(self.ray.wait(references, timeout=_POLL_SECONDS)[0])

    def result(self, reference: Any) -> Any:
        value = self.ray.get(reference)
        if isinstance(value, str):
            raise ClusterError(printable(value))
        return value

    def check_nodes(self, spec: Source, source: LazyModel) -> None:
        """Refuse nodes with another version or source. A later one checks with its first task."""
        job = self.share(spec, source)
        nodes = [n for n in self.ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1]
        if not nodes:
            self._check_first_worker(job)
        on_node = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        waiting = []
        for node in nodes:
            # It asks for no CPU, so as not to wait for other jobs. Soft, since a node may be lost.
            here = on_node(node["NodeID"], soft=True)
            task = self._task.options(num_cpus=0, scheduling_strategy=here)
            waiting.append(task.remote(__version__, "check", *job))
        while waiting:
            for reference in self.ready(waiting):
                waiting.remove(reference)
                self.result(reference)

    def _check_first_worker(self, job: tuple[str, Any]) -> None:
        """Wait for a first node, which an autoscaler starts only once a task wants a CPU."""
        reference = self.submit("check", *job)
        deadline = time.monotonic() + 60 * _FIRST_WORKER_MINUTES
        try:
            while not self.ready([reference]):
                advance("waiting for a Ray node with a CPU", 0, 1)
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"No node with a CPU joined the Ray cluster in {_FIRST_WORKER_MINUTES} "
                        "minutes; start one, or see what `ray status` says of the autoscaler."
                    )
        finally:
            self.ray.cancel(reference)
        self.result(reference)


@contextmanager
def connected(address: str, *, packs: bool) -> Iterator[Cluster]:
    """Connect to a cluster. A connection that the process has already is used, and stays."""
    host_and_port = _parse(address)
    try:
        ray: Any = import_module("ray")
    except ImportError:
        raise MissingExtraError(
            f"{option('ray')} needs ggmlq's `ray` extra: pip install ray"
        ) from None
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            _connect(ray, address, host_and_port)
        yield Cluster(ray, packs=packs)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        raise ClusterError(f"Ray could not finish the work: {_in_one_line(cause)}") from error
    finally:
        if is_ours:
            ray.shutdown()


def _parse(address: object) -> tuple[str, int] | None:
    if address == "auto":
        return None
    match = _HOST_AND_PORT.fullmatch(address) if isinstance(address, str) else None
    if match is None or int(match[2]) > 0xFFFF:
        raise BadValueError(
            f"{option('ray')} takes the HOST:PORT of a cluster's head, or auto, not "
            f"{quoted(address)}."
        )
    return match[1], int(match[2])


def _connect(ray: Any, address: str, host_and_port: tuple[str, int] | None) -> None:
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        if host_and_port:  # Ray would go on trying for minutes
            socket.create_connection(host_and_port, _CONNECTING_SECONDS).close()
        with _without_uploading():
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except getattr(ray.exceptions, "AuthenticationError", ()):  # which an older Ray lacks
        raise ClusterError(
            f"The Ray cluster at {printable(address)} needs a token that this machine lacks. Run "
            "`ray get-auth-token` on its head, and save that here as ~/.ray/auth_token. If it was "
            "started with RAY_AUTH_MODE=disabled, set that here too."
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise ClusterError(
            f"The Ray cluster at {printable(address)} cannot be joined ({_in_one_line(error)}). "
            "Check the address, and that `ray start` has made this machine one of its nodes."
        ) from None
    finally:
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)  # Ray sets its own


@contextmanager
def _without_uploading() -> Iterator[None]:
    """Under `uv run`, Ray would send the current folder to the cluster, with its models and keys.

    Ray reads the variable that turns this off only when it is imported, which may have happened.
    """
    settings, name = import_module("ray._private.ray_constants"), "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    before = getattr(settings, name, False)
    setattr(settings, name, before and name in os.environ)
    try:
        yield
    finally:
        setattr(settings, name, before)


def _in_one_line(error: object) -> str:
    return printable(" ".join(str(error).split())[:400] or type(error).__name__)


@dataclass
class _Batch:
    tasks: list[Task]
    # Ray needs them to make a result again, if its node is lost before it is read
    side_inputs: list[Any]
    outcomes: list[list[Outcome]] | None = None
    failure: Exception | None = None


class BatchRun:
    def __init__(
        self,
        cluster: Cluster,
        encoder: TaskEncoder,
        plans: Sequence[Plan],
        inputs: Inputs,
        tasks: Iterable[Task],
        weights: int,
    ) -> None:
        self._cluster, self._encoder = cluster, encoder
        self._job = cluster.share(inputs.spec.source, inputs.source, plans)
        self._tasks, self._weights_left = iter(tasks), weights
        self._next = next(self._tasks, None)
        self._in_flight: dict[Any, _Batch] = {}  # by Ray's reference
        self._in_order = deque[_Batch]()
        self._cpus, self._counted_at = cluster.cpus(), time.monotonic()
        self._weights_per_second = 0.0  # of one worker, lately
        # Ray's references, for this tensor and some to come.
        self._side_inputs: dict[tuple[int, SideInput], Any] = {}
        self._to_estimate = deque(encoder.slow_estimates(self._next.tensor) if self._next else ())

    def run(
        self,
        store: Callable[[Task, Iterable[Measured]], list[Outcome]],
        collect: Callable[[Task, list[Outcome]], object],
    ) -> None:
        """Run all the tasks. `collect` is called in order, and the earliest failure is raised."""
        try:
            while self._next or self._in_order:
                self._fill()
                for reference in self._cluster.ready(list(self._in_flight)):
                    self._receive(reference, store)
                while self._in_order and (self._in_order[0].outcomes or self._in_order[0].failure):
                    batch = self._in_order.popleft()
                    if batch.failure:
                        raise batch.failure
                    for task, outcomes in zip(batch.tasks, batch.outcomes or (), strict=True):
                        collect(task, outcomes)
        finally:
            for reference in self._in_flight:
                self._cluster.ray.cancel(reference)

    def _fill(self) -> None:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._cpus, self._counted_at = self._cluster.cpus(), time.monotonic()
        most = _BATCHES_PER_CPU * self._cpus
        while (
            self._next and len(self._in_flight) < most and len(self._in_order) < _MOST_AHEAD * most
        ):
            self._submit(self._take(self._weights_left // most))

    def _take(self, fair_share: int) -> list[Task]:
        """Take a batch. They shrink towards the end, so that all workers finish together."""
        wanted = min(self._weights_per_second * _BATCH_SECONDS, fair_share)
        tasks: list[Task] = []
        weights = nbytes = 0
        while self._next:
            stretch = _STRETCH if tasks and self._shares_feedback(tasks[-1], self._next) else 1
            if tasks and (weights >= stretch * wanted or nbytes >= stretch * _BATCH_BYTES):
                break
            tasks.append(self._next)
            weights += self._next.piece.size
            nbytes += self._encoder.output_bytes(self._next)
            self._next = next(self._tasks, None)
        self._weights_left -= weights
        return tasks

    def _shares_feedback(self, first: Task, second: Task) -> bool:
        same = first.tensor == second.tensor
        return same and CORRELATIONS in self._encoder.side_inputs_of(first.tensor)

    def _submit(self, tasks: list[Task]) -> None:
        tensors = list(dict.fromkeys(task.tensor for task in tasks))
        names = [
            (tensor, kind) for tensor in tensors for kind in self._encoder.side_inputs_of(tensor)
        ]
        side_inputs = [self._side_input(name) for name in names]
        reference = self._cluster.submit("encode", *self._job, tasks, names, *side_inputs)
        self._in_flight[reference] = batch = _Batch(tasks, side_inputs)
        self._in_order.append(batch)
        for name in names:
            if not self._next or name[0] != self._next.tensor:
                del self._side_inputs[name]

    def _side_input(self, name: tuple[int, SideInput]) -> Any:
        """Share an imatrix's entry, or have one worker make an estimate for all."""
        if name[1] is ImportanceKind.ESTIMATED:
            while self._to_estimate and (
                name not in self._side_inputs or len(self._side_inputs) <= self._cpus
            ):
                tensor = self._to_estimate.popleft()
                estimate = self._cluster.submit("estimate", *self._job, tensor)
                self._side_inputs[tensor, ImportanceKind.ESTIMATED] = estimate
        elif name not in self._side_inputs:
            self._side_inputs[name] = self._cluster.ray.put(self._encoder.load(*name))
        return self._side_inputs[name]

    def _receive(
        self, reference: Any, store: Callable[[Task, Iterable[Measured]], list[Outcome]]
    ) -> None:
        result = self._cluster.result(reference)
        batch = self._in_flight.pop(reference)
        batch.side_inputs = []
        if isinstance(result, Exception):
            batch.failure, self._next = result, None
            return
        batch.outcomes = list(map(store, batch.tasks, result.pieces))
        # A tensor that is only copied says little of the next, so the rate may only double.
        weights = sum(task.piece.size for task in batch.tasks)
        most = 2 * max(self._weights_per_second, weights / _BATCH_SECONDS)
        self._weights_per_second = min(weights / max(result.seconds, 1e-6), most)
