"""A TARGET in any of its forms, as a recipe."""

import os
from collections.abc import Mapping
from enum import Enum
from numbers import Integral
from typing import Any, cast

from ..errors import BadTypeError, BadValueError, GgmlqError, printable, quoted
from ..inputs import read_document
from ..model.model import LazyModel
from ..plan.presets import as_preset, find_preset, parse_size, refuse_mistyped_size
from ..plan.recipes import Recipe, recipe_from_mapping
from ..qtype import QType

Target = QType | str | int | os.PathLike[str] | Recipe | Mapping[str, Any]
MODEL_ENDINGS, RECIPE_ENDINGS = (".gguf", ".bin", ".safetensors"), (".toml", ".json")


def target_text(target: object) -> str:
    if isinstance(target, Enum):
        return Recipe(cast(QType, target)).base_text
    if isinstance(target, (Recipe, Mapping)):
        return "recipe"
    if isinstance(target, (str, os.PathLike)):
        return str(os.fspath(target)).strip()
    if isinstance(target, Integral) and not isinstance(target, bool):
        return str(target)
    raise BadTypeError(
        f"A target is a type, a preset, a size such as '4.5bpw' or a recipe, not {target!r}."
    )


def is_named_target(text: str) -> bool:
    return bool(find_preset(text) or parse_size(text))


def recipe_path(target: Target) -> str | None:
    text = target_text(target)
    if isinstance(target, (Recipe, Mapping)) or is_named_target(text):
        return None
    is_other_file = os.path.isfile(text) and not text.lower().endswith(MODEL_ENDINGS)
    return text if text.lower().endswith(RECIPE_ENDINGS) or is_other_file else None


def check_spelling(target: Target) -> None:
    """Refuse a target that is wrong for any model."""
    text, path = target_text(target), recipe_path(target)
    if path is not None:
        read_document(path)
    elif not (isinstance(target, (Recipe, Mapping)) or is_named_target(text) or text.isdigit()):
        refuse_mistyped_size(text)
        as_preset(text)


def check_order(destination: str, target: Target) -> None:
    """Refuse a target that stands where the destination belongs."""
    if isinstance(target, (Recipe, Mapping)):
        return
    text = target_text(target)
    names_model = text.lower().endswith(MODEL_ENDINGS)
    names_recipe = destination.lower().endswith(RECIPE_ENDINGS)
    if not (is_named_target(destination) or (names_recipe and names_model)):
        return
    is_target = is_named_target(text) or text.isdigit() or recipe_path(target) is not None
    if names_model or not is_target:
        raise BadValueError(
            "The order is swapped: the destination comes before the target. Write "
            f"{printable(text)} and then {printable(destination)}."
        )
    raise BadValueError(
        f"{quoted(destination)} and {quoted(text)} are both targets. For several at once, use "
        f"`ggmlq release`; for a file of that name, write {os.path.join(os.curdir, destination)}."
    )


def as_recipe(target: Target, model: LazyModel) -> Recipe:
    """Read a recipe's file, or translate a training config for this model."""
    if isinstance(target, Recipe):
        return target
    if isinstance(target, Mapping):
        return _from_document(target, None, model)
    path = recipe_path(target)
    if path is None:
        refuse_mistyped_size(target_text(target))
        return Recipe(target_text(target))
    return _from_document(read_document(path), path, model)


def _from_document(document: Mapping[str, Any], path: str | None, model: LazyModel) -> Recipe:
    if "compression_training" in document or "qat" in document:
        from ..training_configs import translate  # late, since it loads the checkpoint code

        return translate(document, path or "the training config", model)
    if path is None:
        return recipe_from_mapping(document)
    if path.lower().endswith(".json") and document.keys().isdisjoint(("version", "base", "rules")):
        raise BadValueError(
            f"{printable(path)} has neither DeepSpeed's compression_training, nor Paddle's qat, "
            "nor a recipe's version and base."
        )
    try:
        return recipe_from_mapping(document)
    except GgmlqError as error:
        raise BadValueError(f"{printable(path)}: {error}") from None
