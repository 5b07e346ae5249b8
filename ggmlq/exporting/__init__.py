"""A safetensors destination: a plan's weights as floats, in a checkpoint's form.

Blocks must be decoded in another order than they were encoded in, so they pass through a scratch
file.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ..adapters.into_models import refuse_unmerged_parts
from ..checkpoints.backwards import CheckpointOrigin, Unmapped
from ..files.destinations import check_folder, check_space
from ..files.input_file import InputFile
from ..files.output_file import FileLayout, OutputFile, writing
from ..files.safetensors import lay_out_safetensors
from ..files.scratch import scratch_folder
from ..job import QUANTIZING, Job
from ..kernels.codec import Difference
from ..model.model import LazyModel
from ..model.views import as_float32
from ..plan.importance import Importances
from ..plan.plan import Decision, Inputs, Plan
from ..plan.presets import find_preset
from ..qtype import FLOATS, QType, is_quantized
from ..remarks import Progress, advance, collecting, note
from ..run.passes import run_plans
from ..run.report import Report, make_report
from ..run.tasks import Outcome
from .config import config_layouts
from .tensors import exported_tensors


def export(job: Job, plan: Plan, path: str, beside: Sequence[FileLayout]) -> Report:
    """Write the weights that a plan would give as safetensors, or in a dry run only report."""
    if isinstance(job.model.origin, CheckpointOrigin) and job.model.origin.is_built_in:
        refuse_unmerged_parts(job.source.conversion.lora or (), job.model)
    work = _Export(plan, job.inputs_of(plan), path, dry_run=job.options.dry_run)
    if job.options.dry_run:
        with job.writing(beside):
            return make_report(job.model, work.plan, None)
    with job.writing([*beside, *work.plan.layouts]) as files:
        outcomes = work.run(files, job.options.threads)
    return make_report(job.model, work.plan, outcomes)


class _Export:
    """A plan in a checkpoint's terms. Its own `plan` names the types that the weights lie on."""

    def __init__(self, plan: Plan, inputs: Inputs, path: str, *, dry_run: bool) -> None:
        self._inputs, self._decisions = inputs, {d.index: d for d in plan.decisions}
        preset = find_preset(plan.base)
        self._float_type = preset.base if preset and preset.base in FLOATS else None
        self._rounded = [d for d in plan.decisions if d.converts and is_quantized(d.qtype)]
        self._exported = exported_tensors(inputs.model)
        self._stored = [self._stored_form(*item) for item in enumerate(self._exported)]
        sizes = Counter[QType]()
        for decision in self._stored:
            sizes[decision.qtype] += decision.tensor.size * (decision.qtype in FLOATS)
        on_grids = any(is_quantized(decision.qtype) for decision in plan.decisions)
        commonest = max(sorted(FLOATS), key=sizes.__getitem__)
        layouts = [lay_out_safetensors(path, self._stored)]
        layouts += config_layouts(path, inputs, QType.F32 if on_grids else commonest)
        reported = list(map(self._reported, self._stored, self._exported))
        self.plan = replace(plan, decisions=reported, layouts=layouts)
        if self._rounded:
            note("Weights are rounded to these types, and stored as F32, which holds them exactly.")
        if not dry_run:
            check_space([*layouts, FileLayout(path, sum(d.nbytes for d in self._rounded))])

    def _stored_form(self, index: int, exported: Unmapped) -> Decision:
        tensor, made_from = exported.tensor, [self._decisions[n] for n in exported.sources]
        types = {decision.qtype for decision in made_from} or {tensor.qtype}
        qtype = types.pop()
        if types or is_quantized(qtype):
            qtype = QType.F32
        is_unplanned = not any(decision.selected for decision in made_from)
        if self._float_type and is_unplanned and qtype in FLOATS:
            qtype = self._float_type
        return Decision(index, tensor.info(), qtype, "copied")

    def _reported(self, stored: Decision, exported: Unmapped) -> Decision:
        if not exported.sources:
            return stored
        planned = self._decisions[exported.sources[0]]
        is_rounded = planned.converts and is_quantized(planned.qtype)
        return replace(
            planned,
            index=stored.index,
            tensor=replace(stored.tensor, qtype=planned.tensor.qtype),
            qtype=planned.qtype if is_rounded else stored.qtype,
            reason=planned.reason if planned.selected else "not quantized in any file",
        )

    def run(self, files: Sequence[OutputFile], threads: int | None) -> list[Outcome]:
        first = sum(decision.tensor.size for decision in self._rounded)
        total = first + sum(decision.tensor.size for decision in self._stored)

        def after(earlier: int) -> Progress:
            return lambda done, _: advance(QUANTIZING, earlier + done, total)

        with scratch_folder(check_folder(self.plan.layouts[0].path)) as folder:
            layout = FileLayout(os.path.join(folder, "rounded"))
            errors = self._round(layout, threads, after(0))
            with closing(InputFile(layout.path)) as blocks:
                model = self._rounded_checkpoint(layout, blocks)
                stored = [replace(d, tensor=model.tensors[d.index].info()) for d in self._stored]
                plan = replace(self.plan, decisions=stored, layouts=self.plan.layouts[:1])
                inputs = self._inputs._replace(model=model, importances=Importances(model, None))
                [outcomes] = run_plans([plan], inputs, files, threads, after(first))
        return self._with_rounding_errors(outcomes, errors)

    def _round(
        self, layout: FileLayout, threads: int | None, progress: Progress
    ) -> dict[int, Outcome]:
        """Write the blocks of the tensors that are rounded, and return their outcomes by index."""
        model, indices = self._inputs.model, [decision.index for decision in self._rounded]
        decisions = [replace(decision, index=n) for n, decision in enumerate(self._rounded)]
        for decision in decisions:
            layout.add_tensor(decision)
        part = self._inputs._replace(
            model=replace(model, tensors=[model.tensors[n] for n in indices])
        )
        plan = replace(self.plan, decisions=decisions, layouts=[layout])
        with writing([layout], force=False) as files:
            [outcomes] = run_plans([plan], part, files, threads, progress)
        return dict(zip(indices, outcomes, strict=True))

    def _rounded_checkpoint(self, layout: FileLayout, blocks: InputFile) -> LazyModel:
        tensors = list(self._inputs.model.tensors)
        for number, decision in enumerate(self._rounded):
            read = blocks.tensor_reader(layout.offsets[number], decision.qtype)
            rounded = replace(tensors[decision.index], qtype=decision.qtype, read=read)
            tensors[decision.index] = as_float32(rounded)
        model = replace(self._inputs.model, tensors=tensors)
        with collecting():  # its remarks were made in planning
            return replace(model, tensors=[t for t, _ in exported_tensors(model)], bare=True)

    def _with_rounding_errors(
        self, outcomes: list[Outcome], errors: dict[int, Outcome]
    ) -> list[Outcome]:
        """Add the errors of rounding. Where a tensor became several, each gets an equal share."""
        uses = Counter(index for exported in self._exported for index in exported.sources)
        for number, exported in enumerate(self._exported):
            if rounded := [index for index in exported.sources if index in errors]:
                outcomes[number] = Outcome()
                for index in rounded:
                    whole, parts = errors[index].difference, uses[index]
                    share = Difference(whole.signal / parts, whole.noise / parts, whole.max_error)
                    codes = errors[index].histogram if parts == 1 else None
                    outcomes[number].add(Outcome(share, codes))
        return outcomes
