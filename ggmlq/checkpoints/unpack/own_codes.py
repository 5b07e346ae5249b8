"""A packed model's other form, in which each weight has the very codes that it was saved with.

The model is converted a second time, from blocks in place of floats. Moving rows keeps blocks as
they are. Whatever must decode them, such as merging an adapter, leaves a tensor as it was in the
first conversion.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...model import views
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tensors
from ...qtype import is_quantized
from ...remarks import collecting
from ...runtimes.weight_scales import scalable_weights, scale_name
from .packed import PackedWeight


def in_own_codes(
    model: LazyModel,
    stored: Sequence[LazyTensor],
    convert: Callable[[list[LazyTensor]], LazyModel],
) -> LazyModel:
    """Return the model that `convert` made of `stored`, with blocks wherever they can be kept."""
    second_scales: Tensors = {}  # by the packed weight's name
    with collecting():  # the first conversion made these remarks
        converted = convert([_as_blocks(tensor, second_scales) for tensor in stored])
    in_blocks = {t.name: t for t in converted.tensors if t.packing and is_quantized(t.qtype)}
    tensors, beside, scalable = [], [], scalable_weights(model)
    for tensor in model.tensors:
        twin = in_blocks.get(tensor.name)
        if twin is None or twin.packing is None or tensor.tags.kept:
            tensors.append(tensor)
            continue
        parts = twin.packing.parts
        if scales := [second_scales[name] for name in parts if name in second_scales]:
            if not (twin.name in scalable and len(scales) == len(parts) == twin.experts):
                tensors.append(tensor)
                continue
            beside.append(replace(views.stacked(scales), name=scale_name(twin)))
        tensors.append(twin)
    return replace(model, tensors=tensors + beside)


def _as_blocks(tensor: LazyTensor, second_scales: Tensors) -> LazyTensor:
    blocks = tensor.read.blocks() if isinstance(tensor.read, PackedWeight) else None
    if blocks is None or tensor.packing is None:
        return tensor
    if blocks.second_scale:
        second_scales[tensor.packing.parts[0]] = blocks.second_scale
    return replace(
        tensor,
        qtype=blocks.qtype,
        read=views.reader_of_rows(tensor.columns, blocks.qtype, blocks.rows),
        packing=tensor.packing._replace(rounded=blocks.rounded),
    )
