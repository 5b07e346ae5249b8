"""A model's tensors under the names and in the forms that a checkpoint stores them in."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ..checkpoints.backwards import (
    CheckpointOrigin,
    Unmapped,
    backward_mapper,
    mapping_behind,
    placement_of,
    unmapped,
)
from ..checkpoints.mapper import Mapper
from ..checkpoints.mapping import TensorMapping
from ..checkpoints.registry import family_of
from ..errors import BadValueError, printable, quoted
from ..model import views
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Role, Tensors
from ..remarks import note
from ..runtimes.architectures import LLAMA_CPP_ARCHITECTURES
from ..runtimes.joined import parts_of

_ONE_EXPERT = re.compile(r"\.experts\.[0-9]+\.")
_FROM_THE_CONFIG = "rope_"  # tables of frequencies, which no checkpoint stores
_IN_OWN_FOLDERS = "dense_"  # the modules that sentence-transformers adds to a checkpoint


def exported_tensors(model: LazyModel) -> list[Unmapped]:
    origin = model.origin if isinstance(model.origin, CheckpointOrigin) else None
    mapping = mapping_behind(model)
    if mapping is None:
        is_renamed = model.blocks or model.architecture in LLAMA_CPP_ARCHITECTURES
        if model.container is Container.LEGACY or (is_renamed and not model.bare):
            kind = quoted(model.architecture or model.format)
            raise _refusal(model, f"no checkpoint's names are known for {kind}")
        exported = [Unmapped(tensor, (index,)) for index, tensor in enumerate(model.tensors)]
    elif part := family_of(model).one_way_part:
        raise _refusal(model, f"ggmlq does not pack its {part} again as its checkpoints do")
    else:
        split = [(n, p) for n, whole in enumerate(model.tensors) for p in parts_of(whole, model)]
        model = replace(model, tensors=[part for _, part in split])
        _check_reversible(model, mapping, origin)
        mapper = backward_mapper(model, mapping)
        parts = {
            name: Unmapped(tensor, tuple(split[index][0] for index in sources))
            for name, (tensor, sources) in unmapped(model.tensors, mapper).items()
        }
        exported = list(_as_stored(parts, mapper, origin) if origin else _as_usual(parts, model))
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


def _check_reversible(
    model: LazyModel, mapping: TensorMapping, origin: CheckpointOrigin | None
) -> None:
    elsewhere = (_FROM_THE_CONFIG, _IN_OWN_FOLDERS) if origin else _FROM_THE_CONFIG
    for tensor in model.tensors:
        placement = placement_of(tensor.name, mapping)
        if placement is None:
            if not tensor.name.startswith(elsewhere):
                raise _refusal(model, f"{tensor.label} has no place in a checkpoint of its family")
        elif origin and not origin.is_built_in and (placement.rule.rows or placement.sources[1:]):
            raise _refusal(model, f"its mapping cuts or joins tensors to make {tensor.label}")


def _as_usual(parts: dict[str, Unmapped], model: LazyModel) -> Iterator[Unmapped]:
    """Name the tensors as the family's checkpoints do, most of which have experts one by one."""
    stored_name = family_of(model).stored_name
    by_own_name: dict[str, list[Unmapped]] = {}
    for name, part in parts.items():
        is_stack = len(part.tensor.shape) == 3 and name.endswith(".weight")
        first = name.replace(".experts.", ".experts.0.") if is_stack else name
        by_own_name.setdefault(stored_name(first, model), []).append(part)
    return _in_own_form(by_own_name)


def _in_own_form(by_own_name: dict[str, list[Unmapped]]) -> Iterator[Unmapped]:
    """Join the stacks that share a name, and take apart those that have one expert's."""
    for own, (first, *others) in by_own_name.items():
        if others and len(first.tensor.shape) == 3:
            yield _fused(own, first, *others)
        elif len(first.tensor.shape) == 3 and _ONE_EXPERT.search(own):
            yield from (Unmapped(t, first.sources) for t in _one_by_one(first.tensor, own))
        else:
            yield from (Unmapped(replace(t, name=own), s) for t, s in (first, *others))


def _one_by_one(stack: LazyTensor, first_name: str) -> list[LazyTensor]:
    return [
        replace(views.matrix_of(stack, n), name=_ONE_EXPERT.sub(f".experts.{n}.", first_name))
        for n in range(stack.shape[0])
    ]


def _as_stored(
    parts: dict[str, Unmapped], mapper: Mapper, origin: CheckpointOrigin
) -> Iterator[Unmapped]:
    """Name the tensors as their own checkpoint did, and add what converting left out."""
    named = mapper.by_full_name(origin.prepared)
    own_names = {name: tensor.checkpoint_names[0] for name, tensor in named.items()}
    for name, twin in Mapper(origin.mapping, origin.config, "").ties().items():
        if own_names.get(name) == own_names.get(twin):  # only one of them was stored
            own_names.pop(name, None)
    by_own_name: dict[str, list[Unmapped]] = {}
    for name, (tensor, sources) in parts.items():
        former = tensor.former_name or name
        own = _renumbered(own_names.get(former, former), former, name)
        tensor = _with_cut_rows(replace(tensor, name=name), mapper, named)
        by_own_name.setdefault(own, []).append(Unmapped(tensor, sources))
    yield from _in_own_form(by_own_name)
    yield from (Unmapped(tensor, ()) for tensor in _left_out(origin, named, parts))


def _renumbered(own: str, former: str, present: str) -> str:
    for old, new in zip(former.split("."), present.split("."), strict=True):
        if old != new:
            return f".{own}".replace(f".{old}.", f".{new}.", 1)[1:]
    return own


def _with_cut_rows(tensor: LazyTensor, mapper: Mapper, named: Tensors) -> LazyTensor:
    """Put back the first rows of a position embedding, which a GGUF file has no place for."""
    rows = next((rule.rows for rule in mapper.mapping.rules if tensor.name in rule.sources), None)
    if not rows or tensor.name not in named:
        return tensor
    cut = mapper.config.count(rows[0])
    kept = views.sliced(tensor, cut, tensor.shape[0])
    return views.stacked([views.sliced(named[tensor.name], 0, cut), kept])


def _fused(name: str, *halves: Unmapped) -> Unmapped:
    """Join two stacks of experts into one, with each expert's gate before its up projection."""
    stacks = sorted((half.tensor for half in halves), key=lambda t: t.tags.role is not Role.GATE)

    def expert(number: int) -> LazyTensor:
        return views.stacked([views.matrix_of(stack, number) for stack in stacks])

    sources = tuple(index for half in halves for index in half.sources)
    return Unmapped(replace(views.stack_of(stacks[0].shape[0], expert), name=name), sources)


def _left_out(
    origin: CheckpointOrigin, named: Tensors, parts: dict[str, Unmapped]
) -> list[LazyTensor]:
    """Return the stored tensors that were not converted, such as a vision tower.

    A second name of the embedding is not among them, since it would now be stale.
    """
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
