"""Text from a model, made to stay text in YAML and Markdown."""

import re
from collections.abc import Mapping, Sequence

import yaml

# Underscores within a word, and full stops outside a link, mean nothing to Markdown.
_ACTIVE = re.compile(r"[\\`*\[\]|#~!${}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|@")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def as_markdown(text: str) -> str:
    """On one line, with no markup, HTML or link."""
    return _ACTIVE.sub(r"\\\g<0>", _one_line(text)).translate(_ENTITIES)


def front_matter(values: Mapping[str, str | list[str]]) -> str:
    """Empty values are left out."""

    def plain(text: str) -> str:
        """Some readers end the front matter at three hyphens, wherever they stand."""
        return re.sub("-{3,}", "--", _one_line(text))

    fields = {
        key: plain(value) if isinstance(value, str) else list(map(plain, value))
        for key, value in values.items()
        if value
    }
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """All columns but the first are aligned right."""
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *rows))
