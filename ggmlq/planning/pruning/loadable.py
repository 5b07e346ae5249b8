"""Refusing shapes that the runtime cannot load, and naming the nearest that it can."""

import math
from collections.abc import Mapping, Sequence

from ...errors import BadValueError, printable, quoted
from ...families.registry import family_of
from ...model.model import Container, LazyModel
from ...remarks import warn
from ...transforms.pruning.blocks import Block, Layer
from ...transforms.pruning.scores import kept_count

TO_ZERO = "shrink = false in a recipe, or no related_modules in a DeepSpeed config"
_BLOCK_SIZES = (256, 32)  # of the K-quants, and of the types that they fall back to


def share_for(count: int, units: int) -> str:
    """The shortest share that keeps just so many."""
    digits = 1
    while True:
        share = math.floor(count * 10**digits / units) / 10**digits
        if kept_count(share, units) == count:
            return f"{share:.{digits}f}"
        digits += 1


def refuse_unknown_neurons(model: LazyModel, blocks: Sequence[Block]) -> None:
    if model.count_setting("expert_count"):
        reason = "its experts each have neurons of their own, which ggmlq does not remove"
    elif not blocks or model.container is Container.LEGACY:
        kind = quoted(model.architecture or model.format)
        reason = f"ggmlq does not know which tensors share a neuron in the architecture {kind}"
    else:
        return
    raise BadValueError(
        f"{printable(model.path)} cannot lose neurons: {reason}. The nearest is to zero the rows "
        'of plain matrices: unit = "rows" in a recipe, or no related_modules in a DeepSpeed config.'
    )


def refuse_fixed_heads(model: LazyModel) -> None:
    if not family_of(model).can_lose_heads(model):
        raise BadValueError(
            f"{printable(model.path)} cannot lose heads: the runtime is not known to run this "
            f"{quoted(model.architecture or model.format)} model with fewer. The nearest that "
            f"loads keeps them all, and zeroes the pruned ones: {TO_ZERO}."
        )


def kept_groups(model: LazyModel, groups: int, share: float) -> int:
    """A share counts query heads, as in DeepSpeed."""
    heads = model.count_setting("attention.head_count")
    kept, each = kept_count(share, heads), heads // groups
    if kept % each:
        counts = [n for n in (kept // each * each, -(-kept // each) * each) if n]
        nearest = " or ".join(f"{n} heads (a share of {share_for(n, heads)})" for n in counts)
        raise BadValueError(
            f"{printable(model.path)} cannot keep {kept} of its {heads} heads: each {each} share "
            f"a key and a value, and must go together. The nearest that loads is {nearest}. To "
            f"zero single heads instead: {TO_ZERO}."
        )
    return kept // each


def refuse_uneven(model: LazyModel, blocks: Sequence[Block], kept: Mapping[Layer, int]) -> None:
    """Layers that were alike must stay so."""
    by_size: dict[int, list[Block]] = {}
    for block in blocks:
        by_size.setdefault(block.units, []).append(block)
    for units, alike in by_size.items():
        counts = [kept.get(block.layer, units) for block in alike]
        if len(set(counts)) > 1:
            unit, mean = alike[0].unit, round(sum(counts) / len(counts))
            fewest, most = (alike[counts.index(pick(counts))].layer for pick in (min, max))
            raise BadValueError(
                f"{printable(model.path)} would have fewer {unit} in {fewest[0]}.{fewest[1]} than "
                f"in {most[0]}.{most[1]}, and llama.cpp takes one number for all layers. The "
                f"nearest that loads keeps a share of {share_for(mean, units)} in each. To zero "
                f"them instead: {TO_ZERO}."
            )


def warn_of_odd_rows(units: int, kept: int) -> None:
    """Such a file loads, but its down projections fall back to larger types."""
    for size in _BLOCK_SIZES:
        if units % size == 0 and kept % size:
            nearest = max(round(kept / size), 1) * size
            if nearest < units:
                warn(
                    f"{kept} neurons are no multiple of {size}, so the down projections no longer "
                    f"fit types with such blocks. A share of {share_for(nearest, units)} keeps "
                    f"{nearest}."
                )
                return
