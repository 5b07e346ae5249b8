"""The one pipeline: open a source, plan files from it, and write them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from .errors import BadValueError, option, printable
from .files.destinations import check_destinations, check_space, try_folder
from .files.output_file import FileLayout, OutputFile, writing
from .files.scratch import unwinding_on_termination
from .kernels.cpu import backend
from .model.metadata import Value
from .model.model import LazyModel
from .model.naming import text_in
from .plan.decide import Draft, decide, refuse_if_strict
from .plan.exact import OwnCodes, keeps_codes
from .plan.importance import ImatrixSpec
from .plan.metadata import OutputMetadata
from .plan.options import Options
from .plan.plan import Edit, Inputs, InputSpec, Plan, Source
from .plan.presets import PRESETS
from .plan.recipes import Prune, Recipe
from .remarks import Remarks, advance, collecting
from .run.passes import run_plans
from .run.report import Report, make_report
from .run.resume import Journal
from .runtimes.layers import layers_to_keep
from .runtimes.runtime import Runtime, runtime_of

if TYPE_CHECKING:
    from .run.ray_cluster import Cluster

QUANTIZING = "quantizing"  # the stage of progress that counts the weights written


class Pruner(Protocol):
    def __call__(
        self, prunes: Sequence[Prune], inputs: Inputs, options: Options, *, scored: bool
    ) -> Sequence[Edit]:
        """Turn a recipe's prunings into edits. Unless `scored`, only their shapes are right."""


class Job:
    """One source and one set of options, from which any number of files are planned and written.

        with Job(source, options, pruner) as job:
            reports = job.run([job.plan(Recipe(name), f"{name}.gguf") for name in ("q8_0", "5bpw")])

    The source and each imatrix are opened once, and each pruning is scored once. The methods that
    plan take keywords, which replace some of the options for that plan.
    """

    def __init__(
        self, source: Source, options: Options, pruner: Pruner, *, headers_only: bool = False
    ) -> None:
        self.source, self.options = source, options
        self._pruner, self._headers_only = pruner, headers_only
        self.projector_memory = 0  # which shares a memory target with each file
        self._stack = ExitStack()
        self._kept: dict[str, tuple[Inputs, Remarks]] = {}
        self._cluster: Cluster | None = None
        self._journal: Journal | None = None

    def __enter__(self) -> Self:
        backend()  # refuses a wrong GGMLQ_ISA before any work
        with ExitStack() as stack:
            if self.options.ray is not None and not self.options.dry_run:
                from .run.ray_cluster import connected  # late, since it loads the network code

                packs = self.options.placement == "pack"
                self._cluster = stack.enter_context(connected(self.options.ray, packs=packs))
            opened = self.source.open(headers_only=self._headers_only)
            self.model = stack.enter_context(closing(opened))
            if self.model.refusal:
                raise self.model.refusal
            if text_in(self.model.metadata, "general.type") == "imatrix":
                raise BadValueError(
                    f"{printable(self.model.path)} is an imatrix, not a model. Give the model as "
                    f"the source, and this file to {option('imatrix')}."
                )
            if self._cluster:
                self._cluster.check_nodes(self.source, self.model)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def input_paths(self) -> list[str]:
        """The files that the job reads, and so never replaces."""
        return [*self.model.files.paths, *self.options.input_paths]

    def with_options(self, options: Options, model: LazyModel | None = None) -> "Job":
        """Return a job that shares this one's open source, but keeps no work and has no cluster.

        It needs no `with`, and ends when this one does. `model` is another part of that source.
        """
        job = Job(self.source, options, self._pruner)
        job.model, job._stack = model or self.model, self._stack
        return job

    def output_metadata(self) -> dict[str, Value]:
        """Return the source's keys as the options leave them in a file, whatever its target."""
        inputs = Inputs.of(InputSpec(self.source), self.model, None)
        with collecting():  # each plan makes these remarks
            return OutputMetadata(inputs, self.options).for_file(PRESETS["COPY"], [])

    def find_unfinished_work(self, destination: str, recipe: Recipe | None = None) -> None:
        """Take up the work that is kept under this name, or refuse if it would be lost.

        Call this before planning, which may take long. Without it, no work is kept.
        """
        self._journal = Journal(destination, self.options)
        if self.options.resume:
            self._stack.enter_context(unwinding_on_termination())
            self._stack.enter_context(self._journal.folder.held())
        self._journal.check_arguments(self.model, recipe)

    def draft(self, recipe: Recipe, destination: str = "", **changes: Any) -> Draft:
        """Check a recipe and find its size, from the headers alone."""
        return self._draft(recipe, destination, replace(self.options, **changes), scored=False)

    def plan(self, recipe: Recipe, destination: str, **changes: Any) -> Plan:
        """Plan a file. A size target or a pruning reads weights, after all else is checked."""
        options = replace(self.options, **changes)
        draft = self._draft(recipe, destination, options, scored=False)
        if (recipe.size or recipe.prune) and destination and not options.dry_run:
            try_folder(destination)
            check_space([FileLayout(destination, draft.nbytes)])
        if recipe.prune:
            draft = self._draft(recipe, destination, options, scored=True)
        return draft.finish(destination)

    def run(
        self,
        plans: Sequence[Plan],
        beside: Sequence[FileLayout] = (),
        stage: str = QUANTIZING,
        fill_beside: Callable[[Sequence[OutputFile]], None] | None = None,
    ) -> list[Report]:
        """Write the plans' files in one pass over the source, and some small ones `beside` them.

        The plans must have the same `inputs`. `fill_beside` is called first, to write what the
        layouts of those other files leave open.
        """
        inputs, options = self.inputs_of(plans[0]), self.options
        layouts = [*beside, *(layout for plan in plans for layout in plan.layouts)]
        with self.writing(layouts, plans) as files:
            if fill_beside:
                fill_beside(files)
            progress = partial(advance, stage)
            outcomes = run_plans(
                plans, inputs, files, options.threads, progress, self._journal, self._cluster
            )
        return list(map(partial(make_report, self.model), plans, outcomes))

    def writing(
        self, layouts: Sequence[FileLayout], plans: Sequence[Plan] = ()
    ) -> AbstractContextManager[list[OutputFile]]:
        """Open files that take their names together when the block ends without an error."""
        check_destinations(layouts, self.input_paths, force=self.options.force)
        if self._journal and plans:
            return self._journal.writing(layouts, plans, self.inputs_of(plans[0]))
        return writing(layouts, force=self.options.force)

    def inputs_of(self, plan: Plan) -> Inputs:
        """Return the open model and importances that one of this job's plans reads."""
        opened = (kept for kept, _ in self._kept.values())
        return next(inputs for inputs in opened if inputs.spec is plan.inputs)

    def _draft(self, recipe: Recipe, destination: str, options: Options, *, scored: bool) -> Draft:
        refuse_if_strict(self.model.path, options)  # for what opening the source said
        runtime = runtime_of(self.model, destination)
        _refuse_options(runtime, recipe, options)
        with collecting():  # the draft takes these remarks with it
            inputs = self._edited_inputs(recipe, options, runtime, scored=scored)
            runtime = runtime_of(inputs.model, destination)
            return decide(inputs, recipe, options, runtime, self.projector_memory)

    def _edited_inputs(
        self, recipe: Recipe, options: Options, runtime: Runtime, *, scored: bool
    ) -> Inputs:
        filters = tuple(options.include_weights), tuple(options.exclude_weights)
        imatrix = None if options.imatrix is None else ImatrixSpec(options.imatrix, *filters)
        inputs = opened = self._once(imatrix, partial(self._open, imatrix))
        first: list[Edit] = [OwnCodes()] if keeps_codes(self.model, recipe, runtime) else []
        if layers := layers_to_keep(self.model, recipe.kept_layers, options.prune_layers):
            first.append(layers)
        if first:
            inputs = self._once((imatrix, first), lambda: opened.edited(first))
        if not recipe.prune:
            return inputs
        edits = partial(self._pruner, recipe.prunings, inputs, options, scored=scored)
        key = imatrix, layers, recipe.prune, scored, options.allow_estimated_importance
        return self._once(key, lambda: inputs.edited(edits()))

    def _open(self, imatrix: ImatrixSpec | None) -> Inputs:
        inputs = self._stack.enter_context(InputSpec(self.source, (), imatrix).open(self.model))
        if self.options.feedback:
            inputs.importances.check_correlations()
        return inputs

    def _once(self, key: object, make: Callable[[], Inputs]) -> Inputs:
        """Make the inputs only the first time, but say each time what making them said."""
        if repr(key) not in self._kept:
            with collecting() as remarks:
                self._kept[repr(key)] = make(), remarks
        inputs, remarks = self._kept[repr(key)]
        remarks.pass_on()
        return inputs


def _refuse_options(runtime: Runtime, recipe: Recipe, options: Options) -> None:
    given = {name: option(name) for name in options.shaping()}
    given |= {} if recipe.keep_layers is None else {"keep_layers": "keep_layers"}
    for name in runtime.refused_options:
        if name in given:
            kind = "safetensors" if runtime.decodes else "a legacy GGML file"
            raise BadValueError(
                f"{given[name]} is for GGUF only, and {printable(runtime.model.path)} gives {kind}."
            )
