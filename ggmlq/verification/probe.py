"""A probe: a file's first layers, as a small GGUF file of their own for llama.cpp to run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import GgmlqError
from ..files.destinations import check_space
from ..files.gguf import lay_out_file
from ..files.output_file import OutputTensor
from ..kernels.pieces import pieces
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import INTEGERS, nbytes
from ..runtimes.architecture import EMBEDDINGS
from ..runtimes.layers import KeepLayers
from .pairing import main_layers

_FEW_WEIGHTS = 1 << 25  # A model whose layers have no more is run whole.
_MANY_WEIGHTS = 1 << 29  # With more, no layer is added, and experts are left out.
_MOST_TOKENS = 4096
_BY_EXPERT = re.compile(r"_exps\.|ffn_gate_inp\.|exp_probs_b\.")
_TOKEN_TYPES = "tokenizer.ggml.token_type_count"


class Cut(NamedTuple):
    """How much of a model both sides run, from the start of each."""

    layers: int
    tokens: int | None  # of the vocabulary; None keeps them all
    experts: int | None


def vocabulary_size(model: LazyModel) -> int:
    return next((t.shape[0] for t in model.tensors if t.name == EMBEDDINGS[0] and t.shape), 0)


def choose_cut(file: LazyModel, kinds: Sequence[object], *, all_tokens: bool) -> Cut:
    """Keep the first of each kind of layer. `kinds` has what the source's config says of each."""
    count = main_layers(file)
    parts: list[set[object]] = [{repr(kind)} for kind in kinds]
    sizes = [0] * count
    for tensor in file.tensors:
        if tensor.tags.layer is not None and tensor.tags.layer < count:
            parts[tensor.tags.layer].add((tensor.tags.stack, tensor.tags.part, tensor.shape))
            sizes[tensor.tags.layer] += tensor.size
    layers = 1 + max(map(parts.index, parts))
    if sum(sizes) <= _FEW_WEIGHTS:
        layers = count
    elif layers == 1 and sum(sizes[:2]) <= _MANY_WEIGHTS:
        layers = min(2, count)  # so that one layer's output is another's input
    while layers < count and not _can_keep(file, layers):
        layers += 1
    # llama.cpp reads the number of token types only with a vocabulary.
    all_tokens |= _TOKEN_TYPES in file.metadata
    tokens = None if all_tokens else min(vocabulary_size(file), _MOST_TOKENS)
    return Cut(
        layers, tokens, _fewer_experts(file) if sum(sizes[:layers]) > _MANY_WEIGHTS else None
    )


def _can_keep(file: LazyModel, layers: int) -> bool:
    try:
        KeepLayers(tuple(range(layers))).apply(file)
    except GgmlqError:
        return False
    return True


def _fewer_experts(file: LazyModel) -> int | None:
    """Return a number of experts that leaves the router a choice, within each group too.

    It is small, since transformers stacks a layer's experts in memory.
    """
    count, used = file.count_setting("expert_count"), file.count_setting("expert_used_count")
    groups = max(file.count_setting("expert_group_count"), 1)
    groups_used = max(file.count_setting("expert_group_used_count"), 1)
    fewer = groups * max(-(-2 * used // groups_used), 2)
    routes_by_table = any(tensor.qtype in INTEGERS for tensor in file.tensors)
    return fewer if fewer < count and not routes_by_table else None


def probe_of(model: LazyModel, cut: Cut) -> LazyModel:
    if cut.layers < main_layers(model):
        model = KeepLayers(tuple(range(cut.layers))).apply(model)
    vocabulary, experts = vocabulary_size(model), model.count_setting("expert_count")

    def shortened(tensor: LazyTensor) -> LazyTensor:
        is_by_token = tensor.tags.layer is None or ".nextn." in tensor.name
        if cut.tokens and is_by_token and tensor.shape[:1] == (vocabulary,):
            return views.sliced(tensor, 0, cut.tokens)
        if cut.experts and _BY_EXPERT.search(tensor.name) and tensor.shape[:1] == (experts,):
            return views.sliced(tensor, 0, cut.experts)
        return tensor

    model = replace(model, tensors=list(map(shortened, model.tensors)))
    if cut.experts:
        model = model.with_counts({"expert_count": cut.experts})
    if cut.tokens:
        metadata = {k: v for k, v in model.metadata.items() if not k.startswith("tokenizer.")}
        metadata["tokenizer.ggml.model"] = Value.of(Kind.STRING, "none")
        model = replace(model, metadata=metadata).with_counts({"vocab_size": cut.tokens})
    return model


def write_scratch_file(model: LazyModel, path: str) -> None:
    """Write a model as it is. A `Job` would refuse some of the faults that are to be shown."""
    outputs = [OutputTensor(n, tensor, tensor.qtype) for n, tensor in enumerate(model.tensors)]
    layout = lay_out_file(path, model.metadata, outputs)
    check_space([layout])
    with open(path, "wb") as file:
        file.truncate(layout.size)
        for offset, data in layout.fixed:
            file.seek(offset)
            file.write(data)
        for number, tensor in enumerate(model.tensors):
            for piece in pieces(tensor.shape):
                file.seek(layout.offsets[number] + nbytes(tensor.qtype, piece.start))
                file.write(tensor.read(piece).tobytes())
