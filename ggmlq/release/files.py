"""A release's files, and which of them to recommend.

The tags by which a downloader asks for a file, as in llama.cpp's `-hf owner/name:Q4_K_M`.

llama.cpp takes the first file whose name has the tag between hyphens or full stops. Ollama and the
Hub's pages go by the last type in a name. So no two files may share a type in their names.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..plan.presets import PRESETS, WIDE_PRESETS
from ..settings import Settings, is_number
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


SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
# It matches a type's name where llama.cpp would find it.
TYPE_WORD = re.compile(
    rf"(?<![^-.])(?:{'|'.join([*PRESETS.keys() - {'COPY'}, *WIDE_PRESETS, 'MXFP4'])})(?![^-.])",
    re.I,
)

# The bits per weight that a downloader expects of each tag.
_USUAL_BITS = {
    "IQ1_S": 1.6, "IQ1_M": 1.8, "IQ2_XXS": 2.1, "IQ2_XS": 2.3, "IQ2_S": 2.5, "IQ2_M": 2.7,
    "Q2_K": 2.9, "IQ3_XXS": 3.1, "IQ3_XS": 3.3, "Q3_K_S": 3.5, "IQ3_S": 3.5, "IQ3_M": 3.7,
    "Q3_K_M": 3.9, "IQ4_XS": 4.3, "Q4_K_S": 4.5, "IQ4_NL": 4.5, "Q4_0": 4.5, "Q4_K_M": 4.85,
    "Q4_1": 5, "Q5_K_S": 5.5, "Q5_0": 5.5, "Q5_K_M": 5.7, "Q5_1": 6, "Q6_K": 6.6, "Q8_0": 8.5,
    "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip
_NEAR_BITS, _MOST_BITS_OFF = 0.25, 1


def label_in_name(label: str) -> str:
    """A recipe that is called `my-q4_0` must not answer to that tag."""
    return TYPE_WORD.sub(r"\g<0>_recipe", label)


def give_tags(files: Sequence[Product]) -> None:
    """A preset's tag is its name. Other files keep theirs if it is still free, or get the nearest.

    One that no free type is near gets none, and is asked for by its target, as in `:12bpw`.
    """
    taken = {str(file.facts["target"]) for file in files if "type" not in file.facts}
    others = [file for file in files if "type" in file.facts]
    for file in sorted(others, key=lambda file: not file.facts.get("tag")):
        if not file.facts.get("tag") or file.facts["tag"] in taken:
            bits = float(file.facts["bits_per_weight"])
            off = {tag: abs(usual - bits) for tag, usual in _USUAL_BITS.items() if tag not in taken}
            tag = min(off, key=off.__getitem__, default="")
            if off.get(main_type := str(file.facts["type"]), _NEAR_BITS) < _NEAR_BITS:
                tag = main_type
            file.facts["tag"] = tag if off.get(tag, 0) <= _MOST_BITS_OFF else ""
        taken.add(str(file.facts["tag"]))
