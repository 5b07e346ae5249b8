"""Importance estimated from a model's own weights.

An imatrix holds the mean square of each matrix's inputs. Taking a norm's input to be white noise,
its output has gain² + bias², and a matrix's output has its squared rows weighted by that.
"""

import threading

import numpy as np

from ..encoding.array_checks import Floats
from ..encoding.codec import backend
from ..encoding.pieces import PIECE_WEIGHTS, Piece, pieces
from ..encoding.threads import run_jobs
from ..model.model import LazyModel, LazyTensor, block_number
from ..qtype import INTEGERS
from .presets.mixtures import is_tied
from .roles import OUTPUT

# Those that normalise before attention and before the feed-forward block, with these names.
KNOWN_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt2")
_NORM_BEFORE = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv"), "attn_norm"),
    **dict.fromkeys(("ffn_up", "ffn_gate", "ffn_up_exps", "ffn_gate_exps"), "ffn_norm"),
}


class Estimator:
    def __init__(self, model: LazyModel, threads: int | None) -> None:
        known = model.architecture in KNOWN_ARCHITECTURES and not model.bare
        usable = (t for t in model.tensors if t.qtype not in INTEGERS and t.size)
        self._tensors = {tensor.name: tensor for tensor in usable if known}
        self._output = "token_embd.weight" if is_tied(model) else OUTPUT
        self._down_inputs: dict[LazyTensor, Floats] = {}
        self._threads, self._one_at_a_time = threads, threading.Lock()

    def covers(self, tensor: LazyTensor) -> bool:
        return bool(self._norm_before(tensor) or self._matrices_before(tensor))

    def inputs(self, tensor: LazyTensor) -> Floats:
        """The mean square of each column's input, for a tensor that is covered."""
        with np.errstate(all="ignore"):
            if norm := self._norm_before(tensor):
                squares = np.square(norm.read_floats())
                bias = self._tensors.get(norm.name.removesuffix("weight") + "bias")
                if bias and bias.shape == norm.shape:
                    squares += np.square(bias.read_floats())
            elif (cached := self._down_inputs.get(tensor)) is not None:
                squares = cached
            else:
                squares = np.ones(tensor.columns, np.float32)
                for matrix in self._matrices_before(tensor):
                    squares *= self.outputs(matrix)
                self._down_inputs[tensor] = squares
        return squares if np.isfinite(squares).all() else np.ones_like(squares)

    def outputs(self, matrix: LazyTensor) -> Floats:
        """The mean square of each row's output."""
        inputs, columns = self.inputs(matrix), matrix.columns
        energies = np.empty(matrix.size // columns, np.float32)

        def work(piece: Piece) -> None:
            rows = matrix.read_floats(piece).reshape(-1, columns)
            backend().row_energies(rows, inputs, energies[piece.start // columns :][: len(rows)])

        with self._one_at_a_time:  # the caller's other threads wait for this, so it uses as many
            run_jobs(work, pieces(matrix.shape), self._threads)
        return energies

    def _sibling(self, tensor: LazyTensor, part: str) -> LazyTensor | None:
        return self._tensors.get(f"blk.{block_number(tensor.name)}.{part}.weight")

    def _norm_before(self, tensor: LazyTensor) -> LazyTensor | None:
        norm = self._tensors.get("output_norm.weight") if tensor.name == self._output else None
        for part, norm_name in _NORM_BEFORE.items():
            if tensor.name.endswith(f".{part}.weight"):
                norm = self._sibling(tensor, norm_name)
        fits = norm and norm.shape == (tensor.columns,) and tensor.columns <= PIECE_WEIGHTS
        return norm if fits else None

    def _matrices_before(self, tensor: LazyTensor) -> list[LazyTensor]:
        """For ffn_down: up, and the gate that multiplies it."""
        if not tensor.name.endswith(".ffn_down.weight"):
            return []
        found = [m for part in ("ffn_up", "ffn_gate") if (m := self._sibling(tensor, part))]
        fit = all(m.shape[:-1] == (tensor.columns,) and self._norm_before(m) for m in found)
        return found if fit else []
