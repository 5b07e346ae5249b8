"""A tuple of tensors that can also be indexed by name."""

from functools import cached_property
from typing import Protocol, SupportsIndex, TypeVar, overload

from ..errors import NoSuchTensorError, quoted, suggestion


class _Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def section(self) -> str | None: ...


Item = TypeVar("Item", bound=_Named)


def full_name(name: str, section: str | None) -> str:
    return f"{section}:{name}" if section else name


class ByName(tuple[Item, ...]):
    """`tensors[0]` or `tensors["output.weight"]`. In a Bark bundle a name is `section:name`."""

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Item: ...

    @overload
    def __getitem__(self, key: slice, /) -> tuple[Item, ...]: ...

    def __getitem__(self, key: SupportsIndex | str | slice, /) -> Item | tuple[Item, ...]:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._named:
            near = suggestion(key, self._named, always=True)
            raise NoSuchTensorError(f"There is no tensor {quoted(key)}.{near}")
        return self._named[key]

    def __contains__(self, item: object) -> bool:
        return item in self._named if isinstance(item, str) else super().__contains__(item)

    @cached_property
    def _named(self) -> dict[str, Item]:
        return {full_name(item.name, item.section): item for item in self}
