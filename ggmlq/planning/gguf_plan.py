"""Planning a GGUF file from a preset or a size, and rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..containers import gguf_writer
from ..containers.layout import FileLayout, Typed
from ..errors import BadValueError, printable
from ..model.model import LazyModel, LazyTensor
from ..qtype import QType, is_quantized
from ..transforms.layers import keep_layers
from .importance import Importances
from .metadata import output_metadata, parse_overrides
from .options import Options
from .plan import Decision, Plan, check_requantizing, listed
from .presets.mixtures import Mixture, is_tied, layer_count
from .presets.table import PRESETS, Preset, as_preset
from .recipes.recipe import Recipe
from .recipes.rules import first_match, ordered_rules, unselected_tensors
from .roles import fitting_type, output_order, why_not_converted
from .size.fitting import fit_to_size, parse_size, preset_like


def plan_gguf(
    source: LazyModel,
    path: str,
    base: str,
    recipe: Recipe,
    layers: Sequence[int] | None,
    options: Options,
) -> Plan:
    warnings = list(source.warnings)
    size = parse_size(base)
    preset = PRESETS["COPY"] if size else as_preset(base)
    overrides = parse_overrides(options.override_kv)
    model = source if layers is None else keep_layers(source, layers)
    if not (options.keep_split or model.bare):
        model = replace(model, tensors=sorted(model.tensors, key=output_order))
    if size and options.pure:
        raise BadValueError("--pure needs a preset, and a size target chooses a mixture of types.")
    if options.leave_output_tensor and is_tied(model):
        warnings.append("--leave-output-tensor does nothing: the model has no output.weight.")
    if not (size or recipe.rules):
        options = _without_idle_flags(options, preset, is_tied(model), warnings)

    importances = Importances(model, options, warnings)
    mixture = None
    if preset.base is not None and is_quantized(preset.base) and not (options.pure or model.bare):
        seen = replace(model, metadata=source.metadata | overrides)
        count = layer_count(replace(seen, tensors=source.tensors))
        mixture = Mixture(preset, preset.base, seen, count, importances.imatrix is not None)
    decisions, unruled = _decide(model, preset, mixture, recipe, options)

    def lay_out(named: Preset) -> list[FileLayout]:
        typed = [decision.typed for decision in decisions]
        last_key = None if layers is None else f"{model.architecture}.block_count"
        types = [qtype for _, qtype in typed]
        metadata = output_metadata(
            model.metadata, named, types, overrides, importances.imatrix, last_key
        )
        shards = _shards(replace(model, metadata=metadata), path, typed, options)
        if shards is None:
            return [gguf_writer.lay_out_file(path, metadata, typed)]
        return gguf_writer.lay_out_shards(path, metadata, shards)

    if size:
        check_requantizing(model, [replace(d, qtype=QType.F32) for d in unruled], options)
        fit_to_size(
            size,
            model,
            unruled,
            importances,
            options,
            lambda: sum(f.size for f in lay_out(PRESETS["F16"])),
        )
        preset = preset_like(decisions)
    check_requantizing(model, decisions, options)
    importances.assign(decisions, preset.name)
    problems = _fallback_problems(decisions) + _include_problems(model, decisions)
    problems += gguf_writer.loader_problems([d.typed for d in decisions])
    if problems and options.strict:
        raise BadValueError(f"{printable(model.path)}: {problems[0]} --strict refuses that.")
    return Plan(model, preset.name, decisions, lay_out(preset), warnings + problems)


def _without_idle_flags(
    options: Options, preset: Preset, tied: bool, warnings: list[str]
) -> Options:
    """Where llama-quantize ignores a flag without a word, ignore it too, but say so."""
    if not options.pure and preset.base is not None and is_quantized(preset.base):
        return options
    idle: dict[str, Any] = {"tensor_type": []}
    if tied or preset.base is None:
        idle["output_tensor_type"] = None
    if preset.base is None:
        idle["token_embedding_type"] = None
    cause = "--pure" if options.pure else f"the target {preset.name}"
    warnings += [
        f"--{name.replace('_', '-')} is ignored with {cause}, as in llama-quantize; "
        "a recipe's rules always apply."
        for name, unset in idle.items()
        if getattr(options, name) != unset
    ]
    return replace(options, **idle)


def _decide(
    model: LazyModel, preset: Preset, mixture: Mixture | None, recipe: Recipe, options: Options
) -> tuple[list[Decision], list[Decision]]:
    """All the decisions, and those among them that no rule made."""
    rules = ordered_rules(recipe, options, tied=is_tied(model))
    unselected = unselected_tensors(
        model, lambda tensor: why_not_converted(tensor, model.bare), recipe, options, rules
    )
    decisions, unruled = [], []
    for tensor in model.tensors:
        if tensor in unselected:
            decisions.append(Decision(tensor, tensor.qtype, unselected[tensor], selected=False))
        elif rule := first_match(rules, tensor):
            decisions.append(_fitted(model, tensor, rule.qtype, rule.origin))
        else:
            plain = preset.base, "copied" if preset.base is None else "base type"
            decisions.append(
                _fitted(model, tensor, *(mixture.choose(tensor) if mixture else plain))
            )
            unruled.append(decisions[-1])
    return decisions, unruled


def _fitted(model: LazyModel, tensor: LazyTensor, wanted: QType | None, reason: str) -> Decision:
    if wanted is None:
        return Decision(tensor, tensor.qtype, reason)
    qtype = fitting_type(tensor, wanted)
    if qtype is wanted:
        return Decision(tensor, qtype, reason)
    qtype = tensor.qtype if model.bare and not is_quantized(qtype) else qtype
    reason = f"fallback: rows of {tensor.columns} do not fit {wanted.name} ({reason})"
    return Decision(tensor, qtype, reason, fallback_from=wanted)


def _fallback_problems(decisions: list[Decision]) -> list[str]:
    groups: dict[tuple[QType, QType], list[LazyTensor]] = {}
    for decision in decisions:
        if decision.fallback_from is not None:
            groups.setdefault((decision.fallback_from, decision.qtype), []).append(decision.tensor)
    return [
        f"Fallback from {wanted.name} to {qtype.name}, for rows that are not a multiple of "
        f"{wanted.block_size}: {listed(tensors, 2)}."
        for (wanted, qtype), tensors in groups.items()
    ]


def _include_problems(model: LazyModel, decisions: list[Decision]) -> list[str]:
    forced = [d.tensor for d in decisions if d.converts and why_not_converted(d.tensor, model.bare)]
    if model.bare or not forced:
        return []
    return [f"llama.cpp may not run this file: it expects {listed(forced)} unconverted."]


def _shards(
    model: LazyModel, path: str, typed: list[Typed], options: Options
) -> list[list[Typed]] | None:
    if options.keep_split and options.split_max_size is not None:
        raise BadValueError("Give --keep-split or --split-max-size, not both.")
    if options.split_max_size is not None:
        return gguf_writer.split_by_size(path, model.metadata, typed, options.split_max_size)
    if not options.keep_split:
        return None
    shards: list[list[Typed]] = [[] for _ in range(model.shards)]
    for tensor, qtype in typed:
        shards[tensor.shard].append((tensor, qtype))
    return shards
