"""Llama 4's text model. llama.cpp takes few of its settings from the file, and assumes the rest."""

from ...errors import printable
from ...model import views
from ...model.tensor import LazyTensor
from ...runtimes.layer_rules import with_period
from ...settings import Settings, shown
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    MLP,
    check_expert_counts,
    feed_forward_rules,
    misshapen,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from ..parts.layer_kinds import full_attention, layer_count, require_rope_in_three_of_four
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table

_EXPERTS, _INNER, _STEP = "num_local_experts", "intermediate_size", "interleave_moe_layer_step"
_PERIOD = 4  # The last layer of so many has full attention, and no rotary positions.
_CHUNK = 8192
_MAVERICKS_EXPERTS = 128
_FUSED = (".experts.gate_up_proj", ".experts.down_proj")


class Llama4(Family):
    architecture = "llama4"
    tokenizer = TokenizerQuirks(renames={"gpt-4o": "llama4"})
    experts_transposed = True

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False,
            requires={
                "attention_bias": [False],
                "attention_chunk_size": [_CHUNK],
                "floor_scale": [_CHUNK],
                "attn_scale": [0.1],
            },
            vocab_size=202048,
            hidden_size=5120,
            intermediate_size=8192,
            intermediate_size_mlp=16384,
            num_hidden_layers=48,
            num_attention_heads=40,
            num_key_value_heads=8,
            head_dim=128,
            max_position_embeddings=131072,
            rms_norm_eps=1e-5,
            rope_theta=500_000,
            num_local_experts=16,
            num_experts_per_tok=1,
            interleave_moe_layer_step=1,
        )
        rules = [
            *feed_forward_rules(MLP, "", "intermediate_size_mlp", in_layers=_is_dense),
            *routed_rules(_EXPERTS, _INNER, "router", in_layers=_is_routed),
            *feed_forward_rules(f"{MLP}.shared_expert", "_shexp", _INNER, in_layers=_is_routed),
        ]
        metadata = {
            "feed_forward_length": "intermediate_size_mlp",
            "expert_count": _EXPERTS,
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": _INNER,
            _STEP: _STEP,
        }
        return with_feed_forward(table, rules, metadata)

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, _EXPERTS)
        _check_layer_kinds(config)
        normalises = config.count(_EXPERTS) != _MAVERICKS_EXPERTS
        if config.flag("use_qk_norm", True) != normalises:
            raise config.error(
                f"with {config.count(_EXPERTS)} experts, llama.cpp needs "
                f"{config.name('use_qk_norm')} to be {shown(normalises)}"
            )
        for key in ("attn_temperature_tuning", "attention_chunk_size"):
            if not config.values.get(key, True):  # The first configs have 4 for true.
                raise config.error(f"{config.name(key)} is off, but llama.cpp always applies it")
        return Extras({}, [])

    def rename(self, name: str) -> str:
        return name.replace(".feed_forward.", ".mlp.")

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        def outputs_first(tensor: LazyTensor) -> LazyTensor:
            if not tensor.name.removesuffix(".weight").endswith(_FUSED):
                return tensor
            if len(tensor.shape) != 3 or not tensor.size:
                where = printable(checkpoint.folder.path)
                raise misshapen(where, tensor, "and is no stack of matrices")
            return views.each_transposed(tensor)

        return stacked_experts(list(map(outputs_first, stored)), checkpoint)


def _is_routed(config: Settings, layer: int) -> bool:
    return (layer + 1) % config.count(_STEP) == 0


def _is_dense(config: Settings, layer: int) -> bool:
    return not _is_routed(config, layer)


def _check_layer_kinds(config: Settings) -> None:
    count = layer_count(config)
    routed = [layer for layer in range(count) if _is_routed(config, layer)]
    if config.get("moe_layers", routed) != routed:
        raise config.wrong("moe_layers", f"the last layer of every {_STEP} for llama.cpp")
    require_rope_in_three_of_four(config)
    if full_attention(config, "chunked_attention", _PERIOD) != with_period(_PERIOD, count):
        raise config.wrong("layer_types", "chunked_attention wherever there is rope, for llama.cpp")
