"""Finding a model's family."""

from functools import cache, lru_cache
from importlib import import_module

from ..files.legacy import Dialect
from ..model.model import Container, LazyModel
from ..runtimes.tags import bare_tags
from .family import MODEL_TYPE_KEY, Family

_BARE = Family(tag=bare_tags, for_llama_cpp=False)
_UNKNOWN = Family()


_MODULES = """
    .families.bert .families.deepseek .families.gemma .families.gemma4 .families.glm
    .families.gpt2 .families.gpt_neox .families.gpt_oss .families.granite .families.llama
    .families.ministral .families.mixtral .families.opt .families.phi .families.qwen
    .families.qwen3_5 .families.qwen_moe .families.smollm3 .families.t5 .families.whisper
"""


@cache
def all_families() -> list[Family]:
    modules = (import_module(name, __package__) for name in _MODULES.split())
    return [family for module in modules for family in module.FAMILIES]


@cache
def by_model_type() -> dict[str, Family]:
    return {name: family for family in all_families() for name in family.model_types}


def with_model_type(name: str) -> Family:
    """One that converts nothing, if the name is unknown."""
    found = [f for f in all_families() if name in f.model_types]
    return found[-1] if found else by_model_type().get(name, _UNKNOWN)


@lru_cache(maxsize=64)
def with_architecture(name: str) -> list[Family]:
    return [f for f in all_families() if f.architecture == name and not f.loader]


@cache
def _by_dialect() -> dict[Dialect, Family]:
    return {f.loader.dialect: f for f in all_families() if f.loader}


def family_of(model: LazyModel) -> Family:
    if model.container is Container.LEGACY:
        return next((f for d, f in _by_dialect().items() if d.name == model.format), _UNKNOWN)
    candidates = with_architecture(model.architecture)
    if model.bare:
        suited = (f for f in candidates if not f.for_llama_cpp)
        return next((f for f in suited if f.recognises and f.recognises(model)), _BARE)
    for family in candidates:
        stated = model.setting(MODEL_TYPE_KEY) in family.model_types
        if stated or (family.recognises and family.recognises(model)):
            return family
    return next((family for family in candidates if not family.recognises), _UNKNOWN)
