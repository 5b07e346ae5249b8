"""How one call runs its plans: on threads or on Ray, and with or without keeping its work."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Literal

from ..errors import BadValueError, option, quoted
from ..files.output_file import FileLayout, OutputFile, writing
from ..model.model import LazyModel
from ..plan.options import Options
from ..plan.plan import Inputs, Plan
from ..plan.recipes import Recipe
from ..remarks import Progress, warn
from ..source import SourceSpec
from .passes import run_plans
from .resume import Journal
from .tasks import Outcome

if TYPE_CHECKING:  # a plain run does not wait for these to load
    from .ray_cluster import Cluster

Placement = Literal["pack", "spread"]


class Runner:
    """`stack` holds the connection and the lock, until the call ends."""

    def __init__(
        self,
        stack: ExitStack,
        *,
        resume: bool,
        ray: str | None,
        placement: Placement | None,
        dry_run: bool = False,
        force: bool = False,
    ) -> None:
        if placement not in (None, "pack", "spread"):
            raise BadValueError(f"placement must be 'pack' or 'spread', not {quoted(placement)}.")
        self._stack, self._resume, self._dry_run = stack, resume, dry_run
        self._force, self._destination = force, ""
        self._journal: Journal | None = None
        self._cluster: Cluster | None = None
        if ray is not None and not dry_run:
            from .ray_cluster import connected

            self._cluster = stack.enter_context(connected(ray, packs=placement == "pack"))
        elif ray is None and placement is not None:
            warn(f"{option('placement')} does nothing without {option('ray')}.")

    def prepare(
        self,
        destination: str,
        spec: SourceSpec,
        source: LazyModel,
        options: Options | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        """Before any long work. Unfinished files are kept beside `destination`, and by its name."""
        if self._dry_run:
            return
        options = Options(resume=self._resume, force=self._force)
        self._journal = self._stack.enter_context(Journal(destination, options))
        self._journal.check_arguments(source, None)
        if self._cluster:
            self._cluster.check_nodes(spec, source)

    @contextmanager
    def writing(
        self, layouts: Sequence[FileLayout], plans: Sequence[Plan], inputs: Inputs
    ) -> Iterator[list[OutputFile]]:
        journal = self._journal
        with journal.writing(layouts, plans, inputs) if journal else writing(layouts) as files:
            yield files

    def run(
        self,
        plans: Sequence[Plan],
        inputs: Inputs,
        files: Sequence[OutputFile],
        threads: int | None,
        progress: Progress | None,
    ) -> list[list[Outcome]]:
        return run_plans(plans, inputs, files, threads, progress, self._journal, self._cluster)
