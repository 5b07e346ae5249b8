"""What llama.cpp concludes from a layer's place, or from the number of layers.

Converting must meet these rules, and so must dropping or reordering layers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..errors import BadValueError, printable
from ..kernels.array_checks import Bytes
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import is_quantized
from ..remarks import warn_unless_strict
from .architecture import LayerPattern

WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"
LINEAR_ATTENTION = LayerPattern("full attention", 4, "full_attention_interval", must_occur=True)
# llama.cpp takes no scale for Gemma's attention. Where its own is not the model's, the queries make
# up the difference, and this key says by how much.
QUERY_SCALE_KEY = "ggmlq.query_scale"
DEEPSTACK_KEY = "n_deepstack_layers"  # So many of the first layers get more of a picture.
SHARED_KEYS_KEY = "attention.shared_kv_layers"
RECURRENT_PARTS = ("ssm_", "shortconv.")
_HYBRIDS_KINDS = {"attention": ("attn_output.",), "a recurrent state": RECURRENT_PARTS}
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
_SCALED_GEMMA_PART = {"gemma2": "attn_q.weight", "gemma3": "attn_q_norm.weight"}


def layer_refusal(model: LazyModel, reason: str) -> BadValueError:
    return BadValueError(f"{printable(model.path)} cannot take these layers: {reason}.")


def sliding_window(
    period: int, *, first: bool = False, adjustable: bool = False, switch: str = ""
) -> LayerPattern:
    return LayerPattern(
        "full attention", period, WINDOW_PATTERN_KEY, first, adjustable, switch=switch
    )


def with_period(period: int, count: int) -> list[bool]:
    """Returns a flag for each of `count` layers, which is set in the last of each period."""
    return [(layer + 1) % period == 0 for layer in range(count)]


def period_of(flags: Sequence[bool], usual: int) -> int | None:
    """Returns the period that gives these flags, if any does, and prefers the usual one."""
    count = len(flags)
    first = flags.index(True) + 1 if any(flags) else count + 1
    return next((p for p in (usual, first) if with_period(p, count) == list(flags)), None)


def warn_if_all_sliding(full: Sequence[bool]) -> None:
    if not any(full):
        warn_unless_strict(
            "No layer has full attention, and older builds of llama.cpp abort on that."
        )


def keep_deepstack_layers(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    count = model.count_setting(DEEPSTACK_KEY)
    if list(layers[:count]) != list(range(count)):
        raise layer_refusal(model, f"its first {count} must stay, since the projector feeds them")
    return model


def deepseek_lite_problem(layers: int, vocabulary: int) -> str | None:
    """Says why llama.cpp would misread a DeepSeek of this size with low-rank queries, if so."""
    if layers not in (26, 27) and (layers, vocabulary) != (48, 128256):
        return None
    return f"llama.cpp takes a model of {layers} layers for a Lite one, which has no q_lora_rank"


def state_deepseek_guesses(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """States what llama.cpp would guess from the number of layers."""
    vocabulary = model.count_setting("vocab_size")
    rank = model.count_setting("attention.q_lora_rank")
    if rank and (problem := deepseek_lite_problem(len(layers), vocabulary)):
        raise layer_refusal(model, f"{problem}. Keep more or fewer")
    is_glm = model.layer_count in (47, 48) and vocabulary == 154880
    gating = model.count_setting("expert_gating_func") or (2 if is_glm else 1)
    return model.with_counts({"attention.q_lora_rank": rank, "expert_gating_func": gating})


def keep_first_layer_first(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """Refuses to move ModernBERT's first layer, or to give another its place."""
    if layers[0] != 0 or 0 in layers[1:]:
        raise layer_refusal(model, "only layer 0 lacks a norm, so it must come first, and once")
    return model


def gemma_divisor(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int:
    """Returns the number by whose root llama.cpp divides the scores of Gemma's attention."""
    return width // heads if layers == _LAYERS_OF_GEMMA_27B.get(architecture) else head_size


def gemma_scale_ignores_heads(model: LazyModel) -> bool:
    return model.layer_count != _LAYERS_OF_GEMMA_27B[model.architecture]


def keep_gemma_attention_scale(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """Scales the queries where the number of layers becomes, or stops being, the 27B model's."""
    keys = ("embedding_length", "attention.head_count", "attention.key_length")
    sizes = [max(model.count_setting(key), 1) for key in keys]
    before = gemma_divisor(model.architecture, model.layer_count, *sizes)
    after = gemma_divisor(model.architecture, len(layers), *sizes)
    if before == after or 0 in (before, after):
        return model
    factor = math.sqrt(after / before)

    def scaled(tensor: LazyTensor) -> LazyTensor:
        if tensor.tags.part != _SCALED_GEMMA_PART[model.architecture]:
            return tensor
        stored = tensor.qtype if is_quantized(tensor.qtype) else tensor.decoded_from
        return replace(views.scaled(tensor, factor), decoded_from=stored)

    so_far = model.setting(QUERY_SCALE_KEY)
    total = Value.of(Kind.F32, factor * so_far if isinstance(so_far, float) else factor)
    metadata = model.metadata | {QUERY_SCALE_KEY: total}
    return replace(model, tensors=list(map(scaled, model.tensors)), metadata=metadata)


def follow_gemma4_layers(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """Keeps shared keys where llama.cpp seeks them, and cuts the tensors that span all layers."""
    count, prefix = model.layer_count, model.architecture
    if list(layers) == list(range(count)):
        return model
    sliding = model.setting(f"{prefix}.{WINDOW_PATTERN_KEY}")
    if not isinstance(sliding, list) or len(sliding) != count:
        raise layer_refusal(model, f"{prefix}.{WINDOW_PATTERN_KEY} has no flag for each layer")
    first_shared = count - model.count_setting(SHARED_KEYS_KEY)
    own = [layer for layer in layers if layer < first_shared]
    shared = [layer for layer in layers if layer >= first_shared]
    sources = [first_shared - 2, first_shared - 1]
    if shared and (list(layers) != own + shared or own[-2:] != sources):
        raise layer_refusal(
            model,
            f"those from {first_shared} on use the keys of layers {sources[0]} and {sources[1]}, "
            "so they must come last, straight after those two",
        )
    if len(own) < 2 or not any(sliding[layer] for layer in layers):
        raise layer_refusal(model, "llama.cpp needs at least two, one with a sliding window")

    def follows(tensor: LazyTensor) -> LazyTensor:
        if tensor.name == "per_layer_token_embd.weight":
            return picked_runs(tensor, count, layers, columns=True)
        if tensor.name == "per_layer_model_proj.weight":
            return picked_runs(tensor, count, layers)
        return tensor

    full = [not sliding[layer] for layer in layers]
    warn_if_all_sliding(full)
    tensors = [follows(t) for t in model.tensors if any(full) or t.name != "rope_freqs.weight"]
    return replace(model, tensors=tensors).with_counts({SHARED_KEYS_KEY: len(shared)})


def keep_both_kinds(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """Refuses to leave a hybrid without attention or without a state, on which llama.cpp aborts."""
    for kind, parts in _HYBRIDS_KINDS.items():
        having = {t.tags.block or 0 for t in model.tensors if t.tags.part.startswith(parts)}
        if having and having.isdisjoint(layers):
            raise layer_refusal(model, f"llama.cpp needs one with {kind}, such as {min(having)}")
    return model


def follow_ngram_layer(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """Renumbers the one layer that reads the embeddings of n-grams."""
    key = f"{model.architecture}.ple.layers"
    if key not in model.metadata:
        return model
    old = model.count_setting("ple.layers")
    if layers.count(old) != 1:
        raise layer_refusal(model, f"layer {old} reads the n-grams' embeddings. Keep it, once")
    return model.with_metadata({key: Value.array(Kind.I32, [layers.index(old)])})


def picked_runs(
    matrix: LazyTensor, count: int, picked: Sequence[int], *, columns: bool = False
) -> LazyTensor:
    """Cuts a matrix into `count` equal runs of rows, or of columns, and joins the picked ones."""
    if len(matrix.shape) != 2 or not matrix.size or matrix.shape[int(columns)] % count:
        raise BadValueError(f"{matrix.label} has shape {matrix.shape}, and so not {count} parts.")
    length = matrix.shape[int(columns)] // count
    if not columns:
        return views.stacked([views.sliced(matrix, n * length, (n + 1) * length) for n in picked])
    if length % matrix.qtype.block_size:
        matrix = replace(views.as_float32(matrix), decoded_from=matrix.qtype)

    def rows(first: int, stop: int) -> Bytes:
        runs = views.stored_rows(matrix, first, stop).reshape(stop - first, count, -1)
        return runs.take(picked, axis=1)

    return views.from_rows(matrix, (matrix.shape[0], length * len(picked)), matrix.qtype, rows)
