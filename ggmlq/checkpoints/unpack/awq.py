"""AWQ in its usual layout, gemm: inputs come first, and eight outputs share a word."""

from functools import partial

import numpy as np

from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes
from ...model.tensor import LazyTensor
from ...model.views import float_rows, stored_rows
from ...settings import Settings
from .gptq import outputs_first
from .integers import IntegerWeights, group_size
from .method import stated
from .packed import (
    FLOAT_DTYPES,
    Entries,
    Taken,
    checked,
    companion,
    ending_in,
    matrix,
    reshaped,
    used_up,
)


def unpack_awq(entries: Entries, settings: Settings) -> Taken:
    sizes = [*stated(settings, "group_size"), settings.get("q_group_size")]
    taken: Taken = {}
    for stem, _ in ending_in(entries, "qweight"):
        taken |= _weight(stem, entries, sizes)
    return taken


def _weight(stem: str, entries: Entries, sizes: list[object]) -> Taken:
    words = entries[f"{stem}qweight"]
    zeros = companion(entries, f"{stem}qzeros", words, "I32")
    scales = companion(entries, f"{stem}scales", words)
    (columns, width), (groups, _) = matrix(words, "I32"), matrix(scales, *FLOAT_DTYPES)
    checked(scales, shape=(groups, 8 * width))
    zero_codes = partial(_codes, _half_words(checked(zeros, shape=(groups, width)), "zeros"))
    weights = IntegerWeights(
        (8 * width, columns),
        4,
        group_size(columns, scales, groups, sizes),
        scales,
        partial(_codes, _half_words(words, "codes")),
        partial(float_rows, outputs_first(scales, "scales")),
        zeros=lambda first, stop: zero_codes(first, stop).astype(np.float32),
    )
    return used_up(zeros, scales) | {words.name: weights.tensor("AWQ", f"{stem}weight")}


def _half_words(entry: Entry, kind: str) -> LazyTensor:
    return outputs_first(reshaped(entry, (entry.shape[0], 2 * entry.shape[1]), "I16"), kind)


def _codes(half_words: LazyTensor, first: int, stop: int) -> Bytes:
    """Return rows of outputs. A word has outputs 0, 2, 4 and 6 first, and then the odd."""
    top, end = first // 8, -(-stop // 8)
    halves = stored_rows(half_words, 2 * top, 2 * end).view("<u2").reshape(end - top, 2, -1)
    codes = np.empty((end - top, 4, *halves.shape[1:]), np.uint8)
    for nibble in range(4):
        codes[:, nibble] = halves >> 4 * nibble  # which keeps the lowest byte
    codes &= 15
    return codes.reshape(8 * (end - top), -1)[first - 8 * top : stop - 8 * top]
