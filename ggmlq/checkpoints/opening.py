"""Choosing how a checkpoint becomes a model: by a family's table, by a mapping, or as it is.

`mapped.py` does the first two, and `bare.py` the last.
"""

import os
from dataclasses import replace

from ..errors import GgmlqError, option
from ..files.folder import Folder
from ..files.hub import HUB
from ..inputs import read_document
from ..model.model import LazyModel
from ..runtimes.architectures import LLAMA_CPP_ARCHITECTURES, refuse_misspelling
from ..settings import Settings, shown
from .bare import bare_model, for_reading_only, image_weights_name, recognise_image_model
from .conversion import OpenCheckpoint
from .family import Checkpoint, Family
from .mapped import mapped_model
from .mapping import parse_mapping
from .multimodal import text_config
from .registry import FAMILIES, family_named
from .weights import has_weights, index_of, is_usual_name, part_of_a_model, read_weights


def open_folder(conversion: OpenCheckpoint, folder: Folder) -> LazyModel:
    config = folder.settings("config.json")
    checkpoint = Checkpoint(folder, config)
    if conversion.mapping is not None:
        return _by_own_mapping(conversion, checkpoint, None)
    if conversion.arch is None and (family := _family_for(config)):
        return mapped_model(conversion, checkpoint, family)
    name = image_weights_name(folder, config)
    if conversion.arch is not None:
        return bare_model(conversion, checkpoint, None if has_weights(folder) else name)
    is_at_hand = not conversion.path.startswith(HUB) and has_weights(folder)
    if (name or is_at_hand) and recognise_image_model(conversion.stored(checkpoint, name).tensors):
        return bare_model(conversion, checkpoint, name)
    return for_reading_only(conversion, _unknown_family(config), checkpoint)


def _unknown_family(config: Settings) -> GgmlqError:
    if config.get("model_type") is None:
        problem = "model_type is missing" if config.values else "no such file, or empty"
        return config.error(
            f"{problem}. Use the model's own, or pass {option('mapping', 'FILE')}, or "
            f"{option('arch', 'NAME')} to keep the tensors' names for another runtime"
        )
    return config.error(
        f"ggmlq does not convert the model_type {shown(config.get('model_type'))}. Run "
        "llama.cpp's `convert_hf_to_gguf.py FOLDER --outtype bf16`, and give ggmlq the GGUF file "
        "that it writes"
    )


def open_file(conversion: OpenCheckpoint, folder: Folder, name: str) -> LazyModel:
    """Open the model that a file of weights belongs to.

    A shard stands for its index, and weights for the model that config.json describes.
    Weights with an unusual name may belong to something else in that folder, so they are taken
    alone unless they fit the config.
    """
    name = index_of(folder, name) or name
    alone = Checkpoint(folder, Settings({}, conversion.path))
    if refusal := part_of_a_model(folder, name):
        return for_reading_only(conversion, refusal, alone, name)
    is_usual = is_usual_name(name)
    if conversion.arch is not None and conversion.mapping is None and not is_usual:
        return bare_model(conversion, alone, name)
    checkpoint = Checkpoint(folder, folder.settings("config.json"))
    if is_usual and checkpoint.config.values:
        conversion.path = folder.path or os.curdir
    if conversion.mapping is not None:
        return _by_own_mapping(conversion, checkpoint, name)
    family = _family_for(checkpoint.config) if conversion.arch is None else None
    if family and (is_usual or not recognise_image_model(read_weights(folder, name).entries)):
        model = mapped_model(conversion, checkpoint, family, name)
        if is_usual or not model.bare:
            return model
        return replace(bare_model(conversion, alone, name), gguf_refusal=model.refusal)
    return bare_model(conversion, checkpoint if is_usual else alone, name)


def open_file_alone(conversion: OpenCheckpoint, folder: Folder, name: str) -> LazyModel:
    """Open just this file's tensors, or this index's, whatever lies beside them."""
    conversion.file_alone = True
    model = bare_model(conversion, Checkpoint(folder, Settings({}, conversion.path)), name)
    has_config = folder.find("config.json") or folder.find("adapter_config.json")
    if has_config or part_of_a_model(folder, name):
        return replace(model, gguf_refusal=None)  # the file alone cannot tell what would convert
    return model


def _by_own_mapping(
    conversion: OpenCheckpoint, checkpoint: Checkpoint, name: str | None
) -> LazyModel:
    if isinstance(conversion.mapping, dict):
        mapping = parse_mapping(conversion.mapping, "the mapping")
    else:
        path = conversion.files.open(str(conversion.mapping)).path
        mapping = parse_mapping(read_document(path), path)
    refuse_misspelling(mapping.architecture, LLAMA_CPP_ARCHITECTURES)
    family = family_named(checkpoint.config.get("model_type"))
    return mapped_model(conversion, checkpoint, family, name, mapping)


def _family_for(config: Settings) -> Family | None:
    return FAMILIES.get(str(text_config(config).get("model_type")))
