"""What `release_model` made."""

from dataclasses import dataclass
from typing import Any

from ..releasing.files import ReleasedFile
from .report import JSON_VERSION, plain_data


@dataclass(frozen=True, kw_only=True)
class ReleaseReport:
    """`files` are all that the card lists, from the largest down."""

    source: str
    folder: str
    files: tuple[ReleasedFile, ...]
    recommended: str  # one file's target
    imatrix: str | None  # that the files were made with
    card: str
    chart: str | None
    skipped: tuple[str, ...]  # of "calibration", "evaluation" and "chart"
    upload_command: str
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"version": JSON_VERSION, **plain_data(self)}

    def __repr__(self) -> str:
        return f"<ReleaseReport {self.folder!r}: {', '.join(file.target for file in self.files)}>"
