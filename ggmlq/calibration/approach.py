"""How a calibration fits into the memory that there is, and what it will then take."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..measuring.memory import CHUNK, GPU_TOKENS, PROGRAM, Placement
from ..model.tensor import Role, TensorInfo
from .generation import ChunkShape
from .statistics import RANK, ROWS_AT_ONCE

# The bytes for each column of an input: its sketch, and what digesting needs meanwhile.
_SKETCH, _DIGESTING = 8 * RANK, 32 * RANK
_MOST_STATISTICS = 192 << 20  # of a stage, whatever the memory: more stages cost little
_MOST_SEQUENCES = 64  # more would run little faster
_LEAST_CACHE = 1 << 30  # it may always take this much, and else as much as the weights
# With fewer sequences than this beside the statistics, it is quicker to write first and then read.
_FEWEST_WATCHED = 12
_FEWEST_SEQUENCES = 3  # or writing would take many times as long as all the rest
_SHARING = (Role.K, Role.V, Role.GATE)  # which have another matrix's input


@dataclass(frozen=True)
class Approach:
    sequences: int  # that the model writes at once, or 0 if it writes none
    cuts: tuple[int, ...] | None  # of the stages that read the text; None if writing is watched
    memory: int  # beside the weights
    disk: int
    seconds: float  # on the CPU


def statistics_size(matrices: Sequence[TensorInfo], waiting_rows: int = CHUNK) -> int:
    distinct = (matrix for matrix in matrices if matrix.tags.role not in _SHARING)
    return sum(t.columns * (_SKETCH + 4 * waiting_rows + 8 * t.experts) for t in distinct)


def choose_approach(
    placement: Placement,
    matrices: Sequence[TensorInfo],
    shape: ChunkShape,
    threads: int,
    *,
    writes: bool,
    resume: bool = False,
) -> Approach:
    """Choose the quickest way that fits. Unless the model `writes`, it is given a text.

    With room, the model is watched while it writes. With less, it writes a few chunks at a time,
    and then reads them in stages. Writing fetches all the weights for each token, so a model that
    does not fit writes nothing.
    """
    known = placement.footprint
    widest = sorted((t.columns for t in matrices if t.tags.role not in _SHARING), reverse=True)
    digesting = _DIGESTING * sum(widest[:threads])
    sketches, cache = statistics_size(matrices, 0), known.cache(shape.length)
    # The results and the probes' noise wait on the disk, and then the file is written.
    disk = sketches * 3 // 4
    seconds = known.seconds(shape.tokens, threads)
    most = min(shape.chunks, _MOST_SEQUENCES, max(known.weights, _LEAST_CACHE) // (cache or 1) or 1)
    each = cache + known.batch(1) + 1
    if placement.gpu_layers:
        most = min(most, GPU_TOKENS // shape.length or 1)
        each = each * placement.weights_in_memory // (known.weights or 1) + 1

    def sequences_within(room: int) -> int:
        """Return as many as fit, but share the chunks out evenly among the rounds."""
        fitting = min(room // each, most)
        return -(-shape.chunks // -(-shape.chunks // fitting)) if fitting > 0 else 0

    sequences = 0
    if writes:
        held = PROGRAM + digesting + statistics_size(matrices, ROWS_AT_ONCE)
        sequences = sequences_within(placement.spare - held)
        if placement.gpu_layers or (placement.spare - held) // each >= min(most, _FEWEST_WATCHED):
            sequences = sequences or 1
            disk += 2 * (sketches + sequences * cache) if resume else 0
            return Approach(
                sequences, None, max(held + sequences * each, known.reading()), disk, seconds
            )
        if (placement.spare - PROGRAM) // each >= min(most, _FEWEST_SEQUENCES):
            sequences = sequences_within(placement.spare - PROGRAM)
            seconds *= 1 + min(_FEWEST_WATCHED / sequences, 4)
        else:
            sequences = 0

    by_layer: dict[int | None, list[TensorInfo]] = {}
    for matrix in matrices:
        by_layer.setdefault(matrix.tags.block, []).append(matrix)
    extras = [statistics_size(by_layer.get(layer, [])) for layer in range(len(known.layers))]
    fixed = known.reading(shape.length) + digesting + statistics_size(by_layer.get(None, []))
    cuts = placement.cuts(fixed, extras, _MOST_STATISTICS)
    largest = max(sum(extras[a:b]) for a, b in zip((0, *cuts), (*cuts, None), strict=True))
    disk += sketches + known.carried(shape.tokens) if cuts else 0
    disk += 2 * (largest + sequences * cache) if resume else 0
    return Approach(
        sequences, cuts, max(fixed + largest, PROGRAM + sequences * each), disk, seconds
    )
