"""Qwen3.5: gated delta networks, with gated full attention in every few layers."""

import re
from dataclasses import dataclass, replace
from functools import partial

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, position_of
from ...runtimes.layer_rules import with_period
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.layer_kinds import (
    FULL,
    LINEAR,
    full_attention_period,
    layer_count,
    with_prediction_layers,
)
from ..parts.recurrent import DECAY, KERNEL, where
from ..parts.rope import partial_rope, rope_section
from ..parts.tables import PLUS_ONE, module, regrouped, varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table

_LAYER, _WIDTH = "model.layers.{n}", "hidden_size"
_KEY_HEADS, _VALUE_HEADS = "linear_num_key_heads", "linear_num_value_heads"
_INTERVAL = "full_attention_interval"
_DEFAULTS: Table = {
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, _INTERVAL: 4,
    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, _KEY_HEADS: 16, _VALUE_HEADS: 32,
}  # fmt: skip
_PREDICTION = re.compile(r"(?:model\.)?mtp\.(?:layers\.([0-9]{1,4})\.)?(.*)", re.S)


@dataclass(frozen=True)
class Qwen35(Family):
    predictors: int = 0  # So many multi-token prediction layers follow the others.

    architecture = "qwen35"
    tokenizer = TokenizerQuirks(own_class=("Qwen3_5Tokenizer", "qwen35"))

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False, head_norms=True, requires={"attention_bias": [False]}, **_DEFAULTS
        )
        full, norm = {"in_layers": is_full}, {"steps": [PLUS_ONE]}
        return varied(
            table | {"layers": f"num_hidden_layers + {self.predictors}", "rope": False},
            changes={
                # The queries come with their gates.
                "attn_q": full | {"shape": ["2 * num_attention_heads * head_dim", _WIDTH]},
                **dict.fromkeys(["attn_k", "attn_v", "attn_output"], full),
                **dict.fromkeys(["attn_q_norm", "attn_k_norm"], full | norm),
                **dict.fromkeys(["attn_norm", "output_norm"], norm),
                "ffn_norm": norm | {"to": "blk.{n}.post_attention_norm.weight"},
            },
            rules=_linear_attention_rules() + _prediction_rules(),
            metadata={
                "ssm.conv_kernel": "linear_conv_kernel_dim",
                "ssm.state_size": "linear_key_head_dim",
                "ssm.group_count": _KEY_HEADS,
                "ssm.time_step_rank": _VALUE_HEADS,
                "ssm.inner_size": f"{_VALUE_HEADS} * linear_value_head_dim",
            },
        )

    def extras(self, config: Settings) -> Extras:
        key_size = config.count("linear_key_head_dim")
        if config.count("linear_value_head_dim") != key_size:
            raise config.wrong("linear_value_head_dim", f"{key_size}, as the keys', for llama.cpp")
        rope, sections = rope_section(config), [11, 11, 10]
        if rope.get("mrope_section") is not None:
            sections = rope.indices("mrope_section")
        if len(sections) not in (3, 4) or not 0 < sum(sections) < 1 << 16:
            raise rope.wrong("mrope_section", "a list of three sizes")
        values = partial_rope(config).values
        values["rope.dimension_sections"] = Value.array(Kind.I32, [*sections, 0][:4])
        values[_INTERVAL] = Value.of(Kind.U32, _period(config))
        return Extras(values, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Numbers the multi-token prediction layers after the others, as llama.cpp does."""
        first = layer_count(checkpoint.config)

        def name_of(name: str) -> str:
            match = _PREDICTION.fullmatch(name)
            if match is None:
                return name
            layer, part = match.groups()
            return f"model.layers.{first + int(layer or 0)}.{part if layer else f'mtp.{part}'}"

        return [replace(tensor, name=name_of(tensor.name)) for tensor in stored]

    def for_tensors(self, prepared: list[LazyTensor], config: Settings) -> Family:
        # transformers drops the head on saving, and leaves it in config.json.
        present = any(".mtp." in tensor.name for tensor in prepared)
        stated = config.count("mtp_num_hidden_layers") if config.get("mtp_num_hidden_layers") else 1
        return replace(self, predictors=stated if present else 0)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        config = checkpoint.config
        recurrent = [not full for full in with_period(_period(config), layer_count(config))]
        flags = Value.array(Kind.BOOL, recurrent + [False] * self.predictors)
        model = model.with_metadata({f"{model.architecture}.attention.recurrent_layers": flags})
        return with_prediction_layers(model, self.predictors)

    def stored_name(self, name: str, model: LazyModel) -> str:
        first = model.layer_count - model.count_setting("nextn_predict_layers")
        position = position_of(name)
        if position.layer is None or position.layer < first:
            return name
        if position.part.startswith("mtp."):
            return position.part
        return f"mtp.layers.{position.layer - first}.{position.part}"


def _period(config: Settings) -> int:
    period = full_attention_period(config, LINEAR, config.count(_INTERVAL))
    if not 1 < period <= layer_count(config):
        raise config.error(f"the layers are alike, but llama.cpp needs both {LINEAR} and {FULL}")
    return period


def is_full(config: Settings, layer: int) -> bool:
    kinds = config.get("layer_types")
    if layer >= layer_count(config):
        return True
    return kinds[layer] != LINEAR if kinds else (layer + 1) % config.count(_INTERVAL) == 0


def starts_prediction(config: Settings, layer: int) -> bool:
    return layer == layer_count(config)


def _linear_attention_rules() -> list[Table]:
    # Value heads that share a key head lie together; llama.cpp wants them dealt out in turn.
    block = f"{_LAYER}.linear_attn"
    queries_and_keys = f"2 * {_KEY_HEADS} * linear_key_head_dim"
    values = f"{_VALUE_HEADS} * linear_value_head_dim"
    channels = f"{queries_and_keys} + {values}"
    dealt = partial(regrouped, _KEY_HEADS, f"{_VALUE_HEADS} / {_KEY_HEADS}")
    rules = [
        module(f"{block}.in_proj_qkv", "blk.{n}.attn_qkv", channels, _WIDTH,
               steps=[dealt(after=queries_and_keys)]),
        module(f"{block}.conv1d", "blk.{n}.ssm_conv1d", channels, "linear_conv_kernel_dim",
               steps=[KERNEL, dealt(after=queries_and_keys)], float32=True),
        module(f"{block}.in_proj_z", "blk.{n}.attn_gate", values, _WIDTH, steps=[dealt()]),
        module(f"{block}.in_proj_a", "blk.{n}.ssm_alpha", _VALUE_HEADS, _WIDTH, steps=[dealt()]),
        module(f"{block}.in_proj_b", "blk.{n}.ssm_beta", _VALUE_HEADS, _WIDTH, steps=[dealt()]),
        module(f"{block}.norm", "blk.{n}.ssm_norm", "linear_value_head_dim"),
        module(f"{block}.out_proj", "blk.{n}.ssm_out", _WIDTH, values, steps=[dealt(columns=True)]),
        {"from": f"{block}.dt_bias", "to": "blk.{n}.ssm_dt.bias", "shape": [_VALUE_HEADS],
         "steps": [dealt()]},
        {"from": f"{block}.A_log", "to": "blk.{n}.ssm_a", "shape": [_VALUE_HEADS],
         "steps": [DECAY, dealt()]},
    ]  # fmt: skip
    return where(lambda config, layer: not is_full(config, layer), rules)


def _prediction_rules() -> list[Table]:
    block, target = f"{_LAYER}.mtp", "blk.{n}.nextn"
    rules = [
        module(f"{block}.fc", f"{target}.eh_proj", _WIDTH, f"2 * {_WIDTH}"),
        module(f"{block}.pre_fc_norm_embedding", f"{target}.enorm", _WIDTH, steps=[PLUS_ONE]),
        module(f"{block}.pre_fc_norm_hidden", f"{target}.hnorm", _WIDTH, steps=[PLUS_ONE]),
        module(f"{block}.norm", f"{target}.shared_head_norm", _WIDTH, steps=[PLUS_ONE]),
    ]
    return where(starts_prediction, rules)
