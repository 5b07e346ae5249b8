"""Qwen2 and Qwen3."""

from ..tokenizers.quirks import TokenizerQuirks
from .family import Family
from .llama import llama_table, with_context_in_window
from .qwen_rerankers import with_rerankers
from .tables import FEED_FORWARD, PRE_NORM

QWEN2 = Family(
    architecture="qwen2",
    model_types=("qwen2",),
    tokenizer=TokenizerQuirks(own_class=("Qwen2Tokenizer", "qwen2")),
    table=llama_table(reorder=False, qkv_bias=True, use_sliding_window=False),
    finish=with_context_in_window,
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
    is_70b=lambda layers, shared_keys: layers == 80,
)
QWEN3 = Family(
    architecture="qwen3",
    model_types=("qwen3",),
    tokenizer=QWEN2.tokenizer,
    table=llama_table(
        reorder=False,
        head_norms=True,
        requires={"attention_bias": [False]},
        head_dim=128,
        use_sliding_window=False,
    ),
    finish=with_context_in_window,
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
    can_lose_heads=lambda model: True,
)
FAMILIES = [QWEN2, with_rerankers(QWEN3)]
