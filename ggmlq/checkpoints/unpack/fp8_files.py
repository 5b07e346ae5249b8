"""A GGUF file whose weights are F8_E4M3, with their scales as tensors beside them."""

from dataclasses import replace
from functools import partial

from ...kernels.array_checks import Bytes
from ...kernels.pieces import Piece
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...runtimes.weight_scales import with_scales_applied
from .plain import fp8_floats

_OF_ACTIVATIONS = (".input_scale", ".k_scale", ".v_scale")


def unpack_fp8_file(model: LazyModel) -> LazyModel:
    """Return the model with F32 in place of the bytes that the file's reader marked as packed."""
    tensors = [
        replace(t, qtype=QType.F32, read=partial(_read, t), packing=None) if t.packing else t
        for t in model.tensors
        if not t.name.endswith(_OF_ACTIVATIONS)
    ]
    decoded = replace(model, tensors=tensors).with_metadata(
        {"general.file_type": Value.of(Kind.U32, 0)}
    )
    return with_scales_applied(decoded, (tensor for tensor in model.tensors if tensor.packing))


def _read(codes: LazyTensor, piece: Piece) -> Bytes:
    return fp8_floats(codes.read(piece), "F8_E4M3")
