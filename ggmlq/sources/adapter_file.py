"""A PEFT folder as a source: it becomes a GGUF adapter, which llama.cpp applies as it runs."""

import os

from ..containers.folder import Folder
from ..errors import BadValueError, GgmlqError, MissingPathError, option, printable, quoted
from ..families.family import Checkpoint, Family
from ..families.mapper import Mapper
from ..families.mapping import mapping_of
from ..families.multimodal import text_config
from ..model import general_keys as keys
from ..model.local_paths import is_repository
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.naming import REPOSITORY, counted_size_label, last_name
from ..parsing.settings import shown
from ..transforms.adapter import Adapter
from ..transforms.lora_factors import FactorPlacer
from .description import Card, card_keys, name_keys
from .hub import folder_at
from .hub_address import HUB
from .model_names import reference_to
from .weights import names_weights

_BASE = "base_model_name_or_path"
_REMEDY = (
    "Copy the base model's config.json into the adapter's folder; nothing else of it is needed"
)


def is_lone_adapter(folder: Folder) -> bool:
    return "adapter_config.json" in folder.names() and not names_weights(folder)


def base_of(adapter: Adapter) -> Checkpoint:
    """Its config.json: beside the adapter, or else where the adapter's own config points."""
    folder = adapter.folder
    if folder.find("config.json"):
        return Checkpoint(folder, folder.settings("config.json"))
    named, revision = adapter.config.typed(_BASE, str, ""), adapter.config.get("revision")
    if not named:
        raise BadValueError(
            f"{printable(folder.path)} is an adapter that names no base. {_REMEDY}."
        )
    # An adapter from the Hub has no say over what is read on this machine.
    nearby = (named, os.path.join(folder.path, named), os.path.join(folder.path, os.pardir, named))
    places = [] if folder.path.startswith(HUB) else list(filter(os.path.isdir, nearby))
    if not places and (is_repository(named) or REPOSITORY.fullmatch(f"x/{named}")):
        places = [HUB + (f"{named}@{revision}" if revision else named)]
    try:
        if not places:
            raise MissingPathError("There is no such folder.")
        base = folder_at(places[0], folder.files)
        return Checkpoint(base, base.settings("config.json", required=True))
    except GgmlqError as error:
        raise MissingPathError(
            f"{printable(folder.path)} is an adapter for {quoted(named)}, which cannot be read. "
            f"{error} {_REMEDY}."
        ) from None


def adapter_model(path: str, adapter: Adapter, base: Checkpoint, family: Family) -> LazyModel:
    mapping = None if family.loader else mapping_of(family)
    if mapping is None:
        raise BadValueError(
            f"{printable(path)} is an adapter for the model_type "
            f"{shown(base.config.get('model_type'))}, for which ggmlq cannot write an adapter "
            f"file. Merge it instead: give the base model, and this folder as {option('lora')}."
        )
    config = mapping.configured(family.configure(Checkpoint(base.folder, text_config(base.config))))
    config = mapping.configured(family.reconfigure(config, []))
    mapping.check(config)
    alpha = adapter.config.number("lora_alpha", 8) or 1  # to llama.cpp, 0 means no scaling
    tensors = FactorPlacer(adapter, Mapper(mapping, config, adapter.path), alpha).tensors()
    metadata = keys.text_values(
        {
            "general.architecture": mapping.architecture,
            keys.TYPE: keys.ADAPTER,
            "adapter.type": "lora",
        }
    )
    metadata["adapter.lora.alpha"] = Value.of(Kind.F32, alpha)
    model = LazyModel(path, "adapter", tensors, adapter.folder.files, metadata, bare=True)
    metadata |= _description(adapter, base, model)
    return model


def _description(adapter: Adapter, base: Checkpoint, model: LazyModel) -> dict[str, Value]:
    card, named = Card(adapter.folder), adapter.config.typed(_BASE, str, "")
    found = name_keys(adapter.name, model.size, counted_size_label(model)) | card_keys(card)
    if not named:
        return found
    # Only reading it from the Hub shows that `owner/name` is no folder of the trainer's.
    is_private = bool(REPOSITORY.fullmatch(named)) and not base.folder.path.startswith(HUB)
    bases = card.texts("base_model", "base_models")  # PEFT copies the name there, and to a tag
    if not bases or (is_private and named in bases):
        found = {key: value for key, value in found.items() if not key.startswith(keys.BASE_MODEL)}
        mention = last_name(named) if is_private else named
        found |= keys.numbered_keys(keys.BASE_MODEL, [reference_to(mention)])
    tags = found.pop(keys.TAGS).decode() if keys.TAGS in found else []
    if tags := [tag for tag in tags if not (is_private and named in tag)]:
        found[keys.TAGS] = Value.array(Kind.STRING, tags)
    return found
