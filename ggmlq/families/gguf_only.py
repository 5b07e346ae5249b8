"""Architectures that ggmlq does not convert, but whose GGUF files need some care."""

from collections.abc import Callable
from functools import partial

from .family import Family
from .layer_metadata import LINEAR_ATTENTION, sliding_window
from .naming import ggml_tags

# The periods of sliding-window attention that llama.cpp assumes.
_FULL_ATTENTION_LAST = {
    "afmoe": 4, "cohere2": 4, "exaone-moe": 4, "exaone4": 4, "gemma3n": 5,
    "llama4": 4, "olmo2": 4, "plamo3": 8,
}  # fmt: skip
_FULL_ATTENTION_FIRST = {"cohere2moe": 4, "modern-bert": 3, "smallthinker": 4}
_LAYERS_OF_70B = {"olmo": 80, "deci": 80, "jais2": 68}
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
# Small matrices that steer these architectures, and that llama-quantize leaves alone.
_ALSO_UNQUANTIZED = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}


def _has_layers(count: int) -> Callable[[int, bool], bool]:
    return lambda layers, shared_keys: layers == count


FAMILIES = [
    Family(architecture="falcon", is_falcon=True),
    *(
        Family(architecture=name, tag=partial(ggml_tags, also_kept=pattern))
        for name, pattern in _ALSO_UNQUANTIZED.items()
    ),
    *(Family(architecture=name, is_70b=_has_layers(n)) for name, n in _LAYERS_OF_70B.items()),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period),))
        for name, period in _FULL_ATTENTION_LAST.items()
    ),
    *(
        Family(architecture=name, layer_patterns=(sliding_window(period, first=True),))
        for name, period in _FULL_ATTENTION_FIRST.items()
    ),
    Family(architecture="qwen3next", layer_patterns=(LINEAR_ATTENTION,)),
]
