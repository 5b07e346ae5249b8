"""The nodes of a running model that ggmlq's kernels compute, since llama.cpp's are slower.

They are most of a calibration's time. pip builds llama.cpp with no BLAS, and with AVX2 its
products of float weights run at half the speed of those in 16-bit integers. Its attention reads the
cache once for each head, and not once for all those that share it.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from ..kernels import _kernels
from ..kernels.cpu import backend
from ..qtype import QType
from .graph import Node
from .memory import CHUNK

_FLOAT_TYPES = {QType.F32.value, QType.F16.value, QType.BF16.value}
_FEWEST_TOKENS = 16  # with fewer, converting the weights costs more than it saves
_FEWEST_MULTIPLICATIONS = 1 << 22  # and with fewer of these, Python does
_MULTIPLICATIONS_TO_START_A_THREAD = 1 << 20  # as many as take the same time
# The parameters that only allow llama.cpp a choice: the precision, and a bound on the cells seen.
_SCALE, _HINTS = 0, (3, 4)


def quicker_types(features: bytes) -> set[int]:
    """Return the weight types that are better multiplied here, given llama.cpp's system info."""
    if backend().name not in ("avx2", "avx512"):
        return set()
    if b"AVX512_BF16 = 1" in features:
        return _FLOAT_TYPES - {QType.BF16.value}
    return _FLOAT_TYPES


def unknown_steps(rows: int, columns: int) -> NDArray[np.float32]:
    """Return an empty table in which the kernel notes a matrix's scales for the next time."""
    return np.zeros((rows, -(-columns // _kernels.LINEAR_PANEL)), np.float32)


class OwnKernels:
    """Computes large products with weights of these types, and plain attention, on the CPU."""

    def __init__(self, types: set[int], threads: int) -> None:
        self._types, self._threads = types, threads
        self._pool = ThreadPoolExecutor(threads)
        self._steps: dict[int, NDArray[np.float32]] = {}  # by the weight's address

    def can_compute(self, node: Node) -> bool:
        operation = node.operation
        if operation == "MUL_MAT":
            return self._can_multiply(node)
        return operation == "FLASH_ATTN_EXT" and _can_attend(node)

    def compute(self, node: Node) -> None:
        if node.operation == "MUL_MAT":
            self._multiply(node)
        else:
            self._attend(node)

    def _can_multiply(self, node: Node) -> bool:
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

    def _multiply(self, node: Node) -> None:
        weight = node.source(0)
        *_, rows, columns = weight.shape
        if weight.address not in self._steps:
            self._steps[weight.address] = unknown_steps(rows, columns)
        steps = self._steps[weight.address]
        stored = weight.memory().reshape(rows, -1)
        inputs = node.source(1).memory().view(np.float32).reshape(-1, columns)
        outputs = node.memory().view(np.float32).reshape(-1, rows)

        def compute_share(thread: int, threads: int) -> None:
            share = slice(thread * rows // threads, (thread + 1) * rows // threads)
            _kernels.apply_linear(
                backend(), stored[share], weight.type, steps[share], inputs, outputs[:, share]
            )

        self._share_out(compute_share, inputs.size * rows)

    def _attend(self, node: Node) -> None:
        *by_head, mask = (source.view() for source in node.sources)
        queries, keys, values = (array.swapaxes(1, 2) for array in by_head)
        keys, values, mask = (array.view(np.uint16) for array in (keys, values, mask[:, 0]))
        outputs, scale = node.view(), float(node.parameters[_SCALE])

        def compute_share(thread: int, threads: int) -> None:
            turns = slice(thread, None, threads)
            share = (turns, slice(None)) if len(queries) > 1 else (slice(None), turns)
            cache = keys[share[0]], values[share[0]]
            _kernels.attend(backend(), queries[share], *cache, mask[share], scale, outputs[share])

        self._share_out(compute_share, queries.size * keys.shape[1])

    def _share_out(self, compute_share: Callable[[int, int], None], multiplications: int) -> None:
        # Threads start one after another, so beyond this number more would finish later.
        useful = math.isqrt(multiplications // _MULTIPLICATIONS_TO_START_A_THREAD)
        threads = max(min(self._threads, useful), 1)
        others = [self._pool.submit(compute_share, n, threads) for n in range(1, threads)]
        try:
            compute_share(0, threads)
        finally:
            for other in others:  # the node's memory must outlive them
                other.result()


def _can_attend(node: Node) -> bool:
    """Say whether it is attention with a mask and a cache, but no bias, cap on scores or sink."""
    sources = node.sources
    types = QType.F32.value, *3 * [QType.F16.value]
    if tuple(source.type for source in sources) != types:
        return False
    queries, keys, values, mask = sources
    sequences, heads, tokens, _ = queries.shape
    _, cached_heads, cells, _ = keys.shape
    return (
        not np.delete(node.parameters, (_SCALE, *_HINTS)).any()
        # llama.cpp's tiles are quicker on a long text, or if few heads share the cache.
        and (tokens == 1 or (cells <= CHUNK and heads > 2 * cached_heads))
        and mask.shape == (sequences, 1, tokens, cells)
        and keys.shape[:3] == values.shape[:3] == (sequences, cached_heads, cells)
        and all(n % _kernels.ATTENTION_STEP == 0 for n in (cells, keys.shape[3], values.shape[3]))
        and all(cached_heads == 1 or x.strides[1] == 2 * x.shape[3] for x in (keys, values))
    )
