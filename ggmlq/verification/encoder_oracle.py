"""The checkpoint's encoders in transformers, which also prepares the picture and the sound."""

import inspect
from typing import Any

import numpy as np

from ..checkpoints.projectors.encoder import Encoder
from ..checkpoints.projectors.opening import encoder_tensors, image_processing
from ..checkpoints.projectors.registry import encoder_name
from ..kernels.array_checks import Floats
from .mtmd import Medium
from .oracle import as_torch, read_config
from .original import Original

_PATCHES = 12, 24  # down and across; any usual number of neighbours can be merged in these
_SAMPLE_RATE = 16000
_WITHOUT_TEXT = {
    "num_hidden_layers": 0, "layer_types": [], "num_kv_shared_layers": 0, "vocab_size": 8,
    "vocab_size_per_layer_input": 8, "pad_token_id": 0,
}  # fmt: skip
_AS_IT_IS = {"do_resize": False, "do_image_splitting": False, "do_pan_and_scan": False}
_NORMALIZATION = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


class EncoderOracle:
    def __init__(self, transformers: Any, torch: Any, original: Original, scratch: str) -> None:
        """Load the encoders alone. This and the methods raise whatever transformers does."""
        self._transformers, self._torch, self._folder = transformers, torch, original.folder
        by_encoder = encoder_tensors(original.base)
        stored = {tensor.name: tensor for own in by_encoder.values() for tensor in own.values()}
        config = read_config(transformers, original.config.values, scratch)
        text = vars(config.text_config)
        text.update({key: value for key, value in _WITHOUT_TEXT.items() if key in text})
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        model, problems = model_class.from_pretrained(
            None,
            config=config,
            state_dict=as_torch(stored, scratch),
            dtype=torch.float32,
            output_loading_info=True,
        )
        present = tuple(encoder for encoder, own in by_encoder.items() if own)
        if missing := sorted(n for n in problems["missing_keys"] if encoder_name(present, n)):
            raise ValueError(f"it finds no {missing[0]} in the checkpoint")
        self._model = model.base_model

    def medium_for(self, encoder: Encoder) -> Medium:
        """Return a noisy chirp, or a picture of noisy waves that needs no resizing."""
        generator = np.random.default_rng(0)
        if encoder.sense == "audio":
            chirp = np.sin(2e4 * np.linspace(0, 1, _SAMPLE_RATE) ** 2)
            return (0.3 * chirp + generator.normal(0, 0.05, _SAMPLE_RATE)).astype(np.float32)
        vision = self._model.config.vision_config
        sides = [
            vision.image_size if encoder.is_square else n * vision.patch_size for n in _PATCHES
        ]
        down, across, colour = np.indices((*sides, 3))
        waves = np.sin(down / (7 + 5 * colour) + colour) * np.cos(across / (19 - 4 * colour))
        return np.asarray(128 + 90 * waves + generator.uniform(-30, 30, waves.shape), np.uint8)

    def embed(self, encoder: Encoder, medium: Medium, threads: int) -> Floats:
        """Return a row for each token, with what the text model's later layers get beside it."""
        torch, processor = self._torch, getattr(self._transformers, encoder.processor)
        if encoder.sense == "audio":
            function, inputs = self._model.get_audio_features, processor()([medium])
        else:
            function = self._model.get_image_features
            inputs = processor(**self._image_settings(encoder))([medium])
        wanted = inspect.signature(function).parameters
        arguments = {k: torch.as_tensor(np.asarray(v)) for k, v in inputs.items() if k in wanted}
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with torch.no_grad():
                result = function(**arguments, return_dict=True)
        finally:
            torch.set_num_threads(before)
        parts = result.pooler_output, *(result.get("deepstack_features") or ())
        rows = torch.cat([part[0] for part in parts], dim=-1)
        if (is_sound := result.get("attention_mask")) is not None:  # and no padding
            rows = rows[is_sound[0]]
        values: Floats = rows.numpy()
        return values

    def _image_settings(self, encoder: Encoder) -> dict[str, Any]:
        stated, vision = image_processing(self._folder, encoder), self._model.config.vision_config
        settings = {key: stated.get(key) for key in _NORMALIZATION if stated.get(key) is not None}
        # The unified Gemma 4 has no processor without torchvision, and takes one large patch.
        patch = getattr(vision, "model_patch_size", vision.patch_size)
        pooling = getattr(vision, "pooling_kernel_size", 1) * vision.patch_size // patch
        sizes = {"patch_size": patch, "pooling_kernel_size": pooling, "max_soft_tokens": 70}
        if encoder.is_square:
            settings["max_image_size"] = {"longest_edge": vision.image_size}
        return settings | sizes | _AS_IT_IS
