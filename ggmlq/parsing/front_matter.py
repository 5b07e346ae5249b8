"""The YAML at the top of a model card, as far as it holds texts and lists of texts."""

import re
from typing import Any

_FENCED = re.compile(r"\s*(---[ \t]*\n.*?)^(?:---|\.\.\.)[ \t]*$", re.S | re.M)
_NOTHING = ("", "~", "null", "Null", "NULL")


class UnreadableError(ValueError):
    """It is not YAML, or is more than texts and lists of them."""


class FrontMatter:
    """Nothing becomes a number or a boolean: `no` is Norwegian, and `1.10` a version."""

    def __init__(self, card: str) -> None:
        fenced = _FENCED.match(card)
        if not fenced and re.match(r"\s*---[ \t]*\n\w[\w-]*:", card):
            raise UnreadableError("it has no closing ---")
        self._values = _parsed(fenced[1]) if fenced else {}

    def texts(self, key: str) -> list[str]:
        """Return a key's texts, without the nulls. One text counts as a list of one."""
        value = self._values.get(key, [])
        items: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise UnreadableError("it is neither a text nor a list of texts")
        # JSON's writers escape the two halves of a large character one by one.
        texts = (
            item.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for item in items
        )
        return [text.strip() for text in texts if text.strip() not in _NOTHING]


def _parsed(text: str) -> dict[str, object]:
    import yaml  # late, since only a source with a card needs it

    try:
        values = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise UnreadableError(f"it is not valid YAML{place}") from None
    if not isinstance(values, dict):
        raise UnreadableError("it holds no keys")
    return values
