"""Keeping the folders of somebody's machine out of what a file says about itself."""

import os
import re
from collections.abc import Mapping, Sequence

from .metadata import Kind, Value
from .naming import (
    NAME,
    REPOSITORY,
    TAGS,
    is_working_name,
    last_name,
    name_for_tokenizer,
    reads_as_phi3,
    texts_in,
)

_DESCRIBING = ("general.", "quantize.", "safetensors.")
_ROOT = r"(?:file://|~\w*|\.{1,2}|[A-Za-z]:|\$\w+)?[/\\]+"
_WORD = r"""[^\s/\\"'<>]+"""
_FOLDERS_IN_TEXT = re.compile(
    rf"""(?<![^\s"'`(\[=,;:])(?!(?<=:)//){_ROOT}(?:{_WORD}(?: {_WORD})?[/\\]+)+(?=[^\s/\\])"""
)
_USUAL_FOLDER = re.compile(
    r"(?:my[-_]?|local[-_]?)?(?:data|dataset|model|run|result|save|saved_model|experiment|work"
    r"|workspace|cache|home|user|project|client|train|training|adapter|log|artifact|download)s?",
    re.I,
)
_FILE_ENDING = re.compile(
    r".*\.(?:jsonl?|csv|tsv|txt|parquet|arrow|gz|zst|zip|py|ya?ml|safetensors|bin|pth?|ckpt)", re.I
)


def is_repository(mention: str, folder: str | None = None) -> bool:
    """Tell the Hub's `owner/name` from a relative path, by its words or by lying in `folder`.

    `folder` is the model's own. Looking anywhere else would make a file's bytes depend on where the
    command is run, or on where the model is kept.
    """
    if not REPOSITORY.fullmatch(mention):
        return False
    owner, name = mention.split("/")
    return not (
        _USUAL_FOLDER.fullmatch(owner)
        or is_working_name(owner.removesuffix("s"))
        or re.fullmatch(r"checkpoint-[0-9]+", name)
        or _FILE_ENDING.fullmatch(name)
        or (folder is not None and os.path.exists(os.path.join(folder, mention)))
    )


def _is_local_path(mention: str, folder: str | None = None) -> bool:
    has_folders = "/" in mention or "\\" in mention
    is_address = mention.startswith(("https://", "http://", "hf://", "doi:"))
    return has_folders and not is_address and not is_repository(mention, folder)


def public_tags(tags: Sequence[str], folder: str | None = None) -> list[str]:
    """Drop the tags that hold a local path, as PEFT's `base_model:adapter:/home/me/base` does."""
    labels = r"^(?:(?!https?:|hf:|doi:)\w{2,}:)+"
    return [tag for tag in tags if not _is_local_path(re.sub(labels, "", tag), folder)]


def without_local_paths(metadata: Mapping[str, Value]) -> dict[str, Value]:
    """Cut each path in the keys that describe a model down to its last name."""
    cleaned = dict(metadata)
    for key in filter(lambda key: key.startswith(_DESCRIBING), metadata):
        texts = texts_in(metadata, key)
        public = [
            _public_text(key, text) for text in (public_tags(texts) if key == TAGS else texts)
        ]
        if public == texts:
            continue
        if not public:
            del cleaned[key]
        elif metadata[key].kind is Kind.ARRAY:
            cleaned[key] = Value.array(Kind.STRING, public)
        else:
            cleaned[key] = Value.of(Kind.STRING, public[0])
    return cleaned


def _public_text(key: str, text: str) -> str:
    if text.startswith("data:"):  # a thumbnail, whose base64 has slashes
        return text
    is_name = key == NAME or re.fullmatch(r"general\.(basename|(base_model|dataset)\..*)", key)
    starts_as_path = re.match(_ROOT, text) and not key.endswith("description")
    is_path = starts_as_path or (is_name and " " not in text and _is_local_path(text))
    if is_path or key.startswith("quantize.imatrix."):
        public = last_name(text)
    else:
        public = _FOLDERS_IN_TEXT.sub("", text)
    if key == NAME and public != text:
        return name_for_tokenizer(public, reads_as_phi3(text))
    return public
