"""Lists of layers, such as "0-3,7"."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral

from ..errors import BadValueError, quoted

MAX_LAYERS = 1 << 16

_LAYER_SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def layer_spans(value: object, what: str) -> list[range]:
    spans, count = [], 0
    for item in value.split(",") if isinstance(value, str) else _items(value):
        ends = _LAYER_SPAN.fullmatch(str(item)) if isinstance(item, (str, Integral)) else None
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        count += len(span)
        if not span or max(span.stop, count) > MAX_LAYERS:
            raise BadValueError(f'{what} takes layer numbers such as "0-3,7", not {quoted(value)}.')
        spans.append(span)
    return spans


def parse_layers(value: object, what: str) -> list[int]:
    return [layer for span in layer_spans(value, what) for layer in span]


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


def format_layers(layers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for layer in layers:
        if spans and spans[-1][1] == layer - 1:
            spans[-1][1] = layer
        else:
            spans.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
