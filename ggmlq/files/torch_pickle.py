"""Reading a pickle as data. Nothing that it names is imported or called.

Python's own unpickler is not used: even with `find_class` replaced, it sets attributes, hashes
nested objects and allocates whatever a length asks for.
"""

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import BadValueError, quoted
from .input_file import Cursor

MAX_INSTRUCTIONS = 1 << 22  # a tensor takes about 35

_ORDERED_DICT = "collections.OrderedDict"
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_NUMBERS = {b"J": "<i", b"K": "<B", b"M": "<H", b"G": ">d"}
# These give the layout of the length or index that follows the opcode.
_TEXTS = {b"X": "I", b"\x8c": "B", b"\x8d": "Q", b"T": "I", b"U": "B"}
_BYTES = {b"B": "I", b"C": "B", b"\x8e": "Q", b"\x96": "Q"}
_MEMO_WRITES = {b"q": "B", b"r": "I"}
_MEMO_READS = {b"h": "B", b"j": "I"}
_SHORT_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_MAX_NAME_BYTES = 256


@dataclass(frozen=True)
class Name:
    """The name of a class, function or constant, with its module."""

    text: str


@dataclass(frozen=True, eq=False)
class Call:
    """A call that the pickle asks for, and that is never made."""

    name: str
    arguments: tuple[Any, ...]
    state: list[Any] = field(default_factory=list)  # what the result would then be given


@dataclass(frozen=True, eq=False)
class Reference:
    """A reference to data outside the pickle, which `pickle` calls a persistent id."""

    fields: Any


class Pickle(NamedTuple):
    value: Any
    references: list[Reference]


def read_pickle(cursor: Cursor) -> Pickle:
    """Read one pickle. Sets come back as lists, objects as calls, and all keys as strings."""
    return _Reader(cursor).run()


class _Reader:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._references: list[Reference] = []

    def run(self) -> Pickle:
        for _ in range(MAX_INSTRUCTIONS):
            opcode = self._take(1)
            if opcode == b".":
                return Pickle(self._pop(1)[0], self._references)
            if not self._push_literal(opcode):
                self._execute(opcode)
        raise self._cursor.file.error(
            f"has a pickle over the limit of {MAX_INSTRUCTIONS} instructions; save it in shards"
        )

    def _corrupt(self, problem: str) -> BadValueError:
        return self._cursor.file.error(
            f"is corrupt: near byte {self._cursor.position} its pickle {problem}. "
            "Download or copy it again"
        )

    def _take(self, count: int) -> bytes:
        return self._cursor.take(count, "the pickle")

    def _integer(self, layout: str) -> int:
        return int(self._cursor.unpack(layout, "the pickle")[0])

    def _line(self) -> str:
        line = b""
        while not line.endswith(b"\n"):
            if len(line) > _MAX_NAME_BYTES:
                raise self._corrupt("has a name with no end")
            line += self._take(1)
        return line[:-1].decode(errors="replace")

    def _push_literal(self, opcode: bytes) -> bool:
        value: Any
        if opcode in _CONSTANTS:
            value = _CONSTANTS[opcode]
        elif opcode in _NUMBERS:
            layout = _NUMBERS[opcode]
            value = struct.unpack(layout, self._take(struct.calcsize(layout)))[0]
        elif opcode in _TEXTS:
            value = self._take(self._integer(_TEXTS[opcode])).decode(errors="surrogateescape")
        elif opcode in _BYTES:
            value = self._take(self._integer(_BYTES[opcode]))
        elif opcode == b"\x8a":  # LONG1
            value = int.from_bytes(self._take(self._integer("B")), "little", signed=True)
        elif opcode == b"}":  # EMPTY_DICT
            value = {}
        elif opcode in (b"]", b"\x8f"):  # EMPTY_LIST, EMPTY_SET
            value = []
        else:
            return False
        self._stack.append(value)
        return True

    def _execute(self, opcode: bytes) -> None:
        if opcode in _MEMO_WRITES:
            self._memo[self._integer(_MEMO_WRITES[opcode])] = self._top(object)
        elif opcode == b"\x94":  # MEMOIZE
            self._memo[len(self._memo)] = self._top(object)
        elif opcode == b"(":  # MARK
            self._below_marks.append(self._stack)
            self._stack = []
        elif opcode in (b"a", b"e", b"\x90"):  # APPEND, APPENDS, ADDITEMS
            items = self._pop(1) if opcode == b"a" else self._pop_to_mark()
            self._filled(list).extend(items)
        elif opcode in (b"s", b"u"):  # SETITEM, SETITEMS
            items = self._pop(2) if opcode == b"s" else self._pop_to_mark()
            self._set_items(self._filled(dict), items)
        elif opcode == b"b":  # BUILD; a state_dict's own attributes hold no weights
            state = self._pop(1)
            if not isinstance(self._top(object), dict):
                self._top(Call).state.extend(state)
        elif opcode == b"0":  # POP
            self._pop(1)
        elif opcode == b"1":  # POP_MARK
            self._pop_to_mark()
        elif opcode == b"\x80":  # PROTO
            self._cursor.bounded(self._integer("B"), 5, "the pickle's protocol")
        elif opcode == b"\x95":  # FRAME
            self._take(8)
        else:
            value = self._construct(opcode)
            self._stack.append(value)

    def _construct(self, opcode: bytes) -> Any:
        if opcode in _MEMO_READS:
            index = self._integer(_MEMO_READS[opcode])
            if index not in self._memo:
                raise self._corrupt("refers to a value that it never stored")
            return self._memo[index]
        if opcode in _SHORT_TUPLES:
            return tuple(self._pop(_SHORT_TUPLES[opcode]))
        if opcode == b"t":  # TUPLE
            return tuple(self._pop_to_mark())
        if opcode == b"\x91":  # FROZENSET
            return self._pop_to_mark()
        if opcode == b"Q":  # BINPERSID
            match fields := self._pop(1)[0]:
                case ("module", Name() as kind, *_):  # a model's class, with its source code
                    return kind
            self._references.append(Reference(fields))
            return self._references[-1]
        if opcode in (b"R", b"\x81"):  # REDUCE, NEWOBJ
            return self._call(*self._pop(2))
        if opcode == b"\x92":  # NEWOBJ_EX
            kind, *arguments = self._pop(3)
            return self._call(kind, tuple(arguments))
        if opcode == b"\x93":  # STACK_GLOBAL
            return self._name(*self._pop(2))
        if opcode == b"c":  # GLOBAL
            return self._name(self._line(), self._line())
        raise self._corrupt(f"has the opcode 0x{opcode.hex()}, which torch.save does not write")

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise self._corrupt("takes more values than it gave")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        if not self._below_marks:
            raise self._corrupt("ends a sequence that it never began")
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _top(self, kind: type) -> Any:
        if not self._stack or not isinstance(self._stack[-1], kind):
            raise self._corrupt(f"changes what is no {kind.__name__}")
        return self._stack[-1]

    def _filled(self, kind: type) -> Any:
        """Return the list or dictionary that is being filled, which may be an object's own."""
        if isinstance(top := self._top(object), Call):
            top.state.append(kind())
            return top.state[-1]
        return self._top(kind)

    def _set_items(self, dictionary: dict[str, Any], items: list[Any]) -> None:
        if len(items) % 2:
            raise self._corrupt("has a key without a value")
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing a deeply nested key would overflow the C stack.
            text = str(key) if isinstance(key, (str, int, float)) else f"key{len(dictionary)}"
            if text in dictionary:
                raise self._corrupt(f"has the key {quoted(text)} twice")
            dictionary[text] = value

    def _name(self, module: Any, attribute: Any) -> Name:
        if not (isinstance(module, str) and isinstance(attribute, str)):
            raise self._corrupt("has a name that is no text")
        return Name(f"{module[:_MAX_NAME_BYTES]}.{attribute[:_MAX_NAME_BYTES]}")

    def _call(self, function: Any, arguments: Any) -> Any:
        if isinstance(function, Call):  # such as a method that getattr would find
            return Call("a method", (function, arguments))
        if not (isinstance(function, Name) and isinstance(arguments, tuple)):
            raise self._corrupt("calls what is no function")
        if function.text != _ORDERED_DICT:
            return Call(function.text, arguments)
        dictionary: dict[str, Any] = {}
        if arguments:  # Python 2 gave the items as a list of pairs
            pairs = arguments[0]
            if not isinstance(pairs, list) or any(type(p) is not list for p in pairs):
                raise self._corrupt("makes a dictionary of what is no list of pairs")
            while pairs:  # used up, so that one long list cannot be copied many times
                self._set_items(dictionary, pairs.pop()[:2])
            dictionary = dict(reversed(dictionary.items()))
        return dictionary
