"""Gemma 4's towers for pictures and for sound."""

from dataclasses import replace

import numpy as np

from ...kernels.array_checks import Floats
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tensors
from ...settings import Settings
from ..family import Table
from ..parts.rope import exp, log
from ..parts.tables import module
from .encoder import (
    BLOCK,
    INNER,
    TEXT_WIDTH,
    WIDTH,
    Encoder,
    check_rope_base,
    patch_rule,
    reshaped,
    vision_metadata,
    with_changed_rows,
)

_CLIPS, _LIMITS = "use_clipped_linears", ("input_min", "input_max", "output_min", "output_max")
_PATCHES = "vision_tower.patch_embedder.input_proj"
_USUAL_POOLING, _MEL_BINS = 3, 128
_LARGEST = np.finfo(np.float32).max


class Gemma4Vision(Encoder):
    modules = ("vision_tower", "embed_vision")
    usual_processing = {"do_normalize": False}  # noqa: RUF012
    processor = "Gemma4ImageProcessorPil"

    @property
    def table(self) -> Table:
        layer = "vision_tower.encoder.layers.{n}"
        norms = {
            "input": "ln1", "post_attention": "attn_post_norm", "pre_feedforward": "ln2",
            "post_feedforward": "ffn_post_norm",
        }  # fmt: skip
        matrices = [
            *((f"self_attn.{x}_proj", f"attn_{x}", WIDTH, WIDTH) for x in "qkv"),
            ("self_attn.o_proj", "attn_out", WIDTH, WIDTH),
            ("mlp.gate_proj", "ffn_gate", INNER, WIDTH),
            ("mlp.up_proj", "ffn_up", INNER, WIDTH),
            ("mlp.down_proj", "ffn_down", WIDTH, INNER),
        ]
        return {
            "layers": "num_hidden_layers",
            "defaults": {
                WIDTH: 768, INNER: 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
                "head_dim": 64, "patch_size": 16, "position_embedding_size": 10240,
                "rms_norm_eps": 1e-6,
            },
            "requires": {"hidden_activation": ["gelu_pytorch_tanh"]},
            "metadata": gemma4_vision_metadata("gemma4v"),
            "tensors": [
                patch_rule(_PATCHES),
                {
                    "from": "vision_tower.patch_embedder.position_embedding_table",
                    "to": "v.position_embd.weight", "float32": True,
                    "shape": [2, "position_embedding_size", WIDTH],
                },
                *(module(f"{layer}.{source}_layernorm", f"{BLOCK}.{target}", WIDTH)
                  for source, target in norms.items()),
                *(module(f"{layer}.self_attn.{x}_norm", f"{BLOCK}.attn_{x}_norm", "head_dim")
                  for x in "qk"),
                *_clipped_rules(layer, BLOCK, matrices),
                *({"from": f"vision_tower.{x}", "to": f"v.{x}", "shape": [WIDTH],
                   "when": "standardize"} for x in ("std_bias", "std_scale")),
                module("embed_vision.embedding_projection", "mm.input_projection", TEXT_WIDTH,
                       WIDTH),
            ],
        }  # fmt: skip

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        check_rope_base(config, 100)
        if config.count("head_dim * num_attention_heads") != config.count(WIDTH):
            raise config.wrong("head_dim", "hidden_size / num_attention_heads for llama.cpp")
        return pooling_key(config)

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Makes a convolution of the matrix that embeds a patch."""
        tensors, name = _with_limits_as_vectors(tensors), f"{_PATCHES}.weight"
        if name in tensors:
            width, side = config.count(WIDTH), config.count("patch_size")
            stored, shape = (width, 3 * side * side), (width, 3, side, side)
            tensors[name] = with_changed_rows(reshaped(tensors[name], stored, shape), by_colour)
        return tensors


class Gemma4Audio(Encoder):
    sense = "audio"
    modules = ("audio_tower", "embed_audio")
    processor = "Gemma4AudioFeatureExtractor"

    @property
    def table(self) -> Table:
        layer, block, inner = "audio_tower.layers.{n}", "a.blk.{n}", f"4 * {WIDTH}"
        start, outputs = "audio_tower.subsample_conv_projection", "output_proj_dims"
        norms = {
            "norm_pre_attn": "attn_pre_norm", "norm_post_attn": "attn_post_norm", "norm_out": "ln2",
            "lconv1d.pre_layer_norm": "conv_norm", "lconv1d.conv_norm": "norm_conv",
        }  # fmt: skip
        matrices = [
            *((f"self_attn.{x}_proj", f"attn_{x}", WIDTH, WIDTH) for x in "qkv"),
            ("self_attn.post", "attn_out", WIDTH, WIDTH),
            ("lconv1d.linear_start", "conv_pw1", f"2 * {WIDTH}", WIDTH),
            ("lconv1d.linear_end", "conv_pw2", WIDTH, WIDTH),
        ]
        for half, ending in (("feed_forward1", ""), ("feed_forward2", "_1")):
            norms[f"{half}.pre_layer_norm"] = f"ffn_norm{ending}"
            norms[f"{half}.post_layer_norm"] = f"ffn_post_norm{ending}"
            matrices.append((f"{half}.ffw_layer_1", f"ffn_up{ending}", inner, WIDTH))
            matrices.append((f"{half}.ffw_layer_2", f"ffn_down{ending}", WIDTH, inner))
        return {
            "layers": "num_hidden_layers",
            "defaults": {
                WIDTH: 1024, "num_hidden_layers": 12, "num_attention_heads": 8, outputs: 1536,
                "conv_kernel_size": 5, "subsampling_conv_channels": [128, 32], _CLIPS: True,
            },
            "requires": {
                "hidden_act": ["silu"], "residual_weight": [0.5], "attention_chunk_size": [12],
                "attention_context_left": [13], "attention_context_right": [0],
                "attention_logit_cap": [50], "rms_norm_eps": [1e-6],
            },
            "metadata": audio_metadata("gemma4a") | {
                "audio.embedding_length": WIDTH,
                "audio.feed_forward_length": inner,
                "audio.block_count": "num_hidden_layers",
                "audio.attention.head_count": "num_attention_heads",
            },
            "tensors": [
                module(f"{start}.layer0.conv", "a.conv1d.0", "first", 1, 3, 3, float32=True),
                module(f"{start}.layer0.norm", "a.conv1d.0.norm", "first"),
                module(f"{start}.layer1.conv", "a.conv1d.1", "second", "first", 3, 3, float32=True),
                module(f"{start}.layer1.norm", "a.conv1d.1.norm", "second"),
                module(f"{start}.input_proj_linear", "a.input_projection", WIDTH,
                       f"{_MEL_BINS} / 4 * second"),
                *(module(f"{layer}.{source}", f"{block}.{target}", WIDTH)
                  for source, target in norms.items()),
                *_clipped_rules(layer, block, matrices),
                module(f"{layer}.self_attn.relative_k_proj", f"{block}.attn_k_rel", WIDTH, WIDTH),
                {
                    "from": f"{layer}.self_attn.per_dim_scale",
                    "to": f"{block}.per_dim_scale.weight",
                    "shape": [f"{WIDTH} / num_attention_heads"],
                },
                module(f"{layer}.lconv1d.depthwise_conv1d", f"{block}.conv_dw", WIDTH,
                       "conv_kernel_size", float32=True),
                module("audio_tower.output_proj", "a.pre_encode.out", outputs, WIDTH, bias=True),
                module("embed_audio.embedding_projection", "mm.a.input_projection", TEXT_WIDTH,
                       outputs),
            ],
        }  # fmt: skip

    def configure(self, config: Settings, whole: Settings) -> Settings:
        channels = config.indices("subsampling_conv_channels")
        if len(channels) != 2:
            raise config.wrong("subsampling_conv_channels", "a list of two sizes")
        return config.changed(first=channels[0], second=channels[1])

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        tensors = _with_limits_as_vectors(tensors)
        width, taps = config.count(WIDTH), config.count("conv_kernel_size")
        for name, tensor in tensors.items():
            if name.endswith("depthwise_conv1d.weight"):
                tensors[name] = reshaped(tensor, (width, 1, taps), (width, taps))
            elif name.endswith("per_dim_scale") and tensor.shape:
                tensors[name] = with_changed_rows(tensor, np.vectorize(_softplus))
        return tensors


def gemma4_vision_metadata(kind: str) -> Table:
    metadata = vision_metadata(kind, "rms_norm_eps") | {"use_gelu": True}
    metadata["vision.projector_type"] = metadata.pop("projector_type")  # Sound has its own.
    return metadata | {"vision.image_size": 224}  # llama.cpp needs the key, and ignores it.


def audio_metadata(kind: str) -> Table:
    return {
        "audio.projector_type": {"string": kind},
        "audio.num_mel_bins": _MEL_BINS,
        "audio.attention.layer_norm_epsilon": 1e-6,
    }


def pooling_key(config: Settings) -> dict[str, Value]:
    if config.get("pooling_kernel_size", _USUAL_POOLING) == _USUAL_POOLING:
        return {}
    pooling = config.count("pooling_kernel_size")
    return {"vision.projector.scale_factor": Value.of(Kind.U32, pooling)}


def by_colour(rows: Floats) -> Floats:
    """transformers lists a patch pixel by pixel, and ggml colour by colour."""
    return rows.reshape(len(rows), -1, 3).transpose(0, 2, 1)


def _clipped_rules(
    layer: str, block: str, matrices: list[tuple[str, str, str, str]]
) -> list[Table]:
    """Returns the rules for matrices whose inputs and outputs may be held within limits."""
    rules = []
    for source, target, *shape in matrices:
        rules.append(module(f"{layer}.{source}.linear", f"{block}.{target}", *shape))
        for limit in _LIMITS:
            names = {"from": f"{layer}.{source}.{limit}", "to": f"{block}.{target}.{limit}"}
            rules.append(names | {"when": _CLIPS})
    return rules


def _with_limits_as_vectors(tensors: Tensors) -> Tensors:
    """A limit that was never set is infinite, for which llama.cpp has the largest float."""

    def as_vector(limit: LazyTensor) -> LazyTensor:
        vector = reshaped(replace(limit, shape=(limit.size,)), (1,), (1,))
        return with_changed_rows(vector, lambda values: values.clip(-_LARGEST, _LARGEST))

    return {name: as_vector(t) if name.endswith(_LIMITS) else t for name, t in tensors.items()}


def _softplus(x: float) -> float:
    return float(x) if x > 20 else log(1 + exp(float(x)))
