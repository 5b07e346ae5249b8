"""What llama.cpp's tensor names say: which tensors may be converted, their role and their order."""

import math
import re

from ..model.metadata import encode_name
from ..model.model import LazyTensor, block_number
from ..qtype import INTEGERS, QType

OUTPUT = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")

_NEVER_CONVERTED = re.compile(
    r"^(position_embd|token_types)\.weight$|_norm\.weight|ffn_gate_inp\.weight|altup|laurel"
    r"|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.weight|attn_rel_b\.weight|\.position_embd"
    r"|sam\.pos_embd|sam\.neck\.|sam\.net_|\.rel_pos|\.patch_embd|\.patch_merger"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
)

# The first role with a fragment in the name wins.
_ROLES = {
    "V": ("attn_qkv.weight", "attn_kv_b.weight", "attn_v.weight"),
    "K": ("attn_k.weight",),
    "Q": ("attn_q.weight",),
    "O": ("attn_output.weight",),
    "up": ("ffn_up",),
    "gate": ("ffn_gate",),
    "down": ("ffn_down",),
}

# For rows that a type's blocks do not divide. The types that are not listed fall back to Q4_0.
_FALLBACKS = {QType.Q4_K: QType.Q5_0, QType.Q5_K: QType.Q5_1, QType.Q6_K: QType.Q8_0}
_FALLBACKS |= {qtype: QType.IQ4_NL for qtype in QType if qtype.name.startswith("IQ")}


def role_of(name: str) -> str | None:
    if name == OUTPUT:
        return "output"
    if name in EMBEDDINGS:
        return "embedding"
    return next((role for role, parts in _ROLES.items() if any(p in name for p in parts)), None)


def why_not_converted(tensor: LazyTensor, bare: bool) -> str | None:
    if tensor.qtype in INTEGERS:
        return "integers"
    if math.prod(tensor.shape[:-1]) == 1:
        return "not a matrix"
    if bare:
        return None
    if not tensor.name.endswith("weight"):
        return "not a weight"
    return "llama.cpp needs it unquantized" if _NEVER_CONVERTED.search(tensor.name) else None


def output_order(tensor: LazyTensor) -> tuple[int, bytes]:
    block = block_number(tensor.name)
    return -1 if block is None else block, encode_name(tensor.name)


def fitting_type(tensor: LazyTensor, wanted: QType) -> QType:
    if tensor.columns % wanted.block_size == 0:
        return wanted
    if tensor.columns % 32 == 0:
        return _FALLBACKS.get(wanted, QType.Q4_0)
    return QType.BF16 if tensor.qtype is QType.BF16 else QType.F16  # F16 cannot hold all of BF16
