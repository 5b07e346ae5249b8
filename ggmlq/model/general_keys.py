"""The keys that say what a model is, as llama.cpp's converter writes them."""

from collections.abc import Mapping, Sequence

from .metadata import Kind, Value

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


def text_values(texts: Mapping[str, str]) -> dict[str, Value]:
    """Empty texts are left out."""
    return {key: Value.of(Kind.STRING, text) for key, text in texts.items() if text}


def numbered_keys(prefix: str, entries: Sequence[Mapping[str, str]]) -> dict[str, Value]:
    """`PREFIX.count`, then `PREFIX.0.name` and so on."""
    keys = {f"{prefix}.count": Value.of(Kind.U32, len(entries))} if entries else {}
    for number, entry in enumerate(entries):
        keys |= text_values({f"{prefix}.{number}.{field}": text for field, text in entry.items()})
    return keys


def texts_in(metadata: Mapping[str, Value], key: str) -> list[str]:
    """A text or an array of them. A file may hold anything under any key; the rest is ignored."""
    found = metadata[key].decode() if key in metadata else []
    items = found if isinstance(found, list) else [found]
    return [item for item in items if isinstance(item, str) and item.strip()]


def text_in(metadata: Mapping[str, Value], key: str) -> str:
    return next(iter(texts_in(metadata, key)), "")
