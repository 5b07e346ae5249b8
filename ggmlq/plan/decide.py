"""Choosing each tensor's type from a recipe, the options and what the runtime takes."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ..errors import BadValueError, option, printable, quoted, suggestion
from ..files.output_file import FileLayout
from ..model.tensor import LazyTensor, TensorInfo
from ..qtype import QType, is_quantized, spelling_key
from ..remarks import collecting, current_remarks, note
from ..runtimes.memory import Memory
from ..runtimes.runtime import Contents, Runtime, output_order
from .borrowed import BorrowedTypes
from .exact import OwnCodes, exact_type, note_exactness, second_rounding
from .metadata import OutputMetadata
from .mixtures import Mixture, fitting_type, warn_of_fallbacks
from .options import Options
from .plan import Decision, Inputs, Plan
from .presets import PRESETS, Preset, SizeTarget, as_preset
from .recipes import Recipe
from .rules import first_match, ordered_rules, unselected_tensors
from .size_fit import SizeFit, preset_like
from .weighting import Weighting

# The types that the legacy loaders' own quantizers write, and so that all their back ends run.
_MOST_ACCURATE_FIRST = "F16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 Q3_K Q2_K"


def decide(
    inputs: Inputs, recipe: Recipe, options: Options, runtime: Runtime, projector_memory: int
) -> "Draft":
    """Choose, and refuse, all that the headers can tell. It reads no weights and writes nothing."""
    return Draft(inputs, recipe, options, runtime, projector_memory)


def refuse_if_strict(path: str, options: Options) -> None:
    objections = current_remarks().objections
    if objections and options.strict:
        raise BadValueError(
            f"{printable(path)}: {objections[0]} {option('strict', True)} refuses that."
        )


class Draft:
    """A plan that has no destination yet, and whose types may still have to be fitted to a size."""

    def __init__(
        self,
        inputs: Inputs,
        recipe: Recipe,
        options: Options,
        runtime: Runtime,
        projector_memory: int,
    ) -> None:
        self._inputs, self._recipe, self._options = inputs, recipe, options
        self._model, self._runtime, self._remarks = inputs.model, runtime, current_remarks()
        runtime.check_model()
        self._metadata = OutputMetadata(inputs, options)
        self._memory: Memory | None = None
        if options.context:
            written = replace(self._model, metadata=self._metadata.for_file(PRESETS["COPY"], []))
            self._memory = Memory(written, options.context, projector_memory)
        self._weighting = Weighting(inputs, options, runtime.types)
        self._borrowed: dict[LazyTensor, tuple[QType, str]] = {}
        if isinstance(recipe, BorrowedTypes):
            self._borrowed = recipe.types_for(self._model, inputs.source, options)
        self._size = None if runtime.weight_types else recipe.size
        self._preset = self._one_type() if runtime.weight_types else self._named_preset()
        self._decisions, unruled = self._choose_types(self._preset)
        self._fit: SizeFit | None = None

        mixes_types = not (self._size or options.pure)
        warn_of_fallbacks(self._decisions, self._total_size if mixes_types else None)
        if self._size:
            self._refuse_requantizing(decision.tensor for decision in unruled)
            memory = self._memory if self._size.bytes else None
            total = partial(self._memory_taken, memory) if memory else self._total_size
            self._fit = SizeFit(self._size, self._model, unruled, self._weighting, total, memory)
            self.nbytes = self._fit.check_from_headers()
            if memory:
                headers = self._total_size() - sum(d.nbytes for d in self._decisions)
                self.nbytes += headers - memory.beside_weights
            refuse_if_strict(self._model.path, options)
        else:
            self._settle()
            self.nbytes = self._total_size()

    @property
    def target(self) -> str:
        """The size, or the usual name of the preset or type."""
        return self._size.text if self._size else self._preset.name

    def finish(self, path: str) -> Plan:
        """Fit the types to a size target, which reads samples of the weights, and lay all out."""
        with collecting() as remarks:
            self._remarks.pass_on()
            if self._fit:
                self._fit.choose_types()
                self._preset = preset_like(self._decisions)
                self._settle()
        return Plan(
            inputs=self._inputs.spec,
            effort=self._options.effort,
            format=self._runtime.format,
            target=self.target,
            base=self._preset.name,
            decisions=self._decisions,
            layouts=self._lay_out(path, self._preset, self._decisions),
            remarks=remarks,
            memory=self._memory_taken(self._memory) if self._memory else None,
        )

    def _named_preset(self) -> Preset:
        if self._size and self._options.pure:
            raise BadValueError(
                f"{option('pure', True)} needs a preset, and a size target chooses a mixture of "
                "types."
            )
        return PRESETS["COPY"] if self._size else as_preset(self._recipe.base_text)

    def _choose_types(self, preset: Preset) -> tuple[list[Decision], list[Decision]]:
        """Return all decisions in the output's order, and those among them that no rule made."""
        model, options, runtime = self._model, self._options, self._runtime
        rules = ordered_rules(self._recipe, options, tied=model.tied)
        unselected = unselected_tensors(model, self._recipe, options, rules, runtime.is_known)
        quantizes = bool(self._size) or (preset.base is not None and is_quantized(preset.base))
        mixture, weight_type = self._mixture(preset), QType.F16 if self._size else preset.base
        tensors = list(enumerate(model.tensors))
        if runtime.uses_mixtures and not options.keep_split:
            tensors.sort(key=lambda item: output_order(item[1]))
        decisions, unruled, native = [], [], []
        keeps_codes = OwnCodes() in self._inputs.spec.edits
        for index, tensor in tensors:
            decision = Decision(index, tensor.info(), tensor.qtype, "copied")
            decisions.append(decision)
            rule = first_match(rules, tensor)
            if tensor in unselected:
                decision.qtype, decision.selected = runtime.float_type(tensor, weight_type), False
                needed = f"the loader needs {decision.qtype.name}"
                decision.reason = needed if decision.converts else unselected[tensor]
                if rule and rule.qtype is None and runtime.weight_types:
                    decision.qtype = tensor.qtype  # as asked, though the runtime may refuse it
            elif rule:
                self._give_type(decision, rule.qtype, rule.origin)
            elif tensor in self._borrowed and not tensor.least_type:
                self._give_type(decision, *self._borrowed[tensor])
                self._spare_prediction_head(decision, preset)
            elif keeps_codes and (tensor.packing or not options.pure):
                self._keep_as_packed(decision)
            elif tensor.least_type and quantizes:
                self._give_type(decision, tensor.least_type, "keeps the adapter's change")
            elif tensor.tags.native and not options.allow_requantize:
                decision.reason = f"trained as {tensor.qtype.name}"
                native.append(tensor)
            else:
                unruled.append(decision)
                if mixture:
                    self._give_type(decision, *mixture.choose(tensor))
                elif preset.base is not None:
                    self._give_type(decision, preset.base, "base type")
                self._spare_prediction_head(decision, preset)
        if native:
            note(
                f"{len(native)} tensors, such as {printable(native[0].name)}, were trained as "
                f"{native[0].qtype.name} and are copied without loss. To convert them too, pass "
                f"{option('allow_requantize', True)}."
            )
        return decisions, unruled

    def _keep_as_packed(self, decision: Decision) -> None:
        """Copy blocks, and the floats that the packing spared. The rest have no grid to keep."""
        tensor = decision.tensor
        if tensor.packing is None:
            decision.reason = "not quantized in the source"
        elif is_quantized(tensor.qtype):
            decision.reason = "exact: the source's own codes"
        else:
            qtype = QType.Q8_0 if self._options.allow_requantize else QType.F16
            self._give_type(decision, qtype, "its codes cannot be kept")

    def _mixture(self, preset: Preset) -> Mixture | None:
        if preset.base is None or not is_quantized(preset.base):
            return None
        if self._options.pure or not self._runtime.uses_mixtures:
            return None
        # As in llama-quantize, it sees the overrides, and the layer count from before any pruning.
        metadata = self._inputs.source.metadata | self._metadata.overrides
        layers = replace(self._inputs.source, metadata=metadata).layer_count
        model, imatrix = replace(self._model, metadata=metadata), self._inputs.importances.imatrix
        return Mixture(preset, preset.base, model, layers, imatrix is not None)

    def _give_type(self, decision: Decision, wanted: QType | None, reason: str) -> None:
        """Give the tensor this type, or one that its rows fit. None keeps the type that it has."""
        decision.reason, tensor = reason, decision.tensor
        if wanted is None:
            return
        qtype = fitting_type(tensor, wanted)
        if qtype is not wanted:
            if self._runtime.weight_types:
                raise self._cannot_mix(tensor, wanted)
            decision.reason = f"fallback: rows of {tensor.columns} do not fit {wanted.name}"
            decision.fallback_from = wanted
        if qtype is wanted or is_quantized(qtype) or self._runtime.uses_mixtures:
            decision.qtype = qtype

    def _spare_prediction_head(self, decision: Decision, preset: Preset) -> None:
        """No imatrix can cover a prediction head, since calibration does not draft tokens."""
        in_head = decision.tensor.tags.block in self._weighting.prediction_heads
        if in_head and self._weighting.is_lacking(decision.tensor, decision.qtype, preset.name):
            decision.qtype, decision.reason = QType.Q4_K, "a prediction head is never calibrated"

    def _settle(self) -> None:
        """Check the final types, and say how each tensor is rounded."""
        decisions, decodes = self._decisions, self._runtime.decodes
        changed = (d for d in decisions if d.converts or d.tensor.decoded_from is not None)
        # Decoding alone adds no error. It needs permission only where llama-quantize asks for it.
        self._refuse_requantizing(
            d.tensor for d in changed if is_quantized(d.qtype) or not (decodes or d.tensor.packing)
        )
        note_exactness(decisions)
        self._weighting.assign(decisions, self._preset.name)
        self._runtime.check_types(decisions, self._preset.base)
        refuse_if_strict(self._model.path, self._options)

    def _refuse_requantizing(self, changed: Iterable[TensorInfo]) -> None:
        for tensor in () if self._options.allow_requantize else changed:
            if tensor.packing:
                source, prunes = self._inputs.source, self._recipe.prune
                exact = None if prunes else exact_type(source, self._runtime)
                raise second_rounding(source.path, tensor, tensor.packing, exact)
            stored = tensor.qtype if tensor.decoded_from is None else tensor.decoded_from
            if is_quantized(stored):
                raise BadValueError(
                    f"{printable(self._model.path)} is already quantized ({tensor.label} is "
                    f"{stored.name}), and errors add up. Start from the float model, or pass "
                    f"{option('allow_requantize', True)}."
                )

    def _lay_out(self, path: str, preset: Preset, decisions: list[Decision]) -> list[FileLayout]:
        metadata = self._metadata.for_file(preset, [decision.qtype for decision in decisions])
        splitting = self._options.keep_split, self._options.split_max_size
        return self._runtime.lay_out(path, Contents(decisions, preset.base, metadata, *splitting))

    def _total_size(self) -> int:
        preset = PRESETS["F16"] if self._size else self._preset
        return sum(layout.size for layout in self._lay_out("", preset, self._decisions))

    def _memory_taken(self, memory: Memory) -> int:
        return memory.total((decision.tensor, decision.qtype) for decision in self._decisions)

    def _one_type(self) -> Preset:
        """Find the target among the types of a loader that takes one for all weights."""
        text, accepted = self._recipe.base_text, self._runtime.weight_types
        if self._recipe.size:
            return self._best_type_within(self._recipe.size)
        for qtype, number in accepted.items():
            if text == str(number) or spelling_key(text) == spelling_key(qtype.name):
                return Preset(qtype.name, number, qtype)
        near = suggestion(text, (qtype.name for qtype in accepted)) if "_" in text else ""
        raise BadValueError(
            f"{printable(self._model.path)} is a legacy {self._runtime.title} model, whose loader "
            f"takes one type for all weights, and not {quoted(text)}.{near} It takes: "
            f"{', '.join(f'{qtype.name} ({number})' for qtype, number in accepted.items())}."
        )

    def _best_type_within(self, size: SizeTarget) -> Preset:
        sizes, fitting = {}, self._types_that_fit()
        for qtype in (QType[x] for x in _MOST_ACCURATE_FIRST.split() if QType[x] in fitting):
            preset = Preset(qtype.name, self._runtime.weight_types[qtype], qtype)
            sizes[qtype] = self._lay_out("", preset, self._choose_types(preset)[0])[0].size
            if sizes[qtype] <= size.budget(self._model.size):
                note(f"{qtype.name} is the best type within {size.text}; this file takes only one.")
                return preset
        qtype, least = min(sizes.items(), key=lambda item: item[1])
        raise BadValueError(
            f"{printable(self._model.path)} cannot be made {size.text}: the smallest is "
            f"{qtype.name}, with {8 * least / max(self._model.size, 1):.3f}bpw ({least} bytes)."
        )

    def _types_that_fit(self) -> list[QType]:
        lengths = {tensor.columns for tensor in self._model.tensors if not tensor.tags.kept}
        accepted = self._runtime.weight_types
        return [qtype for qtype in accepted if all(n % qtype.block_size == 0 for n in lengths)]

    def _cannot_mix(self, tensor: TensorInfo, qtype: QType) -> BadValueError:
        return BadValueError(
            f"{printable(self._model.path)}: {tensor.label} has rows of {tensor.columns}, "
            f"{qtype.name} needs a multiple of {qtype.block_size}, and {self._runtime.title}'s "
            "loader cannot mix types. Types that fit: "
            f"{', '.join(choice.name for choice in self._types_that_fit())}."
        )
