"""ModernBERT, as an embedder and as a reranker."""

import re
from dataclasses import replace

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...remarks import warn
from ...runtimes.architecture import SCORES
from ...runtimes.layer_rules import WINDOW_PATTERN_KEY
from ...settings import Settings, shown
from ..family import Checkpoint, Extras, Family, Table
from ..parts.classifiers import LABEL_PLACE_KEY, with_scores
from ..parts.layer_kinds import FULL, SLIDING, WINDOW_KEY, full_attention, layer_count
from ..parts.rope import rope_kind, rope_of_layers, rope_settings
from ..parts.sentence_transformers import POOLING_TYPES
from ..parts.tables import module
from ..tokenizers.vocabulary import TokenizerQuirks
from .bert import Bert, scores_rule

_PERIOD = "global_attn_every_n_layers"


class ModernBert(Bert):
    architecture = "modern-bert"
    tokenizer = TokenizerQuirks(renames={"gpt-2": "modern-bert"}, splits_at_spaces=True)
    head = ("cls.weight", "cls.norm.weight", SCORES, "cls.output.bias")
    never_used = re.compile(r"decoder\.")
    before_scores = re.compile(r"head\.")

    @property
    def table(self) -> Table:
        layer, width, inner = "model.layers.{n}", "hidden_size", "intermediate_size"
        table = {
            "optional_prefix": "model.",
            "layers": "num_hidden_layers",
            "defaults": {
                "max_position_embeddings": 8192, "norm_eps": 1e-5, "local_attention": 128,
                _PERIOD: 3, "global_rope_theta": 160_000, "local_rope_theta": 10_000,
                "hidden_activation": "gelu", "classifier_activation": "gelu",
                "classifier_pooling": "cls",
            },
            "requires": {
                "hidden_activation": ["gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish"],
                "attention_bias": [False],
                "mlp_bias": [False],
                "norm_bias": [False],
            },
            "metadata": {
                "block_count": "num_hidden_layers",
                "context_length": "max_position_embeddings",
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": "num_attention_heads",
                "attention.layer_norm_epsilon": {"float": "norm_eps"},
                "attention.causal": False,
                WINDOW_KEY: "local_attention",
                "vocab_size": "vocab_size",
            },
            "tensors": [
                module("model.embeddings.tok_embeddings", "token_embd", "vocab_size", width),
                module("model.embeddings.norm", "token_embd_norm", width),
                module("model.final_norm", "output_norm", width),
                module(f"{layer}.attn_norm", "blk.{n}.attn_norm", width, in_layers=_is_not_first),
                module(f"{layer}.attn.Wqkv", "blk.{n}.attn_qkv", f"3 * {width}", width),
                module(f"{layer}.attn.Wo", "blk.{n}.attn_output", width, width),
                module(f"{layer}.mlp_norm", "blk.{n}.ffn_norm", width),
                module(f"{layer}.mlp.Wi", "blk.{n}.ffn_up", f"2 * {inner}", width),
                module(f"{layer}.mlp.Wo", "blk.{n}.ffn_down", width, inner),
                module("head.dense", "cls", width, width, optional=True),
                module("head.norm", "cls.norm", width, optional=True),
            ],
        }  # fmt: skip
        return with_scores(table, scores_rule("classifier"), self.positive_second)

    def extras(self, config: Settings) -> Extras:
        if rope_kind(config) != "default":
            raise config.wrong("rope_scaling", "null for llama.cpp")
        full = _rope_base(config, FULL, "global_rope_theta")
        has_one_base = config.values.get("local_rope_theta", 0) is None
        sliding = full if has_one_base else _rope_base(config, SLIDING, "local_rope_theta")
        activation, period = config.typed("hidden_activation", str), _period(config)
        if not activation.startswith("gelu"):
            warn(
                f"Older builds of llama.cpp, such as 9222, take this model's {activation} for gelu."
            )
        values = {
            "rope.freq_base": full,
            "rope.freq_base_swa": sliding,
            "hidden_activation": Value.of(Kind.STRING, activation),
            WINDOW_PATTERN_KEY: Value.of(Kind.U32, period),
        }
        return Extras(values | ({WINDOW_KEY: Value.of(Kind.U32, 0)} if period == 1 else {}), [])

    def check_classifier(self, checkpoint: Checkpoint) -> None:
        allowed: Table = {
            "classifier_bias": [False],
            "classifier_activation": ["gelu"],
            "classifier_pooling": ["cls", "mean"],
        }
        for key, values in allowed.items():
            if checkpoint.config.get(key, values[0]) not in values:
                choices = " or ".join(map(shown, values))
                raise checkpoint.config.wrong(key, f"{choices} for llama.cpp")

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        model = super().finish(model, checkpoint)
        pooling = checkpoint.config.get("classifier_pooling")
        if all(tensor.name != SCORES for tensor in model.tensors) or pooling not in ("cls", "mean"):
            return model
        if pooling == "cls":
            warn("Older builds of llama.cpp, such as 9222, score by the mean, and not by [CLS].")
        return model.with_counts({"classifier.pooling_type": POOLING_TYPES[pooling]})

    def for_file(self, model: LazyModel) -> Family | None:
        return replace(self, positive_second=model.setting(LABEL_PLACE_KEY) == 2)


def _is_not_first(config: Settings, layer: int) -> bool:
    return layer > 0


def _rope_base(config: Settings, kind: str, older_key: str) -> Value:
    of_kind = rope_of_layers(config, kind, config.positive(older_key))
    return rope_settings(of_kind, "default").values["rope.freq_base"]


def _period(config: Settings) -> int:
    """Returns the period of full attention, which here comes first in each."""
    stated, count = config.count(_PERIOD), layer_count(config)
    if config.get("layer_types") is None:
        return stated
    flags = full_attention(config, SLIDING, stated)
    for period in (stated, *range(1, count + 1)):
        if flags == [layer % period == 0 for layer in range(count)]:
            return period
    raise config.wrong("layer_types", f"{FULL} in the first layer of every so many for llama.cpp")
