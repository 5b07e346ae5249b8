"""How one encoder becomes part of a projector, and the pieces that the encoders' tables share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ...errors import BadValueError
from ...kernels.array_checks import Floats
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tensors
from ...qtype import QType
from ...settings import Settings
from ..family import Table
from ..parts.tables import module

WIDTH, INNER, TEXT_WIDTH = "hidden_size", "intermediate_size", "text_hidden_size"
BLOCK = "v.blk.{n}"
# llama.cpp has a flag for each activation, and without one uses the quick GELU.
_ACTIVATION_FLAGS = {
    "gelu": "use_gelu", "gelu_new": "use_gelu", "gelu_pytorch_tanh": "use_gelu",
    "silu": "use_silu", "swish": "use_silu", "quick_gelu": None,
}  # fmt: skip
CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
AS_IN_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Encoder:
    """A subclass gives a table, and overrides only what a table cannot say.

    The table's formulas see the encoder's section of config.json, and the text model's width.
    """

    sense: ClassVar[str] = "vision"  # Its section of config.json is `vision_config`.
    modules: ClassVar[tuple[str, ...]] = ()  # The names of its tensors start with these.
    # These hold where the image processor's settings say nothing.
    usual_processing: ClassVar[Table] = CENTRED
    # An old converter exchanged its ffn_up and ffn_down, and llama.cpp mends that by their shapes.
    was_misnamed: ClassVar[bool] = False
    # `verify` gives this class of transformers' a picture, of `image_size` if it `is_square`.
    processor: ClassVar[str] = ""
    is_square: ClassVar[bool] = False

    @property
    def table(self) -> Table:
        raise NotImplementedError

    def rename(self, name: str) -> str:
        """Returns the table's name for a tensor or an adapter's module, given without `model.`."""
        return name

    def configure(self, config: Settings, whole: Settings) -> Settings:
        """Returns its section of config.json, with whatever the table needs from the rest."""
        return config

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        """Returns the metadata beyond the table's, and refuses what llama.cpp cannot run."""
        return {}

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Returns the tensors as the table takes them. Adapters have been merged by now."""
        return tensors


def vision_metadata(kind: str, epsilon: str | float) -> Table:
    return {
        "projector_type": {"string": kind},
        "vision.image_size": "image_size",
        "vision.patch_size": "patch_size",
        "vision.embedding_length": WIDTH,
        "vision.feed_forward_length": INNER,
        "vision.block_count": "num_hidden_layers",
        "vision.attention.head_count": "num_attention_heads",
        "vision.attention.layer_norm_epsilon": {"float": epsilon},
    }


def patch_rule(source: str, **operations: bool) -> Table:
    shape = WIDTH, 3, "patch_size", "patch_size"
    return module(source, "v.patch_embd", *shape, float32=True, **operations)


def gated_rules(mlp: str, **operations: bool) -> list[Table]:
    shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    return [
        module(f"{mlp}.{x}_proj", f"{BLOCK}.ffn_{x}", *shape, **operations)
        for x, shape in shapes.items()
    ]


def activation_flag(config: Settings) -> dict[str, Value]:
    name = config.typed("hidden_act", str)
    if name not in _ACTIVATION_FLAGS:
        raise config.wrong("hidden_act", f"one of {', '.join(_ACTIVATION_FLAGS)} for llama.cpp")
    flag = _ACTIVATION_FLAGS[name]
    return {flag: Value.of(Kind.BOOL, True)} if flag else {}


def check_rope_base(config: Settings, base: float) -> None:
    """Refuses any rotary base but the one that llama.cpp assumes for this encoder."""
    for holder in (config, config.section("rope_parameters")):
        if holder.get("rope_theta", base) != base:
            raise holder.wrong("rope_theta", f"{base:g} for llama.cpp")


def reshaped(tensor: LazyTensor, stored: tuple[int, ...], shape: tuple[int, ...]) -> LazyTensor:
    """Returns the same values in another shape, if the tensor has the one that it should."""
    if tensor.shape != stored:
        raise BadValueError(
            f"{tensor.label} has shape {tensor.shape}, but config.json implies {stored}. Use the "
            "checkpoint's own config.json."
        )
    return replace(views.as_float32(tensor), shape=shape)


def with_changed_rows(tensor: LazyTensor, change: Callable[[Floats], Floats]) -> LazyTensor:
    """Returns the tensor with a function applied to its rows, which it gets a few at a time."""

    def rows(first: int, stop: int) -> Floats:
        return np.ascontiguousarray(change(views.float_rows(tensor, first, stop)), np.float32)

    return views.from_rows(tensor, tensor.shape, QType.F32, rows)


def square_root(config: Settings, key: str) -> int:
    side = math.isqrt(config.count(key))
    if side * side != config.count(key):
        raise config.wrong(key, "a square number")
    return side
