"""Finding a model's family. Each module here that has a list `FAMILIES` contributes those."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from ..containers.legacy import Dialect
from ..errors import BadValueError, printable
from ..model.model import Container, LazyModel
from ..parsing.layer_lists import MAX_LAYERS
from .family import MODEL_TYPE_KEY, Family
from .naming import bare_tags

# The modules that have none, and that a GGUF or legacy source need not wait for.
_SLOW_TO_LOAD = ("mapper", "mapping", "checkpoint_names", "architecture_names")
_BARE = Family(tag=bare_tags, for_llama_cpp=False)
_UNKNOWN = Family()


@cache
def all_families() -> list[Family]:
    names = {found.name for found in iter_modules(import_module(".", __package__).__path__)}
    families: list[Family] = []
    for name in sorted(names.difference(_SLOW_TO_LOAD)):
        families += getattr(import_module(f".{name}", __package__), "FAMILIES", [])
    return families


@cache
def by_model_type() -> dict[str, Family]:
    return {name: family for family in all_families() for name in family.model_types}


def legacy_dialects() -> list[Dialect]:
    return [family.loader.dialect for family in all_families() if family.loader]


def family_of(model: LazyModel) -> Family:
    if model.container is Container.LEGACY:
        return next(f for f in all_families() if f.loader and f.loader.dialect.name == model.format)
    architecture = model.architecture
    candidates = [f for f in all_families() if f.architecture == architecture and not f.loader]
    if model.bare:
        suited = (f for f in candidates if not f.for_llama_cpp)
        return next((f for f in suited if f.recognises and f.recognises(model)), _BARE)
    for family in candidates:
        stated = model.setting(MODEL_TYPE_KEY) in family.model_types
        if stated or (family.recognises and family.recognises(model)):
            return family
    return next((family for family in candidates if not family.recognises), _UNKNOWN)


def tagged(model: LazyModel) -> LazyModel:
    tag = family_of(model).tag
    model = replace(model, tensors=[replace(t, tags=tag(t)) for t in model.tensors])
    count = max(model.layer_count, max(model.blocks, default=0) + 1)
    if count > MAX_LAYERS:
        raise BadValueError(
            f"{printable(model.path)} has {count} layers, and the limit is {MAX_LAYERS}."
        )
    return model


def predicts_tokens(model: LazyModel) -> bool:
    causal = model.setting(f"{model.architecture}.attention.causal", True)
    pooled = model.count_setting("pooling_type") > 0
    return family_of(model).predicts_tokens and bool(causal) and not pooled
