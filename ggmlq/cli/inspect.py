"""`ggmlq inspect`."""

import argparse
import math
from collections import Counter
from dataclasses import dataclass

from ..checkpoints.weights import stored_view
from ..errors import GgmlqError
from ..inputs import memory_text, size_text
from ..model.metadata import Kind, Value
from ..model.naming import TEXT_ONLY
from ..plan.options import Options
from ..runtimes.memory import memory_of_file, usual_context, why_unknown
from ..source import SourceSpec
from .terminal import (
    grouped,
    print_fields,
    print_json,
    print_remarks,
    print_table,
    shape_text,
    ungrouped,
)

_ITEMS_SHOWN = 4
_AS_STORED = "Shown as stored, since it cannot be converted"


@dataclass(frozen=True)
class _Row:
    name: str
    section: str | None
    shape: tuple[int, ...]
    qtype: str
    nbytes: int


@dataclass(frozen=True)
class _Contents:
    path: str
    format: str
    nbytes: int
    metadata: dict[str, Value]
    tensors: list[_Row]
    warning: str | None  # why it cannot be converted
    context: int | None = None
    memory: int | None = None  # that llama.cpp takes for that context

    @property
    def weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(tensor.nbytes for tensor in self.tensors) / max(self.weights, 1)


def run(arguments: argparse.Namespace) -> None:
    contents = _read(SourceSpec(arguments.model), Options.of(arguments.options).context)
    if arguments.json:
        print_json(
            {
                "path": contents.path,
                "format": contents.format,
                "nbytes": contents.nbytes,
                "bits_per_weight": contents.bits_per_weight,
                "context": contents.context,
                "memory": contents.memory,
                "metadata": {key: value.decode() for key, value in contents.metadata.items()},
                "tensors": contents.tensors,
            }
        )
    else:
        _print_contents(contents, arguments.verbose)
    if contents.warning:
        print_remarks([contents.warning], [])


def _read(spec: SourceSpec, context: int | None) -> _Contents:
    try:
        model = spec.open(headers_only=True, file_alone=True)
    except GgmlqError as refusal:
        if context:
            raise
        return _as_stored(spec.path, refusal)
    model.close()
    rows = [_Row(t.name, t.section, t.shape, t.qtype.name, t.nbytes) for t in model.tensors]
    warning = None
    if model.refusal:
        warning = f"{_AS_STORED if model.bare else 'It cannot be converted'}: {model.refusal}"
    elif model.gguf_refusal:
        warning = f"It cannot be converted to GGUF: {model.gguf_refusal}"
    size = model.files.nbytes
    context = context or (None if why_unknown(model) else usual_context(model))
    memory = context and memory_of_file(model, context)
    return _Contents(model.path, model.format, size, model.metadata, rows, warning, context, memory)


def _as_stored(path: str, refusal: GgmlqError) -> _Contents:
    """List the entries of weights that cannot be opened as a model, such as GPTQ's."""
    try:
        (form, notes, entries), size = stored_view(path)
    except (GgmlqError, OSError):
        raise refusal from None
    metadata = {f"safetensors.{key}": Value.of(Kind.STRING, text) for key, text in notes.items()}
    rows = [_Row(entry.name, None, entry.shape, entry.dtype, entry.nbytes) for entry in entries]
    return _Contents(path, form, size, metadata, rows, f"{_AS_STORED}: {refusal}")


def _print_contents(contents: _Contents, verbose: bool) -> None:
    types = Counter(tensor.qtype for tensor in contents.tensors).most_common()
    fields = {
        "format": contents.format,
        "size": size_text(contents.nbytes),
        "weights": f"{contents.weights:,}, at {contents.bits_per_weight:.2f} bits per weight",
        "tensors": ", ".join(f"{count} {name}" for name, count in types) or "none",
    }
    if contents.memory:
        fields["memory"] = (
            f"{memory_text(contents.memory)} in llama.cpp, at {contents.context:,} tokens"
        )
        fields["memory"] += ", without a projector" * (TEXT_ONLY in contents.metadata)
    print_fields(contents.path, fields)
    print()
    print_table(["key", "value"], [[k, _preview(value)] for k, value in contents.metadata.items()])
    print()
    groups = grouped(contents.tensors, lambda tensor: (tensor.shape, tensor.qtype))
    rows = []
    for name, layers, members in ungrouped(contents.tensors) if verbose else groups:
        size = size_text(sum(tensor.nbytes for tensor in members))
        rows.append([name, layers, shape_text(members[0].shape), members[0].qtype, size])
    print_table(["tensor", "layers", "shape", "type", "size"], rows, right="size")


def _preview(value: Value) -> str:
    if value.kind is not Kind.ARRAY:
        item = value.decode()
        return f"{item:.7g}" if isinstance(item, float) else str(item)[:200]
    kind, count = value.array_head
    items = ", ".join(repr(item)[:24] for item in value.decode(_ITEMS_SHOWN))
    return f"{count} x {kind.name}: {items}{', ...' if count > _ITEMS_SHOWN else ''}"
