"""The statistics of a matrix's inputs: their importance and their correlations.

They are fed plain arrays, and know nothing of the program that runs the model.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..files.imatrix import MeasuredInput
from ..kernels.array_checks import Floats
from ..model.tensor import Role

RANK = 256  # of the correlations; feedback's time grows with it
ROWS_AT_ONCE = 256  # to digest; fewer would make the sketch's products wait for memory

_MOST_ROWS_BETWEEN_TURNS = 4096
_NEGLIGIBLE = 1e-6  # of the largest eigenvalue: float32 cannot resolve less
_AVERAGED = {Role.K, Role.V, Role.QKV}
_ATTENTION = {*_AVERAGED, Role.Q, Role.O}
# Attention averages keys and values over the tokens. Errors that differ between tokens mostly
# cancel there, so what counts is the error on the mean input, and on a text's first token, which
# most heads attend to throughout. Ten times these weights does about as well.
_FIRST_TOKEN_WEIGHT = 300
_MEAN_WEIGHT = 2  # times that of all the tokens
# In most models a text's first token gives a few neurons huge values. The norm after them forgives
# an error on that token, which would otherwise outweigh all the others together.
_MOST_TOKEN_ENERGY = 1000  # times the median token's


class InputStatistics:
    """What is known of one input, which several matrices may share.

    A stack of matrices has a slice for each expert or head. Rows that are added wait for `digest`,
    since their correlations are much quicker to find for many at once.
    """

    def __init__(self, slices: int, columns: int) -> None:
        self.matrices: dict[str, Role] = {}  # that multiply this input, by name
        self.sums = np.zeros((slices, columns))  # of squares
        self.counts = np.zeros(slices)  # of tokens
        self._sketch: CorrelationSketch | None = None
        self._waiting: list[Floats] = []
        self._first_tokens: list[Floats] = []  # those of the waiting rows that start a text
        self._has_tamed = False

    @property
    def is_stack(self) -> bool:
        return len(self.sums) > 1

    @property
    def waiting_rows(self) -> int:
        return sum(map(len, self._waiting))

    def add(self, inputs: Floats, first_tokens: int = 0) -> None:
        """Add a plain matrix's inputs. Each of the leading `first_tokens` rows starts a text."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        self._waiting.append(rows)
        self._first_tokens.append(rows[:first_tokens])

    def add_routed(self, inputs: Floats, experts: NDArray[np.int32]) -> None:
        """Add the inputs of a stack of experts.

        `inputs` is (tokens, 1 or the experts used, columns), and `experts` (tokens, those used).
        """
        chosen = (experts[..., None] == np.arange(len(self.sums))).astype(np.float32)
        if inputs.shape[1] == 1:  # the experts share it, so its correlations serve them all
            chosen = chosen.sum(axis=1)
            self._waiting.append(inputs[:, 0])
        chosen = chosen.reshape(-1, len(self.sums))
        self.sums += chosen.T @ np.square(inputs).reshape(len(chosen), -1)
        self.counts += chosen.sum(axis=0)

    def add_by_head(self, inputs: Floats) -> None:
        """Add the inputs of a stack of matrices, each of which has its own part of them."""
        heads, columns = self.sums.shape
        by_head = inputs.swapaxes(0, 1).reshape(heads, -1, columns)
        self.sums += np.square(by_head).sum(axis=1)
        self.counts += by_head.shape[1]

    def digest(self) -> None:
        """Count the waiting rows, of which there must be some, and free them."""
        rows = self._waiting[0] if len(self._waiting) == 1 else np.concatenate(self._waiting)
        self._waiting = []
        squares = np.einsum("ij,ij->j", rows, rows).astype(np.float64)
        if not self.is_stack:
            self.sums += squares
            self.counts += len(rows)
        if np.isfinite(squares).all():
            self._sketch = self._sketch or CorrelationSketch(rows.shape[1])
            weighted = self._tamed(rows)
            if self._is_attended:
                weighted = np.concatenate([weighted, *self._attended_rows(weighted)])
            if weighted is not rows:
                squares = np.einsum("ij,ij->j", weighted, weighted, dtype=np.float64)
            self._sketch.add(weighted, squares)
        self._first_tokens = []

    def result(self) -> MeasuredInput:
        """Return the statistics of the rows that were digested, as a calibration file has them."""
        importance = None
        if self._sketch and not self.is_stack and (self._is_attended or self._has_tamed):
            importance = (self._sketch.squares / self.counts[0]).astype(np.float32)
        return MeasuredInput(
            matrices=tuple(self.matrices),
            sums=self.sums.astype(np.float32),
            counts=self.counts.astype(np.float32),
            correlations=self._sketch.factor() if self._sketch else None,
            importance=importance,
        )

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return all that `from_arrays` needs to go on as this would."""
        none = np.empty((0, self.sums.shape[1]), np.float32)
        return {
            "matrices": np.array(list(self.matrices.items()), str),
            "sums": self.sums,
            "counts": self.counts,
            "waiting": np.concatenate([none, *self._waiting]),
            "first_tokens": np.concatenate([none, *self._first_tokens]),
            "has_tamed": np.array(self._has_tamed),
            **(self._sketch.to_arrays() if self._sketch else {}),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        self = cls(*arrays["sums"].shape)
        self.matrices = {name: Role(role) for name, role in arrays["matrices"].tolist()}
        self.sums, self.counts = arrays["sums"], arrays["counts"]
        self._waiting, self._first_tokens = [arrays["waiting"]], [arrays["first_tokens"]]
        self._has_tamed = bool(arrays["has_tamed"])
        self._sketch = CorrelationSketch.from_arrays(arrays) if "probes" in arrays else None
        return self

    @property
    def _is_attended(self) -> bool:
        """Whether only attention takes this input. In some models the feed-forward block does."""
        roles = set(self.matrices.values())
        return not self.is_stack and roles <= _ATTENTION and bool(roles & _AVERAGED)

    def _tamed(self, rows: Floats) -> Floats:
        """Return the rows, with those of massive activations scaled down."""
        energies = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
        live = energies[energies > 0]  # padding may be zero
        most = _MOST_TOKEN_ENERGY * np.median(live) if live.size else 0.0
        if energies.max() <= most:
            return rows
        self._has_tamed = True
        scales: Floats = np.sqrt(most / np.maximum(energies, most)).astype(np.float32)
        return rows * scales[:, None]

    def _attended_rows(self, rows: Floats) -> list[Floats]:
        mean = rows.mean(axis=0, keepdims=True) * np.float32((_MEAN_WEIGHT * len(rows)) ** 0.5)
        firsts = (first * np.float32(_FIRST_TOKEN_WEIGHT**0.5) for first in self._first_tokens)
        return [mean, *firsts]


class CorrelationSketch:
    """The strongest correlations between an input's columns, found in one pass and little memory.

    With H the sum of x xᵀ, only the product H P is kept, for a few probe directions P. From that
    comes a factor F with F Fᵀ ≈ H (Nyström's approximation). Every so often the probes are turned
    towards F, and H so far is replaced by F Fᵀ, so that they settle on the directions that matter.
    """

    def __init__(self, columns: int) -> None:
        self.squares = np.zeros(columns)
        self._rows = 0
        self._next_turn = 0
        self._shape = (columns, max(min(RANK, columns // 2), 1))
        self._probes = np.zeros(self._shape, np.float32)
        self._product = np.zeros(self._shape, np.float32)

    def add(self, inputs: Floats, squares: NDArray[np.float64]) -> None:
        """Add a row of `inputs` for each token. `squares` sums the squares of their columns."""
        self.squares += squares
        if self._rows >= self._next_turn:
            self._turn()
            self._next_turn = self._rows + min(self._rows // 2, _MOST_ROWS_BETWEEN_TURNS)
        self._product += inputs.T @ (inputs @ self._probes)
        self._rows += len(inputs)

    def factor(self) -> NDArray[np.float16]:
        """Return F for the correlation matrix, strongest direction first, with no row above 1."""
        norms = self._norms()
        factor, _ = self._principal_factor(norms)
        true_norms = np.sqrt(self.squares)[:, None]
        factor *= norms / np.where(true_norms > 0, true_norms, np.inf)
        lengths = np.linalg.norm(factor, axis=1, keepdims=True)
        limit = np.float32(1 - 2**-10)  # leaves room for rounding to float16
        factor *= limit / np.maximum(lengths, limit)
        return factor.astype(np.float16)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        rows = np.array([self._rows, self._next_turn])
        return {
            "squares": self.squares,
            "probes": self._probes,
            "product": self._product,
            "rows": rows,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        self = cls(len(arrays["squares"]))
        self.squares, self._probes = arrays["squares"], arrays["probes"]
        self._product, (self._rows, self._next_turn) = arrays["product"], arrays["rows"].tolist()
        return self

    def _norms(self) -> Floats:
        """Return the columns' norms, with a floor lest a rare column swamp the rest when used."""
        floor = 1e-3 * np.median(self.squares) or 1e-6 * self.squares.max() or 1.0
        return np.sqrt(np.maximum(self.squares, floor)).astype(np.float32)[:, None]

    def _principal_factor(self, norms: Floats) -> tuple[Floats, Floats]:
        """Return an orthogonal F for inputs scaled to norm 1, and its columns' squared norms."""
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
        random = np.random.default_rng([len(norms), self._rows])
        spare = random.standard_normal(directions[:, found:].shape, np.float32)
        spare -= directions[:, :found] @ (directions[:, :found].T @ spare)
        directions[:, found:] = spare / np.float32(len(spare) ** 0.5)
        self._probes = directions / norms
        self._product = directions * norms
        self._product[:, :found] *= values[:found]
        self._product[:, found:] = 0


def _eigen(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and vectors, largest first, of a nearly symmetric matrix."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return np.maximum(values[::-1], 0), np.ascontiguousarray(vectors[:, ::-1])
