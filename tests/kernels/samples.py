"""Inputs for the kernels, skewed to ties and extremes."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ggmlq import QType
from ggmlq.qtype import ALWAYS_SEARCHED, COPY_ONLY, SEARCHED

ENCODABLE = [qtype for qtype in QType if qtype not in COPY_ONLY]
BLOCK_TYPES = [qtype for qtype in ENCODABLE if qtype.block_size > 1]
FORMULAS = [qtype for qtype in ENCODABLE if qtype not in ALWAYS_SEARCHED]
SEARCHES = sorted(SEARCHED)
EFFORTS = ("fast", "normal", "best")


def name_of(value):
    return getattr(value, "name", None)


def hashed(count, seed=0):
    """Random 64-bit words that no NumPy release can change."""
    z = np.arange(count, dtype=np.uint64) + np.uint64(seed << 32)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        z = (z ^ (z >> np.uint64(31))) * np.uint64(factor)
    return z


def bell(rows, columns=512, seed=0):
    sums = hashed(rows * columns, seed).view("u2").reshape(-1, 4).sum(axis=1, dtype=np.int64)
    return ((sums - 131070) / 2**21).astype(np.float32).reshape(rows, columns)


def skewed_importance(columns=512):
    """Spanning eight orders of magnitude, with one column that dominates its block."""
    importance = np.ldexp(np.float32(1), (hashed(columns, 7) % 9).astype(np.int32))
    importance[5] = 2**26
    return importance


def random_blocks(qtype, rows, columns=512):
    size = columns // qtype.block_size * qtype.block_bytes
    return hashed(rows * size, int(qtype)).astype(np.uint8).reshape(rows, size)


def corner_cases(smallest_exponent=-149):
    """Rows of 512 that every type accepts."""
    x = bell(8)
    scaled = [np.ldexp(bell(1, seed=e + 200), e) for e in range(smallest_exponent + 4, 12, 5)]
    below_powers = (
        np.ldexp(np.float32(1), np.arange(16) - 8).view("i4") - np.arange(1, 49, 3)
    ).astype("i4")
    rows = [
        x,
        np.round(x * 128) / 2,  # ties in rounding, and between a block's extremes
        np.where(hashed(x.size, 1).reshape(x.shape) % 8 == 0, x, np.copysign(0, x)),
        np.abs(x[:2]),
        -np.abs(x[:2]),
        np.maximum(x[:2], np.copysign(0, x[2:4])) * np.where(x[:2] < 0, 0, 1) + x[:2] * 0,
        x[:2] + 1,
        np.tile([7.5, -7.5, 0.49999997, 127, -127, 2.5, -3.5, 0.5], (1, 64)),
        np.repeat(below_powers.view("f4"), 32)[None],
        np.array([[0.0], [-0.0], [0.37], [-5.0]]) * np.ones(512),
        *scaled,
    ]
    return np.concatenate(rows).astype(np.float32)


def same_bits(a, b):
    """Any NaN equals any other: the payload of a computed NaN is not portable."""
    return (
        a.shape == b.shape and ((a.view("u4") == b.view("u4")) | (np.isnan(a) & np.isnan(b))).all()
    )


@st.composite
def weight_rows(draw):
    """One row of 256, of a few values or of any, at any scale, now and then shifted."""
    steps = st.integers(-64, 64).map(lambda n: n / 2)
    special = st.sampled_from([0.0, -0.0, 127.0, -127.0, 0.5 - 2**-25, 8.0, -8.0, 15.0])
    elements = draw(st.sampled_from([steps, special, st.floats(-200, 200, width=32)]))
    few = draw(arrays(np.float32, draw(st.integers(1, 24)), elements=elements, fill=st.nothing()))
    x = few[hashed(256, draw(st.integers(0, 99))) % len(few)]
    x = (
        x
        + draw(st.sampled_from([-0.0, -0.0, 300.0]))
        + draw(st.sampled_from([-0.0, 99 * bell(1, 256)[0]]))
    )
    exponent = draw(st.one_of(st.integers(-8, 2), st.integers(-156, 118)))
    return np.ldexp(x.astype(np.float32), exponent)[None]
