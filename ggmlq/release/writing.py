"""Writing a release's targets, in as few passes over the source as can be."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..files.destinations import check_space
from ..model.model import Container, LazyModel
from ..plan.options import Options
from ..plan.plan import Inputs, InputSpec, Plan
from ..plan.planner import inputs_for, make_plan
from ..remarks import Remarks, advance, collecting, note, warn
from ..run.report import make_report
from ..run.runner import Runner
from ..source import SourceSpec
from .files import SHARD, label_in_name
from .identity import Identity
from .record import Product, Record, digest
from .targets import Rung

QUANTIZING = "quantizing"  # the stage

_HUB_FILE_LIMIT, _SHARD_SIZE = 50 * 10**9, 48 * 10**9
_MOST_PER_PASS = 24  # each plan holds its file's header, and so a copy of the vocabulary


def key_of(rung: Rung) -> str:
    return f"file {rung.label.lower()}"


@dataclass(frozen=True)
class FileWriter:
    spec: SourceSpec
    source: LazyModel
    options: Options
    identity: Identity
    record: Record
    inputs: str  # a digest of the source, the metadata and the calibration
    runner: Runner

    def finished(self, rung: Rung) -> Product | None:
        return self.record.finished(key_of(rung), self.inputs, self._own_inputs(rung))

    def _own_inputs(self, rung: Rung) -> str:
        return digest(rung.label if rung.is_preset else rung.recipe_text, self.options.effort)

    def write(self, rungs: Sequence[Rung]) -> None:
        """A recipe that drops layers reads another model, and so needs a pass of its own."""
        groups: dict[str, tuple[InputSpec, list[Rung]]] = {}
        for rung in rungs:
            spec = inputs_for(self.spec, self.source, rung.recipe, self.options)
            groups.setdefault(repr(spec.edits), (spec, []))[1].append(rung)
        for spec, group in groups.values():
            with spec.open(self.source) as inputs:
                for start in range(0, len(group), _MOST_PER_PASS):
                    self._write_pass(inputs, group[start : start + _MOST_PER_PASS])

    def _write_pass(self, inputs: Inputs, rungs: Sequence[Rung]) -> None:
        plans, remarks = zip(*(self._plan(inputs, rung) for rung in rungs), strict=True)
        layouts = [layout for plan in plans for layout in plan.layouts]
        check_space(layouts)
        with self.runner.writing(layouts, plans, inputs) as files:
            progress = partial(advance, QUANTIZING)
            outcomes = self.runner.run(plans, inputs, files, self.options.threads, progress)

        labels_by_warning: dict[str, list[str]] = {}
        for rung, plan, outcome in zip(rungs, plans, outcomes, strict=True):
            report = make_report(self.source, plan, outcome)
            paths = report.destinations
            product = self.record.add(key_of(rung), self.inputs, self._own_inputs(rung), paths)
            product.facts |= {"target": rung.label, "bits_per_weight": report.bits_per_weight}
            if rung.is_preset:
                self.record.publish_if_new(key_of(rung))
            else:  # its name depends on the other files' tags
                product.facts["type"] = plan.base
            for warning in report.warnings:
                labels_by_warning.setdefault(warning, []).append(rung.label)
        self.record.save()
        for notice in remarks[0].notices:  # those about one file are detail that a release omits
            if all(notice in other.notices for other in remarks):
                note(notice)
        for warning, labels in labels_by_warning.items():
            warn(warning if len(labels) == len(rungs) else f"{', '.join(labels)}: {warning}")

    def _plan(self, inputs: Inputs, rung: Rung) -> tuple[Plan, Remarks]:
        path = os.path.join(self.record.work, self.identity.file_name(rung.label))
        may_split = inputs.model.container is Container.GGUF

        def planned(split: bool) -> tuple[Plan, Remarks]:
            options = replace(self.options, split_max_size=_SHARD_SIZE if split else None)
            with collecting() as remarks:
                return make_plan(inputs, path, rung.recipe, options), remarks

        # Planning a size is slow, and its result is known well enough beforehand.
        split = may_split and not rung.is_preset and rung.nbytes > _HUB_FILE_LIMIT
        plan, remarks = planned(split)
        if may_split and not split and plan.layouts[0].size > _HUB_FILE_LIMIT:
            plan, remarks = planned(True)
        return plan, remarks

    def final_names(self, product: Product) -> list[str]:
        """A size's or a recipe's name ends in its tag, or for a legacy file in its one type."""
        facts = product.facts
        if "type" not in facts:
            return list(product.stamps)
        tag = facts["type" if self.identity.container is Container.LEGACY else "tag"]
        label = label_in_name(str(facts["target"])) + (f"-{tag}" if tag else "")
        start, ending = os.path.splitext(self.identity.file_name(label))
        return [start + "".join(SHARD.findall(name)) + ending for name in product.stamps]
