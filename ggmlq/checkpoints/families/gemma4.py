"""Gemma 4. Its layers differ in head size, may reuse keys, and may have inputs and experts too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...model import views
from ...model.metadata import Kind, Value
from ...runtimes.layer_rules import SHARED_KEYS_KEY, WINDOW_PATTERN_KEY
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import check_expert_counts
from ..parts.layer_kinds import FULL, SLIDING, full_attention, layer_count
from ..parts.rope import MAX_HEAD_SIZE, rope_of_layers, rope_settings
from ..parts.tables import module, varied, with_defaults
from ..tokenizers.vocabulary import TokenizerQuirks
from .gemma import final_cap, gemma_table

_LAYER, _WIDTH = "model.layers.{n}", "hidden_size"
_INPUT_WIDTH, _SHARED = "hidden_size_per_layer_input", "num_kv_shared_layers"
_GLOBAL_HEADS = "num_global_key_value_heads"
_NEVER_TURNS = 1e30
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
    "sliding_window": 512, "global_head_dim": 512, _GLOBAL_HEADS: "num_key_value_heads",
    _INPUT_WIDTH: 256, _SHARED: 0,
}  # fmt: skip
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, _INPUT_WIDTH: 0}
_USUAL_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


@dataclass(frozen=True)
class Gemma4(Family):
    has_layer_inputs: bool = True

    architecture = "gemma4"
    tokenizer = TokenizerQuirks(keeps_merges=True)

    @property
    def table(self) -> Table:
        replaced = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return varied(
            gemma_table(head_norms=False, **_DEFAULTS),
            changes=dict.fromkeys(replaced),
            rules=[
                *_attention_rules(full=False),
                *_attention_rules(full=True),
                *_feed_forward_rules(double_wide=False),
                *_feed_forward_rules(double_wide=True),
                *_expert_rules(),
                *(_layer_input_rules() if self.has_layer_inputs else []),
                _plain("layer_scalar", "layer_output_scale.weight", 1) | {"optional": True},
            ],
            metadata={
                **dict.fromkeys(sizes, "global_head_dim"),
                **{f"{key}_swa": "head_dim" for key in sizes},
            },
        )

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        width = self.configure(checkpoint).count(_INPUT_WIDTH, least=0)
        return replace(self, has_layer_inputs=width > 0)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        given = checkpoint.config
        usual = _UNIFIED if given.get("model_type") == "gemma4_unified_text" else {}
        config = Settings(with_defaults(given, usual).values, given.origin, _DEFAULTS, given.path)
        full = full_attention(config, SLIDING, 6)
        full[-1] = True  # transformers insists on this.
        sizes = _sizes_of_full_layers(config, full)
        return config.changed(
            layer_types=[FULL if flag else SLIDING for flag in full],
            global_head_dim=sizes.get("head_dim"),
            num_global_key_value_heads=sizes.get("num_key_value_heads"),
        )

    def extras(self, config: Settings) -> Extras:
        full, shared = full_attention(config, SLIDING, 6), config.count(_SHARED, least=0)
        if all(full):
            raise config.wrong("layer_types", f"partly {SLIDING} for llama.cpp")
        if not _reuse_fits(full, shared):
            raise config.error(
                f"{config.name(_SHARED)} is {shared}, but llama.cpp needs two layers with keys "
                f"of their own, and that those before the shared ones end with {SLIDING} and {FULL}"
            )
        values, tensors = _rope(config)
        values |= final_cap(config)
        values[WINDOW_PATTERN_KEY] = Value.array(Kind.BOOL, [not flag for flag in full])
        counts = {
            SHARED_KEYS_KEY: shared,
            "embedding_length_per_layer_input": config.count(_INPUT_WIDTH, least=0),
        }
        if config.flag("enable_moe_block"):
            check_expert_counts(config, "num_experts", "top_k_experts")
            counts["expert_count"] = config.count("num_experts")
            counts["expert_used_count"] = config.count("top_k_experts")
            counts["expert_feed_forward_length"] = config.count("moe_intermediate_size")
        values |= {key: Value.of(Kind.U32, count) for key, count in counts.items()}
        layers = [_layer(config, number) for number in range(len(full))]
        if config.flag("use_double_wide_mlp"):
            inner = config.count("intermediate_size")
            widths = [2 * inner if layer.double_wide else inner for layer in layers]
            values["feed_forward_length"] = Value.array(Kind.I32, widths)
        heads = [config.count(_key_heads(flag)) for flag in full]
        if len(set(heads)) > 1:
            values["attention.head_count_kv"] = Value.array(Kind.I32, heads)
        else:
            values["attention.head_count_kv"] = Value.of(Kind.U32, heads[0])
        return Extras(values, tensors)


class _Layer(NamedTuple):
    full: bool
    reuses_keys: bool
    has_values: bool  # Otherwise the keys serve as values.
    double_wide: bool


def _layer(config: Settings, number: int) -> _Layer:
    full = config.get("layer_types")[number] == FULL
    reuses = number >= layer_count(config) - config.count(_SHARED, least=0)
    has_values = not (full and config.flag("attention_k_eq_v"))
    return _Layer(full, reuses, has_values, reuses and config.flag("use_double_wide_mlp"))


def _where(**facts: bool) -> Callable[[Settings, int], bool]:
    def holds(config: Settings, number: int) -> bool:
        layer = _layer(config, number)
        return all(getattr(layer, name) == value for name, value in facts.items())

    return holds


def _key_heads(full: bool) -> str:
    return _GLOBAL_HEADS if full else "num_key_value_heads"


def _attention_rules(*, full: bool) -> list[Table]:
    block, size = f"{_LAYER}.self_attn", "global_head_dim" if full else "head_dim"
    queries = f"num_attention_heads * {size}"
    keys = f"{_key_heads(full)} * {size}"
    here = _where(full=full)
    rules = [
        module(f"{block}.q_proj", "blk.{n}.attn_q", queries, _WIDTH, in_layers=here),
        module(f"{block}.q_norm", "blk.{n}.attn_q_norm", size, in_layers=here),
        module(f"{block}.o_proj", "blk.{n}.attn_output", _WIDTH, queries, in_layers=here),
    ]
    for reuses in (False, True):  # The first checkpoints have unused keys in those layers too.
        where = partial(_where, full=full, reuses_keys=reuses)
        rule = partial(module, optional=reuses, in_layers=where())
        rules += [
            rule(f"{block}.k_proj", "blk.{n}.attn_k", keys, _WIDTH),
            rule(f"{block}.k_norm", "blk.{n}.attn_k_norm", size),
            rule(
                f"{block}.v_proj", "blk.{n}.attn_v", keys, _WIDTH, in_layers=where(has_values=True)
            ),
        ]
    return rules


def _feed_forward_rules(*, double_wide: bool) -> list[Table]:
    block, inner = f"{_LAYER}.mlp", f"{2 if double_wide else 1} * intermediate_size"
    rule = partial(module, in_layers=_where(double_wide=double_wide))
    return [
        rule(f"{block}.gate_proj", "blk.{n}.ffn_gate", inner, _WIDTH),
        rule(f"{block}.up_proj", "blk.{n}.ffn_up", inner, _WIDTH),
        rule(f"{block}.down_proj", "blk.{n}.ffn_down", _WIDTH, inner),
    ]


def _plain(source: str, target: str, *shape: str | int) -> Table:
    return {"from": f"{_LAYER}.{source}", "to": f"blk.{{n}}.{target}", "shape": shape}


def _expert_rules() -> list[Table]:
    count, inner = "num_experts", "moe_intermediate_size"
    rules = [
        _plain("router.proj.weight", "ffn_gate_inp.weight", count, _WIDTH) | {"float32": True},
        _plain("router.scale", "ffn_gate_inp.scale", _WIDTH),
        _plain("router.per_expert_scale", "ffn_down_exps.scale", count),
        _plain("experts.gate_up_proj", "ffn_gate_up_exps.weight", count, f"2 * {inner}", _WIDTH),
        _plain("experts.down_proj", "ffn_down_exps.weight", count, _WIDTH, inner),
        module(f"{_LAYER}.pre_feedforward_layernorm_2", "blk.{n}.pre_ffw_norm_2", _WIDTH),
        module(f"{_LAYER}.post_feedforward_layernorm_1", "blk.{n}.post_ffw_norm_1", _WIDTH),
        module(f"{_LAYER}.post_feedforward_layernorm_2", "blk.{n}.post_ffw_norm_2", _WIDTH),
    ]
    return [rule | {"when": "enable_moe_block"} for rule in rules]


def _layer_input_rules() -> list[Table]:
    all_layers = f"num_hidden_layers * {_INPUT_WIDTH}"
    return [
        module("model.embed_tokens_per_layer", "per_layer_token_embd", "vocab_size", all_layers),
        module("model.per_layer_model_projection", "per_layer_model_proj", all_layers, _WIDTH),
        module("model.per_layer_projection_norm", "per_layer_proj_norm", _INPUT_WIDTH),
        module(f"{_LAYER}.per_layer_input_gate", "blk.{n}.inp_gate", _INPUT_WIDTH, _WIDTH),
        module(f"{_LAYER}.per_layer_projection", "blk.{n}.proj", _WIDTH, _INPUT_WIDTH),
        module(f"{_LAYER}.post_per_layer_input_norm", "blk.{n}.post_norm", _WIDTH),
    ]


def _sizes_of_full_layers(config: Settings, full: list[bool]) -> dict[str, Any]:
    """Returns the heads of full attention, which newer configs list for each layer."""
    if "per_layer_config" not in config.values:
        heads = config.values.get(_GLOBAL_HEADS) if config.flag("attention_k_eq_v") else None
        return {"head_dim": config.get("global_head_dim"), "num_key_value_heads": heads}
    listed = config.section("per_layer_config")
    by_layer = {key.lstrip("0") or "0": listed.typed(key, dict) for key in listed.values}
    sizes = by_layer.get(str(len(full) - 1), {})
    regular = all(by_layer.get(str(n), {}) == (sizes if f else {}) for n, f in enumerate(full))
    if not regular or not sizes.keys() <= {"head_dim", "num_key_value_heads"}:
        raise config.wrong("per_layer_config", f"one size of heads for all {FULL} layers")
    return {"head_dim": config.get("head_dim", 256), **sizes}


def _rope(config: Settings) -> Extras:
    """Returns the rotary settings. Pairs that full attention does not turn get a huge divisor."""
    if config.get("rope_parameters") is None:
        config = config.changed(rope_parameters=_USUAL_ROPE)
    full = config.section("rope_parameters").section(FULL)
    kind = full.get("rope_type", "proportional")
    share = full.positive("partial_rotary_factor", 1)
    if kind != "proportional" and (kind, share) != ("default", 1):
        raise full.wrong("rope_type", "proportional for llama.cpp")
    if full.number("factor", 1) != 1:
        raise full.wrong("factor", "1 for llama.cpp")
    size = config.count("global_head_dim", most=MAX_HEAD_SIZE)
    divisors = np.full(size // 2, _NEVER_TURNS, np.float32)
    divisors[: int(share * size // 2)] = 1
    sliding = rope_settings(rope_of_layers(config, SLIDING, 10_000), "default").values
    values = {
        "rope.freq_base": Value.of(Kind.F32, full.positive("rope_theta", 1_000_000)),
        "rope.freq_base_swa": sliding["rope.freq_base"],
    }
    return Extras(values, [views.constant("rope_freqs.weight", divisors)])


def _reuse_fits(full: Sequence[bool], shared: int) -> bool:
    """Says whether the last own keys are full and those before sliding, where they are shared."""
    own = len(full) - shared
    return own >= 2 and all(full[own - 1 if kind else own - 2] == kind for kind in full[own:])
