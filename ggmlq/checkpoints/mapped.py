"""A checkpoint's tensors under a runtime's names, with the adapters merged in.

A checkpoint as a runtime's model, by its family's table or a user's mapping.
"""

from collections import Counter
from dataclasses import replace

from ..adapters.adapter import Adapter
from ..adapters.experts import merge_with_experts
from ..adapters.merging import BaseLayout
from ..errors import GgmlqError, option, printable
from ..files.hub import HUB
from ..files.legacy import first_section
from ..model.metadata import Kind, Value
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Tensors
from ..qtype import QType
from ..settings import Settings
from .backwards import CheckpointOrigin
from .bare import for_reading_only
from .description import described, generation_settings
from .family import Checkpoint, Extras, Family
from .leftovers import under_any_prefix, unmerged_lora, without_value_head
from .mapper import Mapper
from .mapping import TensorMapping, checked_name, mapping_of
from .opened_source import OpenedSource
from .parts.multimodal import is_multimodal, marked_text_only, text_config, text_names
from .parts.rope import rope_settings
from .parts.sentence_transformers import (
    POOLING_KEY,
    embedding_keys,
    with_sentence_modules,
    without_need_of_output,
)
from .tokenizers.tokenizer import TOKENIZER_FILES, Tokenizer
from .tokenizers.vocabulary import TokenizerQuirks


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


_FILE_TYPES = {QType.F32: 0, QType.F16: 1, QType.BF16: 32}


def mapped_model(
    source: OpenedSource,
    original: Checkpoint,
    family: Family,
    name: str | None = None,
    own_mapping: TensorMapping | None = None,
) -> LazyModel:
    """All that needs no weights is checked first, since they may have to be downloaded."""
    if own_mapping:
        source.refuse(["arch"], f"gets its architecture from {printable(own_mapping.origin)}")
    folder, adapters, quirks = original.folder, source.adapters(), family.tokenizer
    built_in = own_mapping is None  # a user's mapping sees the checkpoint as it is
    try:
        config = text_config(original.config) if built_in else original.config
        family = family.for_checkpoint(Checkpoint(folder, config)) if built_in else Family()
        mapping = own_mapping or _table_of(family)
        config = mapping.configured(family.configure(Checkpoint(folder, config)))
        mapping.check(config)
        mapping.values(config)
        rope = rope_settings(config) if mapping.rope else Extras({}, [])
        extras = family.extras(config)
    except GgmlqError as refusal:
        return for_reading_only(source, refusal, original, name)
    embedding, gguf_refusal = {}, None
    try:
        family.check_runnable(Checkpoint(folder, config))
        embedding = {} if family.loader else embedding_keys(Checkpoint(folder, config))
    except GgmlqError as refusal:
        gguf_refusal = source.deferred(refusal) if source.path.startswith(HUB) else refusal
    header, tokenizer, flaw = b"", None, None
    if family.loader:
        title = family.loader.title
        source.refuse(["pre_tokenizer"], f"is a {title} model, whose file names none")
    try:
        if family.loader:
            header = family.legacy_header(Checkpoint(folder, config))
        else:
            tokenizer = _tokenizer(source, Checkpoint(folder, config), quirks, mapping, adapters)
    except GgmlqError as refusal:
        flaw = source.deferred(refusal)

    def place(stored: list[LazyTensor]) -> tuple[list[LazyTensor], CheckpointOrigin]:
        prepared, own, renamed, fitted = stored, config, adapters, mapping
        if built_in:
            prepared, own = text_model(source.path, stored, original.config, config, family)
            prepared = family.prepare(prepared, Checkpoint(folder, own))
            fitted = _table_of(family.for_tensors(prepared, own))
            if POOLING_KEY in embedding or (gguf_refusal and folder.find("modules.json")):
                own = without_need_of_output(own, prepared)
            renamed = [adapter_for_family(adapter, family) for adapter in adapters]
        tensors, own = mapped_tensors(source.path, prepared, family, fitted, own, renamed)
        return tensors, CheckpointOrigin(original.config, own, fitted, built_in, stored, prepared)

    stored = source.stored(original, name)[1]
    if built_in:
        stored = without_value_head(stored)
    try:
        tensors, origin = under_any_prefix(place, stored)
    except GgmlqError as refusal:
        cause = unmerged_lora(source.path, stored) or refusal
        return for_reading_only(source, cause, original, name)
    config = origin.config
    family = family.for_tensors(origin.prepared, config)
    values = embedding | rope.values | mapping.values(config) | extras.values
    if family.loader:
        model = LazyModel(
            source.path, family.loader.dialect.name, tensors, source.files, values,
            Container.LEGACY, [first_section(values.values(), header)], refusal=flaw,
        )  # fmt: skip
    else:
        metadata = _gguf_metadata(mapping, values, tensors, tokenizer)
        tensors += rope.tensors + extras.tensors
        model = LazyModel(source.path, "checkpoint", tensors, source.files, metadata, refusal=flaw)
    model = replace(model, origin=origin, gguf_refusal=gguf_refusal)
    model = marked_text_only(model, original.config) if built_in else model
    model = described(family.finish(model, Checkpoint(folder, config)), original, adapters)
    try:
        family.check(model)
        model = with_sentence_modules(model, folder)
    except GgmlqError as refusal:
        return replace(model, refusal=source.deferred(refusal))
    return model


def _table_of(family: Family) -> TensorMapping:
    mapping = mapping_of(family)
    assert mapping is not None
    return mapping


def _tokenizer(
    source: OpenedSource,
    checkpoint: Checkpoint,
    quirks: TokenizerQuirks,
    mapping: TensorMapping,
    adapters: list[Adapter],
) -> Tokenizer | None:
    if not mapping.vocabulary:
        source.refuse(["pre_tokenizer"], "gets no vocabulary from its mapping")
        return None
    folder = checkpoint.folder
    for adapter in adapters:  # one that was trained with new tokens is saved with them
        if any(map(adapter.folder.find, TOKENIZER_FILES)):
            folder = adapter.folder
    override = source.options.pre_tokenizer
    if override is not None:
        checked_name(override, option("pre_tokenizer"))
    generation = generation_settings(checkpoint.folder)
    return Tokenizer(folder, checkpoint.config, generation, quirks, override)


def _gguf_metadata(
    mapping: TensorMapping,
    values: dict[str, Value],
    tensors: list[LazyTensor],
    tokenizer: Tokenizer | None,
) -> dict[str, Value]:
    metadata = {"general.architecture": Value.of(Kind.STRING, mapping.architecture)}
    if types := Counter(tensor.qtype for tensor in tensors if len(tensor.shape) > 1):
        [(commonest, _)] = types.most_common(1)
        metadata["general.file_type"] = Value.of(Kind.U32, _FILE_TYPES.get(commonest, 0))
    metadata |= {mapping.full_key(key): value for key, value in values.items()}
    if tokenizer:
        rows = (t.shape[0] for t in tensors if t.name == "token_embd.weight" and t.shape)
        for key, value in tokenizer.metadata(next(rows, None)).items():
            metadata.setdefault(key, value)  # a mapping's own tokenizer keys win
    return metadata
