"""Text from a model, made to stay text in YAML and Markdown."""

import re
from collections.abc import Mapping, Sequence

# Underscores within a word, and full stops outside a link, mean nothing to Markdown.
_ACTIVE = re.compile(r"[\\`*\[\]|#~!${}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|@")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def as_markdown(text: str) -> str:
    """On one line, with no markup, HTML or link."""
    plain = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return _ACTIVE.sub(r"\\\g<0>", plain).translate(_ENTITIES)


def as_yaml(text: str) -> str:
    """Always in quotes, or `no` would be false and `1.10` a number."""

    def escaped(character: str) -> str:
        if character in '"\\':
            return "\\" + character
        if 0xD800 <= ord(character) < 0xE000:  # a byte that was not UTF-8
            return "\ufffd"
        return character if character.isprintable() else f"\\U{ord(character):08x}"

    # Some readers end the front matter at three hyphens, wherever they stand.
    return '"' + "".join(map(escaped, text)).replace("---", r"-\x2d-") + '"'


def front_matter(values: Mapping[str, str | Sequence[str]]) -> str:
    """Empty values are left out."""
    lines = []
    for key, value in values.items():
        if value and isinstance(value, str):
            lines.append(f"{key}: {as_yaml(value)}")
        elif value:
            lines += [f"{key}:", *(f"- {as_yaml(item)}" for item in value)]
    return "\n".join(["---", *lines, "---"])


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """All columns but the first are aligned right."""
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *rows))
