"""GPT-2, as GGUF and in the legacy files of ggml's examples; and their GPT-J."""

from collections.abc import Sequence
from functools import partial

from ...files.legacy import Dialect, Walk, is_ftype_word
from ...qtype import QType
from ...runtimes.tags import legacy_tags
from ..family import Family, LegacyLoader, Table
from ..parts.tables import FEED_FORWARD, PRE_NORM, module
from ..tokenizers.vocabulary import TokenizerQuirks

LEGACY_LAYERS = r"model/h.*/(attn/c_attn|attn/c_proj|mlp/c_fc|mlp/c_proj)/w"


def _table() -> Table:
    layer, width, inner = "transformer.h.{n}", "n_embd", "n_inner"
    conv1d: Table = {"transpose": True, "bias": True}
    return {
        "optional_prefix": "transformer.",
        "layers": "n_layer",
        "defaults": {inner: "4 * n_embd", "n_positions": "n_ctx", "layer_norm_epsilon": 1e-5,
                     "vocab_size": 50257, "tie_word_embeddings": True},
        "requires": {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
        },
        "metadata": {
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": {"float": "layer_norm_epsilon"},
        },
        "tensors": [
            module("transformer.wte", "token_embd", "vocab_size", width),
            module("lm_head", "output", "vocab_size", width, tied_to="transformer.wte.weight"),
            module("transformer.wpe", "position_embd", "n_positions", width, float32=True),
            module("transformer.ln_f", "output_norm", width, bias=True),
            module(f"{layer}.ln_1", "blk.{n}.attn_norm", width, bias=True),
            module(f"{layer}.ln_2", "blk.{n}.ffn_norm", width, bias=True),
            module(f"{layer}.attn.c_attn", "blk.{n}.attn_qkv", "3 * n_embd", width, **conv1d),
            module(f"{layer}.attn.c_proj", "blk.{n}.attn_output", width, width, **conv1d),
            module(f"{layer}.mlp.c_fc", "blk.{n}.ffn_up", inner, width, **conv1d),
            module(f"{layer}.mlp.c_proj", "blk.{n}.ffn_down", width, inner, **conv1d),
            {"from": f"{layer}.attn.bias", "drop": True},
            {"from": f"{layer}.attn.masked_bias", "drop": True},
        ],
    }  # fmt: skip


def _legacy(name: str, title: str, sizes: str, selection: str) -> Family:
    ftype_at = len(sizes.split()) + 1

    def has_signs(words: Sequence[int]) -> bool:
        """The vocabulary's own count repeats n_vocab."""
        return is_ftype_word(words[ftype_at]) and words[ftype_at + 1] == words[1] > 0

    def walk_it(walk: Walk) -> None:
        walk.fields(f"{sizes} ftype")
        walk.vocabulary()
        walk.records()

    loader = LegacyLoader(title, Dialect(name, has_signs, walk_it), newest_type=QType.Q2_0)
    return Family(loader=loader, tag=partial(legacy_tags, selection))


GPT2 = Family(
    architecture="gpt2",
    model_types=("gpt2",),
    tokenizer=TokenizerQuirks(own_class=("GPT2Tokenizer", "gpt-2")),
    table=_table(),
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
)
_SIZES = "n_vocab n_ctx n_embd n_head n_layer"
FAMILIES = [
    GPT2,
    _legacy("gpt2", "GPT-2", _SIZES, rf"model/(wte|lm_head)|{LEGACY_LAYERS}"),
    _legacy("gptj", "GPT-J", f"{_SIZES} n_rot", r".*weight"),
]
