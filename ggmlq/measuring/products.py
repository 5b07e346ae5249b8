"""A running model's large matrix products, done by ggmlq's own kernel.

They are most of a calibration's time. pip builds llama.cpp with no BLAS, and with AVX2 its products
of float weights run at half the speed of those in 16-bit integers.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ..encoding import _kernels
from ..encoding.codec import backend
from ..qtype import QType
from .graph import Node

_FLOAT_TYPES = {QType.F32.value, QType.F16.value, QType.BF16.value}
_FEWEST_TOKENS = 16  # with fewer, converting the weights costs more than it saves
_FEWEST_MULTIPLICATIONS = 1 << 22  # and with fewer of these, Python does
_MULTIPLICATIONS_TO_START_A_THREAD = 1 << 20  # as many as take the same time


def quicker_types(features: bytes) -> set[int]:
    """The types of weights that are better multiplied here, given llama.cpp's system info."""
    if backend().name not in ("avx2", "avx512"):
        return set()
    if b"AVX512_BF16 = 1" in features:
        return _FLOAT_TYPES - {QType.BF16.value}
    return _FLOAT_TYPES


def unknown_steps(rows: int, columns: int) -> NDArray[np.float32]:
    """Where the kernel notes a matrix's scales, for the next time."""
    return np.zeros((rows, -(-columns // _kernels.LINEAR_PANEL)), np.float32)


class Products:
    def __init__(self, types: set[int], threads: int) -> None:
        self._types, self._threads = types, threads
        self._pool = ThreadPoolExecutor(threads)
        self._steps: dict[int, NDArray[np.float32]] = {}  # by the weight's address

    def can_compute(self, node: Node) -> bool:
        if node.operation != "MUL_MAT":
            return False
        weight, inputs = node.source(0), node.source(1)
        *stack, rows, columns = weight.shape
        tokens = inputs.shape[-2]
        return (
            weight.is_weight
            and weight.type in self._types
            and inputs.type == QType.F32.value
            and stack == [1, 1]
            and columns % _kernels.LINEAR_COLUMNS == 0
            and tokens >= _FEWEST_TOKENS
            and tokens * rows * columns >= _FEWEST_MULTIPLICATIONS
            and all(part.is_plain_memory for part in (node, weight, inputs))
        )

    def compute(self, node: Node) -> None:
        weight = node.source(0)
        *_, rows, columns = weight.shape
        if weight.address not in self._steps:
            self._steps[weight.address] = unknown_steps(rows, columns)
        steps = self._steps[weight.address]
        stored = weight.memory().reshape(rows, -1)
        inputs = node.source(1).memory().view(np.float32).reshape(-1, columns)
        outputs = node.memory().view(np.float32).reshape(-1, rows)
        # Threads start one after another, so beyond this number more would finish later.
        useful = math.isqrt(inputs.size * rows // _MULTIPLICATIONS_TO_START_A_THREAD)
        threads = max(min(self._threads, useful), 1)

        def compute_share(thread: int) -> None:
            share = slice(thread * rows // threads, (thread + 1) * rows // threads)
            _kernels.apply_linear(
                backend(), stored[share], weight.type, steps[share], inputs, outputs[:, share]
            )

        others = self._pool.map(compute_share, range(1, threads))
        try:
            compute_share(0)
        finally:
            list(others)  # the node's memory must outlive them
