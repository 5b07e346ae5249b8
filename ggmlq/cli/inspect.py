"""`ggmlq inspect`."""

import argparse
from collections import Counter
from contextlib import closing
from typing import Any

from ..api.comparison import full_name
from ..errors import printable
from ..model.metadata import Kind, Value
from ..sources.spec import SourceSpec
from .tables import print_json, print_table, shape_text, size_text

_ITEMS_SHOWN = 4


def run(arguments: argparse.Namespace) -> None:
    with closing(SourceSpec(arguments.model).open(headers_only=True)) as model:
        size = model.files.nbytes
    weights = sum(tensor.size for tensor in model.tensors)
    bits = 8 * sum(tensor.nbytes for tensor in model.tensors) / max(weights, 1)
    if arguments.json:
        fields = ("name", "section", "shape", "qtype", "nbytes")
        data: dict[str, Any] = {"path": model.path, "format": model.format, "nbytes": size}
        data["bits_per_weight"] = bits
        data["metadata"] = {key: value.decode() for key, value in model.metadata.items()}
        data["tensors"] = [{name: getattr(t, name) for name in fields} for t in model.tensors]
        print_json(data)
        return
    print_table(["key", "value"], [[key, _preview(value)] for key, value in model.metadata.items()])
    print()
    rows = [
        [full_name(t.name, t.section), shape_text(t.shape), t.qtype.name, size_text(t.nbytes)]
        for t in model.tensors
    ]
    print_table(["tensor", "shape", "type", "size"], rows, right="size")
    types = Counter(tensor.qtype.name for tensor in model.tensors).most_common()
    print(f"\n{printable(model.path)}")
    print(f"{model.format}, {size_text(size)}, {weights:,} weights, {bits:.2f} bits per weight")
    print(f"{len(model.tensors)} tensors: {', '.join(f'{count} {name}' for name, count in types)}")


def _preview(value: Value) -> str:
    if value.kind is not Kind.ARRAY:
        item = value.decode()
        return f"{item:.7g}" if isinstance(item, float) else str(item)[:200]
    kind, count = value.array_head
    items = ", ".join(repr(item)[:24] for item in value.decode(_ITEMS_SHOWN))
    return f"{count} x {kind.name}: {items}{', ...' if count > _ITEMS_SHOWN else ''}"
