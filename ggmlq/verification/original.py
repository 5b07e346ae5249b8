"""The checkpoint that a file is verified against, both as it is stored and as ggmlq converts it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..checkpoints.backwards import CheckpointOrigin
from ..checkpoints.multimodal import text_names
from ..checkpoints.projectors.registry import encoder_name, encoders_of
from ..files.folder import Folder
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFiles
from ..model.model import LazyModel
from ..model.tensor import Tensors
from ..settings import Settings

_PACKAGES = {"llama_cpp": "llama-cpp-python", "PIL": "pillow"}


@dataclass(frozen=True)
class Original:
    model: LazyModel  # as ggmlq converts it, with any adapters merged
    base: LazyModel  # the same without the adapters, which is what transformers runs
    folder: Folder
    adapter_folders: list[Folder]

    @staticmethod
    def of(model: LazyModel, base: LazyModel, adapters: list[str]) -> "Original":
        def folder_of(path: str) -> Folder:
            assert isinstance(model.files, InputFiles)
            return folder_at(path if is_folder(path) else split_location(path)[0], model.files)

        return Original(model, base, folder_of(model.path), list(map(folder_of, adapters)))

    @property
    def is_converted(self) -> bool:
        """Whether ggmlq knows what the file should hold. If not, `model` has bare weights."""
        return isinstance(self.model.origin, CheckpointOrigin) or not self.model.refusal

    @property
    def config(self) -> Settings:
        return self.folder.settings("config.json")

    def stored(self) -> Tensors:
        """Return the text model's tensors, decoded if they were packed, but not converted."""
        origin = self.base.origin
        tensors = origin.stored if isinstance(origin, CheckpointOrigin) else self.base.tensors
        encoders = encoders_of(self.config)
        text = (tensor.name for tensor in tensors if not encoder_name(encoders, tensor.name))
        names = text_names(text, self.base.path)
        return {names[tensor.name]: tensor for tensor in tensors if tensor.name in names}


def lack_of(*modules: str) -> str | None:
    """Return a sentence that says what to install, if any of these modules is missing."""
    missing = [_PACKAGES.get(name, name) for name in modules if find_spec(name) is None]
    return f"It needs ggmlq's `verify` extra: pip install {' '.join(missing)}" if missing else None


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield transformers, which neither prints nor fetches kernels from the Hub meanwhile."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    transformers = import_module("transformers")
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            yield transformers
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
