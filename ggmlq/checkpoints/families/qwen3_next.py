"""Qwen3-Next: the forerunner of Qwen3.5-MoE, which stores its linear attention another way."""

from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Table
from ..parts.experts import LAYER
from ..parts.recurrent import DECAY, KERNEL, without_prediction_head
from ..parts.tables import picked, varied
from .qwen import Qwen2
from .qwen_moe import Qwen35Moe

_DEFAULTS = {
    "vocab_size": 151936, "num_hidden_layers": 48, "intermediate_size": 5632, "num_experts": 512,
    "num_experts_per_tok": 10,
}  # fmt: skip


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"
    tokenizer = Qwen2.tokenizer

    @property
    def table(self) -> Table:
        block = f"{LAYER}.linear_attn"
        fused = {"from": f"{block}.in_proj_qkvz.weight"}
        table = varied(
            super().table,
            # Unlike Qwen3.5's, the value heads keep their order in llama.cpp.
            changes={
                "attn_qkv": fused | {"steps": [picked(lambda config: _heads_of("qkv", config))]},
                "attn_gate": fused | {"steps": [picked(lambda config: _heads_of("z", config))]},
                "ssm_alpha": None,
                "ssm_beta": {
                    "from": f"{block}.in_proj_ba.weight",
                    "to": "blk.{n}.ssm_ba.weight",
                    "shape": ["2 * linear_num_value_heads", "hidden_size"],
                    "steps": [],
                },
                "ssm_conv1d": {"steps": [KERNEL]},
                "ssm_a": {"steps": [DECAY]},
                "ssm_dt.bias": {"steps": []},
                "ssm_out": {"steps": []},
            },
            metadata={"feed_forward_length": "intermediate_size"},
        )
        table["defaults"] |= _DEFAULTS
        return table

    def extras(self, config: Settings) -> Extras:
        extras = super().extras(config)
        del extras.values["rope.dimension_sections"]
        return extras

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return super().prepare(without_prediction_head(stored), checkpoint)


def _heads_of(projections: str, config: Settings) -> tuple[int, list[int]]:
    """Returns how many heads in_proj_qkvz has, and which belong to each of these projections.

    For each key head it has a query, a key, the values that share them, and their gates.
    """
    shared = config.count("linear_num_value_heads / linear_num_key_heads", most=1 << 10)
    owners = f"qk{'v' * shared}{'z' * shared}" * config.count("linear_num_key_heads", most=1 << 10)
    return len(owners), [n for x in projections for n, owner in enumerate(owners) if owner == x]
