"""The report of a release: its files, their measures of quality, and which to recommend."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from ..evaluation.evaluate_models import ModelEvaluation
from ..inputs import memory_text, size_text
from ..run.report import JSON_VERSION, plain_data

# Each measure of quality has a heading and a format in the tables.
_COLUMNS = (
    ("mean_kld", "KLD", ".5f"),
    ("mean_score_change", "score change", ".4f"),
    ("same_order", "same order", ".1%"),
    ("same_top", "same top token", ".1%"),
    ("perplexity", "perplexity", ".2f"),
    ("mean_cosine", "mean cosine", ".5f"),
    ("min_cosine", "least", ".5f"),
)
MEASURES = ("mean_kld_error", "same_top_error", *(name for name, _, _ in _COLUMNS))

# A file within these is hard to tell from the original in use.
CLOSE_KLD, CLOSE_COSINE, CLOSE_ORDER = 0.05, 0.995, 0.98
_USUALLY_ENOUGH_BITS = 4.75


@dataclass(frozen=True, kw_only=True)
class ReleasedFile:
    """One target's file. Its measures are `evaluate_models`', or None if it was not evaluated."""

    target: str
    paths: tuple[str, ...]  # several if it is split
    nbytes: int
    bits_per_weight: float
    kept: bool  # from an earlier run
    context: int | None = None
    memory: int | None = None  # that llama.cpp takes for that context, with the projector
    mean_kld: float | None = None
    mean_kld_error: float | None = None
    same_top: float | None = None
    same_top_error: float | None = None
    perplexity: float | None = None
    mean_cosine: float | None = None
    min_cosine: float | None = None
    mean_score_change: float | None = None
    same_order: float | None = None

    def evaluation(self) -> ModelEvaluation:
        figures = {name: getattr(self, name) for name in ("nbytes", "bits_per_weight", *MEASURES)}
        return ModelEvaluation(path=self.paths[0], **figures)


@dataclass(frozen=True, kw_only=True)
class ReleaseReport:
    """What `release_model` made. `files` are all that the card lists, from the largest down."""

    source: str
    folder: str
    files: tuple[ReleasedFile, ...]
    recommended: str  # one file's target
    projector: str | None  # a multimodal model's mmproj file, which serves them all
    imatrix: str | None  # that the files were made with
    card: str
    chart: str | None
    skipped: tuple[str, ...]  # of "calibration", "evaluation" and "chart"
    upload_command: str
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `--json` prints."""
        return {"version": JSON_VERSION, **plain_data(self)}

    def __repr__(self) -> str:
        return f"<ReleaseReport {self.folder!r}: {', '.join(file.target for file in self.files)}>"


def relative_loss(file: ReleasedFile) -> float | None:
    """Return the file's loss, as a multiple of what still counts as close."""
    if file.same_order is not None:
        agreement = (
            file.same_order if file.same_top is None else min(file.same_order, file.same_top)
        )
        return (1 - agreement) / (1 - CLOSE_ORDER)
    if file.mean_cosine is not None:
        return (1 - file.mean_cosine) / (1 - CLOSE_COSINE)
    return None if file.mean_kld is None else file.mean_kld / CLOSE_KLD


def recommended(files: Sequence[ReleasedFile]) -> tuple[ReleasedFile, str]:
    """Return the file to take, and why."""
    if len(files) == 1:
        return files[0], "the only file"
    losses = {file: loss for file in files if (loss := relative_loss(file)) is not None}
    if not losses:
        # Tensors that stay floats add to a file's bits, so the smallest is not trusted unmeasured.
        larger = sorted(files, key=lambda file: file.nbytes)[1 if len(files) > 2 else 0 :]
        enough = [file for file in larger if file.bits_per_weight >= _USUALLY_ENOUGH_BITS]
        if not enough:
            return max(files, key=lambda file: file.nbytes), "the largest"
        return min(enough, key=lambda file: file.nbytes), "a size that suits most models"
    close = [file for file, loss in losses.items() if loss <= 1]
    if not close:
        return min(losses, key=losses.__getitem__), "the closest to the original"
    return min(close, key=lambda file: file.nbytes), "the smallest that stays close to the original"


def recommended_among(
    files: Sequence[ReleasedFile], pruned: Container[str]
) -> tuple[ReleasedFile, str]:
    """Recommend as `recommended` does, but only a measurement can speak for a pruned target."""
    whole = [file for file in files if file.target not in pruned]
    if len(whole) in (0, len(files)) or any(relative_loss(file) is not None for file in files):
        return recommended(files)
    best, why = recommended(whole)
    return best, f"{why} among those that are not pruned"


def figures_table(
    files: Sequence[ReleasedFile], *, with_errors: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Return the headings of the sizes and of the measures that were taken, and each file's row."""
    heads = ["size", "bits per weight"]
    rows = [[size_text(file.nbytes), f"{file.bits_per_weight:.2f}"] for file in files]
    if any(file.memory for file in files):
        heads.append("memory")
        for row, file in zip(rows, files, strict=True):
            row.append(memory_text(file.memory) if file.memory else "")
    for name, head, form in _COLUMNS:
        if any(getattr(file, name) is not None for file in files):
            heads.append(head if "KLD" in heads else head.replace("token", "label"))
            names = (name, f"{name}_error") if with_errors else (name,)
            for row, file in zip(rows, files, strict=True):
                figures = (getattr(file, each, None) for each in names)
                row.append(" ± ".join(format(x, form) for x in figures if x is not None))
    return heads, rows
