"""A safetensors destination: the weights that a plan would give, as floats, in a checkpoint's form.

Blocks must be decoded in another order than they were encoded in, so they pass through a scratch
file.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from ..errors import BadValueError, option
from ..files.destinations import ScratchFile, check_space
from ..files.output_file import FileLayout, OutputFile
from ..files.safetensors import lay_out_safetensors
from ..kernels.array_checks import Bytes
from ..kernels.codec import Difference
from ..kernels.pieces import Piece
from ..model.model import LazyModel
from ..model.views import as_float32
from ..plan.importance import Importances
from ..plan.options import Options
from ..plan.plan import Decision, Inputs, Plan
from ..plan.presets import find_preset
from ..plan.recipes import Recipe, rule_type
from ..qtype import FLOATS, QType, is_quantized, nbytes
from ..quantizing.targets import target_text
from ..remarks import collecting, note
from ..run.passes import Progress, run_plans
from ..run.tasks import Outcome
from .config import config_layouts
from .tensors import Exported, exported_tensors

_GGUF_ONLY = ("override_kv", "metadata", "keep_split", "split_max_size")


def export_options(options: Options, recipe: Recipe) -> Options:
    """Decoding adds no error, so it needs no permission."""
    for keyword in _GGUF_ONLY:
        if getattr(options, keyword) != getattr(Options(), keyword):
            raise BadValueError(f"{option(keyword)} is for GGUF only, not for safetensors.")
    options = replace(options, for_safetensors=True)
    preset = find_preset(target_text(recipe.base))
    types = [options.output_tensor_type, options.token_embedding_type]
    types += [rule_type(qtype) for _, qtype in options.tensor_type]
    types += [rule_type(rule.type) for rule in recipe.rules]
    if preset is None or any(is_quantized(q) for q in (preset.base, *types) if q is not None):
        return options
    return replace(options, allow_requantize=True)


class Export:
    """`plan` is for the report: it names the types whose grids the weights lie on."""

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

    def _stored_form(self, index: int, exported: Exported) -> Decision:
        tensor, made_from = exported.tensor, [self._decisions[n] for n in exported.sources]
        types = {decision.qtype for decision in made_from} or {tensor.qtype}
        qtype = types.pop()
        if types or is_quantized(qtype):
            qtype = QType.F32
        is_unplanned = not any(decision.selected for decision in made_from)
        if self._float_type and is_unplanned and qtype in FLOATS:
            qtype = self._float_type
        return Decision(index, tensor.info(), qtype, "copied")

    def _reported(self, stored: Decision, exported: Exported) -> Decision:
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

    def run(
        self, files: Sequence[OutputFile], threads: int | None, progress: Progress | None
    ) -> list[Outcome]:
        first = sum(decision.tensor.size for decision in self._rounded)
        total = first + sum(decision.tensor.size for decision in self._stored)

        def after(earlier: int) -> Progress:
            return lambda done, _: progress and progress(earlier + done, total)

        with closing(ScratchFile(FileLayout(self.plan.layouts[0].path))) as scratch:
            model, errors = self._round(scratch, threads, after(0))
            with collecting():  # its remarks were made in planning
                tensors = [exported.tensor for exported in exported_tensors(model)]
            model = replace(model, tensors=tensors, bare=True)
            stored = [
                replace(d, tensor=t.info()) for d, t in zip(self._stored, tensors, strict=True)
            ]
            plan = replace(self.plan, decisions=stored, layouts=self.plan.layouts[:1])
            inputs = self._inputs._replace(model=model, importances=Importances(model, None))
            [outcomes] = run_plans([plan], inputs, files, threads, after(first))
        return self._with_rounding_errors(outcomes, errors)

    def _round(
        self, scratch: ScratchFile, threads: int | None, progress: Progress
    ) -> tuple[LazyModel, dict[int, Outcome]]:
        """The model after rounding, and the outcomes of the tensors that were rounded."""
        model, layout = self._inputs.model, scratch.layout
        decisions = [replace(decision, index=n) for n, decision in enumerate(self._rounded)]
        for decision in decisions:
            layout.add_tensor(decision)
        indices = [decision.index for decision in self._rounded]
        part = replace(model, tensors=[model.tensors[index] for index in indices])
        plan = replace(self.plan, decisions=decisions, layouts=[layout])
        [outcomes] = run_plans(
            [plan], self._inputs._replace(model=part), [scratch], threads, progress
        )
        tensors = list(model.tensors)
        for index, decision in zip(indices, decisions, strict=True):
            read = partial(_read_blocks, scratch, layout.offsets[decision.index], decision.qtype)
            tensors[index] = as_float32(replace(tensors[index], qtype=decision.qtype, read=read))
        return replace(model, tensors=tensors), dict(zip(indices, outcomes, strict=True))

    def _with_rounding_errors(
        self, outcomes: list[Outcome], errors: dict[int, Outcome]
    ) -> list[Outcome]:
        """Where a tensor became several, each gets an equal share of its error."""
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


def _read_blocks(scratch: ScratchFile, offset: int, qtype: QType, piece: Piece) -> Bytes:
    return scratch.read(offset + nbytes(qtype, piece.start), nbytes(qtype, piece.size))
