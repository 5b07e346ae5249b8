"""The files that one call of `quantize_file` writes, and all that is checked or said about them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from ..containers.destinations import (
    check_destinations,
    check_folder,
    own_descriptor,
    refuse_existing,
    try_folder,
)
from ..containers.layout import FileLayout
from ..containers.output_file import OutputFile, writing
from ..containers.temporary_files import remove_leftovers
from ..errors import UnwritableError, option, printable
from ..model.model import Container, LazyModel
from ..remarks import note, warn

Opener = Callable[[Sequence[FileLayout]], AbstractContextManager[list[OutputFile]]]


@dataclass
class Outputs:
    model: str | None  # None for the default name
    recipe: str | None
    dry_run: bool
    no_clobber: bool
    replaced: list[str] = field(default_factory=list)

    @property
    def _recipe_descriptor(self) -> int | None:
        """A recipe for /dev/stdout is added to the stream, whatever file that leads to."""
        return None if self.recipe is None else own_descriptor(self.recipe)

    def check_early(self, *, downloads: bool) -> None:
        if self.recipe is not None and self._recipe_descriptor is None:
            check_folder(self.recipe)
        if self.model is not None:
            check_folder(self.model)
            if downloads and not self.dry_run:
                check_destinations([FileLayout(self.model)], [])

    def model_path(self, default: str, source: LazyModel) -> str:
        path = self.model or default
        if source.container is Container.LEGACY and path.lower().endswith(".gguf"):
            warn(
                f"{printable(path)} is named as a GGUF file, but will be a legacy GGML file, which "
                "is all that this model's runtime reads; such files end in .bin."
            )
        if self.dry_run:
            self._try_folder(path)
        else:
            check_folder(path)
            remove_leftovers(path)  # before the free space is judged
        return path

    def _try_folder(self, path: str) -> None:
        try:
            try_folder(path)
        except UnwritableError as error:
            if self.model is not None:
                raise
            warn(str(error))  # with no name given, the question was about the model alone

    @contextmanager
    def writing(
        self,
        model: Sequence[FileLayout],
        recipe: Callable[[], str],
        read: Iterable[str],
        opener: Opener = writing,
    ) -> Iterator[list[OutputFile]]:
        layouts, descriptor = [] if self.dry_run else list(model), self._recipe_descriptor
        self.replaced = [layout.path for layout in layouts if os.path.exists(layout.path)]
        if self.recipe is not None and descriptor is None:
            layouts.insert(0, FileLayout(self.recipe))
            layouts[0].add_bytes(recipe().encode())
        check_destinations(layouts, read)
        if self.no_clobber:
            refuse_existing([*model, *layouts])
        with opener(layouts) as files:
            yield files
            if self.no_clobber:  # another run may have finished meanwhile
                refuse_existing(layouts)
        if descriptor is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(recipe().encode())

    def note_replaced(self) -> None:
        if self.replaced:
            first = printable(self.replaced[0])
            note(f"{first} was replaced; {option('no_clobber', True)} prevents that.")
