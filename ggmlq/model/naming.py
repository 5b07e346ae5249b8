"""The metadata keys that say what a model is, and keeping local paths out of them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .metadata import Kind, Value
from .model import LazyModel

HUB_PAGES = "https://huggingface.co/"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_SIZE = re.compile(r"(?:([0-9]{1,4})x)?([0-9]{1,6}(?:\.[0-9]{1,6})?)([KMBT])", re.I)
_ACTIVE_SIZE = re.compile(r"A[0-9]{1,6}(?:\.[0-9]{1,6})?[KMBT]", re.I)
_VERSION = re.compile(r"v[0-9]+(?:\.[0-9]+)*", re.I)
_UNITS = "KMBT"
_HASH = re.compile(r"[0-9a-f]{32,}", re.I)
_WORKING_WORD = (
    r"model|weights|checkpoint|ckpt|output|out|merged|final|best|last|latest|saved|export|hf"
    r"|pytorch|diffusion|consolidated|global|step|epoch|iter|tmp|[0-9]+"
)
_WORKING_NAME = re.compile(rf"(?>(?:(?:{_WORKING_WORD})(?![a-z])[-_ .]?+)+)", re.I)
PHI3 = "Phi-3"

NAME, TYPE, TAGS = "general.name", "general.type", "general.tags"
TEXT_ONLY = "ggmlq.text_only"  # marks the text part of a multimodal model
ADAPTER, MMPROJ = "adapter", "mmproj"  # types; the usual one is "model"
SAMPLING = "general.sampling."
SAMPLING_KINDS = {
    "sequence": Kind.STRING,
    "top_k": Kind.I32,
    "top_p": Kind.F32,
    "min_p": Kind.F32,
    "xtc_probability": Kind.F32,
    "xtc_threshold": Kind.F32,
    "temp": Kind.F32,
    "penalty_last_n": Kind.I32,
    "penalty_repeat": Kind.F32,
    "mirostat": Kind.I32,
    "mirostat_tau": Kind.F32,
    "mirostat_eta": Kind.F32,
}
TEXT_KEYS = tuple(
    f"general.{name}"
    for name in """type name author version organization finetune basename description quantized_by
    size_label license license.name license.link url doi uuid repo_url source.url source.doi
    source.uuid source.repo_url""".split()
)
TEXT_LIST_KEYS = (TAGS, "general.languages")
BASE_MODEL, DATASET = "general.base_model", "general.dataset"

# ggmlq's own: what was merged, in order.
MERGED_NAMES, MERGED_SCALES = "ggmlq.merged_adapters.names", "ggmlq.merged_adapters.scales"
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


class NameParts(NamedTuple):
    """The parts of a name, called as their keys under `general.` are. Missing ones are empty."""

    basename: str = ""
    size_label: str = ""
    finetune: str = ""
    version: str = ""


def last_name(path: str) -> str:
    """Return a path's last name, whether Windows or POSIX wrote it."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def is_hash(name: str) -> bool:
    return bool(_HASH.fullmatch(name))


def is_working_name(name: str) -> bool:
    """Return whether it is a name such as `checkpoint-500` or `final_model`."""
    return bool(_WORKING_NAME.fullmatch(name))


def reads_as_phi3(name: str) -> bool:
    """Say whether llama.cpp, seeing this name, drops the spaces after special tokens."""
    return "phi-3" in name.lower() or "phi3" in name.lower()


def name_for_tokenizer(name: str, is_phi3: bool) -> str:
    """Respell a name under which llama.cpp would tokenize differently, or refuse the file."""
    if reads_as_phi3(name) == is_phi3:
        return name
    name = re.sub("(phi)[- ]?3", r"\1-3" if is_phi3 else r"\1 3", name, flags=re.I)
    return f"{name} ({PHI3})" if is_phi3 and not reads_as_phi3(name) else name


def words_of(name: str) -> list[str]:
    return name.replace("-", " ").split()


def as_title(name: str) -> str:
    """Turn `gemma-2-9b-it` into "Gemma 2 9b It", as llama.cpp's converter does."""
    return " ".join(
        word.title()
        if word.islower() and word[0].isalpha() and not _VERSION.fullmatch(word)
        else word
        for word in words_of(name)
    )


def parts_of(name: str, weights: int) -> NameParts:
    """Split a name such as `Mistral-7B-Instruct-v0.2`, which has all four parts."""
    words = words_of(name)
    version = words.pop() if words[1:] and _VERSION.fullmatch(words[-1]) else ""
    for at, word in enumerate(words):
        if at and _is_size(word, weights):
            active = bool(words[at + 1 :] and _ACTIVE_SIZE.fullmatch(words[at + 1]))
            end = at + 1 + active
            size = "-".join(words[at:end]).upper().replace("X", "x")
            return NameParts("-".join(words[:at]), size, "-".join(words[end:]), version)
    return NameParts("-".join(words), version=version) if version else NameParts()


def _is_size(word: str, weights: int) -> bool:
    """Say whether a word is near the count of weights, and not, say, a context of 128k."""
    match = _SIZE.fullmatch(word)
    if match is None:
        return False
    stated: float = (
        int(match[1] or 1) * float(match[2]) * 1000 ** (_UNITS.index(match[3].upper()) + 1)
    )
    return weights / 8 <= stated <= weights * 2


def counted_size_label(model: LazyModel) -> str:
    """Return a label such as 135M or 1.7B, or 8x7.2B for 8 experts and 7.2B with one."""
    experts, weights = model.count_setting("expert_count"), model.size
    if experts > 1:
        weights = sum(t.size // experts if t.experts == experts else t.size for t in model.tensors)
    power = min(max((len(str(weights)) - 1) // 3, 1), len(_UNITS))
    number = weights / 1000**power
    label = f"{number:.{0 if round(number) >= 10 else 1}f}{_UNITS[power - 1]}"
    return f"{experts}x{label}" if experts > 1 else label


def text_values(texts: Mapping[str, str]) -> dict[str, Value]:
    """Return the texts as metadata values, leaving out the empty ones."""
    return {key: Value.of(Kind.STRING, text) for key, text in texts.items() if text}


def numbered_keys(prefix: str, entries: Sequence[Mapping[str, str]]) -> dict[str, Value]:
    """Return the keys `PREFIX.count`, `PREFIX.0.name` and so on for a list of entries."""
    keys = {f"{prefix}.count": Value.of(Kind.U32, len(entries))} if entries else {}
    for number, entry in enumerate(entries):
        keys |= text_values({f"{prefix}.{number}.{field}": text for field, text in entry.items()})
    return keys


def texts_in(metadata: Mapping[str, Value], key: str) -> list[str]:
    """Return the text or the array of texts under a key, ignoring any other kind of value."""
    found = metadata[key].decode() if key in metadata else []
    items = found if isinstance(found, list) else [found]
    return [item for item in items if isinstance(item, str) and item.strip()]


def text_in(metadata: Mapping[str, Value], key: str) -> str:
    return next(iter(texts_in(metadata, key)), "")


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
