"""The general.* keys, by which a converted model says what it is.

They come from its model card, its name, and the sampling defaults in generation_config.json. Only a
path's last name is ever used.
"""

import json
import os
import re
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..errors import BadValueError, GgmlqError, option, printable
from ..files.folder import Folder
from ..files.hub import HUB, is_folder, parse_address, split_location
from ..inputs import MAX_TEXT_BYTES
from ..model import naming as keys
from ..model.metadata import Kind, Value
from ..model.model import Container, LazyModel
from ..model.naming import (
    HUB_PAGES,
    PHI3,
    REPOSITORY,
    SAMPLING,
    SAMPLING_KINDS,
    as_title,
    counted_size_label,
    is_hash,
    is_repository,
    is_working_name,
    last_name,
    name_for_tokenizer,
    parts_of,
    public_tags,
    without_local_paths,
)
from ..remarks import warn
from ..settings import Settings, is_number, shown
from .family import Checkpoint

_IN_HUB_CACHE = re.compile(r"[/\\]models--([^/\\]+)[/\\]snapshots[/\\][^/\\]+(?:[/\\](.+))?$")
CARD = "README.md"
_FENCED = re.compile(r"\s*(---[ \t]*\n.*?)^(?:---|\.\.\.)[ \t]*$", re.S | re.M)
_NOTHING = ("", "~", "null", "Null", "NULL")
# What generation_config.json calls a sampling key, if not as GGUF does. The first name wins.
_NAMES_IN_CONFIG = {
    "temp": ("temperature",),
    "penalty_repeat": ("penalty_repeat", "repetition_penalty"),
}
# What GGUF has no key for, and the value at which each does nothing.
_NOT_HELD = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "min_new_tokens": 0,
}
_MULTIMODAL_TAG = re.compile(
    r"(?<![a-z])(images?|vision|visual|video|audio|speech|voice|multi-?modal|omni|vlm?|vqa|ocr|asr"
    r"|any-to-any)(?![a-z])",
    re.I,
)
# A key under `general.`, and what cards call it.
_CARD_TEXTS = {
    "author": ("author", "model_author", "model_creator"),
    "organization": ("organization", "model_organization"),
    "description": ("description", "model_description"),
    "license": ("license",),
    "license.name": ("license_name",),
    "license.link": ("license_link",),
}


def _hub_place(path: str) -> tuple[str, str] | None:
    """Return the repository and the path within it, for an address or a path in the cache."""
    if path.startswith(HUB):
        return parse_address(path)[:2]
    for spelling in (os.path.abspath(path), os.path.realpath(path)):  # files there link to blobs
        if cached := _IN_HUB_CACHE.search(spelling):
            return cached[1].replace("--", "/", 1), cached[2] or ""
    return None


def repository_of(path: str) -> str | None:
    """Return `owner/name` for an address on the Hub or a path in its cache."""
    place = _hub_place(path)
    return place[0] if place and REPOSITORY.fullmatch(place[0]) else None


def folder_name(path: str) -> str:
    """Return a name that is the same for an address, its folder in the cache, and a clone."""
    place = _hub_place(path)
    name = last_name(place[1] or place[0]) if place else last_name(os.path.realpath(path))
    return as_text(name)


def as_text(name: str) -> str:
    """A path may hold bytes that are not UTF-8, and GGUF's strings may not."""
    return name.encode(errors="replace").decode()


def is_telling(name: str, *, published: bool = False) -> bool:
    """Say whether a name is the model's, and not a hash, `checkpoint-500` or a plain word.

    A model that is published, and so has a card, may well be called by one word.
    """
    if not name or is_hash(name) or is_working_name(name):
        return False
    return published or not re.fullmatch("[a-z]+", name)


def reference_to(mention: str, section: str = "", folder: str | None = None) -> dict[str, str]:
    """Return the fields for a base model or a dataset, given its id, its URL or a local path.

    `folder` is that of the model whose card mentions it.
    """
    pages = HUB_PAGES + section
    repository = mention.removeprefix(pages).rstrip("/")
    is_page = mention.startswith(pages) and REPOSITORY.fullmatch(repository)
    if is_page or is_repository(mention, folder):
        owner, name = repository.split("/")
        return {
            "name": as_title(name),
            "version": parts_of(name, 0).version,
            "organization": as_title(owner),
            "repo_url": pages + repository,
        }
    if mention.startswith(("https://", "http://")):
        return {"repo_url": re.sub(r"(?<=://)[^/]*@", "", mention)}  # without a login
    if cached := _IN_HUB_CACHE.search(mention):
        return {"name": as_title(last_name(cached[1].replace("--", "/", 1)))}
    return {"name": as_title(last_name(mention))}


def described(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """Add the general.* keys to a model that will be written as GGUF."""
    if model.container is not Container.GGUF:
        return model
    folder, config = checkpoint.folder, checkpoint.config
    file = None if is_folder(model.path) else split_location(model.path)[1]
    # What lies beside a lone file may be about anything.
    own_folder = folder if file is None or config.values else None
    card = Card(own_folder)
    name = _name(card, own_folder, config, file)
    if not name and model.architecture != "unknown":
        name = str(config.get("model_type", model.architecture))
    found = keys.text_values({keys.TYPE: "model"})
    found |= name_keys(name, model.size, counted_size_label(model))
    found |= card_keys(card)
    if own_folder:
        try:
            found |= _sampling_keys(own_folder)
        except GgmlqError as refusal:  # the model can still be inspected
            model = replace(model, refusal=model.refusal or refusal)
    if model.setting(keys.TEXT_ONLY):
        if tags := _text_tags(keys.texts_in(found, keys.TAGS)):
            found[keys.TAGS] = Value.array(Kind.STRING, tags)
        else:
            found.pop(keys.TAGS, None)
    metadata = {"general.architecture": model.metadata["general.architecture"]} | found
    metadata |= model.metadata  # a mapping's own keys win
    if name and model.setting(keys.NAME) in (None, PHI3):  # which Phi-3's tokenizer leaves there
        title = name_for_tokenizer(keys.text_in(found, keys.NAME), keys.NAME in model.metadata)
        metadata[keys.NAME] = Value.of(Kind.STRING, title)
    return replace(model, metadata=metadata)


def generation_settings(folder: Folder) -> Settings:
    """Read generation_config.json. A damaged one is refused, since it may name stop tokens."""
    try:
        return folder.settings("generation_config.json")
    except BadValueError as error:
        raise BadValueError(f"{error} Correct it, or download it again.") from None


def _sampling_keys(folder: Folder) -> dict[str, Value]:
    """Return the sampling defaults that llama.cpp's programs start from."""
    config = generation_settings(folder)
    found = {}
    for key, kind in SAMPLING_KINDS.items():
        given = [name for name in _NAMES_IN_CONFIG.get(key, (key,)) if config.get(name) is not None]
        if given:
            found[SAMPLING + key] = _sampling_value(config, given[0], kind)
    lost = [name for name, idle in _NOT_HELD.items() if config.get(name, idle) != idle]
    if lost:
        settings = ", ".join(f"{name} = {shown(config.get(name))}" for name in lost)
        warn(f"{printable(config.origin)}: GGUF cannot hold {settings}; set that in the runtime.")
    return found


def _sampling_value(config: Settings, name: str, kind: Kind) -> Value:
    given = config.get(name)
    if kind is Kind.STRING and isinstance(given, str) and given.isprintable():
        return Value.of(kind, given)
    if kind is Kind.F32 and is_number(given):
        return Value.of(kind, given)
    if kind is Kind.I32 and is_number(given) and given == int(given) and abs(given) < 2**31:
        return Value.of(kind, int(given))
    raise config.wrong(
        name, {Kind.STRING: "a string", Kind.F32: "a number"}.get(kind, "an integer")
    )


def card_parts(folder: Folder) -> tuple[str, str]:
    """Return a card's front matter and its prose, where a stray byte must not cost the rest."""
    if not folder.find(CARD):
        return "", ""
    with closing(folder.open(CARD)) as file:
        data = file.head(MAX_TEXT_BYTES)
    text = data.decode(json.detect_encoding(data), "replace")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _FENCED.match(text)
    return (fenced[1], text[fenced.end() :]) if fenced else ("", text)


class Card:
    """A folder's front matter, as far as it holds texts. The rest is left out with a warning.

    Nothing becomes a number or a boolean: `no` is Norwegian, and `1.10` a version.
    """

    def __init__(self, folder: Folder | None) -> None:
        self.folder, self.exists = folder, bool(folder and folder.find(CARD))
        self._values: dict[str, Any] = {}
        try:
            if folder and self.exists:
                self._values = _parsed(*card_parts(folder))
        except (GgmlqError, OSError, ValueError) as error:
            self._warn("the front matter", str(error).removesuffix("."))

    def texts(self, *names: str) -> list[str]:
        """Return the texts under all these keys, without nulls and repeats."""
        found = []
        for name in names:
            value = self._values.get(name, [])
            items = value if isinstance(value, list) else [value]
            if all(isinstance(item, str) for item in items):
                found += items
            else:
                self._warn(name, "it is neither a text nor a list of texts")
        # JSON's writers escape the two halves of a large character one by one.
        texts = (x.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for x in found)
        return [text for text in dict.fromkeys(map(str.strip, texts)) if text not in _NOTHING]

    def first(self, *names: str) -> str:
        """Return the text under the first key that is set. A list, as of licences, is joined."""
        return next((",".join(texts) for name in names if (texts := self.texts(name))), "")

    def _warn(self, what: str, why: str) -> None:
        origin = os.path.join(self.folder.path if self.folder else "", CARD)
        warn(
            f"{printable(origin)}: {what} is left out, since {printable(why)}. Correct it, or set "
            f"the keys with {option('metadata', 'FILE')}."
        )


def _parsed(front: str, prose: str) -> dict[str, Any]:
    import yaml  # late, since only a source with a card needs it

    if not front and prose.startswith("version https://git-lfs"):
        raise ValueError("the file is a Git LFS pointer")
    if not front and re.match(r"\s*---[ \t]*\n\w[\w-]*:", prose):
        raise ValueError("it has no closing ---")
    try:
        values = yaml.load(front, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise ValueError(f"it is not valid YAML{place}") from None
    if not isinstance(values, dict):
        raise ValueError("it holds no keys")
    return values


def _text_tags(tags: list[str]) -> list[str]:
    """Return the tags that still hold for a multimodal checkpoint's text model."""
    tags = [re.sub(r"^(\w+-text-to-text|any-to-any)$", "text-generation", tag) for tag in tags]
    return list(dict.fromkeys(tag for tag in tags if ":" in tag or not _MULTIMODAL_TAG.search(tag)))


def _name(card: Card, folder: Folder | None, config: Settings, file: str | None) -> str:
    """Choose the model's name. config.json comes last, since a fine-tune's names its base."""
    stated = last_name(card.first("model_name", "name"))
    if is_telling(stated, published=True):  # trainers put their output folder there
        return stated
    names = [folder_name(folder.path)] if folder else []
    if file:
        names.append(as_text(os.path.splitext(file.removesuffix(".index.json"))[0]))
    names.append(as_text(last_name(str(config.get("_name_or_path", "")))))
    return next((name for name in names if is_telling(name, published=card.exists)), "")


def name_keys(name: str, weights: int, size_label: str) -> dict[str, Value]:
    """Return the name and its parts as keys. `size_label` is used if the name has none."""
    parts = parts_of(name, weights)
    parts = parts._replace(size_label=parts.size_label or size_label)
    texts = {"name": name if " " in name else as_title(name)} | parts._asdict()
    return keys.text_values({f"general.{key}": text for key, text in texts.items()})


def card_keys(card: Card) -> dict[str, Value]:
    # A relative path in the card may start from its own folder.
    local = card.folder.path if card.folder and not repository_of(card.folder.path) else None
    found = keys.text_values(
        {f"general.{key}": card.first(*names) for key, names in _CARD_TEXTS.items()}
    )
    for prefix, mentions, section in (
        (keys.BASE_MODEL, card.texts("base_model", "base_models"), ""),
        (keys.DATASET, card.texts("datasets", "dataset"), "datasets/"),
    ):
        found |= keys.numbered_keys(prefix, [reference_to(x, section, local) for x in mentions])
    lists = {
        keys.TAGS: public_tags(card.texts("tags", "pipeline_tag"), local),
        "general.languages": card.texts("languages", "language"),
    }
    found |= {key: Value.array(Kind.STRING, texts) for key, texts in lists.items() if texts}
    return without_local_paths(found)
