"""Merging adapters into a GGUF file, by running its family's mapping backwards and forwards."""

from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.backwards import placement_of
from ..checkpoints.mapper import Mapper
from ..checkpoints.mapping import TensorMapping, mapping_of
from ..checkpoints.registry import family_of
from ..errors import BadValueError, option, printable, quoted
from ..model.model import Container, LazyModel
from ..model.tensor import Tensors
from ..model.views import added
from ..qtype import QType
from ..settings import Settings
from .adapter import Adapter
from .experts import merge_with_experts
from .merging import BaseLayout


def config_in_metadata(model: LazyModel, mapping: TensorMapping, tied: bool) -> Settings:
    values = {"tie_word_embeddings": tied}
    for key, (_, formula) in mapping.metadata.items():
        if isinstance(formula, str) and formula.isidentifier():
            values[formula] = model.setting(mapping.full_key(key))
    return Settings(values, model.path, mapping.defaults)


def merged_into_gguf(model: LazyModel, adapters: Sequence[Adapter]) -> LazyModel:
    family = family_of(model)
    mapping = mapping_of(family) if model.container is Container.GGUF else None
    if mapping is None:
        raise BadValueError(
            f"{option('lora')} cannot tell which tensors of {printable(model.path)} an adapter "
            f"means: its architecture is {quoted(model.architecture or model.format)}. Start from "
            "the checkpoint that the adapter was trained on."
        )
    stored = {tensor.name: tensor for tensor in model.tensors}
    has_output = placement_of("output.weight", mapping) is not None  # an encoder has none
    tied = has_output and "output.weight" not in stored and "token_embd.weight" in stored
    if tied:
        stored["output.weight"] = replace(stored["token_embd.weight"], name="output.weight")
    mapper = Mapper(mapping, config_in_metadata(model, mapping, tied), model.path)
    placements = {name: found for name in stored if (found := placement_of(name, mapping))}
    sources: Tensors = {}
    for name, placement in placements.items():
        for source, part in mapper.unbuild(placement, stored[name]).items():
            # Targets that share a source each give their own rows, and zeros for the others.
            sources[source] = added(sources[source], part) if source in sources else part

    layout = BaseLayout(
        mapping.optional_prefix,
        mapper.ties(),
        mapper.stored_transposed,
        experts_alternate=family.experts_alternate,
    )
    changed: Tensors = {}
    for adapter in adapters:
        changed |= merge_with_experts(sources | changed, adapter, layout)
    sources |= changed

    for name, placement in placements.items():
        if not changed.keys().isdisjoint(placement.sources):
            base = stored[name]
            merged = replace(mapper.build(placement, sources), name=name, shard=base.shard)
            if family.tag(base).native:  # it was trained on that grid, and so has no error yet
                stored[name] = replace(merged, least_type=QType.Q8_0)
            else:
                stored[name] = replace(merged, decoded_from=base.qtype)
    if tied:
        output = placements["output.weight"]
        untouched = changed.keys().isdisjoint([*output.sources, *layout.ties.values()])
        if untouched or mapper.is_shared(output, sources):
            del stored["output.weight"]
    return replace(model, tensors=list(stored.values()))
