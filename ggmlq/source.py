"""Opening a source: any file, folder or Hub address that holds a model.

Its kind is recognised from its bytes. A GGUF or legacy file is read by `files/`. Anything else is a
checkpoint, which `checkpoints/opening.py` converts, or an adapter. This module joins the two.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any, Literal, NamedTuple

from .errors import BadTypeError, BadValueError, MissingPathError, option, printable, quoted
from .files import gguf, legacy
from .files.folder import refuse_impostors, starts_like_torch
from .files.hub import HUB, as_location, folder_at, is_folder, refuse_mistaken_path, split_location
from .files.input_file import InputFiles
from .files.safetensors import INDEX_ENDING, starts_like_safetensors
from .inputs import StrPath, as_path
from .model.model import LazyModel
from .model.tensor import LazyTensor
from .remarks import warn
from .runtimes.architectures import legacy_dialects, tagged
from .settings import is_number

_PathOrPair = StrPath | tuple[StrPath, float]
Adapters = _PathOrPair | Iterable[_PathOrPair] | Literal[False] | None


class ConversionOptions(NamedTuple):
    # Paths and strengths. False leaves out an adapter that lies beside the weights.
    lora: tuple[tuple[str, float], ...] | Literal[False] | None = None
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: dict[str, Any] | str | None = None  # its data, or its file

    def given(self) -> list[str]:
        """Return the keywords that ask for a change to the source."""
        return [name for name, value in self._asdict().items() if value not in (None, False)]


def conversion_options(
    lora: Adapters,
    arch: str | None,
    pre_tokenizer: str | None,
    mapping: Mapping[str, Any] | StrPath | None,
) -> ConversionOptions:
    adapters = lora if lora is None or lora is False else _parse_adapters(lora)
    if isinstance(mapping, Mapping):
        return ConversionOptions(adapters, arch, pre_tokenizer, dict(mapping))
    path = None if mapping is None else as_path(mapping, "mapping")
    return ConversionOptions(adapters, arch, pre_tokenizer, path)


def _parse_adapters(value: Any) -> tuple[tuple[str, float], ...]:
    """Read `lora`: one adapter or several, each a path, `path:scale` or a pair."""
    one = isinstance(value, (str, bytes)) or _is_pair(value) or not isinstance(value, Iterable)
    if isinstance(value, dict):
        raise BadTypeError("lora takes paths, or pairs of a path and a scale, not a dict.")
    return tuple(map(_path_and_strength, [value] if one else value))


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[1], Real)


def _path_and_strength(item: Any) -> tuple[str, float]:
    path, strength = as_path(item[0] if _is_pair(item) else item, "lora"), 1.0
    if _is_pair(item):
        strength = float(item[1])
    elif not os.path.exists(path):
        before, _, after = path.rpartition(":")
        try:
            path, strength = as_path(before, "lora"), float(after)
        except ValueError:
            if len(before) > 1 and os.path.exists(before):  # and is no drive letter
                raise BadValueError(
                    f"{option('lora')} takes ADAPTER[:SCALE], and {quoted(after)} is not a number "
                    "like 0.5."
                ) from None
    if not is_number(strength):
        raise BadValueError(f"The scale of the adapter {printable(path)} is not finite.")
    path = as_location(path)
    refuse_mistaken_path(path)
    if not (path.startswith(HUB) or os.path.exists(path)):
        raise MissingPathError(f"The adapter {printable(path)} does not exist.")
    return path, strength


@dataclass(frozen=True)
class SourceSpec:
    """All that is needed to open a source again, in any process."""

    path: str
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    stream: bool = False  # from the Hub
    commits: tuple[tuple[str, str], ...] = ()  # that revisions on the Hub are pinned to

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_location(self.path))

    def open(self, *, headers_only: bool = False, file_alone: bool = False) -> LazyModel:
        """Read the source's headers, and return its model.

        With `headers_only`, weights on the Hub are not downloaded, and are slow to read. A file of
        weights stands for the whole model in its folder, unless `file_alone` asks for that file's
        own tensors under their own names.
        """
        refuse_mistaken_path(self.path)
        adapters = [path for path, _ in self.conversion.lora or ()]
        if self.stream and not any(path.startswith(HUB) for path in (self.path, *adapters)):
            warn(f"{option('stream', True)} does nothing, since the source is not on the Hub.")
        files = InputFiles(headers_only=headers_only, stream=self.stream)
        files.commits.update(self.commits)
        try:
            model = None if is_folder(self.path) else _read_ggml(self.path, files)
            if model is None or self.conversion.given():
                model = _converted(self, files, model, file_alone=file_alone)
            return tagged(model)
        except BaseException:
            files.close()
            raise

    def pinned(self, opened: LazyModel) -> "SourceSpec":
        """Return a spec that opens the same files again, even if a branch on the Hub moves."""
        assert isinstance(opened.files, InputFiles)
        return replace(self, commits=tuple(opened.files.commits.items()))


def open_with_tensors(path: str, tensors: list[LazyTensor]) -> LazyModel:
    """Open the folder or weights file at `path` as if `tensors` were its weights."""
    with closing(InputFiles()) as files:
        return tagged(_converted(SourceSpec(path), files, None, tensors=tensors))


def _converted(
    spec: SourceSpec,
    files: InputFiles,
    ggml_model: LazyModel | None,
    *,
    file_alone: bool = False,
    tensors: list[LazyTensor] | None = None,
) -> LazyModel:
    """Open a checkpoint or an adapter, or apply the options to a GGUF or legacy file's model."""
    # These are imported late, so that a job on a GGUF file does not wait for every family.
    from .adapters.as_file import adapter_model, is_adapter
    from .adapters.into_models import AdapterMerger, adapter_beside
    from .checkpoints.conversion import KEYWORDS, OpenCheckpoint, Stored
    from .checkpoints.opening import open_file, open_file_alone, open_folder
    from .checkpoints.unpack.own_codes import in_own_codes

    path, (lora, arch, pre_tokenizer, mapping) = spec.path, spec.conversion
    merger = AdapterMerger(lora, files) if lora else None
    place, name = (path, None) if is_folder(path) else split_location(path)
    conversion = OpenCheckpoint(path, files, merger, arch, pre_tokenizer, mapping)
    if tensors is not None:
        conversion.weights = Stored(tensors, "safetensors", {})

    if ggml_model is not None:
        conversion.refuse(["arch", "pre_tokenizer", "mapping"], "is already converted")
        return merger.recorded_in(merger.into_gguf(ggml_model)) if merger else ggml_model
    folder = folder_at(place, files)
    if file_alone and name:
        return open_file_alone(conversion, folder, name)
    if is_adapter(folder, name):
        conversion.refuse(KEYWORDS, "is an adapter, and is written as one")
        return adapter_model(path, files)
    unnamed = None if lora is False else adapter_beside(folder, lora or ())
    refusal = conversion.deferred(unnamed) if unnamed else None

    def convert(conversion: OpenCheckpoint) -> LazyModel:
        return open_file(conversion, folder, name) if name else open_folder(conversion, folder)

    model = convert(conversion)
    model = replace(model, refusal=refusal or model.refusal)
    model = merger.recorded_in(model) if merger else model
    if (weights := conversion.weights) is None or not any(t.packing for t in model.tensors):
        return model

    def convert_again(tensors: list[LazyTensor]) -> LazyModel:
        return convert(replace(conversion, weights=replace(weights, tensors=tensors)))

    @cache
    def other_form() -> LazyModel:
        return tagged(in_own_codes(tagged(model), weights.tensors, convert_again))

    return replace(model, in_own_codes=other_form)


def _read_ggml(path: str, files: InputFiles) -> LazyModel | None:
    """Read a GGUF or legacy file. Return None for a checkpoint's weights, or an index of them."""
    place, name = split_location(path)
    folder = folder_at(place, files)
    file = folder.open(name) if path.startswith(HUB) else files.open(path)
    magic = file.head(4)
    if magic == gguf.MAGIC:
        model = replace(gguf.read_gguf(file, folder, name), path=path)
        if any(tensor.packing for tensor in model.tensors):
            from .checkpoints.unpack.fp8_files import unpack_fp8_file  # late, as above

            return unpack_fp8_file(tagged(model))
        return model
    if magic == legacy.MAGIC:
        return replace(legacy.read_legacy(file, files, legacy_dialects()), path=path)
    if not (starts_like_safetensors(file) or starts_like_torch(file)):
        refuse_impostors(file)
        file.require(8, "any model's header")
        if not file.path.endswith((".safetensors", INDEX_ENDING)):
            hint = "; for a checkpoint, give its folder" if file.path.endswith(".json") else ""
            raise file.error(f"is not a GGUF, legacy GGML, safetensors or PyTorch file{hint}")
    files.forget(file)
    return None
