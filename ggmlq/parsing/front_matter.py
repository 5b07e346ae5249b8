"""The YAML at the top of a model card, as far as it holds texts and lists of texts.

A YAML library is not used, since the bytes of a file must not depend on what is installed. Each
key is read only when asked for, so an odd one spoils no other. Nothing becomes a number or a
boolean: `no` is Norwegian, and `1.10` a version.
"""

import re

_FENCED = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.S | re.M)
_KEY = re.compile(r"""(["']?)(\w[\w./-]*)\1[ \t]*:(?=\s|$)""")
_SPACE = re.compile(r"(?>(?:\s+|#[^\n]*)*)")  # with comments
_ANCHOR = re.compile(r"&[\w-]+(?=\s)")
_SINGLE_QUOTED = re.compile(r"'((?>(?:[^']++|'')*))'")
_DOUBLE_QUOTED = re.compile(r'"((?>(?:[^"\\]++|\\.)*))"', re.S)
_PLAIN = re.compile(r"(?>(?:[^\s:#]++|:(?=\S)|(?<=\S)#|\s++(?!#))+)")
_PLAIN_IN_BRACKETS = re.compile(r"(?>(?:[^\s:#,\[\]{}]++|:(?=[^\s,\]])|(?<=\S)#|\s++(?!#))+)")
_NOT_PLAIN = re.compile(r"[\[\]{},&*!|>%@`\"']|[-?](?=\s|$)")
_BLOCK_HEAD = re.compile(r"([|>])[-+]?[ \t]*(?:#[^\n]*)?(?:\n|$)")
_BREAK = r"(?<![ \t])[ \t]*+\n\s*"
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|\n[ \t]*|.)"
_ESCAPED = dict(
    zip('0abtnvfre "/\\N_LP', '\0\a\b\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True)
)
_NULLS = ("~", "null", "Null", "NULL")


class UnreadableError(ValueError):
    """It is not YAML, or is more than texts and lists of them."""


class FrontMatter:
    def __init__(self, card: str) -> None:
        fenced = _FENCED.match(card)
        if not fenced and re.match(r"\s*---[ \t]*\n\w[\w-]*:", card):
            raise UnreadableError("it has no closing ---")
        self._lines: dict[str, list[str]] = {}
        lines = fenced[1].split("\n") if fenced else []
        content = [line for line in lines if _has_content(line)]
        if content and not _KEY.match(content[0].lstrip()):
            raise UnreadableError("it does not start with a key")
        margin = _indent(content[0]) if content else 0
        current: list[str] = []
        for line in lines:
            line = line[min(margin, _indent(line)) :]
            if key := _KEY.match(line):
                current = self._lines[key[2]] = [line[key.end() :]]
            else:
                current.append(line)

    def texts(self, key: str) -> list[str]:
        """One text counts as a list of one. Nulls and empty texts are left out."""
        source = "\n".join(self._lines.get(key, []))
        at = _skip(source, 0)
        if anchor := _ANCHOR.match(source, at):
            at = _skip(source, anchor.end())
        if source.startswith("[", at):
            items = _bracketed(source, at + 1)
        elif re.match(r"-(\s|$)", source[at : at + 2]) and "\n" in source[:at]:
            items = _dashed(source[source.rindex("\n", 0, at) + 1 :])
        else:
            items = [_only_scalar(source[at:])]
        return [item.strip() for item in items if item.strip()]


def _has_content(line: str) -> bool:
    return line.strip()[:1] not in ("", "#")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _skip(source: str, at: int) -> int:
    space = _SPACE.match(source, at)
    return space.end() if space else at


def _dashed(source: str) -> list[str]:
    dash = re.compile(rf"^[ \t]{{0,{_indent(source)}}}-(?=\s|$)", re.M)
    return [_only_scalar(item) for item in dash.split(source)[1:]]


def _bracketed(source: str, at: int) -> list[str]:
    items = []
    while not source.startswith("]", at := _skip(source, at)):
        item, at = _scalar(source, at, _PLAIN_IN_BRACKETS)
        items.append(item)
        at = _skip(source, at)
        if source.startswith(",", at):
            at += 1
        elif not source.startswith("]", at):
            raise UnreadableError("its list is not closed, or holds more than texts")
    _expect_end(source, at + 1)
    return items


def _only_scalar(source: str) -> str:
    at = _skip(source, 0)
    if at == len(source):
        return ""
    if head := _BLOCK_HEAD.match(source, at):
        return _block(source[head.end() :], folds=head[1] == ">")
    text, at = _scalar(source, at, _PLAIN)
    _expect_end(source, at)
    return text


def _expect_end(source: str, at: int) -> None:
    if _skip(source, at) < len(source):
        raise UnreadableError("it is neither a text nor a list of texts")


def _scalar(source: str, at: int, plain: re.Pattern[str]) -> tuple[str, int]:
    """The text, and where it ends."""
    if match := _SINGLE_QUOTED.match(source, at):
        return re.sub(_BREAK, _resolved, match[1]).replace("''", "'"), match.end()
    if match := _DOUBLE_QUOTED.match(source, at):
        text = re.sub(f"{_ESCAPE}|{_BREAK}", _resolved, match[1])
        # JSON's writers escape the two halves of a large character one by one.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), match.end()
    match = plain.match(source, at)
    if match is None or _NOT_PLAIN.match(source, at):
        raise UnreadableError("it is neither a text nor a list of texts")
    text = re.sub(_BREAK, _resolved, match[0].rstrip())
    return "" if text in _NULLS else text, match.end()


def _resolved(match: re.Match[str]) -> str:
    """An escape's character. One line break is a space, and each further one a line break."""
    found = match[0]
    if not found.startswith("\\"):
        return "\n" * (found.count("\n") - 1) or " "
    if found[1] == "\n":
        return ""
    if len(found) > 2 and int(found[2:], 16) <= 0x10FFFF:
        return chr(int(found[2:], 16))
    if found[1] not in _ESCAPED:
        raise UnreadableError("it has an unknown escape")
    return _ESCAPED[found[1]]


def _block(source: str, folds: bool) -> str:
    lines = source.split("\n")
    margin = next((_indent(line) for line in lines if line.strip()), 0)
    outside = [line for line in lines if line.strip() and _indent(line) < max(margin, 1)]
    _expect_end("\n".join(outside), 0)
    text = "\n".join(line[margin:] for line in lines if line not in outside)
    return re.sub(r"(?<=\S)\n+(?=\S)", _resolved, text) if folds else text
