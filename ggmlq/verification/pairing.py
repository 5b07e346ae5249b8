"""Finding, for each of a file's tensors, the source's weights that it should hold."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from ..kernels.codec import difference
from ..kernels.pieces import Piece
from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Tags, Tensors
from ..run.report import full_name
from ..runtimes.architecture import EMBEDDINGS, OUTPUT
from ..runtimes.joined import JOINED
from .tolerances import error_limit

# llama.cpp takes these tensors either whole or in parts, so converters differ.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    **{whole: joint.parts for whole, joint in JOINED.items()},
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
NUMBERED_EXPERT = re.compile(r"\.experts\.([0-9]+)\.")
_BY_TOKEN = (*EMBEDDINGS, OUTPUT, "output.bias")
_SAMPLE = 1 << 16  # weights, by which a tensor is recognised
_MOST_CHANGE = 0.1  # that a recognised tensor may have, beyond its type's error


@dataclass
class Pairing:
    actual: Tensors  # the file's
    expected: Tensors = field(default_factory=dict)  # by the file's names, and in its layout
    extra: list[str] = field(default_factory=list)  # the file's, which the model does not have
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # the file's, which could not be compared
    lacks_drafting_layers: bool = False


def layer_in(name: str) -> int | None:
    """Return the number of the layer in a checkpoint's name, which is its first number."""
    found = re.search(r"(?:^|\.)([0-9]{1,9})\.", name)
    return int(found[1]) if found else None


def main_layers(model: LazyModel) -> int:
    """Count the layers, without those that only draft tokens."""
    return model.layer_count - model.count_setting("nextn_predict_layers")


def pair_by_name(converted: LazyModel, file: LazyModel, stored: Tensors) -> Pairing:
    """Pair a file with ggmlq's conversion, allowing for the other layouts that llama.cpp takes."""
    ours, theirs = ({full_name(t.name, t.section): t for t in m.tensors} for m in (converted, file))
    for name in [name for name in (*theirs, *ours) if (name in ours) != (name in theirs)]:
        _regroup(name, ours, theirs)
    if embedding := ours.get(EMBEDDINGS[0]):  # a tied output may be stored or left out
        if OUTPUT in theirs:
            ours.setdefault(OUTPUT, embedding)
        elif OUTPUT in ours and views.same_values(ours[OUTPUT], embedding):
            del ours[OUTPUT]
    pairing = Pairing(theirs, {name: ours[name] for name in theirs if name in ours})
    missing = {name: tensor for name, tensor in ours.items() if name not in theirs}
    for name in (name for name in theirs if name not in ours):
        # A matrix that ggmlq cuts up, such as DeepSeek's kv_b_proj, may have been kept whole.
        unused = {n for tensor in missing.values() for n in tensor.checkpoint_names if n in stored}
        if found := _recognised(theirs[name], {n: stored[n] for n in sorted(unused)}, file):
            pairing.expected[name] = found[1]
            missing = {n: t for n, t in missing.items() if t.checkpoint_names != (found[0],)}
        elif _only_drafts(theirs[name], file):
            pairing.unknown.append(name)
        else:
            pairing.extra.append(name)
    if main_layers(file) == file.layer_count:
        needed = {n: tensor for n, tensor in missing.items() if not _only_drafts(tensor, converted)}
        pairing.lacks_drafting_layers, missing = len(needed) < len(missing), needed
    pairing.missing = list(missing)
    return pairing


def pair_by_content(stored: Tensors, file: LazyModel) -> Pairing:
    """Pair a file of an unknown family: each tensor with the one in its layer that it resembles."""
    stored = _with_stacked_experts(stored)
    layers: dict[int | None, Tensors] = defaultdict(dict)
    for name, tensor in stored.items():
        layers[layer_in(name)][name] = tensor
    pairing, taken = Pairing({tensor.name: tensor for tensor in file.tensors}), set()
    examples: dict[Tags, str] = {}  # a source's name, for each part of a layer
    for tensor in file.tensors:
        if found := _recognised(tensor, layers[tensor.tags.layer], file):
            pairing.expected[tensor.name] = found[1]
            taken.add(found[0])
            if tensor.tags.layer is not None:
                examples[tensor.tags._replace(layer=None)] = found[0]
    # What was recognised in one layer should be in the others too, unless it is damaged or lost.
    for (tags, example), layer in product(examples.items(), range(main_layers(file))):
        name = f"{tags.stack}.{layer}.{tags.part}"
        source = example.replace(f"{layer_in(example)}.", f"{layer}.", 1)
        if source in stored and source not in taken and name not in pairing.expected:
            if name in pairing.actual:
                pairing.expected[name] = stored[source]
            else:
                pairing.missing.append(name)
    pairing.unknown = [name for name in pairing.actual if name not in pairing.expected]
    return pairing


def _with_stacked_experts(stored: Tensors) -> Tensors:
    """Stack the experts that are stored one by one, as llama.cpp holds them."""
    tensors: Tensors = {}
    experts: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        if found := NUMBERED_EXPERT.search(name):
            experts[NUMBERED_EXPERT.sub(".experts.", name)][int(found[1])] = tensor
        else:
            tensors[name] = tensor
    for name, by_number in experts.items():
        matrices = [views.as_float32(by_number[number]) for number in sorted(by_number)]
        tensors[name] = views.stack_of(len(matrices), matrices.__getitem__)
    return tensors


def shaped_like(expected: LazyTensor, actual: LazyTensor) -> LazyTensor | None:
    """Return the expected tensor in the shape of the file's, or None if it has another."""
    if actual.name in _BY_TOKEN and () < actual.shape[:1] < expected.shape[:1]:
        # A converter may cut off the rows that no token has. The tokens are checked apart.
        expected = views.sliced(expected, 0, actual.shape[0])
    if _squeezed(expected) != _squeezed(actual):
        return None
    return replace(expected, shape=actual.shape)


def _squeezed(tensor: LazyTensor) -> list[int]:
    return [length for length in tensor.shape if length != 1]


def _only_drafts(tensor: LazyTensor, model: LazyModel) -> bool:
    return (tensor.tags.block or 0) >= max(main_layers(model), 1)


def _regroup(name: str, ours: Tensors, theirs: Tensors) -> None:
    """If this names a joined tensor, join or split ours as the file has it."""
    whole = next((whole for whole in _JOINED if f".{whole}." in name), "")
    parts = [name.replace(whole, part) for part in _JOINED.get(whole, ())]
    if parts and name in theirs and all(p in ours and p not in theirs for p in parts):
        joined = [ours.pop(part) for part in parts]
        if len(joined[0].shape) < 3:
            ours[name] = views.stacked(joined)
        else:
            ours[name] = views.stack_of(
                joined[0].shape[0], lambda n: views.stacked([views.matrix_of(x, n) for x in joined])
            )
    elif parts and name in ours and all(p in theirs and p not in ours for p in parts):
        axis = int(len(ours[name].shape) == 3)
        lengths = [theirs[part].shape[axis] for part in parts]
        if sum(lengths) == ours[name].shape[axis]:
            source, cut = ours.pop(name), views.runs_in_each if axis else views.row_runs
            for n, part in enumerate(parts):
                ours[part] = cut(source, sum(lengths), sum(lengths[:n]), lengths[n])


def rotary_orders(tensor: LazyTensor, file: LazyModel) -> Iterator[LazyTensor]:
    """Yield a query's or key's rows as they would be after reordering, in either direction."""
    counts = {file.count_setting(f"attention.head_count{kind}") for kind in ("", "_kv")}
    for heads in sorted(counts - {0}):
        if tensor.size and tensor.shape and tensor.shape[0] % (2 * heads) == 0:
            yield from (views.rotary_order(tensor, heads, undo=undo) for undo in (False, True))


def sampled_error(expected: LazyTensor, actual: LazyTensor) -> float:
    piece = Piece(0, min(actual.size, max(_SAMPLE // actual.columns, 4) * actual.columns))
    found = difference(expected.read(piece), expected.qtype, actual.read(piece), actual.qtype)
    return found.relative_rmse


def _recognised(
    tensor: LazyTensor, candidates: Tensors, file: LazyModel
) -> tuple[str, LazyTensor] | None:
    """Return the name and values of the candidate that the tensor was made from, if any."""
    best, found = min(error_limit(tensor.qtype) + _MOST_CHANGE, 0.9), None
    for name, stored in candidates.items() if tensor.size else ():
        forms = [stored]
        if tensor.tags.part.startswith(("attn_q", "attn_k")):
            forms += rotary_orders(stored, file)
        if "norm" in tensor.name and len(stored.shape) == 1:  # some families store gains less 1
            forms.append(views.constant(name, stored.read_floats() + 1))
        for form in forms:
            if (shaped := shaped_like(form, tensor)) and (
                error := sampled_error(shaped, tensor)
            ) < best:
                best, found = error, (name, form)
    return found
