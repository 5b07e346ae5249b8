"""Putting a stranger's text, such as a model's name or its chat template, on a page."""

import re
from urllib.parse import quote

# Underscores within a word, and full stops outside a link, mean nothing to Markdown.
_ACTIVE = re.compile(r"[\\`*\[\]|#~!${}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|@")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def as_markdown(text: str) -> str:
    """Return the text on one line, and with no markup, HTML or link."""
    return _ACTIVE.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def file_link(name: str) -> str:
    return f"[{as_markdown(name)}]({quote(name)})"


def code_block(language: str, *lines: str) -> str:
    """Return the lines in a fence that none of them can close."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("(?m)^[ \t]*(`+)", text))])
    return f"{fence}{language}\n{text}\n{fence}"
