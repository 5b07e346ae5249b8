"""The keywords of `quantize_file` that shape a plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadTypeError, BadValueError, quoted
from ..kernels.array_checks import Effort
from ..qtype import QType
from .metadata_edits import MetadataEdits


@dataclass(frozen=True)
class Options:
    effort: Effort = "normal"
    threads: int | None = None
    dry_run: bool = False
    strict: bool = False
    allow_requantize: bool = False
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    pure: bool = False
    leave_output_tensor: bool = False
    output_tensor_type: QType | None = None
    token_embedding_type: QType | None = None
    tensor_type: list[tuple[str, Any]] = field(default_factory=list)
    imatrix: str | None = None
    include_weights: list[str] = field(default_factory=list)
    exclude_weights: list[str] = field(default_factory=list)
    estimate_importance: bool = True
    allow_estimated_importance: bool = False
    feedback: bool = True
    prune_layers: list[int] = field(default_factory=list)
    override_kv: list[tuple[str, Any]] = field(default_factory=list)
    metadata: MetadataEdits = field(default_factory=MetadataEdits)
    keep_split: bool = False
    split_max_size: int | None = None
    for_safetensors: bool = False  # so no loader's limits apply


def as_strings(value: str | Iterable[str] | None, keyword: str) -> list[str]:
    """One string stands for a list of one."""
    if value is None:
        return []
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise BadTypeError(f"{keyword} takes a string or a list of strings, not {value!r}.")
    return items


def as_pairs(
    value: Mapping[str, Any] | str | Iterable[str] | None, flag: str, form: str
) -> list[tuple[str, Any]]:
    """A mapping, or items of the form `left=right`."""
    if isinstance(value, Mapping):
        return list(zip(as_strings(value.keys(), flag), value.values(), strict=True))
    pairs: list[tuple[str, Any]] = []
    for item in as_strings(value, flag):
        left, _, right = item.partition("=")
        if not (left and right):
            raise BadValueError(f"{flag} takes {form}, not {quoted(item)}.")
        pairs.append((left, right))
    return pairs
