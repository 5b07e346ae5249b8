"""The strongest correlations between a matrix's inputs, found in one pass and little memory.

With H the sum of x xᵀ, only the product H P is kept, for a few probe directions P. From that comes
a factor F with F Fᵀ ≈ H (Nyström's approximation). Every so often the probes are turned towards F,
and H so far is replaced by F Fᵀ, so that the probes settle on the directions that matter.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

RANK = 256  # feedback's time grows with it
_MOST_ROWS_BETWEEN_TURNS = 4096
_NEGLIGIBLE = 1e-6  # of the largest eigenvalue: float32 cannot resolve less


class Sketch:
    def __init__(self, columns: int) -> None:
        self.squares = np.zeros(columns)
        self._rows = 0
        self._next_turn = 0
        self._random = np.random.default_rng(columns)
        self._shape = (columns, max(min(RANK, columns // 2), 1))
        self._probes = np.zeros(self._shape, np.float32)
        self._product = np.zeros(self._shape, np.float32)

    def add(self, inputs: Floats, squares: NDArray[np.float64]) -> None:
        """`inputs` has a row for each token, and `squares` sums the squares of its columns."""
        self.squares += squares
        if self._rows >= self._next_turn:
            self._turn()
            self._next_turn = self._rows + min(self._rows // 2, _MOST_ROWS_BETWEEN_TURNS)
        self._product += inputs.T @ (inputs @ self._probes)
        self._rows += len(inputs)

    def factor(self) -> NDArray[np.float16]:
        """F for the inputs' correlation matrix, strongest direction first; no row longer than 1."""
        norms = self._norms()
        factor, _ = self._principal_factor(norms)
        true_norms = np.sqrt(self.squares)[:, None]
        factor *= norms / np.where(true_norms > 0, true_norms, np.inf)
        lengths = np.linalg.norm(factor, axis=1, keepdims=True)
        limit = np.float32(1 - 2**-10)  # leaves room for rounding to float16
        factor *= limit / np.maximum(lengths, limit)
        return factor.astype(np.float16)

    def _norms(self) -> Floats:
        """A column that has hardly been used would otherwise swamp the rest when it is."""
        floor = 1e-3 * np.median(self.squares) or 1e-6 * self.squares.max() or 1.0
        return np.sqrt(np.maximum(self.squares, floor)).astype(np.float32)[:, None]

    def _principal_factor(self, norms: Floats) -> tuple[Floats, Floats]:
        """F with orthogonal columns, for inputs scaled to norm 1; and its squared lengths."""
        values, vectors = _eigen(self._probes.T @ self._product)
        scales = np.where(values > _NEGLIGIBLE * values[0], values, np.float32(np.inf)) ** -0.5
        factor = (self._product / norms) @ (vectors * scales)
        values, vectors = _eigen(factor.T @ factor)
        return factor @ vectors, values

    def _turn(self) -> None:
        norms = self._norms()
        factor, values = self._principal_factor(norms)
        found = int(np.count_nonzero(values > _NEGLIGIBLE * values[0]))
        directions = np.empty(self._shape, np.float32)
        directions[:, :found] = factor[:, :found] / np.sqrt(values[:found])
        spare = self._random.standard_normal(directions[:, found:].shape, np.float32)
        spare -= directions[:, :found] @ (directions[:, :found].T @ spare)
        directions[:, found:] = spare / np.float32(len(spare) ** 0.5)
        self._probes = directions / norms
        self._product = directions * norms
        self._product[:, :found] *= values[:found]
        self._product[:, found:] = 0


def _eigen(matrix: Floats) -> tuple[Floats, Floats]:
    """Of a matrix that is symmetric but for rounding; the largest first."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return np.maximum(values[::-1], 0), np.ascontiguousarray(vectors[:, ::-1])
