"""Reading a tokenizer's JSON file without ever holding its long lists as Python objects.

Parsed whole, Gemma's 33 MB would take ten times that. So a long list or object is cut at commas,
and each part is parsed by itself and kept in marshal's compact form until it is asked for.
"""

import json
import marshal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from ..containers.folder import Folder
from ..parsing.settings import Settings

_PART_CHARACTERS = 1 << 16
_STREAMED_SIZES = range(1 << 20, 256 << 20)
_LONG_MEMBERS = ("vocab", "merges")
_CLOSERS = {"[": "]", "{": "}"}
_CUTS_TRIED = 16


@dataclass(frozen=True)
class _LongMember:
    kind: type
    parts: list[bytes]

    def __str__(self) -> str:
        return f"a long {self.kind.__name__}"


def read_large_json(folder: Folder, name: str) -> Settings:
    """Its vocabulary and merges can be read only through `batches`."""
    if folder.find(name):
        file = folder.open(name)
        file.close()
        if file.size in _STREAMED_SIZES:
            try:
                with open(file.path, encoding="utf-8-sig", newline="") as text:
                    return Settings(_Parser(text).document(), file.path)
            except (ValueError, RecursionError):
                pass  # the plain parser takes other encodings and layouts, and explains faults
    return folder.settings(name)


def holds_list(settings: Settings, key: str) -> bool:
    member = settings.get(key)
    return member.kind is list if isinstance(member, _LongMember) else isinstance(member, list)


def batches(settings: Settings, key: str, kind: type) -> Iterator[Any]:
    """The lists or dicts that together make up one member."""
    member = settings.get(key)
    if isinstance(member, _LongMember) and member.kind is kind:
        return map(marshal.loads, member.parts)
    return iter([settings.typed(key, kind)])


class _Parser:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text = file, ""
        self._decode = json.JSONDecoder().raw_decode

    def document(self) -> dict[str, Any]:
        members = self._object()
        if self._peek():
            raise ValueError("text after the end")
        return members

    def _read(self, count: int) -> bool:
        more = self._file.read(count)
        self._text += more
        return bool(more)

    def _peek(self) -> str:
        """The next character other than white space, or nothing at the end of the file."""
        while True:
            self._text = self._text.lstrip(" \t\r\n")
            if self._text or not self._read(_PART_CHARACTERS):
                return self._text[:1]

    def _take(self, allowed: str) -> str:
        character = self._peek()
        if not character or character not in allowed:
            raise ValueError("an unexpected character")
        self._text = self._text[1:]
        return character

    def _object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        self._take("{")
        while True:
            key = self._value()
            if not isinstance(key, str) or len(members) > 100:
                raise ValueError("not a tokenizer's layout")
            self._take(":")
            if key == "model":
                members[key] = self._object()
            elif key in _LONG_MEMBERS and self._peek() in _CLOSERS:
                members[key] = self._long_member()
            else:
                members[key] = self._value()
            if self._take(",}") == "}":
                return members

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text)
            except json.JSONDecodeError:
                value, end = None, len(self._text)
            if end < len(self._text):  # or else a number might go on
                self._text = self._text[end:]
                return value
            if not self._read(max(len(self._text), _PART_CHARACTERS)):
                raise ValueError("a value has no end")

    def _long_member(self) -> _LongMember:
        opener = self._take("[{")
        parts, ended = [], False
        while not ended:
            items, ended = self._part(opener)
            parts.append(marshal.dumps(items))
        return _LongMember(list if opener == "[" else dict, parts)

    def _part(self, opener: str) -> tuple[Any, bool]:
        """Some whole items, and whether they are the last.

        A cut inside a string or an inner list leaves that open, so it cannot parse by accident.
        """
        separator = _CLOSERS.get(self._peek(), "") + ","
        self._read(_PART_CHARACTERS)
        for cut in self._cuts(separator):
            trial = opener + self._text[:cut] + _CLOSERS[opener]
            try:
                items, end = self._decode(trial)
            except json.JSONDecodeError:
                continue
            if end < len(trial):
                self._text = self._text[end - 1 :]
                return items, True
            if cut < len(self._text):
                self._text = self._text[cut + 1 :]
                return items, False
        raise ValueError("no place to cut")

    def _cuts(self, separator: str) -> Iterator[int]:
        """The commas of the last few separators, and then the end of what has been read."""
        at = len(self._text)
        for _ in range(_CUTS_TRIED):
            at = self._text.rfind(separator, 0, at)
            if at < 0:
                break
            yield at + len(separator) - 1
        yield len(self._text)
