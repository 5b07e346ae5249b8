"""The unified Gemma 4, which has no towers: one matrix embeds a patch, and one a piece of sound."""

from dataclasses import replace

from ...model import views
from ...model.metadata import Value
from ...model.model import LazyModel
from ...model.tensor import Tensors
from ...settings import Settings
from ..family import Table
from ..parts.tables import module
from .encoder import TEXT_WIDTH, Encoder, reshaped, with_changed_rows
from .gemma4 import audio_metadata, by_colour, gemma4_vision_metadata, pooling_key

_WIDTH, _POSITIONS = "mm_embed_dim", "embed_vision.pos_embedding"
_PATCH = "3 * patch_size * patch_size * pooling_kernel_size * pooling_kernel_size"
_SAMPLES = 640  # of sound in one token
_NO_LAYERS = ("feed_forward_length", "block_count", "attention.head_count")


class UnifiedVision(Encoder):
    modules = ("embed_vision", "vision_embedder")
    usual_processing = {"do_normalize": False}  # noqa: RUF012
    processor = "Gemma4ImageProcessorPil"

    @property
    def table(self) -> Table:
        sizes = {f"vision.{key}": 0 for key in _NO_LAYERS} | {"vision.embedding_length": _WIDTH}
        return {
            "defaults": {
                _WIDTH: 3840, "patch_size": 16, "pooling_kernel_size": 3, "mm_posemb_size": 1120,
                "rms_norm_eps": 1e-6,
            },
            "metadata": gemma4_vision_metadata("gemma4uv") | sizes,
            "tensors": [
                module("embed_vision.patch_ln1", "v.patch_norm.1", _PATCH, bias=True),
                module("embed_vision.patch_dense", "v.patch_embd", _WIDTH, _PATCH, bias=True),
                module("embed_vision.patch_ln2", "v.patch_norm.2", _WIDTH, bias=True),
                {"from": _POSITIONS, "to": "v.position_embd.weight"},
                module("embed_vision.pos_norm", "v.patch_norm.3", _WIDTH, bias=True),
                module("embed_vision.embedding_projection", "mm.input_projection", TEXT_WIDTH,
                       _WIDTH),
            ],
        }  # fmt: skip

    def rename(self, name: str) -> str:
        """The files and transformers' modules, which adapters follow, have different names."""
        return name.replace("vision_embedder", "embed_vision").replace(".multimodal_embedder", "")

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        return pooling_key(config)

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Orders a patch's values by colour, and the positions by axis."""
        width, patch, places = map(config.count, (_WIDTH, _PATCH, "mm_posemb_size"))
        shapes = {
            "embed_vision.patch_ln1.weight": (patch,),
            "embed_vision.patch_ln1.bias": (patch,),
            "embed_vision.patch_dense.weight": (width, patch),
        }
        changed = {}
        for name in shapes.keys() & tensors.keys():
            rows = reshaped(tensors[name], shapes[name], (tensors[name].size // patch, patch))
            changed[name] = replace(with_changed_rows(rows, by_colour), shape=shapes[name])
        if _POSITIONS in tensors:
            pairs = reshaped(tensors[_POSITIONS], (places, 2, width), (2 * places, width))
            axes = views.stacked([views.row_runs(pairs, 2, axis, 1) for axis in range(2)])
            changed[_POSITIONS] = replace(axes, shape=(2, places, width))
        return tensors | changed


class UnifiedAudio(Encoder):
    sense = "audio"
    modules = ("embed_audio",)
    processor = "Gemma4UnifiedAudioFeatureExtractor"

    @property
    def table(self) -> Table:
        sizes = {f"audio.{key}": 0 for key in _NO_LAYERS} | {"audio.embedding_length": _SAMPLES}
        source = "embed_audio.embedding_projection"
        return {
            "requires": {"audio_embed_dim": [_SAMPLES], "rms_norm_eps": [1e-6]},
            "metadata": audio_metadata("gemma4ua") | sizes,
            "tensors": [module(source, "mm.a.input_projection", TEXT_WIDTH, _SAMPLES)],
        }
