"""Laying out a safetensors file."""

import json
import struct
from collections.abc import Sequence
from typing import Any

from ..errors import BadValueError
from .layout import FileLayout, OutputTensor

_ALIGNMENT = 8


def lay_out_safetensors(path: str, tensors: Sequence[OutputTensor]) -> FileLayout:
    """The format allows no gaps, so the widest types come first, and all are aligned."""
    ordered = sorted(tensors, key=lambda output: -output.qtype.block_bytes)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers asks for this
    end = 0
    for output in ordered:
        span = [end, end + output.nbytes]
        shape, end = list(output.tensor.shape), span[1]
        header[output.tensor.name] = {
            "dtype": output.qtype.name,
            "shape": shape,
            "data_offsets": span,
        }
        try:
            output.tensor.name.encode()
        except UnicodeEncodeError:
            raise BadValueError(
                f"The name of {output.tensor.label} is not UTF-8, which safetensors needs. Write "
                "a GGUF file."
            ) from None
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    layout = FileLayout(path)
    layout.add_bytes(struct.pack("<Q", len(text)) + text)
    for output in ordered:
        layout.add_tensor(output)
    return layout
