"""The form of a row in `architectures.py`, and the tags that llama.cpp's names imply."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model.model import LazyModel
from ..model.tensor import MAIN_STACK, Role, Tags, TensorInfo, position_of
from ..qtype import INTEGERS, QType
from .legacy_loaders import LegacyLoader

OUTPUT = "output.weight"
SCORES = "cls.output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_NEVER_CONVERTED = re.compile(
    r"^(position_embd|token_types)\.weight$|_norm\.weight|ffn_gate_inp\.weight|altup|laurel"
    r"|per_layer_model_proj|(ssm|ple)_conv1d|shortconv\.conv\.weight|attn_rel_b\.weight|\.position_embd"
    r"|sam\.pos_embd|sam\.neck\.|sam\.net_|\.rel_pos|\.patch_embd|\.patch_merger"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|(ffn_gate_tid2eid|engram_gate|conv2d_spatial|indexer\.[qk]_proj)\.weight|conv_dw"
    r"|^a\.conv1d\.|^a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd"
)
# The first role with a fragment in the name wins.
_ROLES = {
    Role.QKV: ("attn_qkv.weight", "attn_qkv_gate.weight"),
    Role.V: ("attn_kv_b.weight", "attn_v.weight"),
    Role.K: ("attn_k.weight",),
    Role.Q: ("attn_q.weight",),
    Role.O: ("attn_output.weight",),
    Role.UP: ("ffn_up",),
    Role.GATE: ("ffn_gate",),
    Role.DOWN: ("ffn_down",),
}


def _role_of(name: str) -> Role:
    if name == OUTPUT:
        return Role.OUTPUT
    if name in EMBEDDINGS:
        return Role.EMBEDDING
    for role, fragments in _ROLES.items():
        if any(fragment in name for fragment in fragments):
            return role
    return Role.OTHER


def bare_tags(tensor: TensorInfo) -> Tags:
    """Tags a tensor of no known runtime, where any matrix of floats may be converted."""
    tags = position_of(tensor.name)._replace(role=_role_of(tensor.name))
    if tensor.qtype in INTEGERS:
        return tags._replace(kept="integers", locked=True)
    if math.prod(tensor.shape[:-1]) == 1:
        return tags._replace(kept="not a matrix")
    if tensor.name.endswith("mask"):  # No quantized type holds its infinities.
        return tags._replace(kept="a mask")
    return tags


def ggml_tags(tensor: TensorInfo, also_kept: str = "") -> Tags:
    """Tags a tensor for llama.cpp. `also_kept` matches further names that stay unquantized."""
    tags = bare_tags(tensor)
    if tags.kept:
        return tags
    if not tensor.name.endswith("weight"):
        return tags._replace(kept="not a weight")
    if _NEVER_CONVERTED.search(tensor.name) or (also_kept and re.search(also_kept, tensor.name)):
        return tags._replace(kept="llama.cpp needs it unquantized")
    return tags


def classifier_tags(tensor: TensorInfo) -> Tags:
    """Keeps a classifier's few rows: quantizing saves nothing, and every score depends on them."""
    tags = ggml_tags(tensor)
    return tags._replace(kept="a classifier's scores") if tensor.name == SCORES else tags


def gpt_oss_tags(tensor: TensorInfo) -> Tags:
    """Marks MXFP4 experts as native, since they were trained in that type."""
    return ggml_tags(tensor)._replace(native=tensor.qtype is QType.MXFP4 and len(tensor.shape) == 3)


class LayerPattern(NamedTuple):
    """The runtime treats one layer in each `period` differently, and goes by its number."""

    what: str
    period: int  # The file may give another under `key`, or a flag for each layer.
    key: str = ""
    first: bool = False  # That layer starts each period; otherwise it ends it.
    adjustable: bool = False  # Every llama.cpp that runs it takes any period from `key`.
    must_occur: bool = False  # llama.cpp aborts on a model that has no such layer.
    switch: str = ""  # If this key is 0, all layers are alike.


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """The defaults suit a model of llama.cpp's about which nothing more is known."""

    loader: LegacyLoader | None = None  # Only a legacy file has one.
    # Without this, presets give their base type throughout and the tensors keep their order.
    for_llama_cpp: bool = True
    predicts_tokens: bool = True
    tag: Callable[[TensorInfo], Tags] = ggml_tags

    # Importance is estimated from the norm or the matrices of a layer that feed each matrix.
    norm_before: Mapping[str, str] = field(default_factory=dict)
    matrices_before: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # This gives the whole name of that norm, where it lies outside the matrix's layer.
    norm_elsewhere: Callable[[Tags], str | None] = lambda tags: None
    damps_estimates: bool = False  # Set it where the norms' gains say little about the inputs.
    embedding_sensitivity: float = 1  # Size targets weigh the input embedding's errors by this.

    layer_patterns: tuple[LayerPattern, ...] = ()
    # Given the layers to keep, this adapts whatever else depends on their places or their number.
    before_layer_edit: Callable[[LazyModel, Sequence[int]], LazyModel] | None = None
    # These stacks lose layers together, and these keys count their layers.
    stacks: Mapping[str, str] = field(default_factory=lambda: {MAIN_STACK: "block_count"})
    shared_from_first_layer: tuple[str, ...] = ()  # A layer that lacks these takes layer 0's.
    # This says whether llama.cpp runs it with fewer heads. For many it assumes the model's width.
    can_lose_heads: Callable[[LazyModel], bool] = lambda model: False

    # llama-quantize's mixtures ask these. `is_70b` gets the layers, and whether heads share keys.
    is_falcon: bool = False
    is_70b: Callable[[int, bool], bool] = lambda layers, shared_keys: False
