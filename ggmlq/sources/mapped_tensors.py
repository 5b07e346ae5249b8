"""A checkpoint's tensors under a runtime's names, with the adapters merged in."""

from dataclasses import replace

from ..families.family import Family
from ..families.mapper import Mapper
from ..families.mapping import TensorMapping
from ..families.multimodal import is_multimodal, text_names
from ..model.tensor import LazyTensor, Tensors
from ..parsing.settings import Settings
from ..transforms.adapter import Adapter
from ..transforms.lora import BaseLayout
from ..transforms.lora_experts import merge_with_experts


def text_model(
    path: str, stored: list[LazyTensor], whole: Settings, config: Settings, family: Family
) -> tuple[list[LazyTensor], Settings]:
    names = text_names((tensor.name for tensor in stored), path)
    tensors = [replace(t, name=family.rename(names[t.name])) for t in stored if t.name in names]
    if is_multimodal(whole) and whole.get("tie_word_embeddings") is None:
        # The default has varied with the wrapper and with transformers' version.
        has_output = any(tensor.name == "lm_head.weight" for tensor in tensors)
        config = config.changed(tie_word_embeddings=not has_output)
    return tensors, config


def mapped_tensors(
    path: str,
    stored: list[LazyTensor],
    family: Family,
    mapping: TensorMapping,
    config: Settings,
    adapters: list[Adapter],
) -> tuple[list[LazyTensor], Settings]:
    """The config comes back with the vocabulary's size after the adapters."""
    mapper = Mapper(mapping, config, path)
    tensors = mapper.by_full_name(stored)
    layout = BaseLayout(
        mapping.optional_prefix,
        mapper.ties(),
        mapper.stored_transposed,
        resizable=True,
        experts_alternate=family.experts_alternate,
    )
    for adapter in adapters:
        changed = merge_with_experts(tensors, adapter, layout)
        if size := _new_vocabulary_size(tensors, changed, mapping, adapter):
            config = mapping.configured(config, vocab_size=size)
        tensors |= changed
    return Mapper(mapping, config, path).place(tensors), config


def adapter_for_family(adapter: Adapter, family: Family) -> Adapter:
    names = text_names(adapter.modules, adapter.path)
    return adapter.renamed({old: family.rename(new) for old, new in names.items()})


def _new_vocabulary_size(
    tensors: Tensors, changed: Tensors, mapping: TensorMapping, adapter: Adapter
) -> int | None:
    """Only the embedding and the output may change size, and only together."""
    resized = {name for name, tensor in changed.items() if tensor.shape != tensors[name].shape}
    if not resized:
        return None
    pairs = ({rule.sources[0], rule.tied_to} for rule in mapping.rules if rule.tied_to)
    sizes = {changed[name].shape[0] for name in resized}
    if resized not in pairs or len(sizes) > 1:
        first = changed[min(resized)]
        raise adapter.error(
            first,
            f"is saved with shape {first.shape}, and the model's is {tensors[first.name].shape}. "
            "An adapter for a larger vocabulary must save both the embedding and the output.",
        )
    return sizes.pop()
