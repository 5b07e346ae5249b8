"""Running a built-in mapping backwards, for a file that was converted earlier."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import BadValueError, printable, quoted
from ..families.architectures import MODEL_TYPE_KEY, TABLES, built_in
from ..families.mapper import Placement, Placer, Tensors
from ..families.mapping import TensorMapping, captures_of
from ..model.model import LazyModel, LazyTensor
from ..parsing.settings import Settings
from ..sources.adapters import Adapter
from .lora import BaseLayout, merge


def _mapping_of(model: LazyModel) -> TensorMapping | None:
    if model.sections:
        return built_in("whisper") if model.format == "whisper" else None
    model_type = str(model.setting(MODEL_TYPE_KEY, model.architecture))
    known = model_type in TABLES and model_type != "whisper" and not model.bare
    return built_in(model_type) if known else None


def _placement_of(name: str, mapping: TensorMapping) -> Placement | None:
    for rule in mapping.rules:
        for pattern in rule.targets:
            if captures := captures_of(pattern, name):
                return Placement(rule, captures)
    return None


def with_checkpoint_names(model: LazyModel) -> LazyModel:
    """Where no mapping is known, a tensor's own name stands in."""
    mapping = _mapping_of(model)

    def named(tensor: LazyTensor) -> LazyTensor:
        placement = mapping and _placement_of(tensor.name, mapping)
        return replace(tensor, checkpoint_names=placement.sources if placement else (tensor.name,))

    return replace(model, tensors=[t if t.checkpoint_names else named(t) for t in model.tensors])


def _config_of(model: LazyModel, mapping: TensorMapping, tied: bool) -> Settings:
    values = {"tie_word_embeddings": tied}
    for key, (_, formula) in mapping.metadata.items():
        if isinstance(formula, str) and formula.isidentifier():
            values[formula] = model.setting(mapping.full_key(key))
    return Settings(values, model.path, mapping.defaults)


def merged_into_gguf(
    model: LazyModel, adapters: Sequence[Adapter], warnings: list[str]
) -> LazyModel:
    mapping = None if model.sections else _mapping_of(model)
    if mapping is None:
        raise BadValueError(
            f"--lora cannot tell which tensors of {printable(model.path)} an adapter means: its "
            f"architecture is {quoted(model.architecture or model.format)}. Start from the "
            "checkpoint that the adapter was trained on."
        )
    stored = {tensor.name: tensor for tensor in model.tensors}
    tied = "output.weight" not in stored and "token_embd.weight" in stored
    if tied:
        stored["output.weight"] = replace(stored["token_embd.weight"], name="output.weight")
    placer = Placer(mapping, _config_of(model, mapping, tied), model.path)
    placements = {name: found for name in stored if (found := _placement_of(name, mapping))}
    sources: Tensors = {}
    for name, placement in placements.items():
        sources |= placer.unbuild(placement, stored[name])

    layout = BaseLayout(mapping.optional_prefix, placer.ties(), placer.stored_transposed)
    changed: Tensors = {}
    for adapter in adapters:
        changed |= merge(sources | changed, adapter, layout)
    sources |= changed

    for name, placement in placements.items():
        if not changed.keys().isdisjoint(placement.sources):
            merged = placer.build(placement, sources)
            stored[name] = replace(
                merged, name=name, shard=stored[name].shard, decoded_from=stored[name].qtype
            )
    if tied:
        output = placements["output.weight"]
        untouched = changed.keys().isdisjoint([*output.sources, *layout.ties.values()])
        if untouched or placer.is_shared(output, sources, warnings):
            del stored["output.weight"]
    return replace(model, tensors=list(stored.values()), warnings=[*model.warnings, *warnings])
