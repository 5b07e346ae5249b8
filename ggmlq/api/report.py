"""What `quantize_file` did, or would do."""

import math
from dataclasses import dataclass, fields
from typing import Any

from ..qtype import QType
from .by_name import ByName

JSON_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """The errors and the histogram are None in a dry run; floats have no histogram."""

    name: str
    section: str | None
    shape: tuple[int, ...]
    source_qtype: QType
    qtype: QType
    source_nbytes: int
    nbytes: int
    reason: str
    fallback_from: QType | None
    importance: str | None
    relative_rmse: float | None
    max_error: float | None
    histogram: tuple[int, ...] | None

    def __repr__(self) -> str:
        error = "" if self.relative_rmse is None else f", error {self.relative_rmse:.4f}"
        types = f"{self.source_qtype.name} to {self.qtype.name}"
        return f"<TensorReport {self.name!r} {self.shape}: {types}{error}>"


@dataclass(frozen=True, kw_only=True)
class Report:
    """Sizes are those of whole files. `bits_per_weight` counts all tensors, and no header."""

    source: str
    destinations: tuple[str, ...]
    format: str
    target: str
    effort: str
    dry_run: bool
    source_nbytes: int
    nbytes: int
    bits_per_weight: float
    relative_rmse: float | None
    histogram: tuple[int, ...] | None
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]
    tensors: ByName[TensorReport]

    def __repr__(self) -> str:
        return (
            f"<Report {self.destinations[0]!r}{' (dry run)' if self.dry_run else ''}: "
            f"{self.target}, {self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits per weight, "
            f"{len(self.tensors)} tensors, {len(self.warnings)} warnings>"
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}


def plain_data(value: Any) -> Any:
    """What JSON can hold: types by name, and null for a number that is not finite."""
    if isinstance(value, QType):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, (list, tuple)):
        return [plain_data(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {field.name: plain_data(getattr(value, field.name)) for field in fields(value)}
    return value
