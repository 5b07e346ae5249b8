"""Choosing how a source becomes a model: by a family's table, by a mapping, or as it is."""

import os
from dataclasses import replace

from ..adapters.as_file import adapter_model, base_of, is_lone_adapter
from ..adapters.into_gguf import merged_into_gguf
from ..adapters.reading import read_adapter
from ..errors import option
from ..files.hub import HUB, folder_at, split_location
from ..model.model import LazyModel
from ..runtimes.llama_cpp_architectures import LLAMA_CPP_ARCHITECTURES, refuse_misspelling
from ..settings import Settings, shown
from .bare import bare_model, for_reading_only, image_weights_name, recognise_image_model
from .description import with_merged_adapters
from .family import Checkpoint, Family
from .mapped import adapter_for_family, mapped_model
from .mapping import parse_mapping, read_mapping
from .opened_source import OpenedSource
from .options import ConversionOptions
from .parts.multimodal import text_config
from .registry import FAMILIES, family_named, family_of
from .weights import has_weights, index_of, is_usual_name, part_of_a_model, read_weights


class Converter(OpenedSource):
    def of_converted_file(self, model: LazyModel) -> LazyModel:
        self.refuse(["arch", "pre_tokenizer", "mapping"], "is already converted")
        adapters = [adapter_for_family(adapter, family_of(model)) for adapter in self.adapters()]
        if not adapters:
            return model
        model = merged_into_gguf(model, adapters)
        family_of(model).check(model)
        return with_merged_adapters(model, adapters)

    def of_weights_file(self) -> LazyModel:
        return self._with_flaw(self._of_weights_file())

    def of_folder(self) -> LazyModel:
        return self._with_flaw(self._of_folder())

    def _with_flaw(self, model: LazyModel) -> LazyModel:
        return replace(model, refusal=self.flaw or model.refusal)

    def _of_weights_file(self) -> LazyModel:
        """A shard stands for its index, and weights for the model that config.json describes."""
        place, name = split_location(self.path)
        folder = folder_at(place, self.files)
        if name.startswith("adapter_model.") and "adapter_config.json" in folder.names():
            return self._of_adapter()
        name = index_of(folder, name) or name
        alone = Checkpoint(folder, Settings({}, self.path))
        if refusal := part_of_a_model(folder, name):
            return for_reading_only(self, refusal, alone, name)
        is_usual = is_usual_name(name)
        if self.options.arch is not None and self.options.mapping is None and not is_usual:
            return bare_model(self, alone, name)
        checkpoint = Checkpoint(folder, folder.settings("config.json"))
        if is_usual and checkpoint.config.values:
            self.path = place or os.curdir
        if self.options.mapping is not None:
            return self._by_own_mapping(checkpoint, name)
        family = _family_for(checkpoint) if self.options.arch is None else None
        if family and (is_usual or not recognise_image_model(read_weights(folder, name).entries)):
            model = mapped_model(self, checkpoint, family, name)
            if is_usual or not model.bare:
                return model
            return replace(bare_model(self, alone, name), gguf_refusal=model.refusal)
        return bare_model(self, checkpoint if is_usual else alone, name)

    def _of_folder(self) -> LazyModel:
        folder = folder_at(self.path, self.files)
        config = folder.settings("config.json")
        checkpoint = Checkpoint(folder, config)
        if is_lone_adapter(folder):
            return self._of_adapter()
        if self.options.mapping is not None:
            return self._by_own_mapping(checkpoint)
        family = _family_for(checkpoint)
        if family and self.options.arch is None:
            return mapped_model(self, checkpoint, family)
        name = image_weights_name(folder, config)
        if self.options.arch is not None:
            return bare_model(self, checkpoint, None if has_weights(folder) else name)
        is_at_hand = not self.path.startswith(HUB) and has_weights(folder)
        if (name or is_at_hand) and recognise_image_model(self.stored(checkpoint, name)[1]):
            return bare_model(self, checkpoint, name)
        problem = "no such file, or empty"
        if config.values:
            problem = f"model_type is {shown(config.get('model_type'))}"
        refusal = config.error(
            f"{problem}, and ggmlq converts {', '.join(sorted(FAMILIES))}. For another "
            f"architecture pass {option('mapping', 'FILE')}, or {option('arch', 'NAME')} to keep "
            "the tensors' names for a runtime other than llama.cpp"
        )
        return for_reading_only(self, refusal, checkpoint)

    def _of_adapter(self) -> LazyModel:
        self.refuse(ConversionOptions._fields, "is an adapter, and is written as one")
        adapter = read_adapter(self.path, 1, self.files)
        base = base_of(adapter)
        text = Checkpoint(base.folder, text_config(base.config))
        family = family_named(text.config.get("model_type")).for_checkpoint(text)
        return adapter_model(self.path, adapter_for_family(adapter, family), base, family)

    def _by_own_mapping(self, checkpoint: Checkpoint, name: str | None = None) -> LazyModel:
        given = self.options.mapping
        if isinstance(given, dict):
            mapping = parse_mapping(given, "the mapping")
        else:
            mapping = read_mapping(self.files.open(str(given)).path)
        refuse_misspelling(mapping.architecture, LLAMA_CPP_ARCHITECTURES)
        family = family_named(checkpoint.config.get("model_type"))
        return mapped_model(self, checkpoint, family, name, mapping)


def _family_for(checkpoint: Checkpoint) -> Family | None:
    return FAMILIES.get(str(text_config(checkpoint.config).get("model_type")))
