"""Granite 3, and those of Granite 4 that have neither experts nor Mamba layers."""

from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...runtimes.layer_rules import picked_runs
from ...settings import Settings
from ..family import Extras, Family, Step, Table
from ..parts.tables import module, varied
from .llama import Llama, llama_table

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Granite(Llama):
    architecture = "granite"

    def extras(self, config: Settings) -> Extras:
        # llama.cpp takes zero for absent, so they must be positive.
        numbers = {key: config.positive(name, 1) for key, name in _MULTIPLIERS.items()}
        return Extras({key: Value.of(Kind.F32, number) for key, number in numbers.items()}, [])


class Granite4(Granite):
    @property
    def table(self) -> Table:
        block = "model.layers.{n}.shared_mlp"
        width, inner = "hidden_size", "shared_intermediate_size"
        fused = f"{block}.input_linear"
        table = llama_table(
            qkv_bias="attention_bias",
            output_bias="attention_bias",
            max_position_embeddings=2048,
            shared_intermediate_size=1024,
        )
        return varied(
            table,
            changes=dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"]),
            rules=[
                module(fused, "blk.{n}.ffn_gate", inner, width, steps=[_half(0)]),
                module(fused, "blk.{n}.ffn_up", inner, width, steps=[_half(1)]),
                module(f"{block}.output_linear", "blk.{n}.ffn_down", width, inner),
            ],
            metadata={"feed_forward_length": inner},
        )

    def extras(self, config: Settings) -> Extras:
        if config.get("num_local_experts") != 0:
            raise config.wrong("num_local_experts", "0: ggmlq does not convert Granite's experts")
        if not set(config.strings("layer_types", ["mamba"])) <= {"attention", "full_attention"}:
            raise config.error("layer_types has Mamba layers, which ggmlq does not convert")
        rotates = Value.of(Kind.BOOL, config.get("position_embedding_type") == "rope")
        return Extras(super().extras(config).values | {"rope.scaling.finetuned": rotates}, [])

    def for_file(self, model: LazyModel) -> Family | None:
        # llama.cpp's converter writes this switch for no other Granite.
        return self if "granite.rope.scaling.finetuned" in model.metadata else None


def _half(index: int) -> Step:
    def take(tensor: LazyTensor, config: Settings) -> LazyTensor:
        return picked_runs(tensor, 2, [index])

    def put_back(tensor: LazyTensor, config: Settings) -> LazyTensor:
        other = views.zeros(tensor.name, tensor.shape)
        return views.stacked([other, tensor] if index else [tensor, other])

    return Step(take, put_back)
