"""From a checkpoint's files to a model that planning can take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..containers.input_file import InputFiles
from ..containers.legacy import first_section
from ..errors import BadValueError, GgmlqError, option, printable
from ..families.architecture_names import LLAMA_CPP_ARCHITECTURES, object_to_misspelling
from ..families.family import Checkpoint, Extras, Family
from ..families.mapper import Mapper
from ..families.mapping import TensorMapping, checked_name, mapping_of, parse_mapping, read_mapping
from ..families.multimodal import is_multimodal, text_config, text_names
from ..families.registry import by_model_type, family_of
from ..families.rope import rope_settings
from ..families.sentence_transformers import POOLING_KEY, embedding_keys, without_need_of_output
from ..model.metadata import Kind, Value
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Tensors
from ..parsing.settings import Settings, shown
from ..qtype import QType
from ..remarks import object_to, warn
from ..tokenizers.reading import TOKENIZER_FILES
from ..tokenizers.tokenizer import Tokenizer
from ..transforms.adapter import Adapter
from ..transforms.lora import BaseLayout, merge
from ..transforms.lora_experts import merge_with_experts
from ..transforms.lora_on_gguf import merged_into_gguf
from .adapter_file import adapter_model, base_of, is_lone_adapter
from .adapters import read_adapter
from .bare import (
    as_loaders_name_them,
    image_weights_name,
    object_to_architecture,
    recognise_image_model,
)
from .conversion_options import ConversionOptions
from .description import described, with_merged_adapters
from .dtypes import as_tensors
from .hub import folder_at
from .hub_address import HUB, split_location
from .leftovers import under_any_prefix, unmerged_lora, warn_of_adapter_beside, without_wrappers
from .weights import SHARD_NAME, Weights, has_weights, read_weights, weights_name

_UNKNOWN = "unknown"
# Any other folder keeps its names under `arch`, even once ggmlq learns to convert it.
_NEVER_BARE = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "opt", "whisper")
_FILE_TYPES = {QType.F32: 0, QType.F16: 1, QType.BF16: 32}


@dataclass
class Converter:
    """One opening of a source. Whoever made `files` closes them if it fails."""

    path: str
    files: InputFiles
    options: ConversionOptions
    _weights: tuple[Weights, list[LazyTensor]] | None = None

    def of_converted_file(self, model: LazyModel) -> LazyModel:
        self._refuse(["arch", "pre_tokenizer", "mapping"], "is already converted")
        adapters = [_for_family(adapter, family_of(model)) for adapter in self._adapters()]
        if not adapters:
            return model
        model = merged_into_gguf(model, adapters)
        family_of(model).check(model)
        return with_merged_adapters(model, adapters)

    def of_weights_file(self) -> LazyModel:
        """A file of weights or an index of shards, which is bare unless a mapping is given."""
        place, name = split_location(self.path)
        folder = folder_at(place, self.files)
        if self.options.mapping is not None:
            return self._by_own_mapping(Checkpoint(folder, folder.settings("config.json")), name)
        if SHARD_NAME.fullmatch(name):
            warn(f"{printable(name)} is one shard; for all, give its folder.")
        model = self._bare(Checkpoint(folder, Settings({}, self.path)), name)
        if self.options.arch is None and model.architecture == _UNKNOWN:
            warn(
                f"The tensors keep their names and there is no {option('arch')}, so no runtime "
                "may know this file. To convert a Hugging Face model, give its folder."
            )
        return model

    def of_folder(self) -> LazyModel:
        folder = folder_at(self.path, self.files)
        config = folder.settings("config.json")
        checkpoint = Checkpoint(folder, config)
        if is_lone_adapter(folder):
            return self._of_adapter()
        if self.options.mapping is not None:
            return self._by_own_mapping(checkpoint)
        family = _family_for(checkpoint)
        keeps_names = self.options.arch is not None and config.get("model_type") not in _NEVER_BARE
        if not keeps_names and (mapping := mapping_of(family)):
            return self._mapped(checkpoint, family, mapping)
        name = image_weights_name(folder, config)
        if self.options.arch is not None:
            return self._bare(checkpoint, None if has_weights(folder) else name)
        is_at_hand = not self.path.startswith(HUB) and has_weights(folder)
        if (name or is_at_hand) and recognise_image_model(self._stored(checkpoint, name)[1]):
            return self._bare(checkpoint, name)
        problem = "no such file, or empty"
        if config.values:
            problem = f"model_type is {shown(config.get('model_type'))}"
        refusal = config.error(
            f"{problem}, and ggmlq converts {', '.join(by_model_type())}. For another architecture "
            f"pass {option('mapping', 'FILE')}, or {option('arch', 'NAME')} to keep the "
            "tensors' names"
        )
        return self._for_reading_only(refusal, checkpoint)

    def _of_adapter(self) -> LazyModel:
        self._refuse(ConversionOptions._fields, "is an adapter, and is written as one")
        adapter = read_adapter(self.path, 1, self.files)
        base = base_of(adapter)
        family = _family_for(base)
        return adapter_model(self.path, _for_family(adapter, family), base, family)

    def _refuse(self, keywords: Sequence[str], because: str) -> None:
        for keyword in self.options.given():
            if keyword in keywords:
                flag = option(keyword)
                raise BadValueError(f"{flag} does not apply: {printable(self.path)} {because}.")

    def _adapters(self) -> list[Adapter]:
        return [read_adapter(*item, self.files) for item in self.options.lora or ()]

    def _by_own_mapping(self, checkpoint: Checkpoint, name: str | None = None) -> LazyModel:
        given = self.options.mapping
        if isinstance(given, dict):
            mapping = parse_mapping(given, "the mapping")
        else:
            mapping = read_mapping(self.files.open(str(given)).path)
        object_to_misspelling(mapping.architecture, LLAMA_CPP_ARCHITECTURES)
        without_hooks = Family(tokenizer=_family_named_in(checkpoint.config).tokenizer)
        return self._mapped(checkpoint, without_hooks, mapping, name)

    def _stored(self, checkpoint: Checkpoint, name: str | None) -> tuple[Weights, list[LazyTensor]]:
        """What the files say, and the tensors under their own names."""
        if self._weights is None:
            folder = checkpoint.folder
            weights = read_weights(folder, name or weights_name(folder))
            tensors = as_tensors(weights.entries, checkpoint.config)
            if not all(entry.file.is_local for entry in weights.entries):
                tensors = [replace(tensor, remote=True) for tensor in tensors]
            if self.options.mapping is None:  # whose rules may spell the wrappers out
                tensors = without_wrappers(tensors)
            warn_of_adapter_beside(folder, [path for path, _ in self.options.lora or ()])
            self._weights = weights, tensors
        return self._weights

    def _bare(self, checkpoint: Checkpoint, name: str | None = None) -> LazyModel:
        self._refuse(["pre_tokenizer"], "is taken as bare tensors, without a vocabulary")
        arch = self.options.arch
        if arch is not None:
            object_to_architecture(checked_name(arch, option("arch")))
        adapters = self._adapters()
        weights, stored = self._stored(checkpoint, name)
        if unmerged := unmerged_lora(stored):
            object_to(unmerged)
        if found := recognise_image_model(stored):
            stored = as_loaders_name_them(stored, *found, arch)
            arch = arch or found[0].architecture
        tensors = {tensor.name: tensor for tensor in stored}
        for adapter in adapters:
            tensors |= merge(tensors, adapter, BaseLayout())
        texts = {"general.architecture": arch or _UNKNOWN}
        texts |= {f"safetensors.{key}": text for key, text in sorted(weights.notes.items())}
        metadata = {key: Value.of(Kind.STRING, text) for key, text in texts.items()}
        model = LazyModel(
            self.path, weights.format, list(tensors.values()), self.files, metadata, bare=True
        )
        return described(model, checkpoint, adapters)

    def _deferred(self, refusal: GgmlqError) -> GgmlqError:
        """Reading a model is worth a delay; a download, or a conversion with options, is not."""
        downloads = self.path.startswith(HUB) and not self.files.headers_only
        if downloads or self.options.given():
            raise refusal
        return refusal

    def _for_reading_only(self, refusal: GgmlqError, checkpoint: Checkpoint) -> LazyModel:
        self._deferred(refusal)
        return replace(self._bare(checkpoint), refusal=refusal)

    def _mapped(
        self, original: Checkpoint, family: Family, mapping: TensorMapping, name: str | None = None
    ) -> LazyModel:
        """All that needs no weights is checked first, since they may have to be downloaded."""
        self._refuse(["arch"], f"gets its architecture from {printable(mapping.origin)}")
        folder, adapters = original.folder, self._adapters()
        built_in = family.table is not None  # a user's mapping sees the checkpoint as it is
        try:
            config = text_config(original.config) if built_in else original.config
            config = mapping.configured(family.configure(Checkpoint(folder, config)))
            mapping.check(config)
            mapping.values(config)
            rope = rope_settings(config) if mapping.rope else Extras({}, [])
            extras = family.extras(config)
            embedding = {} if family.loader else embedding_keys(Checkpoint(folder, config))
        except GgmlqError as refusal:
            return self._for_reading_only(refusal, original)
        header, tokenizer, flaw = b"", None, None
        if family.loader:
            title = family.loader.title
            self._refuse(["pre_tokenizer"], f"is a {title} model, whose file names none")
            header = family.loader.header(Checkpoint(folder, config))
        else:
            try:
                tokenizer = self._tokenizer(Checkpoint(folder, config), family, mapping, adapters)
            except GgmlqError as refusal:
                flaw = self._deferred(refusal)

        def place(stored: list[LazyTensor]) -> tuple[list[LazyTensor], Settings]:
            if not built_in:
                return self._placed(stored, family, mapping, config, adapters)
            stored, own = self._text_model(stored, original.config, config, family)
            stored = family.prepare(stored, Checkpoint(folder, own))
            own = mapping.configured(family.reconfigure(own, stored))
            if POOLING_KEY in embedding:
                own = without_need_of_output(own, stored)
            return self._placed(
                stored, family, mapping, own, [_for_family(a, family) for a in adapters]
            )

        stored = self._stored(original, name)[1]
        try:
            tensors, config = under_any_prefix(place, stored)
        except GgmlqError as refusal:
            if unmerged := unmerged_lora(stored):
                cause = BadValueError(f"{printable(self.path)}: {unmerged}")
                return self._for_reading_only(cause, original)
            return self._for_reading_only(refusal, original)
        values = embedding | rope.values | mapping.values(config) | extras.values
        if family.loader:
            model = LazyModel(
                self.path, family.loader.dialect.name, tensors, self.files, values,
                Container.LEGACY, [first_section(values.values(), header)],
            )  # fmt: skip
        else:
            metadata = _gguf_metadata(mapping, values, tensors, tokenizer)
            tensors += rope.tensors + extras.tensors
            model = LazyModel(self.path, "checkpoint", tensors, self.files, metadata, refusal=flaw)
        model = described(family.finish(model, Checkpoint(folder, config)), original, adapters)
        try:
            family.check(model)
        except GgmlqError as refusal:
            return replace(model, refusal=self._deferred(refusal))
        return model

    def _text_model(
        self, stored: list[LazyTensor], whole: Settings, config: Settings, family: Family
    ) -> tuple[list[LazyTensor], Settings]:
        names = text_names((tensor.name for tensor in stored), self.path)
        tensors = [replace(t, name=family.rename(names[t.name])) for t in stored if t.name in names]
        if is_multimodal(whole) and whole.get("tie_word_embeddings") is None:
            # The default has varied with the wrapper and with transformers' version.
            has_output = any(tensor.name == "lm_head.weight" for tensor in tensors)
            config = config.changed(tie_word_embeddings=not has_output)
        return tensors, config

    def _tokenizer(
        self,
        checkpoint: Checkpoint,
        family: Family,
        mapping: TensorMapping,
        adapters: list[Adapter],
    ) -> Tokenizer | None:
        if not mapping.vocabulary:
            self._refuse(["pre_tokenizer"], "gets no vocabulary from its mapping")
            return None
        folder = checkpoint.folder
        for adapter in adapters:  # one that was trained with new tokens is saved with them
            if any(map(adapter.folder.find, TOKENIZER_FILES)):
                folder = adapter.folder
        override = self.options.pre_tokenizer
        if override is not None:
            checked_name(override, option("pre_tokenizer"))
        generation = checkpoint.folder.settings("generation_config.json")
        return Tokenizer(folder, checkpoint.config, generation, family.tokenizer, override)

    def _placed(
        self,
        stored: list[LazyTensor],
        family: Family,
        mapping: TensorMapping,
        config: Settings,
        adapters: list[Adapter],
    ) -> tuple[list[LazyTensor], Settings]:
        """The config comes back with the vocabulary's size after the adapters."""
        mapper = Mapper(mapping, config, self.path)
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
        return Mapper(mapping, config, self.path).place(tensors), config


def _for_family(adapter: Adapter, family: Family) -> Adapter:
    names = text_names(adapter.modules, adapter.path)
    return adapter.renamed({old: family.rename(new) for old, new in names.items()})


def _family_for(checkpoint: Checkpoint) -> Family:
    config = text_config(checkpoint.config)
    family = _family_named_in(config)
    return family.variant(Checkpoint(checkpoint.folder, config)) or family


def _family_named_in(config: Settings) -> Family:
    return by_model_type().get(str(config.get("model_type"))) or Family()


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
