"""A release's files, and which of them to recommend."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..parsing.settings import Settings, is_number
from .record import NAME, Product, Record

MEASURES = (
    "mean_kld", "mean_kld_error", "same_top", "perplexity", "mean_cosine", "min_cosine",
    "mean_score_change", "same_order",
)  # fmt: skip

# A file within these is hard to tell from the original in use.
CLOSE_KLD, CLOSE_COSINE, CLOSE_ORDER = 0.05, 0.995, 0.98
_USUALLY_ENOUGH_BITS = 4.75


@dataclass(frozen=True, kw_only=True)
class ReleasedFile:
    """The measures are `evaluate_models`', and None where the file was not evaluated."""

    target: str
    paths: tuple[str, ...]  # several if it is split
    nbytes: int
    bits_per_weight: float
    kept: bool  # from an earlier run
    mean_kld: float | None = None
    mean_kld_error: float | None = None
    same_top: float | None = None
    perplexity: float | None = None
    mean_cosine: float | None = None
    min_cosine: float | None = None
    mean_score_change: float | None = None
    same_order: float | None = None


def relative_loss(file: ReleasedFile) -> float | None:
    """Returns the file's loss, as a multiple of what still counts as close."""
    if file.same_order is not None:
        agreement = (
            file.same_order if file.same_top is None else min(file.same_order, file.same_top)
        )
        return (1 - agreement) / (1 - CLOSE_ORDER)
    if file.mean_cosine is not None:
        return (1 - file.mean_cosine) / (1 - CLOSE_COSINE)
    return None if file.mean_kld is None else file.mean_kld / CLOSE_KLD


def released_file(record: Record, product: Product, *, kept: bool) -> ReleasedFile:
    facts = Settings(product.facts, record.path(NAME))
    return ReleasedFile(
        target=facts.typed("target", str),
        paths=tuple(product.paths),
        nbytes=product.nbytes,
        bits_per_weight=facts.number("bits_per_weight"),
        kept=kept,
        **{name: facts.number(name) for name in MEASURES if is_number(facts.get(name))},
    )


def recommended(files: Sequence[ReleasedFile]) -> tuple[ReleasedFile, str]:
    """The file to take, and why."""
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
