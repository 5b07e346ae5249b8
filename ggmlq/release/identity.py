"""What a release says about its model, and what it calls its files."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..checkpoints.description import Card, card_keys
from ..checkpoints.model_names import folder_name, is_telling, repository_of
from ..errors import option
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFiles
from ..model import naming as keys
from ..model.local_paths import without_local_paths
from ..model.metadata import Value
from ..model.model import Container, LazyModel
from ..model.naming import HUB_PAGES, REPOSITORY, counted_size_label, is_hash, last_name, words_of
from ..remarks import note
from .files import TYPE_WORD

_MOST_NAME_BYTES = 150
_MOST_BASE_MODELS = 100
_AROUND_A_NAME = re.compile(
    r"^ggml[-_]|(?:(?:^|[-_.])(?:b?f(?:p)?(?:16|32)|gguf))*(?:-[0-9]{5}-of-[0-9]{5})?\.\w+$", re.I
)
# llama.cpp downloads no file as a model whose name has one of these in lower case.
_NO_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
_SIZE_WORD = re.compile(r"(?:[0-9]+x)?[0-9.]+[KMBT]", re.I)


@dataclass(frozen=True)
class Identity:
    stem: str  # that the files' names start with
    keys: Mapping[str, Value]  # as the files have them; for a legacy model, as its card does
    repository: str | None  # of the source, on the Hub
    container: Container

    def text(self, key: str) -> str:
        return keys.text_in(self.keys, f"general.{key}")

    def texts(self, key: str) -> list[str]:
        return keys.texts_in(self.keys, f"general.{key}")

    @property
    def is_adapter(self) -> bool:
        return self.text("type") == keys.ADAPTER

    @property
    def merged_adapters(self) -> list[str]:
        return keys.texts_in(self.keys, keys.MERGED_NAMES)

    @property
    def base_repositories(self) -> list[str]:
        urls = (self.text(f"base_model.{n}.repo_url") for n in range(_MOST_BASE_MODELS))
        return list(filter(None, map(_repository_at, urls)))

    def file_name(self, label: str) -> str:
        """By GGUF's naming convention, or as whisper.cpp names its files."""
        if self.container is Container.LEGACY:
            return f"ggml-{self.stem}-{label.lower()}.bin"
        name = f"{self.stem}-{label}{'-LoRA' if self.is_adapter else ''}.gguf"
        return _NO_MODEL.sub(lambda word: word[0].title(), name)

    @property
    def calibration_name(self) -> str:
        return f"{self.stem}.imatrix.gguf"  # llama.cpp passes over names that hold `imatrix`

    @property
    def chart_name(self) -> str:
        return f"{self.stem}.quality.png"


def identity_of(model: LazyModel, edits: Mapping[str, Value | None]) -> Identity:
    stated_keys = without_local_paths(model.metadata) | dict(edits)
    found = {key: value for key, value in stated_keys.items() if value}
    is_legacy = model.container is Container.LEGACY
    if is_legacy and is_folder(model.path):
        found = card_keys(Card(folder_at(model.path, InputFiles())))
    stated = _repository_at(keys.text_in(found, "general.source.repo_url"))
    name = _name_from_path(model) if is_legacy else _conventional_name(model, found)
    merged = keys.texts_in(found, keys.MERGED_NAMES) if keys.NAME not in edits else []
    # With a type in the stem, as in `gemma-3-qat-q4_0`, every file would answer to that tag.
    stem = as_file_name(TYPE_WORD.sub("", as_file_name("-".join([name, *merged])))) or "model"
    return Identity(stem, found, stated or repository_of(model.path), model.container)


def remark_on_gaps(identity: Identity, model: LazyModel) -> None:
    """What a page on the Hub should say, and this one cannot."""
    gaps = {
        "general.name": has_name(identity.keys),
        "general.license": identity.text("license"),
        "general.source.repo_url": identity.repository or identity.is_adapter,
    }
    missing = [key for key, known in gaps.items() if not known]
    if missing and model.container is Container.GGUF:
        note(
            f"The card lacks what the source does not say: {', '.join(missing)}. "
            f"That can be set with {option('metadata', 'FILE')}."
        )


def _repository_at(url: str) -> str | None:
    repository = url.removeprefix(HUB_PAGES).rstrip("/")
    return repository if url.startswith(HUB_PAGES) and REPOSITORY.fullmatch(repository) else None


def has_name(metadata: Mapping[str, Value]) -> bool:
    """llama.cpp's converter names a model after its folder, which may be a hash."""
    name = keys.text_in(metadata, keys.NAME)
    return bool(name) and not is_hash(name)


def _conventional_name(model: LazyModel, metadata: Mapping[str, Value]) -> str:
    """BaseName-SizeLabel-FineTune-Version, unless those parts belong to another name."""
    basename, size, finetune, version = (
        keys.text_in(metadata, f"general.{key}")
        for key in ("basename", "size_label", "finetune", "version")
    )
    name = last_name(keys.text_in(metadata, keys.NAME)) if has_name(metadata) else ""
    name = name or _name_from_path(model)
    words = words_of(name.lower())
    in_parts = words_of(f"{basename} {size} {finetune} {version}".lower())
    size_words = set(words_of(size.lower()))
    if basename and set(words) - size_words == set(in_parts) - size_words:
        return "-".join(filter(None, (basename, size, finetune, version)))
    is_adapter = keys.text_in(metadata, keys.TYPE) == keys.ADAPTER
    if is_adapter or any(map(_SIZE_WORD.fullmatch, words)) or size_words & set(words):
        return name
    return f"{name}-{size or counted_size_label(model)}"


def _name_from_path(model: LazyModel) -> str:
    if is_folder(model.path):
        names = [folder_name(model.path)]
    else:
        place, file = split_location(model.path)
        names = [_AROUND_A_NAME.sub("", file), folder_name(place or os.curdir)]
    telling = (name for name in names if is_telling(name, published=True))
    return next(telling, model.architecture or model.format)


def as_file_name(text: str) -> str:
    """Safe in any file system, shell, URL and Markdown link."""
    name = re.sub(r"(?:[^\w.]|(?<=\.)\.)+", "-", text)
    return name.encode()[:_MOST_NAME_BYTES].decode(errors="ignore").strip("-._")
