"""Translating a DeepSpeed or Paddle training config into a recipe."""

from collections.abc import Mapping
from typing import Any

from ..errors import printable
from ..model.model import LazyModel
from ..plan.recipes import Recipe
from ..remarks import note
from ..settings import Settings
from .deepspeed import DeepSpeedTranslator
from .paddle import PaddleTranslator
from .translator import IGNORED


def translate(document: Mapping[str, Any], origin: str, model: LazyModel) -> Recipe:
    config = Settings(document, origin)
    if "compression_training" in document and "qat" in document:
        raise config.error("give compression_training or qat, not both")
    translator: DeepSpeedTranslator | PaddleTranslator
    if "compression_training" in document:
        translator, used = DeepSpeedTranslator(model), ["compression_training"]
        translator.read(config.section("compression_training"))
    else:
        translator, used = PaddleTranslator(model), ["qat", "qat_configs"]
        translator.read(config)
    if others := [str(key) for key in document if key not in used]:
        note(f"{printable(', '.join(others))}: {IGNORED}, not about compression.")
    return translator.recipe(config)
