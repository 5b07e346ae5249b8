"""A model's tensors under the checkpoint's own names, by running its mapping backwards."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..checkpoints.backwards import CheckpointOrigin, placement_of
from ..checkpoints.mapper import Mapper, Placement
from ..checkpoints.mapping import TensorMapping, mapping_of
from ..checkpoints.registry import family_of
from ..errors import BadValueError, printable, quoted
from ..model import views
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Role, Tensors
from ..remarks import note
from ..runtimes.llama_cpp_architectures import LLAMA_CPP_ARCHITECTURES
from .config import config_of

_ONE_EXPERT = re.compile(r"\.experts\.[0-9]+\.")
_FROM_THE_CONFIG = "rope_"  # tables of frequencies, which no checkpoint stores
_IN_OWN_FOLDERS = "dense_"  # the modules that sentence-transformers adds to a checkpoint


class Exported(NamedTuple):
    tensor: LazyTensor
    sources: tuple[int, ...]  # the indices of the model's tensors that it is made from


def exported_tensors(model: LazyModel) -> list[Exported]:
    origin = model.origin if isinstance(model.origin, CheckpointOrigin) else None
    mapping = origin.mapping if origin else None if model.bare else mapping_of(family_of(model))
    if mapping is None:
        is_renamed = model.blocks or model.architecture in LLAMA_CPP_ARCHITECTURES
        if model.container is Container.LEGACY or (is_renamed and not model.bare):
            kind = quoted(model.architecture or model.format)
            raise _refusal(model, f"no checkpoint's names are known for {kind}")
        exported = [Exported(tensor, (index,)) for index, tensor in enumerate(model.tensors)]
    elif family_of(model).experts_alternate:
        raise _refusal(model, "ggmlq does not pack its experts again as its checkpoints do")
    else:
        mapper = Mapper(mapping, config_of(model, mapping), model.path)
        unbuilt = _unbuilt(model, mapper, origin)
        exported = list(
            _as_stored(unbuilt, mapper, origin) if origin else _as_usual(unbuilt, model)
        )
    names = set()
    for tensor, _ in exported:
        if tensor.name in names or tensor.name == "__metadata__":
            raise _refusal(model, f"it would have two things named {quoted(tensor.name)}")
        names.add(tensor.name)
    return exported


def _refusal(model: LazyModel, reason: str) -> BadValueError:
    return BadValueError(
        f"{printable(model.path)} cannot be written as safetensors: {reason}. Write a file for its "
        "runtime instead; `ggmlq.open_model` reads any tensor as floats."
    )


def _unbuilt(
    model: LazyModel, mapper: Mapper, origin: CheckpointOrigin | None
) -> dict[str, Exported]:
    """Named as in the model's class. `former_name` is that name before layers were renumbered."""
    parts: dict[str, Exported] = {}
    seen: set[Placement] = set()
    elsewhere = (_FROM_THE_CONFIG, _IN_OWN_FOLDERS) if origin else _FROM_THE_CONFIG
    for index, tensor in enumerate(model.tensors):
        placement = placement_of(tensor.name, mapper.mapping)
        if placement is None and tensor.name.startswith(elsewhere):
            continue
        if placement is None:
            raise _refusal(model, f"{tensor.label} has no place in a checkpoint of its family")
        if origin and not origin.is_built_in and (placement.rule.rows or placement.sources[1:]):
            raise _refusal(model, f"its mapping cuts or joins tensors to make {tensor.label}")
        if placement in seen:  # one source, with several targets
            continue
        seen.add(placement)
        former = _former_sources(tensor, placement, mapper.mapping)
        if tensor.name.endswith("bias") and tensor.shape[1:] == (1,):  # it was made a column
            tensor = replace(tensor, shape=tensor.shape[:1])
        for (name, part), old in zip(
            mapper.unbuild(placement, tensor).items(), former, strict=True
        ):
            sources: tuple[int, ...] = (index,)
            if name in parts:  # each gives its own rows, and zeros for the others
                part, sources = views.added(parts[name].tensor, part), (*parts[name].sources, index)
            parts[name] = Exported(replace(part, former_name=old), sources)
    return parts


def _former_sources(
    tensor: LazyTensor, placement: Placement, mapping: TensorMapping
) -> tuple[str, ...]:
    return (placement_of(tensor.former_name or tensor.name, mapping) or placement).sources


def _as_usual(parts: dict[str, Exported], model: LazyModel) -> Iterator[Exported]:
    """As the family's checkpoints name them, with the experts one by one."""
    stored_name = family_of(model).stored_name
    for name, (tensor, sources) in parts.items():
        singles = [replace(tensor, name=name)]
        if len(tensor.shape) == 3 and ".experts." in name and name.endswith(".weight"):
            singles = _one_by_one(tensor, name.replace(".experts.", ".experts.0."))
        for single in singles:
            yield Exported(replace(single, name=stored_name(single.name, model)), sources)


def _one_by_one(stack: LazyTensor, first_name: str) -> list[LazyTensor]:
    return [
        replace(views.matrix_of(stack, n), name=_ONE_EXPERT.sub(f".experts.{n}.", first_name))
        for n in range(stack.shape[0])
    ]


def _as_stored(
    parts: dict[str, Exported], mapper: Mapper, origin: CheckpointOrigin
) -> Iterator[Exported]:
    """As this very checkpoint names them, with what converting had left out."""
    named = mapper.by_full_name(origin.prepared)
    own_names = {name: tensor.checkpoint_names[0] for name, tensor in named.items()}
    for name, twin in Mapper(origin.mapping, origin.config, "").ties().items():
        if own_names.get(name) == own_names.get(twin):  # only one of them was stored
            own_names.pop(name, None)
    by_own_name: dict[str, list[Exported]] = {}
    for name, (tensor, sources) in parts.items():
        former = tensor.former_name or name
        own = _renumbered(own_names.get(former, former), former, name)
        tensor = _with_cut_rows(replace(tensor, name=name), mapper, named)
        by_own_name.setdefault(own, []).append(Exported(tensor, sources))
    for own, (first, *others) in by_own_name.items():
        if others and len(first.tensor.shape) == 3:
            yield _fused(own, first, *others)
        elif len(first.tensor.shape) == 3 and _ONE_EXPERT.search(own):
            yield from (Exported(t, first.sources) for t in _one_by_one(first.tensor, own))
        else:
            yield from (Exported(replace(t, name=own), s) for t, s in (first, *others))
    yield from (Exported(tensor, ()) for tensor in _left_out(origin, named, parts))


def _renumbered(own: str, former: str, present: str) -> str:
    for old, new in zip(former.split("."), present.split("."), strict=True):
        if old != new:
            return f".{own}".replace(f".{old}.", f".{new}.", 1)[1:]
    return own


def _with_cut_rows(tensor: LazyTensor, mapper: Mapper, named: Tensors) -> LazyTensor:
    """The first rows of some position embeddings have no place in a GGUF file."""
    rows = next((rule.rows for rule in mapper.mapping.rules if tensor.name in rule.sources), None)
    if not rows or tensor.name not in named:
        return tensor
    cut = mapper.config.count(rows[0])
    kept = views.sliced(tensor, cut, tensor.shape[0])
    return views.stacked([views.sliced(named[tensor.name], 0, cut), kept])


def _fused(name: str, *halves: Exported) -> Exported:
    """Each expert's gate, and then its up projection."""
    stacks = sorted((half.tensor for half in halves), key=lambda t: t.tags.role is not Role.GATE)

    def expert(number: int) -> LazyTensor:
        return views.stacked([views.matrix_of(stack, number) for stack in stacks])

    sources = tuple(index for half in halves for index in half.sources)
    return Exported(replace(views.stack_of(stacks[0].shape[0], expert), name=name), sources)


def _left_out(
    origin: CheckpointOrigin, named: Tensors, parts: dict[str, Exported]
) -> list[LazyTensor]:
    """Such as a vision tower. Not a second name of the embedding, which would now be stale."""
    used = {_ONE_EXPERT.sub(".experts.0.", t.checkpoint_names[0]) for t in origin.prepared}
    embeddings = [
        named[name]
        for name, (tensor, _) in parts.items()
        if tensor.tags.role is Role.EMBEDDING and name in named
    ]
    left = [
        tensor
        for tensor in origin.stored
        if _ONE_EXPERT.sub(".experts.0.", tensor.name) not in used
        and not any(views.same_values(tensor, embedding) for embedding in embeddings)
    ]
    if left:
        note(f"The safetensors file also has the {len(left)} tensors that a GGUF file leaves out.")
    return left
