"""An adapter as a source: it becomes a GGUF adapter, which llama.cpp applies as it runs.

llama.cpp adds alpha / rank times B A to a matrix. Whatever a mapping does to the matrix's rows is
done to B, and what it does to its columns is done to A.
"""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..checkpoints.description import Card, card_keys, name_keys, reference_to
from ..checkpoints.family import Checkpoint, Step
from ..checkpoints.mapper import Mapper, Placement
from ..checkpoints.mapping import mapping_of
from ..checkpoints.multimodal import text_config
from ..checkpoints.registry import family_named
from ..checkpoints.weights import names_weights
from ..errors import BadValueError, GgmlqError, MissingPathError, option, printable, quoted
from ..files.folder import Folder
from ..files.hub import HUB, folder_at
from ..files.input_file import InputFiles
from ..kernels.array_checks import Floats
from ..model import naming as keys
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.naming import REPOSITORY, counted_size_label, is_repository, last_name
from ..model.tensor import LazyTensor, position_of
from ..qtype import QType
from ..settings import shown
from .reading import EMBEDDING_FACTORS, LINEAR_FACTORS, Adapter, read_adapter

_EMBEDDING = "token_embd.weight"
_NEVER_ADAPTED = ("cls.", "ffn_latent_")  # llama.cpp applies no adapter to these.
_BASE = "base_model_name_or_path"
_REMEDY = (
    "Copy the base model's config.json into the adapter's folder; nothing else of it is needed"
)


def is_adapter(folder: Folder, name: str | None) -> bool:
    """Say whether a source is an adapter's file, or a folder with an adapter and no model."""
    if "adapter_config.json" not in folder.names():
        return False
    return name.startswith("adapter_model.") if name else not names_weights(folder)


def adapter_model(path: str, files: InputFiles) -> LazyModel:
    adapter = read_adapter(path, 1, files)
    base = _base_of(adapter)
    text = Checkpoint(base.folder, text_config(base.config))
    family = family_named(text.config.get("model_type")).for_checkpoint(text)
    adapter = adapter.for_family(family)
    mapping = None if family.loader else mapping_of(family)
    if mapping is None:
        raise BadValueError(
            f"{printable(path)} is an adapter for the model_type "
            f"{shown(base.config.get('model_type'))}, for which ggmlq cannot write an adapter "
            f"file. Merge it instead: give the base model, and this folder as {option('lora')}."
        )
    config = mapping.configured(family.configure(text))
    mapping.check(config)
    alpha = adapter.config.number("lora_alpha", 8) or 1  # to llama.cpp, 0 means no scaling
    tensors = _FactorPlacer(adapter, Mapper(mapping, config, adapter.path), alpha).tensors()
    metadata = keys.text_values(
        {
            "general.architecture": mapping.architecture,
            keys.TYPE: keys.ADAPTER,
            "adapter.type": "lora",
        }
    )
    metadata["adapter.lora.alpha"] = Value.of(Kind.F32, alpha)
    model = LazyModel(path, "adapter", tensors, files, metadata, bare=True)
    metadata |= _description(adapter, base, model)
    return model


def _base_of(adapter: Adapter) -> Checkpoint:
    """Find the base model's config.json: beside the adapter, or where its config points."""
    folder = adapter.folder
    if folder.find("config.json"):
        return Checkpoint(folder, folder.settings("config.json"))
    named, revision = adapter.config.typed(_BASE, str, ""), adapter.config.get("revision")
    if not named:
        raise BadValueError(
            f"{printable(folder.path)} is an adapter that names no base. {_REMEDY}."
        )
    # An adapter from the Hub has no say over what is read on this machine.
    nearby = (named, os.path.join(folder.path, named), os.path.join(folder.path, os.pardir, named))
    places = [] if folder.path.startswith(HUB) else list(filter(os.path.isdir, nearby))
    if not places and (is_repository(named) or REPOSITORY.fullmatch(f"x/{named}")):
        places = [HUB + (f"{named}@{revision}" if revision else named)]
    try:
        if not places:
            raise MissingPathError("There is no such folder.")
        base = folder_at(places[0], folder.files)
        return Checkpoint(base, base.settings("config.json", required=True))
    except GgmlqError as error:
        raise MissingPathError(
            f"{printable(folder.path)} is an adapter for {quoted(named)}, which cannot be read. "
            f"{error} {_REMEDY}."
        ) from None


def _description(adapter: Adapter, base: Checkpoint, model: LazyModel) -> dict[str, Value]:
    card, named = Card(adapter.folder), adapter.config.typed(_BASE, str, "")
    found = name_keys(adapter.name, model.size, counted_size_label(model)) | card_keys(card)
    if not named:
        return found
    # Only reading it from the Hub shows that `owner/name` is no folder of the trainer's.
    is_private = bool(REPOSITORY.fullmatch(named)) and not base.folder.path.startswith(HUB)
    bases = card.texts("base_model", "base_models")  # PEFT copies the name there, and to a tag
    if not bases or (is_private and named in bases):
        found = {key: value for key, value in found.items() if not key.startswith(keys.BASE_MODEL)}
        mention = last_name(named) if is_private else named
        found |= keys.numbered_keys(keys.BASE_MODEL, [reference_to(mention)])
    tags = found.pop(keys.TAGS).decode() if keys.TAGS in found else []
    if tags := [tag for tag in tags if not (is_private and named in tag)]:
        found[keys.TAGS] = Value.array(Kind.STRING, tags)
    return found


class _Factors(NamedTuple):
    """The change to a matrix of outputs by inputs is scale times b a."""

    b: LazyTensor
    a: LazyTensor
    scale: float
    is_embedding: bool


class _FactorPlacer:
    """Gives an adapter's factors the names and the row order of the converted model."""

    def __init__(self, adapter: Adapter, mapper: Mapper, alpha: float) -> None:
        self._adapter, self._mapper, self._alpha = adapter, mapper, alpha

    def tensors(self) -> list[LazyTensor]:
        groups: dict[Placement, dict[str, _Factors]] = {}
        for module in sorted(self._adapter.modules):
            if factors := self._factors(module):
                name, placements = self._placements(module, factors.a)
                for placement in placements:
                    groups.setdefault(placement, {})[name] = factors
        if not groups:
            saved = next(iter(next(iter(self._adapter.modules.values())).values()))
            raise self._only_merged(saved, "is no LoRA factor")
        return [tensor for item in groups.items() for tensor in self._placed(*item)]

    def _only_merged(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return self._adapter.error(
            tensor,
            f"{problem}, so llama.cpp cannot apply this adapter from a file. Merge it instead: "
            f"give the base model, and this folder as {option('lora')}.",
        )

    def _factors(self, module: str) -> _Factors | None:
        parts = self._adapter.parts(module)
        if "weight" in parts and self._is_unchanged_copy(parts["weight"]):
            del parts["weight"]
        if not parts:
            return None
        is_embedding = "lora_embedding_A" in parts
        roles = EMBEDDING_FACTORS if is_embedding else LINEAR_FACTORS
        for role, part in parts.items():
            if role not in roles:
                raise self._only_merged(part, "is no LoRA factor")
        if len(parts) < 2:
            raise self._adapter.error(next(iter(parts.values())), "lacks its other factor.")
        a, b = (parts[role] for role in roles)
        if self._adapter.config.flag("use_dora"):
            raise self._only_merged(a, "is DoRA's")
        self._adapter.check_rank(module, a, b)
        if len(a.shape) + len(b.shape) > 4:
            raise self._only_merged(a, "changes no plain matrix of the base model")
        if is_embedding:
            a, b = views.transposed(b), views.transposed(a)
        return _Factors(b, a, self._adapter.scale(module), is_embedding)

    def _is_unchanged_copy(self, weight: LazyTensor) -> bool:
        """PEFT saves the frozen embeddings beside their factors, in case they were resized."""
        frozen = weight.name.endswith("base_layer.weight")
        return frozen and weight.shape[:1] == (self._mapper.config.get("vocab_size"),)

    def _placements(self, module: str, factor: LazyTensor) -> tuple[str, list[Placement]]:
        name, ties = self._mapper.full_name(f"{module}.weight"), self._mapper.ties()
        if name is None:
            raise self._only_merged(factor, "changes no plain matrix of the base model")
        if name in ties or name in ties.values():
            raise self._only_merged(factor, "changes one of two tied embeddings")
        return name, self._mapper.claims(name)

    def _placed(self, placement: Placement, found: dict[str, _Factors]) -> list[LazyTensor]:
        if not placement.targets:
            return []
        first = next(iter(found.values()))
        is_ignored = position_of(placement.targets[0]).part.startswith(_NEVER_ADAPTED)
        if is_ignored or first.is_embedding != (placement.targets == (_EMBEDDING,)):
            raise self._only_merged(first.a, f"changes {quoted(placement.targets[0])}")
        for factors in found.values():
            if factors.a.columns != first.a.columns:
                raise self._misfit(factors.a, placement)
        plain = replace(placement.rule, transpose=False, steps=())
        b = self._mapper.build(replace(placement, rule=plain), self._blocks(placement, found))
        a = views.stacked([factors.a for factors in found.values()])
        for step in placement.rule.steps:
            b, a = self._stepped(step, b, a)
        expected = tuple(map(self._mapper.config.count, placement.rule.shape or ()))
        if len(expected) > 2:
            raise self._only_merged(first.a, "changes no plain matrix of the base model")
        if expected and expected != (b.shape[0], a.columns):
            raise self._misfit(first.a if expected[-1] != a.columns else first.b, placement)
        if first.is_embedding:  # llama.cpp looks a token up in lora_a
            a, b = b, views.transposed(a)
        return [
            replace(factor, name=f"{target}.{ending}")
            for target in placement.targets
            for ending, factor in (("lora_a", a), ("lora_b", b))
        ]

    def _misfit(self, factor: LazyTensor, placement: Placement) -> BadValueError:
        return self._adapter.error(
            factor,
            f"does not fit {quoted(placement.targets[0])}, going by "
            f"{quoted(self._mapper.config.origin)}. Was the adapter made for another model?",
        )

    def _blocks(self, placement: Placement, found: dict[str, _Factors]) -> dict[str, LazyTensor]:
        """Where matrices are fused, their ranks add up, and each B has its own columns."""
        rank, start = sum(factors.b.columns for factors in found.values()), 0
        blocks = {}
        for name, (b, _, scale, _) in found.items():
            blocks[name] = views.scaled(_widened(b, start, rank), scale * rank / self._alpha)
            start += b.columns
        height = next(iter(blocks.values())).shape[0]
        return {name: views.zeros(name, (height, rank)) for name in placement.sources} | blocks

    def _stepped(self, step: Step, b: LazyTensor, a: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
        """A step does not say whether it works on rows or columns, so try it on equal rows."""
        config, row = self._mapper.config, np.arange(1, a.columns + 1, dtype=np.float32)
        probe = views.from_rows(
            b, (b.shape[0], a.columns), QType.F32, lambda i, stop: np.tile(row, (stop - i, 1))
        )
        try:
            result = step.apply(probe, config)
        except GgmlqError:
            raise self._only_merged(a, "does not fit the base model's matrix") from None
        if result.shape[1:] == probe.shape[1:]:
            changed = views.float_rows(result, 0, 1)[0]
            if np.allclose(changed / changed[0], row, rtol=1e-6, atol=0):
                return step.apply(b, config), a
            if result.shape == probe.shape and np.array_equal(np.sort(changed), row):
                return b, step.apply(a, config)
        raise self._only_merged(a, "changes a matrix that llama.cpp keeps in another form")


def _widened(matrix: LazyTensor, start: int, width: int) -> LazyTensor:
    def rows(first: int, stop: int) -> Floats:
        values = np.zeros((stop - first, width), np.float32)
        values[:, start : start + matrix.columns] = views.float_rows(matrix, first, stop)
        return values

    if matrix.columns == width:
        return matrix
    return views.from_rows(matrix, (matrix.shape[0], width), QType.F32, rows)
