"""Planning a GGUF file from a preset or a size, and rules."""

from dataclasses import replace

from ..errors import BadValueError, option, printable
from ..files import gguf
from ..files.destinations import check_space, try_folder
from ..files.output_file import FileLayout
from ..model.metadata import Value
from ..model.model import LazyModel
from ..model.tensor import listed
from ..qtype import QType, is_quantized
from ..quantizing.targets import target_text
from ..remarks import note, warn_unless_strict
from ..runtimes.architectures import architecture_of
from .fallbacks import fitting_type, object_to_fallbacks
from .image_loaders import IMAGE_LOADER_LIMITS, give_float_types, is_image_model, refuse_unloadable
from .metadata import output_metadata, parse_overrides
from .mixtures import Mixture, output_order
from .options import Options
from .plan import Decision, Inputs, Plan
from .presets import PRESETS, Preset, as_preset, parse_size
from .recipes import Recipe
from .refusals import check_objections, check_requantizing, is_for_llama_cpp
from .rules import first_match, ordered_rules, unselected_tensors
from .weighting import Weighting


def plan_gguf(inputs: Inputs, path: str, base: str, recipe: Recipe, options: Options) -> Plan:
    model, size = inputs.model, parse_size(base)
    if model.gguf_refusal and not options.for_safetensors:
        raise model.gguf_refusal
    preset = PRESETS["COPY"] if size else as_preset(base)
    if size and options.pure:
        raise BadValueError(
            f"{option('pure', True)} needs a preset, and a size target chooses a mixture of types."
        )
    if options.keep_split and options.split_max_size is not None:
        raise BadValueError(
            f"Give {option('keep_split', True)} or {option('split_max_size')}, not both."
        )
    overrides = parse_overrides(options.override_kv, model.metadata)
    weighting = Weighting(inputs, options)
    edits = options.metadata.resolved(model.metadata)
    options.metadata.warn_of_slips(model.metadata)

    mixture = _mixture(inputs, preset, overrides, options)
    decisions, unruled = _decide(model, preset, mixture, recipe, options)
    _spare_prediction_heads(unruled, weighting, preset)
    for_image_loaders = is_image_model(model)
    if for_image_loaders and (size or preset.base is not None):
        give_float_types(decisions, preset.base)
    if not options.for_safetensors:
        _check_names_and_ranks(model, decisions)

    def lay_out(named: Preset) -> list[FileLayout]:
        types = [decision.qtype for decision in decisions]
        metadata = output_metadata(inputs, named, types, overrides, edits)
        return _lay_out(path, metadata, decisions, model.shards, options)

    def total_size() -> int:
        return sum(layout.size for layout in lay_out(PRESETS["F16"]))

    object_to_fallbacks(decisions, None if size or options.pure else total_size)
    if size:
        from .size_fit import SizeFit, preset_like  # late, so that presets start quickly

        check_requantizing(model, [replace(d, qtype=QType.F32) for d in unruled], options)
        fit = SizeFit(size, model, unruled, weighting, total_size)
        expected = fit.check_from_headers()
        check_objections(model, options)
        if not options.dry_run:
            try_folder(path)
            check_space([FileLayout(path, expected)])
        fit.choose_types()
        preset = preset_like(decisions)
    check_requantizing(model, decisions, options)
    weighting.assign(decisions, preset.name)
    if not options.for_safetensors:
        _refuse_forced(model, decisions)
        if for_image_loaders:
            refuse_unloadable(model, decisions)
    check_objections(model, options)
    return Plan(inputs.spec, options.effort, preset.name, decisions, lay_out(preset))


def _mixture(
    inputs: Inputs, preset: Preset, overrides: dict[str, Value], options: Options
) -> Mixture | None:
    if preset.base is None or not is_quantized(preset.base) or options.pure:
        return None
    if not architecture_of(inputs.model).for_llama_cpp:
        return None
    # As in llama-quantize, it sees the overrides, and the layer count from before any pruning.
    metadata = inputs.source.metadata | overrides
    layers = replace(inputs.source, metadata=metadata).layer_count
    has_imatrix = inputs.importances.imatrix is not None
    return Mixture(
        preset, preset.base, replace(inputs.model, metadata=metadata), layers, has_imatrix
    )


def _decide(
    model: LazyModel, preset: Preset, mixture: Mixture | None, recipe: Recipe, options: Options
) -> tuple[list[Decision], list[Decision]]:
    """All the decisions in the output's order, and those among them that no rule made."""
    rules = ordered_rules(recipe, options, tied=model.tied)
    unselected = unselected_tensors(model, recipe, options, rules)
    for_llama_cpp, tensors = architecture_of(model).for_llama_cpp, list(enumerate(model.tensors))
    if for_llama_cpp and not options.keep_split:
        tensors.sort(key=lambda item: output_order(item[1]))
    decisions, unruled, native = [], [], []
    is_size = parse_size(target_text(recipe.base)) is not None
    quantizes = is_size or (preset.base is not None and is_quantized(preset.base))
    for index, tensor in tensors:
        decision = Decision(index, tensor.info(), tensor.qtype, "copied")
        decisions.append(decision)
        if tensor in unselected:
            decision.reason, decision.selected = unselected[tensor], False
        elif rule := first_match(rules, tensor):
            _give_type(decision, rule.qtype, rule.origin, for_llama_cpp)
        elif tensor.least_type and quantizes:
            _give_type(decision, tensor.least_type, "keeps the adapter's change", for_llama_cpp)
        elif tensor.tags.native and not options.allow_requantize:
            decision.reason = f"trained as {tensor.qtype.name}"
            native.append(tensor)
        else:
            unruled.append(decision)
            if mixture:
                _give_type(decision, *mixture.choose(tensor), for_llama_cpp)
            elif preset.base is not None:
                _give_type(decision, preset.base, "base type", for_llama_cpp)
    if native:
        note(
            f"{len(native)} tensors, such as {printable(native[0].name)}, were trained as "
            f"{native[0].qtype.name} and are copied without loss. To convert them too, pass "
            f"{option('allow_requantize', True)}."
        )
    return decisions, unruled


def _give_type(decision: Decision, wanted: QType | None, reason: str, for_llama_cpp: bool) -> None:
    decision.reason, tensor = reason, decision.tensor
    if wanted is None:
        return
    qtype = fitting_type(tensor, wanted)
    if qtype is not wanted:
        decision.reason = f"fallback: rows of {tensor.columns} do not fit {wanted.name}"
        decision.fallback_from = wanted
    if qtype is wanted or is_quantized(qtype) or for_llama_cpp:
        decision.qtype = qtype


def _spare_prediction_heads(unruled: list[Decision], weighting: Weighting, preset: Preset) -> None:
    """No imatrix can cover them, since calibration does not draft tokens."""
    for decision in unruled:
        in_head = decision.tensor.tags.block in weighting.prediction_heads
        if in_head and weighting.is_lacking(decision.tensor, decision.qtype, preset.name):
            decision.qtype, decision.reason = QType.Q4_K, "a prediction head is never calibrated"


def _check_names_and_ranks(model: LazyModel, decisions: list[Decision]) -> None:
    limits = IMAGE_LOADER_LIMITS if is_image_model(model) else gguf.LLAMA_CPP_LIMITS
    for problem in gguf.loader_problems(decisions, limits):
        if is_image_model(model) or is_for_llama_cpp(model):
            raise BadValueError(
                f"{printable(model.path)}: {problem} Rename, reshape or remove those in the source."
            )
        warn_unless_strict(problem)


def _refuse_forced(model: LazyModel, decisions: list[Decision]) -> None:
    """F32 is the one type that llama.cpp takes for any tensor."""
    forced = [
        d.tensor
        for d in decisions
        if d.converts and d.tensor.tags.kept and d.qtype is not QType.F32
    ]
    if forced and is_for_llama_cpp(model):
        raise BadValueError(
            f"{printable(model.path)}: llama.cpp needs {listed(forced)} unconverted. Narrow or "
            f"leave out {option('include')}."
        )


def _lay_out(
    path: str, metadata: dict[str, Value], decisions: list[Decision], count: int, options: Options
) -> list[FileLayout]:
    if options.split_max_size is not None:
        shards = gguf.split_by_size(path, metadata, decisions, options.split_max_size)
    elif options.keep_split:
        shards = [[] for _ in range(count)]
        for decision in decisions:
            shards[decision.tensor.shard].append(decision)
    else:
        return [gguf.lay_out_file(path, metadata, decisions)]
    return gguf.lay_out_shards(path, metadata, shards)
