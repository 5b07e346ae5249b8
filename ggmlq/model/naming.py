"""The metadata keys that say what a model is, and the parts that GGUF sees in its name."""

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
ADAPTER = "adapter"  # a type; the usual one is "model"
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
