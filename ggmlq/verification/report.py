"""What `verify_model` found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..errors import printable
from ..run.report import JSON_VERSION, plain_data

# "unavoidable" is a difference that is llama.cpp's own, so that every file has it.
Outcome = Literal["same", "different", "unavoidable", "unchecked"]


@dataclass(frozen=True)
class Finding:
    subject: str  # such as "tokens", "weights" or "computation"
    outcome: Outcome
    detail: str  # a sentence: what was compared; or what differs, where, and the likely cause


class Errors(NamedTuple):
    """RMS differences between llama.cpp's outputs and transformers', over the latter's spread."""

    wiring: float | None = None  # with the same weights on both sides
    stored: float | None = None  # with the file's own weights and types


@dataclass(frozen=True)
class VerificationReport:
    source: str
    file: str
    same: bool  # nothing that was checked differs
    complete: bool  # nothing was left unchecked
    findings: tuple[Finding, ...]
    wiring_error: float | None  # these two are as in `Errors`
    stored_error: float | None
    seconds: float

    def subjects(self, outcome: Outcome) -> list[str]:
        """Return the subjects that have a finding with this outcome."""
        return subjects(self.findings, outcome)

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `--json` prints."""
        return {"version": JSON_VERSION, **plain_data(self)}


def subjects(findings: Sequence[Finding], outcome: Outcome) -> list[str]:
    return list(dict.fromkeys(f.subject for f in findings if f.outcome == outcome))


def some_of(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + more


def shared_start(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the place at which two texts, or lists of tokens, first differ."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def reason_of(error: Exception) -> str:
    """Return the start of a library's message, to end a sentence with."""
    return printable(" ".join(str(error).split())[:200].rstrip(".") or type(error).__name__)
