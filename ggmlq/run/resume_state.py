"""The stored state of a run that can be resumed. docs/large-models.md describes it."""

import json
import zlib
from dataclasses import astuple
from typing import Any, NamedTuple

from ..encoding.codec import Difference
from .tally import Finished
from .tasks import Outcome

VERSION = 1


class UnusableStateError(Exception):
    """Its message is a clause that says why."""


class OtherRunError(UnusableStateError):
    """The work is sound, but this run cannot go on with it."""


class State(NamedTuple):
    made_from: dict[str, str]  # digests of all that decides the bytes
    tensors: dict[int, Finished]


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def state_bytes(state: State) -> bytes:
    tensors = [
        [index, weights, [[*astuple(o.difference), o.histogram] for o in outcomes]]
        for index, (weights, outcomes) in state.tensors.items()
    ]
    content = {"made_from": state.made_from, "tensors": tensors}
    return json.dumps({"version": VERSION, "crc32": _checksum(content), **content}).encode()


def parse_state(data: bytes) -> State:
    try:
        content = json.loads(data)
        if content.pop("version") != VERSION:
            raise OtherRunError("its state has a format that this ggmlq does not read")
        _require(content.pop("crc32") == _checksum(content))
        tensors = {
            _count(index): Finished(_count(weights), [_outcome(*row) for row in rows])
            for index, weights, rows in content["tensors"]
        }
        return State(dict(content["made_from"]), tensors)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UnusableStateError("its state is damaged") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _count(value: Any) -> int:
    _require(type(value) is int and value >= 0)
    return int(value)


def _outcome(signal: Any, noise: Any, max_error: Any, not_finite: Any, counts: Any) -> Outcome:
    sums = signal, noise, max_error
    _require(all(type(value) is float and not value < 0 for value in sums))
    _require(counts is None or len(counts) == 16)
    histogram = None if counts is None else [_count(count) for count in counts]
    return Outcome(Difference(*sums, _count(not_finite)), histogram)
