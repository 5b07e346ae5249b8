"""Parse DeepSpeed's and Paddle's training configs, and translate them into recipes.

`ggmlq.training` takes its schedules, masks and quantized inputs from the same parsed configs.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import printable
from ..model.model import LazyModel
from ..plan.recipes import Recipe
from ..remarks import note
from ..settings import Settings
from .deepspeed import DeepSpeedTranslator
from .deepspeed_config import DeepSpeedConfig, parse_deepspeed
from .paddle import PaddleConfig, PaddleTranslator, parse_paddle
from .translator import IGNORED, Translator

TrainingConfig = DeepSpeedConfig | PaddleConfig


def parse(document: Mapping[str, Any], origin: str) -> TrainingConfig | None:
    """Return the document's compression settings, or None if it is no training config."""
    settings = Settings(document, origin)
    if "compression_training" in document and "qat" in document:
        raise settings.error("give compression_training or qat, not both")
    if "compression_training" in document:
        return parse_deepspeed(settings.section("compression_training"))
    return parse_paddle(settings) if "qat" in document else None


def translate(document: Mapping[str, Any], origin: str, model: LazyModel) -> Recipe:
    """Return the recipe that a training config amounts to, with a notice for each setting."""
    config = parse(document, origin)
    assert config is not None
    translator: Translator
    if isinstance(config, DeepSpeedConfig):
        translator, used = DeepSpeedTranslator(model, config), ["compression_training"]
    else:
        translator, used = PaddleTranslator(model, config), ["qat", "qat_configs"]
    if others := [str(key) for key in document if key not in used]:
        note(f"{printable(', '.join(others))}: {IGNORED}, not about compression.")
    return translator.recipe(config.table)
