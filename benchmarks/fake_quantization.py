"""Uniform grids beside a plain copy of the same array, on one thread."""

from functools import partial

import numpy as np

from ggmlq import Uniform, fake_quantize_array
from ggmlq.benchmarking.timing import rates

from .kernels import inputs
from .tables import print_table

GRIDS = {
    "symmetric": partial(Uniform, 8),
    "full": partial(Uniform, 4, grid="full"),
    "asymmetric": partial(Uniform, 4, grid="asymmetric"),
    "ternary": partial(Uniform, 2, grid="ternary"),
    "binary": partial(Uniform, 1),
    "symmetric, stochastic": partial(Uniform, 8, rounding="stochastic"),
}
SCALES = {"per row": {}, "groups of 32": {"group_size": 32}, "per tensor": {"groups": 1}}


def uniform_grids() -> None:
    """One scale for a tensor beyond the cache takes two passes over it, and three if ternary."""
    x, rows = inputs()[0], []
    out = np.ones_like(x)
    run = partial(fake_quantize_array, x, seed=0, threads=1, out=out)
    for name, grid in GRIDS.items():
        calls = {scale: (partial(run, grid(**kind)), x.size) for scale, kind in SCALES.items()}
        rate = rates({"copy": (partial(np.copyto, out, x), x.size), **calls})
        shares = (f"{rate[scale] / rate['copy']:.0%}" for scale in SCALES)
        rows.append([name, f"{rate['per row']:.0f}", *shares])
    print_table("Uniform grids, as a share of a copy's speed", ["grid", "M/s", *SCALES], rows)
