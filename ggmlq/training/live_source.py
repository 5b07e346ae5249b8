"""A torch model as a source: what `quantize` would open if the model were saved now."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import BadTypeError, quoted
from ..kernels.array_checks import Bytes
from ..kernels.pieces import Piece
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..source import ConversionOptions, open_with_tensors

Weights = Mapping[str, torch.Tensor]

_TYPES = {
    torch.float32: QType.F32, torch.float16: QType.F16, torch.bfloat16: QType.BF16,
    torch.float64: QType.F64,
}  # fmt: skip
_BUFFER_TYPES = _TYPES | {torch.int64: QType.I64}
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
_NOT_COPIED = ("modules.json", "adapter_config.json")  # they call for weights in other files


class LiveSource:
    """A job's source, whose weights are a torch model's. The scratch `folder` gets the rest."""

    stream, conversion = False, ConversionOptions()

    def __init__(self, model: torch.nn.Module, folder: str) -> None:
        self.weights: Weights = dict(model.named_parameters(remove_duplicate=False))
        self.buffers: dict[str, LazyTensor] = {}  # which a family may need, and nothing trains
        self.path, self._folder, self._title = folder, Path(folder), type(model).__name__
        config = getattr(model, "config", None)
        self._is_bare = not hasattr(config, "to_json_string")
        if config is None or self._is_bare:
            return
        self.buffers = _saved_buffers(model)
        # The vocabulary counts towards a size, and is part of a legacy file's header.
        if origin := _local_folder(str(getattr(config, "name_or_path", ""))):
            for path in (path for pattern in _SMALL_FILES for path in origin.glob(pattern)):
                if path.name not in _NOT_COPIED and path.is_file():
                    shutil.copyfile(path, self._folder / path.name)
        values = json.loads(config.to_json_string()) | {"architectures": [self._title]}
        (self._folder / "config.json").write_text(json.dumps(values), "utf-8")

    def open(self, *, headers_only: bool = False) -> LazyModel:
        model = self.convert(lazy_tensors(self.weights))
        if model.container is Container.GGUF:
            # Only planning needs the vocabulary, which would be most of each later conversion.
            for path in self._folder.iterdir():
                if path.name != "config.json":
                    path.unlink()
        return model

    def pinned(self, opened: LazyModel) -> Self:
        return self

    def convert(self, tensors: list[LazyTensor]) -> LazyModel:
        """Convert these tensors. Views cache what they read, so convert again after a change."""
        path = self._folder / "model.safetensors" if self._is_bare else self._folder
        model = open_with_tensors(str(path), [*tensors, *self.buffers.values()])
        if model.refusal and (model.bare or has_vocabulary(model)):
            reason = str(model.refusal).replace(self.path, self._title)
            raise type(model.refusal)(reason)
        return replace(model, path=self._title, refusal=None, gguf_refusal=None)


def has_vocabulary(model: LazyModel) -> bool:
    return "tokenizer.ggml.tokens" in model.metadata


def lazy_tensors(weights: Weights) -> list[LazyTensor]:
    """Wrap torch weights. Tied ones share a reader, which shows them equal without reading."""
    readers = {id(weight): _reader(weight) for weight in weights.values()}
    for name, weight in weights.items():
        if weight.dtype not in _TYPES or weight.is_meta:
            raise BadTypeError(
                f"{quoted(name)} is {weight.dtype} on {weight.device}; load the model with plain "
                "float weights."
            )
    return [
        LazyTensor(name, tuple(w.shape), _TYPES[w.dtype], readers[id(w)], checkpoint_names=(name,))
        for name, w in weights.items()
    ]


def _saved_buffers(model: torch.nn.Module) -> dict[str, LazyTensor]:
    """Wrap the buffers that a checkpoint would hold, such as a router's bias or a codebook."""
    saved = model.state_dict().keys()
    return {
        name: LazyTensor(
            name, tuple(x.shape), _BUFFER_TYPES[x.dtype], _reader(x), checkpoint_names=(name,)
        )
        for name, x in model.named_buffers(remove_duplicate=False)
        if name in saved and x.dtype in _BUFFER_TYPES
    }


def _reader(weight: torch.Tensor) -> Callable[[Piece], Bytes]:
    flat = weight.detach().reshape(-1)

    def read(piece: Piece) -> Bytes:
        return flat[piece.start : piece.start + piece.size].cpu().view(torch.uint8).numpy()

    return read


def _local_folder(name: str) -> Path | None:
    """Return the folder that a model was loaded from: a path, or a Hub model in the cache."""
    if name and Path(name).is_dir():
        return Path(name)
    hub: Any = sys.modules.get("huggingface_hub")
    try:
        found = hub.try_to_load_from_cache(name, "config.json") if hub and name else None
    except ValueError:  # it is no repository's name
        return None
    return Path(found).parent if isinstance(found, str) else None
