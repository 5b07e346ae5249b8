"""What each of a recipe's prunings applies to. Only headers are read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import BadValueError, printable, quoted, suggestion
from ...model.model import LazyModel
from ...model.tags import Role
from ...model.tensor import LazyTensor
from ...parsing.layer_lists import parse_layers
from ...qtype import INTEGERS
from ...transforms.pruning.blocks import Block, Unit, attention_blocks, feed_forward_blocks
from ..recipes.prune import Prune
from .loadable import refuse_fixed_heads, refuse_unknown_neurons


class Subject(NamedTuple):
    """Units that compete with one another."""

    prune: Prune
    units: int
    scored: list[LazyTensor]
    block: Block | None = None
    rows: tuple[int, int] | None = None  # of the one scored tensor: a module's or an expert's
    related: Sequence[LazyTensor] = ()


def is_convolution(tensor: LazyTensor) -> bool:
    return len(tensor.shape) > 2 and tensor.tags.role is Role.OTHER and tensor.tags.like is None


def is_attention_output(tensor: LazyTensor) -> bool:
    return Role.O in (tensor.tags.role, tensor.tags.like) and len(tensor.shape) == 2


def subjects_of(prune: Prune, model: LazyModel) -> list[Subject]:
    matrices = _matching(prune, model)
    if prune.unit is Unit.NEURONS:
        found, needed = _neurons(prune, model, matrices), "gate or up projection"
    elif prune.unit is Unit.HEADS:
        found, needed = _heads(prune, model, matrices), "output projection of attention"
    elif prune.unit is Unit.CHANNELS:
        found, needed = _channels(prune, model, matrices), "convolution"
    else:
        found, needed = _modules(prune, model, matrices), "matrix"
    if not found:
        what = "" if prune.pattern is None else f" that matches {quoted(prune.pattern)}"
        where = "" if prune.layers is None else f" in layers {prune.layers}"
        names, plain = (t.name for t in model.tensors), re.sub(r"[\\^$]", "", prune.pattern or "")
        near = suggestion(plain, names, always=True) if plain and not matrices else ""
        raise BadValueError(
            f"To prune {prune.unit}, {printable(model.path)} has no {needed}{what}{where}.{near}"
        )
    return found


def _matching(prune: Prune, model: LazyModel) -> list[LazyTensor]:
    found = [t for t in model.tensors if len(t.shape) > 1 and t.size and t.qtype not in INTEGERS]
    if prune.layers is not None:
        layers = set(parse_layers(prune.layers, "layers"))
        found = [tensor for tensor in found if tensor.tags.layer in layers]
    if prune.pattern is not None:
        return [tensor for tensor in found if re.search(prune.pattern, tensor.name)]
    if prune.unit is Unit.CHANNELS:
        return found
    return [tensor for tensor in found if tensor.tags.layer is not None and not tensor.tags.kept]


def _neurons(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    blocks, matched, subjects = feed_forward_blocks(model), set(matrices), []
    refuse_unknown_neurons(model, blocks)
    for block in blocks:
        if scored := [tensor for tensor in block.producers if tensor in matched]:
            subjects.append(Subject(prune, block.units, scored, block))
    return subjects


def _heads(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    stated = model.count_setting("attention.head_count")
    if stated and prune.heads not in (None, stated):
        raise BadValueError(
            f"The pruning counts {prune.heads} heads, but {printable(model.path)} has {stated}."
        )
    if prune.shrinks:
        refuse_fixed_heads(model)
        blocks = [block for block in attention_blocks(model) if block.consumer in matrices]
        return [Subject(prune, block.units, [block.consumer], block) for block in blocks]
    outputs = list(filter(is_attention_output, matrices))
    if prune.pattern is not None and not any(map(is_attention_output, model.tensors)):
        outputs = [tensor for tensor in matrices if len(tensor.shape) == 2]  # the user knows
    heads = prune.heads or stated
    for tensor in outputs:
        if not heads or tensor.columns % heads:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has {tensor.columns} columns, and the "
                "pruning must give a number of heads that divides them."
            )
    return [Subject(prune, heads, [tensor]) for tensor in outputs]


def _channels(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    convolutions, related = list(filter(is_convolution, matrices)), []
    if prune.related is not None and convolutions:
        related = [t for t in model.tensors if t.shape and re.search(prune.related, t.name)]
        channels = convolutions[0].shape[0]
        fit = all(t.shape[min(len(t.shape) - 1, 1)] == channels for t in related)
        if convolutions[1:] or not related or not fit:
            raise BadValueError(
                f"{printable(model.path)}: {quoted(prune.related)} must match tensors that take "
                f"the {channels} channels of one convolution, {convolutions[0].label}."
            )
    return [Subject(prune, t.shape[0], [t], None, (0, t.shape[0]), related) for t in convolutions]


def _modules(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    """Each expert, and each of the modules that were fused into a tensor, is pruned by itself."""
    subjects = []
    for tensor in matrices:
        is_stack = len(tensor.shape) > 2 and not is_convolution(tensor)
        if prune.unit is Unit.ROWS and is_stack:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} is a stack of matrices, such as "
                "experts, and rows are pruned only in plain ones. Leave it out, or prune weights."
            )
        count = tensor.shape[0] if is_stack else len(tensor.checkpoint_names)
        count = count if count and tensor.shape[0] % count == 0 else 1
        parts = range(count) if prune.parts is None else parse_layers(prune.parts, "parts")
        if max(parts) >= count:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has no part {max(parts)}; it has "
                f"{count}, numbered from 0."
            )
        rows = tensor.shape[0] // count
        units = rows if prune.unit is Unit.ROWS else tensor.size // count
        for part in parts:
            subjects.append(Subject(prune, units, [tensor], rows=(part * rows, (part + 1) * rows)))
    return subjects
