"""A checkpoint as a runtime's model, by its family's table or by a user's mapping."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..errors import GgmlqError, option, printable
from ..files.folder import Folder
from ..files.hub import HUB
from ..files.legacy import new_legacy_model
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.naming import TEXT_ONLY
from ..model.tensor import LazyTensor
from ..qtype import QType
from .backwards import CheckpointOrigin
from .bare import for_reading_only
from .conversion import OpenCheckpoint
from .description import described, generation_settings
from .family import Checkpoint, Extras, Family
from .leftovers import under_any_prefix, unmerged_lora, without_value_head
from .mapper import Mapper
from .mapping import TensorMapping, checked_name, mapping_of
from .multimodal import is_multimodal, text_config, text_names
from .parts.layer_kinds import with_context_in_window
from .parts.rope import rope_settings
from .parts.sentence_transformers import (
    embedding_keys,
    modules_of,
    with_sentence_modules,
    without_need_of_output,
)
from .projectors.registry import encoder_name, encoders_of
from .tokenizers.tokenizer import TOKENIZER_FILES, Tokenizer
from .tokenizers.vocabulary import TokenizerQuirks

_FILE_TYPES = {QType.F32: 0, QType.F16: 1, QType.BF16: 32}


class _Setup(NamedTuple):
    """All that follows from config.json alone."""

    original: Checkpoint
    checkpoint: Checkpoint  # with the config as the mapping sees it
    family: Family
    quirks: TokenizerQuirks
    mapping: TensorMapping
    is_built_in: bool  # a user's mapping sees the checkpoint as it is, without a family's hooks
    rope: Extras
    extras: Extras


def mapped_model(
    conversion: OpenCheckpoint,
    original: Checkpoint,
    family: Family,
    name: str | None = None,
    own_mapping: TensorMapping | None = None,
) -> LazyModel:
    """Convert the weights in the file `name`, or else the folder's.

    All that needs no weights is checked first, since they may have to be downloaded.
    """
    if own_mapping:
        conversion.refuse(["arch"], f"gets its architecture from {printable(own_mapping.origin)}")
    adapter_folders = conversion.lora.folders() if conversion.lora else []

    # The config.
    try:
        setup = _set_up(original, family, own_mapping)
    except GgmlqError as error:
        return for_reading_only(conversion, error, original, name)
    family, checkpoint, folder = setup.family, setup.checkpoint, original.folder
    embedding, gguf_refusal = {}, None
    try:
        family.check_runnable(checkpoint)
        embedding = {} if family.loader else embedding_keys(checkpoint)
    except GgmlqError as error:
        gguf_refusal = conversion.deferred(error) if conversion.path.startswith(HUB) else error

    # The vocabulary, which a legacy file has in its header.
    header, tokenizer, refusal = b"", None, None
    try:
        if family.loader:
            title = family.loader.title
            conversion.refuse(["pre_tokenizer"], f"is a {title} model, whose file names none")
            header = family.legacy_header(checkpoint)
        else:
            tokenizer = _tokenizer(conversion, setup, adapter_folders)
    except GgmlqError as error:
        refusal = conversion.deferred(error)

    # The weights.
    stored = conversion.stored(original, name).tensors
    if setup.is_built_in:
        stored = without_value_head(stored)
    has_modules = bool(folder.find("modules.json"))
    is_embedder = has_modules and bool(gguf_refusal or not modules_of(folder, "LogitScore"))
    try:
        tensors, origin = under_any_prefix(partial(_placed, conversion, setup, is_embedder), stored)
    except GgmlqError as error:
        cause = unmerged_lora(conversion.path, stored) or error
        return for_reading_only(conversion, cause, original, name)
    family = family.for_tensors(origin.prepared, origin.config)

    # The metadata.
    mapping, path, files = setup.mapping, conversion.path, conversion.files
    values = embedding | setup.rope.values | mapping.values(origin.config) | setup.extras.values
    if family.loader:
        model = new_legacy_model(path, files, family.loader.dialect, values, header, tensors)
    else:
        metadata = _gguf_metadata(mapping, values, tensors)
        rows = (t.shape[0] for t in tensors if t.name == "token_embd.weight" and t.shape)
        try:
            for key, value in tokenizer.metadata(next(rows, None)).items() if tokenizer else ():
                metadata.setdefault(key, value)  # a mapping's own tokenizer keys win
        except GgmlqError as error:
            refusal = conversion.deferred(error)
        tensors += setup.rope.tensors + setup.extras.tensors
        model = LazyModel(path, "checkpoint", tensors, files, metadata)
    model = replace(model, origin=origin, refusal=refusal, gguf_refusal=gguf_refusal)
    if setup.is_built_in and is_multimodal(original.config):
        model = model.with_metadata({TEXT_ONLY: Value.of(Kind.BOOL, True)})
    if family.lacks_window:
        model = with_context_in_window(model, origin.config)
    model = described(family.finish(model, Checkpoint(folder, origin.config)), original)
    try:
        family.check(model)
    except GgmlqError as error:
        return replace(model, refusal=conversion.deferred(error))
    try:
        return with_sentence_modules(model, folder)
    except GgmlqError as error:
        return replace(model, gguf_refusal=error)


def _set_up(original: Checkpoint, family: Family, own_mapping: TensorMapping | None) -> _Setup:
    quirks, checkpoint = family.tokenizer, original
    if own_mapping:
        family, mapping = Family(), own_mapping
    else:
        checkpoint = Checkpoint(original.folder, text_config(original.config))
        family = family.for_checkpoint(checkpoint)
        mapping = _table_of(family)
    config = mapping.configured(family.configure(checkpoint))
    mapping.check(config)
    mapping.values(config)  # which refuses a config that lacks any
    rope = rope_settings(config) if mapping.rope else Extras({}, [])
    checkpoint, extras = Checkpoint(original.folder, config), family.extras(config)
    return _Setup(original, checkpoint, family, quirks, mapping, not own_mapping, rope, extras)


def _table_of(family: Family) -> TensorMapping:
    mapping = mapping_of(family)
    assert mapping is not None
    return mapping


def _tokenizer(
    conversion: OpenCheckpoint, setup: _Setup, adapter_folders: list[Folder]
) -> Tokenizer | None:
    if not setup.mapping.vocabulary:
        conversion.refuse(["pre_tokenizer"], "gets no vocabulary from its mapping")
        return None
    if conversion.pre_tokenizer is not None:
        checked_name(conversion.pre_tokenizer, option("pre_tokenizer"))
    own, config = setup.checkpoint
    folder = own
    # An adapter that was trained with new tokens is saved with them. One that lies beside the
    # weights has only the model's own.
    for other in adapter_folders:
        is_own = os.path.realpath(other.path) == os.path.realpath(own.path)
        if not is_own and any(map(other.find, TOKENIZER_FILES)):
            folder = other
    generation = generation_settings(own)
    return Tokenizer(folder, config, generation, setup.quirks, conversion.pre_tokenizer)


def _placed(
    conversion: OpenCheckpoint, setup: _Setup, is_embedder: bool, stored: list[LazyTensor]
) -> tuple[list[LazyTensor], CheckpointOrigin]:
    """Let the family prepare the stored tensors, merge the adapters in, and run the mapping."""
    family, mapping, path = setup.family, setup.mapping, conversion.path
    (folder, config), whole, prepared = setup.checkpoint, setup.original.config, stored
    lora = conversion.lora
    if setup.is_built_in:
        in_encoder = partial(encoder_name, encoders_of(whole))
        text = [tensor.name for tensor in stored if not in_encoder(tensor.name)]
        if lora and len(text) < len(stored):
            stored, lora = lora.into_encoders(stored, in_encoder)
        names = text_names(text, path)
        prepared = [
            replace(t, name=family.rename(names[t.name])) for t in stored if t.name in names
        ]
        if is_multimodal(whole) and whole.get("tie_word_embeddings") is None:
            # The default has varied with the wrapper and with transformers' version.
            has_output = any(tensor.name == "lm_head.weight" for tensor in prepared)
            config = config.changed(tie_word_embeddings=not has_output)
        prepared = family.prepare(prepared, Checkpoint(folder, config))
        mapping = _table_of(family.for_tensors(prepared, config))
        if is_embedder:
            config = without_need_of_output(config, prepared)
    mapper = Mapper(mapping, config, path)
    tensors = mapper.by_full_name(prepared)
    if lora:
        tensors, config = lora.into_mapped(tensors, mapper, family)
    origin = CheckpointOrigin(folder, whole, config, mapping, setup.is_built_in, stored, prepared)
    return Mapper(mapping, config, path).place(tensors), origin


def _gguf_metadata(
    mapping: TensorMapping, values: dict[str, Value], tensors: list[LazyTensor]
) -> dict[str, Value]:
    metadata = {"general.architecture": Value.of(Kind.STRING, mapping.architecture)}
    if types := Counter(tensor.qtype for tensor in tensors if len(tensor.shape) > 1):
        [(commonest, _)] = types.most_common(1)
        metadata["general.file_type"] = Value.of(Kind.U32, _FILE_TYPES.get(commonest, 0))
    return metadata | {mapping.full_key(key): value for key, value in values.items()}
