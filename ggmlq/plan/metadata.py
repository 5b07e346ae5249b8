"""The keys that quantizing adds to a GGUF file."""

from collections import Counter
from collections.abc import Sequence

from ..errors import BadValueError, option
from ..files.gguf import SPLIT_KEYS
from ..files.imatrix import Imatrix
from ..files.input_file import MAX_KEYS
from ..model.metadata import Kind, Value, encode_name, set_last
from ..model.naming import last_name, without_local_paths
from ..qtype import QType
from ..runtimes.layers import KeepLayers
from .metadata_edits import MetadataEdits
from .options import Options
from .plan import Inputs
from .presets import Preset, find_preset

_QUANTIZATION_VERSION = 2
_GUESSED_FILE_TYPE = 1024
_IMATRIX_STRING_BYTES = 127


class OutputMetadata:
    """The source's keys, with those that quantizing adds and those that the options change."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self._inputs, source = inputs, inputs.model.metadata
        self._source = without_local_paths(source)
        overrides = MetadataEdits(tuple(options.override_kv), keyword="override_kv")
        self.overrides = {key: value for key, value in overrides.resolved(source).items() if value}
        self._edits = options.metadata.resolved(source) | self.overrides

    def for_file(self, preset: Preset, types: Sequence[QType]) -> dict[str, Value]:
        """Return the keys in llama-quantize's order, so that equal files have equal bytes."""
        inputs, metadata = self._inputs, dict(self._source)
        added = {
            "general.quantization_version": Value.of(Kind.U32, _QUANTIZATION_VERSION),
            "general.file_type": _file_type(self._source, preset, types),
        }
        given = self.overrides | _imatrix_keys(inputs.importances.imatrix)
        for key, value in (*added.items(), *given.items()):
            set_last(metadata, key, value)
        if any(isinstance(edit, KeepLayers) for edit in inputs.spec.edits):
            key = f"{inputs.model.architecture}.block_count"
            set_last(metadata, key, self._source[key])
        for key, edit in self._edits.items():
            if edit is None:
                metadata.pop(key, None)
            else:
                metadata[key] = edit
        if len(metadata) > (most := MAX_KEYS - len(SPLIT_KEYS)):
            raise BadValueError(
                f"The file would have {len(metadata)} metadata keys, and the limit is {most}. Set "
                f"fewer with {option('metadata')}, or remove some there with null."
            )
        return metadata


def _file_type(source: dict[str, Value], preset: Preset, types: Sequence[QType]) -> Value:
    if preset.number is not None:
        return Value.of(Kind.U32, preset.number)
    if "general.file_type" in source:
        return source["general.file_type"]
    commonest = find_preset(Counter(types).most_common(1)[0][0].name) if types else None
    number = commonest.number if commonest else None
    return Value.of(Kind.U32, _GUESSED_FILE_TYPE + (number or 0))


def _imatrix_keys(imatrix: Imatrix | None) -> dict[str, Value]:
    if imatrix is None:
        return {}

    def text(path: str) -> Value:
        """Keep only the last name, since the folders would be published with the file."""
        name = encode_name(last_name(path))[:_IMATRIX_STRING_BYTES]
        return Value.of(Kind.STRING, name.decode(errors="ignore"))

    keys = {"file": text(imatrix.path)}
    if imatrix.dataset:
        keys["dataset"] = text(imatrix.dataset)
    keys["entries_count"] = Value.of(Kind.U32, len(imatrix.entries))
    if imatrix.chunks > 0:
        keys["chunks_count"] = Value.of(Kind.U32, imatrix.chunks)
    return {f"quantize.imatrix.{key}": value for key, value in keys.items()}
