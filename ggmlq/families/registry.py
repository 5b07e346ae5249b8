"""Finding a model's family. Each module here that has a list `FAMILIES` contributes those.

Importing them all would slow a small job by a fifth. So a search for an architecture or a model
type imports only the modules whose text has that name in quotes.
"""

import os
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module

from ..containers.legacy import Dialect
from ..errors import BadValueError, printable
from ..model.model import Container, LazyModel
from ..parsing.layer_lists import MAX_LAYERS
from .family import MODEL_TYPE_KEY, Family
from .naming import bare_tags

_BARE = Family(tag=bare_tags, for_llama_cpp=False)
_UNKNOWN = Family()


@cache
def _module_texts() -> dict[str, bytes | None]:
    """None for a module that is installed without its source."""
    folders = import_module(".", __package__).__path__
    texts: dict[str, bytes | None] = {}
    for folder in filter(os.path.isdir, folders):
        for name in os.listdir(folder):
            if name.endswith(".py") and name[0].isalpha():
                with open(os.path.join(folder, name), "rb") as file:
                    texts[name.removesuffix(".py")] = file.read().replace(b"'", b'"')
    if not texts:
        from pkgutil import iter_modules

        texts = {found.name: None for found in iter_modules(folders)}
    return dict(sorted(texts.items()))


def _in_modules_with(phrase: str) -> list[Family]:
    wanted = phrase.encode(errors="replace")
    families: list[Family] = []
    for name, text in _module_texts().items():
        if text is None or (b"\nFAMILIES" in text and wanted in text):
            families += getattr(import_module(f".{name}", __package__), "FAMILIES", [])
    return families


@cache
def all_families() -> list[Family]:
    return _in_modules_with("")


@cache
def by_model_type() -> dict[str, Family]:
    return {name: family for family in all_families() for name in family.model_types}


def with_model_type(name: str) -> Family:
    """One that converts nothing, if the name is unknown."""
    found = [f for f in _in_modules_with(f'"{name}"') if name in f.model_types]
    return found[-1] if found else by_model_type().get(name, _UNKNOWN)


@lru_cache(maxsize=64)
def with_architecture(name: str) -> list[Family]:
    return [f for f in _in_modules_with(f'"{name}"') if f.architecture == name and not f.loader]


@cache
def _by_dialect() -> dict[Dialect, Family]:
    return {f.loader.dialect: f for f in _in_modules_with("LegacyLoader") if f.loader}


def legacy_dialects() -> list[Dialect]:
    return list(_by_dialect())


def family_of(model: LazyModel) -> Family:
    if model.container is Container.LEGACY:
        return next(f for dialect, f in _by_dialect().items() if dialect.name == model.format)
    candidates = with_architecture(model.architecture)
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
