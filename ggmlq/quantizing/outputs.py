"""The files that one call of `quantize_file` writes, and all that is checked or said about them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from glob import escape, glob

from ..errors import BadValueError, UnwritableError, option, printable
from ..files.destinations import (
    check_destinations,
    check_folder,
    own_descriptor,
    refuse_existing,
    try_folder,
)
from ..files.output_file import FileLayout, OutputFile, writing
from ..files.scratch import remove_leftovers
from ..model.model import Container, LazyModel
from ..remarks import note, warn

Opener = Callable[[Sequence[FileLayout]], AbstractContextManager[list[OutputFile]]]


def may_replace(force: bool, no_clobber: bool | None) -> bool:
    """The two keywords are the two sides of one setting."""
    if force and no_clobber:
        raise BadValueError(f"Give {option('force', True)} or {option('no_clobber', True)}.")
    return bool(force) or no_clobber is False


@dataclass
class Outputs:
    model: str | None  # None for the default name
    recipe: str | None
    dry_run: bool
    force: bool
    splits: bool  # so the model's own name may never be written

    @property
    def _recipe_descriptor(self) -> int | None:
        """A recipe for /dev/stdout is added to the stream, whatever file that leads to."""
        return None if self.recipe is None else own_descriptor(self.recipe)

    def check_early(self, model: str | None, inputs: Iterable[str]) -> None:
        """Opening and planning may take long, so the names are checked before each."""
        paths = [] if self.recipe is None or self._recipe_descriptor is not None else [self.recipe]
        if model is not None:
            check_folder(model)
            shards = glob(f"{escape(model.removesuffix('.gguf'))}-00001-of-?????.gguf")
            paths += [] if self.dry_run else shards if self.splits else [model]
        check_destinations([FileLayout(path) for path in paths], inputs, force=self.force)

    def model_path(self, default: str, source: LazyModel) -> str:
        path = self.model or default
        if source.container is Container.LEGACY and path.lower().endswith(".gguf"):
            raise BadValueError(
                f"{printable(path)} is named as a GGUF file, but this model's runtime reads only "
                "legacy GGML files; give a name that ends in .bin."
            )
        if self.dry_run:
            self._try_folder(path)
            if os.path.exists(path) and not self.force:
                note(f"{printable(path)} exists, so a real run needs {option('force', True)}.")
        else:
            remove_leftovers(path)  # before the free space is judged
        self.check_early(None if self.dry_run else path, source.files.paths)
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
        if self.recipe is not None and descriptor is None:
            layouts.insert(0, FileLayout(self.recipe))
            layouts[0].add_bytes(recipe().encode())
        check_destinations(layouts, read, force=self.force)
        with opener(layouts) as files:
            yield files
            if not self.force:  # another run may have finished meanwhile
                refuse_existing(layout.path for layout in layouts)
        if descriptor is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(recipe().encode())
