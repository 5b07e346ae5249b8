"""From a checkpoint's files to a model that planning can take."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..containers.folder import Folder
from ..containers.input_file import InputFile
from ..errors import BadValueError, GgmlqError, printable, quoted
from ..families import whisper
from ..families.architectures import TABLES, built_in
from ..families.mapper import Placer, Tensors
from ..families.mapping import TensorMapping, checked_name, parse_mapping, read_mapping
from ..families.rope import rope_settings
from ..model.metadata import Kind, Value
from ..model.model import LazyModel, LazyTensor
from ..parsing.paths import as_path
from ..parsing.settings import Settings, is_number, shown
from ..qtype import QType
from ..tokenizers.tokenizer import Tokenizer
from ..tokenizers.vocabulary import TOKENIZER_FILES
from ..transforms.lora import BaseLayout, merge
from ..transforms.lora_on_gguf import merged_into_gguf
from .adapters import Adapter, parse_adapters, read_adapter
from .dtypes import as_tensors, refuse_packed_config
from .hub import HUB, folder_at
from .unconvertible import UnconvertibleModel
from .weights import SHARD_NAME, read_weights, weights_name

_FILE_TYPES = {QType.F32: 0, QType.F16: 1, QType.BF16: 32}


@dataclass
class Conversion:
    """One opening of a source. Whoever made `files` closes them if it fails."""

    path: str
    files: list[InputFile]
    lora: Any = None
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: Any = None
    warnings: list[str] = field(default_factory=list)
    _weights: tuple[dict[str, str], list[LazyTensor]] | None = None

    def of_converted_file(self, model: LazyModel) -> LazyModel:
        self._refuse(["arch", "pre_tokenizer", "mapping"], "is already converted")
        adapters = self._adapters()
        model = merged_into_gguf(model, adapters, self.warnings) if adapters else model
        return replace(model, files=self.files)

    def of_weights_file(self) -> LazyModel:
        """A safetensors file or an index of shards, which is bare unless a mapping is given."""
        place, name = os.path.split(self.path)
        folder = Folder(place, self.files, self.warnings)
        if self.mapping is not None:
            return self._mapped(folder, folder.settings("config.json"), self._own_mapping(), name)
        if SHARD_NAME.fullmatch(name):
            self.warnings.append(f"{printable(name)} is one shard; for all, give its folder.")
        if self.arch is None:
            self.warnings.append(
                "The tensors keep their names and there is no --arch, so no runtime may know this "
                "file. To convert a Hugging Face model, give its folder."
            )
        return self._bare(folder, Settings({}, self.path), name)

    def of_folder(self) -> LazyModel:
        folder = folder_at(self.path, self.files, self.warnings)
        config = folder.settings("config.json")
        refuse_packed_config(config)
        model_type = config.get("model_type")
        if self.mapping is not None:
            return self._mapped(folder, config, self._own_mapping())
        if isinstance(model_type, str) and model_type in TABLES:
            return self._mapped(folder, config, built_in(model_type))
        if self.arch is not None:
            return self._bare(folder, config)
        problem = (
            f"model_type is {shown(model_type)}" if config.values else "no such file, or empty"
        )
        refusal = config.error(
            f"{problem}, and ggmlq converts {', '.join(TABLES)}. For another architecture pass "
            "--mapping FILE, or --arch NAME to keep the tensors' names"
        )
        return self._for_reading_only(refusal, folder, config)

    def _refuse(self, options: Sequence[str], because: str) -> None:
        for option in options:
            if getattr(self, option) is not None:
                flag = "--" + option.replace("_", "-")
                raise BadValueError(f"{flag} does not apply: {printable(self.path)} {because}.")

    def _adapters(self) -> list[Adapter]:
        return [
            read_adapter(*item, self.files, self.warnings) for item in parse_adapters(self.lora)
        ]

    def _own_mapping(self) -> TensorMapping:
        if isinstance(self.mapping, Mapping):
            return parse_mapping(self.mapping, "the mapping")
        self.files.append(InputFile(as_path(self.mapping, "mapping")))
        return read_mapping(self.files[-1].path)

    def _stored(
        self, folder: Folder, config: Settings, name: str | None
    ) -> tuple[dict[str, str], list[LazyTensor]]:
        """The header's notes, and the tensors under their own names."""
        if self._weights is None:
            notes, entries = read_weights(folder, name or weights_name(folder))
            self._weights = notes, as_tensors(entries, config, self.warnings)
        return self._weights

    def _bare(self, folder: Folder, config: Settings, name: str | None = None) -> LazyModel:
        self._refuse(["pre_tokenizer"], "is taken as bare tensors, without a vocabulary")
        architecture = "unknown" if self.arch is None else checked_name(self.arch, "--arch")
        adapters = self._adapters()
        notes, stored = self._stored(folder, config, name)
        tensors = {tensor.name: tensor for tensor in stored}
        for adapter in adapters:
            tensors |= merge(tensors, adapter, BaseLayout())
        texts = {"general.architecture": architecture}
        texts |= {f"safetensors.{key}": text for key, text in sorted(notes.items())}
        metadata = {key: Value.of(Kind.STRING, text) for key, text in texts.items()}
        return LazyModel(
            self.path, "safetensors", list(tensors.values()), self.files, metadata,
            bare=True, warnings=self.warnings,
        )  # fmt: skip

    def _deferred(self, refusal: GgmlqError) -> GgmlqError:
        """Reading a model is worth a delay; a download, or a conversion with options, is not."""
        options = (self.lora, self.arch, self.pre_tokenizer, self.mapping)
        if self.path.startswith(HUB) or any(option is not None for option in options):
            raise refusal
        return refusal

    def _for_reading_only(self, refusal: GgmlqError, folder: Folder, config: Settings) -> LazyModel:
        self._deferred(refusal)
        return UnconvertibleModel.of(self._bare(folder, config), refusal)

    def _mapped(
        self, folder: Folder, config: Settings, mapping: TensorMapping, name: str | None = None
    ) -> LazyModel:
        """All that needs no weights is checked first, since they may have to be downloaded."""
        self._refuse(["arch"], f"gets its architecture from {printable(mapping.origin)}")
        config, adapters = mapping.configured(config), self._adapters()
        try:
            mapping.check(config)
            mapping.values(config)
            rope_keys, rope_tensors = rope_settings(config) if mapping.rope else ({}, [])
        except GgmlqError as refusal:
            return self._for_reading_only(refusal, folder, config)
        is_whisper, tokenizer, flaw = mapping is built_in("whisper"), None, None
        if is_whisper:
            self._refuse(["pre_tokenizer"], "is a Whisper model, whose file names none")
            whisper_data = whisper.filters_and_vocabulary(folder, config)
        else:
            try:
                tokenizer = self._tokenizer(folder, config, mapping, adapters)
            except GgmlqError as refusal:
                flaw = self._deferred(refusal)

        stored = self._stored(folder, config, name)[1]
        try:
            tensors, config = self._placed(stored, mapping, config, adapters)
        except GgmlqError as refusal:
            return self._for_reading_only(refusal, folder, config)
        if is_whisper:
            return self._whisper(tensors, mapping.values(config), whisper_data)

        self._warn_of_sliding_window(config)
        metadata = _general_keys(mapping, tensors)
        metadata |= {
            mapping.full_key(k): v for k, v in (rope_keys | mapping.values(config)).items()
        }
        if tokenizer:
            rows = (t.shape[0] for t in tensors if t.name == "token_embd.weight" and t.shape)
            metadata = metadata | tokenizer.metadata(next(rows, None)) | metadata
        model = LazyModel(
            self.path, "checkpoint", tensors + rope_tensors, self.files, metadata,
            warnings=self.warnings,
        )  # fmt: skip
        return UnconvertibleModel.of(model, flaw) if flaw else model

    def _tokenizer(
        self, folder: Folder, config: Settings, mapping: TensorMapping, adapters: list[Adapter]
    ) -> Tokenizer | None:
        if not mapping.vocabulary:
            self._refuse(["pre_tokenizer"], "gets no vocabulary from its mapping")
            return None
        for adapter in adapters:  # one that was trained with new tokens is saved with them
            if any(map(adapter.folder.find, TOKENIZER_FILES)):
                folder = adapter.folder
        override = self.pre_tokenizer
        override = None if override is None else checked_name(override, "--pre-tokenizer")
        return Tokenizer(folder, config, override)

    def _placed(
        self,
        stored: list[LazyTensor],
        mapping: TensorMapping,
        config: Settings,
        adapters: list[Adapter],
    ) -> tuple[list[LazyTensor], Settings]:
        """The config comes back with the vocabulary's size after the adapters."""
        placer = Placer(mapping, config, self.path)
        tensors: Tensors = placer.by_full_name(stored)
        layout = BaseLayout(mapping.optional_prefix, placer.ties(), placer.stored_transposed, True)
        for adapter in adapters:
            changed = merge(tensors, adapter, layout)
            if size := _new_vocabulary_size(tensors, changed, mapping, adapter):
                config = mapping.configured(config, vocab_size=size)
            tensors |= changed
        return Placer(mapping, config, self.path).place(tensors, self.warnings), config

    def _whisper(
        self, tensors: list[LazyTensor], sizes: dict[str, Value], rest: bytes
    ) -> LazyModel:
        for tensor in tensors:
            if tensor.name == "proj_out.weight":
                raise BadValueError(
                    f"{printable(self.path)}: {quoted(tensor.name)} is not tied to the token "
                    "embedding, and whisper.cpp has only one tensor for both."
                )
        sections = [whisper.section(sizes, rest)]
        return LazyModel(
            self.path, "whisper", tensors, self.files, sizes, sections, warnings=self.warnings
        )

    def _warn_of_sliding_window(self, config: Settings) -> None:
        window, context = config.get("sliding_window"), config.get("max_position_embeddings")
        used = self.mapping is None and config.get("use_sliding_window", True)
        if used and is_number(window) and is_number(context) and window < context:
            self.warnings.append(
                f"llama.cpp has no sliding window for this architecture, so its results differ "
                f"from the model's after {window} tokens."
            )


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


def _general_keys(mapping: TensorMapping, tensors: list[LazyTensor]) -> dict[str, Value]:
    keys = {"general.architecture": Value.of(Kind.STRING, mapping.architecture)}
    for qtype, _ in Counter(t.qtype for t in tensors if len(t.shape) > 1).most_common(1):
        keys["general.file_type"] = Value.of(Kind.U32, _FILE_TYPES.get(qtype, 0))
    return keys
