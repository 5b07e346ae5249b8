"""Merging adapters into a GGUF file, by running its family's mapping backwards and forwards."""

from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.backwards import backward_mapper, mapping_behind, placement_of, unmapped
from ..checkpoints.registry import family_of
from ..errors import BadValueError, option, printable, quoted
from ..model.model import Container, LazyModel
from ..model.tensor import Tensors
from ..qtype import QType
from ..runtimes.architectures import architecture_of
from .adapter import Adapter
from .experts import merge_with_experts
from .merging import BaseLayout


def merged_into_gguf(model: LazyModel, adapters: Sequence[Adapter]) -> LazyModel:
    family = family_of(model)
    mapping = mapping_behind(model) if model.container is Container.GGUF else None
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
    mapper = backward_mapper(model, mapping, tied=tied)
    recovered = unmapped(list(stored.values()), mapper)
    sources = {name: replace(part.tensor, former_name=None) for name, part in recovered.items()}
    placements = {name: found for name in stored if (found := placement_of(name, mapping))}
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
            if architecture_of(model).tag(base).native:  # trained on that grid, it has no error yet
                stored[name] = replace(merged, least_type=QType.Q8_0)
            else:
                stored[name] = replace(merged, decoded_from=base.qtype)
    if tied:
        output = placements["output.weight"]
        untouched = changed.keys().isdisjoint([*output.sources, *layout.ties.values()])
        if untouched or mapper.is_shared(output, sources):
            del stored["output.weight"]
    return replace(model, tensors=list(stored.values()))
