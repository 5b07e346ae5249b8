"""A checkpoint as a runtime's model, by its family's table or a user's mapping."""

from collections import Counter
from dataclasses import replace

from ..containers.legacy import first_section
from ..errors import GgmlqError, option, printable
from ..families.family import Checkpoint, Extras, Family
from ..families.mapping import TensorMapping, checked_name
from ..families.multimodal import marked_text_only, text_config
from ..families.rope import rope_settings
from ..families.sentence_transformers import POOLING_KEY, embedding_keys, without_need_of_output
from ..model.metadata import Kind, Value
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..tokenizers.reading import TOKENIZER_FILES
from ..tokenizers.tokenizer import Tokenizer
from ..transforms.adapter import Adapter
from ..transforms.export.origin import CheckpointOrigin
from .bare import for_reading_only
from .description import described
from .hub_address import HUB
from .leftovers import under_any_prefix, unmerged_lora, without_value_head
from .mapped_tensors import adapter_for_family, mapped_tensors, text_model
from .opened_source import OpenedSource
from .sampling import generation_settings
from .sentence_modules import with_sentence_modules

_FILE_TYPES = {QType.F32: 0, QType.F16: 1, QType.BF16: 32}


def mapped_model(
    source: OpenedSource,
    original: Checkpoint,
    family: Family,
    mapping: TensorMapping,
    name: str | None = None,
) -> LazyModel:
    """All that needs no weights is checked first, since they may have to be downloaded."""
    source.refuse(["arch"], f"gets its architecture from {printable(mapping.origin)}")
    folder, adapters = original.folder, source.adapters()
    built_in = family.table is not None  # a user's mapping sees the checkpoint as it is
    try:
        config = text_config(original.config) if built_in else original.config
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
            header = family.loader.header(Checkpoint(folder, config))
        else:
            tokenizer = _tokenizer(source, Checkpoint(folder, config), family, mapping, adapters)
    except GgmlqError as refusal:
        flaw = source.deferred(refusal)

    def place(stored: list[LazyTensor]) -> tuple[list[LazyTensor], CheckpointOrigin]:
        prepared, own, renamed = stored, config, adapters
        if built_in:
            prepared, own = text_model(source.path, stored, original.config, config, family)
            prepared = family.prepare(prepared, Checkpoint(folder, own))
            own = mapping.configured(family.reconfigure(own, prepared))
            if POOLING_KEY in embedding or (gguf_refusal and folder.find("modules.json")):
                own = without_need_of_output(own, prepared)
            renamed = [adapter_for_family(adapter, family) for adapter in adapters]
        tensors, own = mapped_tensors(source.path, prepared, family, mapping, own, renamed)
        return tensors, CheckpointOrigin(original.config, own, mapping, built_in, stored, prepared)

    stored = source.stored(original, name)[1]
    if built_in:
        stored = without_value_head(stored)
    try:
        tensors, origin = under_any_prefix(place, stored)
    except GgmlqError as refusal:
        cause = unmerged_lora(source.path, stored) or refusal
        return for_reading_only(source, cause, original, name)
    config = origin.config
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


def _tokenizer(
    source: OpenedSource,
    checkpoint: Checkpoint,
    family: Family,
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
    return Tokenizer(folder, checkpoint.config, generation, family.tokenizer, override)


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
