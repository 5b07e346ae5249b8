"""Writes csrc/formats/codebook_tables.h, with which the kernels search the codebooks.

    python -m benchmarks.codebook_tables > csrc/formats/codebook_tables.h

An entry is a low half and a high half. For each high half, the search needs the least error of the
low halves that go with it. Those sets overlap, so this finds few unions that build them all.
"""

import itertools
import random
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ggmlq.reference._codebooks import codebook

NAMES = ("iq1", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
ATTEMPTS = 4
WORD_BITS = 64

HEADING = """\
/* What search/codebook.h describes, for each codebook. Do not edit: this is written by
 * `python -m benchmarks.codebook_tables`. */
#pragma once

#include <stdint.h>

#include "search/codebook.h"

/* clang-format off */"""


class Circuit(NamedTuple):
    """Its first nodes are the low halves, and each union is one more."""

    unions: list[tuple[int, int]]
    partners: list[int | None]  # for each high half, the node of the low halves that go with it


def entry_numbers(name: str) -> tuple[list[int], int]:
    """Each entry's digits as one number, and how many values half of it can have."""
    entries = codebook(name)
    levels, size = np.unique(entries), entries.shape[1]
    numbers = np.searchsorted(levels, entries) @ len(levels) ** np.arange(size)
    return numbers.tolist(), len(levels) ** (size // 2)


def share_unions(sets: list[set[int]], halves: int, seed: int) -> Circuit:
    """Joins the pair of nodes that most sets have, until each set is one node."""
    chance, sets = random.Random(seed), [set(members) for members in sets]
    pairs = Counter(pair for s in sets for pair in itertools.combinations(sorted(s), 2))
    unions: list[tuple[int, int]] = []
    while pairs := +pairs:
        most = max(pairs.values())
        commonest = sorted(pair for pair, count in pairs.items() if count == most)
        first, second = commonest[int(chance.random() * len(commonest))]
        node = halves + len(unions)
        unions.append((first, second))
        del pairs[first, second]
        for members in sets:
            if first in members and second in members:
                members -= {first, second}
                for other in members:
                    pairs[min(other, first), max(other, first)] -= 1
                    pairs[min(other, second), max(other, second)] -= 1
                    pairs[other, node] += 1
                members.add(node)
    return Circuit(unions, [min(members, default=None) for members in sets])


def in_order_of_use(circuit: Circuit, halves: int) -> Circuit:
    """Depth first, so that most nodes are used while they are still in a register."""
    renamed = {node: node for node in range(halves)}
    unions: list[tuple[int, int]] = []

    def visit(node: int) -> int:
        if node not in renamed:
            first, second = circuit.unions[node - halves]
            unions.append((visit(first), visit(second)))
            renamed[node] = halves + len(unions) - 1
        return renamed[node]

    return Circuit(unions, [None if node is None else visit(node) for node in circuit.partners])


def smallest_circuit(numbers: list[int], halves: int) -> Circuit:
    sets = [{n % halves for n in numbers if n // halves == high} for high in range(halves)]
    attempts = (share_unions(sets, halves, seed) for seed in range(ATTEMPTS))
    return in_order_of_use(min(attempts, key=lambda circuit: len(circuit.unions)), halves)


def c_array(declaration: str, values: Iterable[object]) -> str:
    body = textwrap.fill(
        " ".join(f"{value}," for value in values),
        width=100,
        initial_indent="    ",
        subsequent_indent="    ",
    )
    return f"static const {declaration} = {{\n{body}\n}};"


def tables_of(name: str) -> str:
    numbers, halves = entry_numbers(name)
    circuit = smallest_circuit(numbers, halves)
    members = sum(1 << number for number in numbers)
    starts = range(0, halves * halves, WORD_BITS)
    words = (f"0x{members >> start & (1 << WORD_BITS) - 1:016X}" for start in starts)
    partners = ("NO_PARTNERS" if node is None else node for node in circuit.partners)
    arrays = [
        c_array(f"uint16_t {name}_unions[][2]", (f"{{{a},{b}}}" for a, b in circuit.unions)),
        c_array(f"uint16_t {name}_partners[]", partners),
        c_array(f"uint64_t {name}_members[]", words),
        c_array(f"uint16_t {name}_ranks[]", np.searchsorted(numbers, starts)),
    ]
    return "\n".join(arrays)


if __name__ == "__main__":
    print(HEADING, *map(tables_of, NAMES), sep="\n\n")
