"""Tensors that differ only in their layer, gathered for one line of a table."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple

from ..inputs import format_layers
from ..run.report import Item, full_name

_NUMBER = re.compile(r"(?:(?<=[./])|(?<=/h))[0-9]{1,5}(?=[./])")
_LONGEST_LIST = 9


class Group(NamedTuple, Generic[Item]):
    name: str  # with N for each number in which they may differ
    layers: str
    members: list[Item]


def grouped(tensors: Iterable[Item], alike: Callable[[Item], Hashable]) -> list[Group[Item]]:
    """Group tensors of one name for which `alike` agrees, in the order of their first members."""
    families: dict[str, dict[Hashable, list[Item]]] = {}
    for tensor in tensors:
        name = full_name(_NUMBER.sub("N", tensor.name), tensor.section)
        families.setdefault(name, {}).setdefault(alike(tensor), []).append(tensor)
    groups = []
    for name, family in families.items():
        everywhere = _layers(tensor for members in family.values() for tensor in members)
        for members in family.values():
            if len(members) == 1:
                groups += ungrouped(members)
                continue
            layers = _layers(members)
            text = format_layers(layers)
            if len(text) > _LONGEST_LIST:
                text = f"{len(layers)} of {len(everywhere)}"
            groups.append(Group(name, text, members))
    return groups


def ungrouped(tensors: Iterable[Item]) -> list[Group[Item]]:
    return [Group(full_name(tensor.name, tensor.section), "", [tensor]) for tensor in tensors]


def _layers(tensors: Iterable[Item]) -> list[int]:
    numbers = (_NUMBER.search(tensor.name) for tensor in tensors)
    return sorted({int(number[0]) for number in numbers if number})
