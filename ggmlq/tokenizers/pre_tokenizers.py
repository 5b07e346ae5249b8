"""Recognising how tokenizer.json splits text, which a GGUF file can only name."""

from typing import Any

from ..parsing.settings import Settings, shown

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "llama-bpe": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*"
    rf"|{_SPACES}",
}
# The settings that decide the pieces, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "ByteLevel": {"add_prefix_space": True, "use_regex": True},
    "Digits": {"individual_digits": False},
    "Split": {"pattern": None, "behavior": None, "invert": False},
}
_KNOWN: dict[str, list[tuple[Any, ...]]] = {
    "gpt-2": [("ByteLevel", False, True)],
    "smollm": [("Digits", True), ("ByteLevel", False, True)],
    **{
        name: [("Split", {"Regex": pattern}, "Isolated", False), ("ByteLevel", False, False)]
        for name, pattern in SPLIT_PATTERNS.items()
    },
}
OVERRIDE = "if llama.cpp has a name for it, pass that as --pre-tokenizer NAME"


def steps(tokenizer: Settings, stage: str) -> list[Settings]:
    """The parts of the normalizer, the pre-tokenizer or the post-processor, in their order."""
    step = tokenizer.section(stage)
    if step.get("type") != "Sequence":
        return [step] if step.values else []
    lists = ("normalizers", "pretokenizers", "processors")
    return [part for key in lists for part in step.sections(key)]


def recognise(tokenizer: Settings) -> str:
    for step in steps(tokenizer, "normalizer"):
        if step.get("type") != "NFC":  # which leaves nearly all text as it is
            raise tokenizer.error(f"the normalizer {shown(step.values)} is unknown; {OVERRIDE}")
    found = []
    for step in steps(tokenizer, "pre_tokenizer"):
        kind = step.typed("type", str)
        found.append((kind, *(step.get(*pair) for pair in _SETTINGS.get(kind, {}).items())))
    for name, known in _KNOWN.items():
        if found == known:
            return name
    raise tokenizer.error(
        f"the pre-tokenizer {shown(found)} is none of {', '.join(_KNOWN)}; {OVERRIDE}"
    )
