"""A TARGET in any of its forms, as a recipe."""

import os
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from enum import Enum
from numbers import Integral
from typing import Any, cast

from ..errors import BadTypeError, BadValueError, GgmlqError, MissingPathError, printable, quoted
from ..files.destinations import check_destinations
from ..files.hub import HUB, as_location, parse_address
from ..files.output_file import FileLayout
from ..inputs import read_document
from ..model.model import LazyModel
from ..model.naming import NAME, last_name, text_in
from ..plan.borrowed import BorrowedTypes
from ..plan.presets import as_preset, find_preset, parse_size, refuse_mistyped_size
from ..plan.recipes import Recipe, recipe_from_mapping
from ..qtype import QType
from ..source import SourceSpec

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
    if isinstance(target, (Recipe, Mapping)) or is_named_target(text) or lender_path(target):
        return None
    is_other_file = os.path.isfile(text) and not text.lower().endswith(MODEL_ENDINGS)
    return text if text.lower().endswith(RECIPE_ENDINGS) or is_other_file else None


def lender_path(target: Target) -> str | None:
    """Return the place of the GGUF file whose types the target asks for, if it does."""
    place = as_location(target_text(target))
    return place if place.startswith(HUB) or place.lower().endswith(".gguf") else None


def file_label(target: Target) -> str | None:
    """Return the name of a target that is a file, without its ending or a shard's number."""
    if (path := recipe_path(target) or lender_path(target)) is None:
        return None
    name = last_name(parse_address(path).inside if path.startswith(HUB) else path)
    return re.sub(r"-00001-of-[0-9]{5}$", "", os.path.splitext(name)[0])


def _lender(place: str) -> closing[LazyModel]:
    if place.startswith(HUB) and not parse_address(place).inside.lower().endswith(".gguf"):
        example = parse_address(place)._replace(inside="model-Q4_K_M.gguf")
        raise BadValueError(f"To take a file's types from the Hub, name the file: {example}.")
    if not (place.startswith(HUB) or os.path.isfile(place)):
        raise MissingPathError(f"{printable(place)}, whose types are to be taken, does not exist.")
    return closing(SourceSpec(place).open(headers_only=True, file_alone=True))


def _borrowed(place: str) -> Recipe:
    with _lender(place) as file:
        return BorrowedTypes.of(file)


def protect_lender(
    target: Target, model: LazyModel, outputs: list[str], saved_recipe: str | None
) -> None:
    """Refuse outputs that would replace the file that lends its types, or the intended target.

    In a swap, the target has the source's name, and the file in the way is something else.
    """
    taken = list(filter(os.path.isfile, [*outputs, saved_recipe or ""]))
    if not taken or (place := lender_path(target)) is None:
        return
    with _lender(place) as file:
        check_destinations(list(map(FileLayout, taken)), file.files.paths, force=True)
        name = text_in(file.metadata, NAME)
    for path in outputs if name == text_in(model.metadata, NAME) else ():
        if path in taken and _is_something_else(path, name):
            raise BadValueError(
                f"The order looks swapped: {printable(path)} is not this model, and would be "
                f"replaced. Write {printable(place)} first; or, if this is meant, delete it."
            )


def _is_something_else(path: str, name: str) -> bool:
    """Return whether a file is a model of another name, or may be a recipe."""
    with suppress(GgmlqError), _lender(path) as file:
        return text_in(file.metadata, NAME) != name
    return recipe_path(path) is not None and os.path.getsize(path) > 0


def check_spelling(target: Target) -> None:
    """Refuse a target that is wrong for any model."""
    text, path = target_text(target), recipe_path(target)
    if path is not None:
        read_document(path)
    elif place := lender_path(target):
        _borrowed(place)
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
    is_new = names_model and not (as_location(text).startswith(HUB) or os.path.exists(text))
    lends = os.path.isfile(destination) or as_location(destination).startswith(HUB)
    if not (is_named_target(destination) or (names_recipe and names_model) or (lends and is_new)):
        return
    is_target = is_named_target(text) or text.isdigit() or recipe_path(target) is not None
    if names_model or not is_target:
        raise BadValueError(
            (f"{printable(text)} does not exist, or the" if lends and is_new else "The")
            + " order is swapped: the destination comes before the target. Write "
            f"{printable(text)} and then {printable(destination)}."
        )
    raise BadValueError(
        f"{quoted(destination)} and {quoted(text)} are both targets. For several at once, use "
        f"`ggmlq release`; for a file of that name, write {os.path.join(os.curdir, destination)}."
    )


def as_recipe(target: Target, model: LazyModel) -> Recipe:
    """Read a recipe or a GGUF file's types, or translate a training config for this model."""
    if isinstance(target, Recipe):
        return target
    if isinstance(target, Mapping):
        return _from_document(target, None, model)
    if place := lender_path(target):
        return _borrowed(place)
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
