"""The weights of the file that `quantize` would write now, in the torch model's layout."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..errors import BadValueError
from ..job import Job
from ..kernels.array_checks import Floats
from ..kernels.codec import decode
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Role
from ..plan.importance import ImportanceKind
from ..plan.options import Options
from ..plan.plan import Decision, Edit, Inputs, Plan
from ..plan.recipes import Prune, Recipe
from ..pruning.edits import Shrink
from ..pruning.planning import pruning_edits
from ..remarks import warn
from ..run.tasks import Task, TaskEncoder
from ..runtimes.layers import KeepLayers
from .index_maps import IndexMap, trace
from .live_source import LiveSource, Weights, has_vocabulary, lazy_tensors

# A weight's first name, and whether this is the file's output matrix, which may be a second copy.
WeightKey = tuple[str, bool]


def training_pruner(
    prunes: Sequence[Prune], inputs: Inputs, options: Options, *, scored: bool = True
) -> list[Edit]:
    """Prune even by a guess, since training makes up for it and a config's masks replace it."""
    guessing = replace(options, allow_estimated_importance=True)
    return pruning_edits(prunes, inputs, guessing, scored=scored)


def plan_for_training(job: Job, recipe: Recipe) -> Plan:
    """Plan a file that is never written. Each step prunes anew, so only a size needs scores."""
    if not recipe.size:
        return job.draft(recipe).finish("")
    if not has_vocabulary(job.model):
        warn("The model's tokenizer was not found, so the size leaves out its vocabulary.")
    return job.plan(recipe, "")


class FileQuantizer:
    """Encodes the live weights by one plan, as `quantize` would, and decodes them again."""

    def __init__(self, live: LiveSource, job: Job, plan: Plan, prunings: Sequence[Prune]) -> None:
        self._live, self._options, self._plan, self._prunings = live, job.options, plan, prunings
        inputs, edits = job.inputs_of(plan), plan.inputs.edits
        self._imatrix = inputs.importances.imatrix
        self._layer_edits = tuple(edit for edit in edits if isinstance(edit, KeepLayers))
        self._shrinks = [edit for edit in edits if isinstance(edit, Shrink)]
        unpruned = self._unpruned(job.model).model.tensors
        self._decisions = [
            decision
            for decision in self._plan.decisions
            if _differs(decision, inputs.model, unpruned)
            and live.buffers.keys().isdisjoint(unpruned[decision.index].checkpoint_names)
        ]
        self._shrunk = [d for d in self._decisions if d.tensor.shape != unpruned[d.index].shape]
        self._maps = self._trace(self._decisions)
        self._decoded: dict[WeightKey, torch.Tensor] = {}
        self._estimates: dict[int, Floats] = {}

    @property
    def keys(self) -> set[WeightKey]:
        return self._keys_of(*self._decisions)

    def decoded(self, weights: Weights, changed: Collection[str]) -> dict[WeightKey, torch.Tensor]:
        """Return the file's weights. `changed` names those that differ from the last call's."""
        inputs = self._inputs(weights)
        stale = (d for d in self._decisions if self._is_stale(d, inputs, changed))
        keys = self._keys_of(*stale)
        # A weight may be split over several tensors, and what the file leaves out is zero.
        decisions = {d.index: d for d in self._decisions if keys & self._keys_of(d)}
        fresh = {key: weights[key[0]].new_zeros(weights[key[0]].shape) for key in keys}
        encoder = TaskEncoder([self._plan], inputs)
        tasks = (task for task in encoder.tasks() if task.tensor in decisions)
        run_jobs(partial(self._decode, encoder, decisions, fresh), tasks, self._options.threads)
        self._decoded |= fresh
        return self._decoded

    def _unpruned(self, source: LazyModel) -> Inputs:
        return Inputs.of(self._plan.inputs._replace(edits=self._layer_edits), source, self._imatrix)

    def _inputs(self, weights: Weights) -> Inputs:
        """Convert the weights, and prune them anew, as `quantize` will when they are shipped."""
        inputs = self._unpruned(self._live.convert(lazy_tensors(weights)))
        if not self._prunings:
            return inputs
        edits = training_pruner(self._prunings, inputs, self._options)
        shrinks = [edit for edit in edits if isinstance(edit, Shrink)]
        if shrinks != self._shrinks:
            self._shrinks = shrinks
            self._maps |= self._trace(self._shrunk)
        return inputs.edited(edits)

    def _trace(self, decisions: list[Decision]) -> dict[int, list[IndexMap]]:
        def convert(probes: list[LazyTensor]) -> LazyModel:
            return self._unpruned(self._live.convert(probes)).edited(self._shrinks).model

        return trace(self._live.weights, convert, [decision.index for decision in decisions])

    def _keys_of(self, *decisions: Decision) -> set[WeightKey]:
        return {
            (index_map.name, decision.tensor.tags.role is Role.OUTPUT)
            for decision in decisions
            for index_map in self._maps[decision.index]
        }

    def _is_stale(self, decision: Decision, inputs: Inputs, changed: Collection[str]) -> bool:
        """Return whether to encode again. Even a frozen tensor's estimated importance may move."""
        keys = self._keys_of(decision)
        is_new = not keys <= self._decoded.keys()
        if self._prunings or (not is_new and any(name in changed for name, _ in keys)):
            self._estimates.pop(decision.index, None)
            return True
        if decision.importance is not ImportanceKind.ESTIMATED:
            return is_new
        estimate = inputs.importances.load(
            inputs.model.tensors[decision.index], ImportanceKind.ESTIMATED
        )
        before, self._estimates[decision.index] = self._estimates.get(decision.index), estimate
        return before is None or not np.array_equal(before, estimate)

    def _decode(
        self,
        encoder: TaskEncoder,
        decisions: dict[int, Decision],
        out: dict[WeightKey, torch.Tensor],
        task: Task,
    ) -> None:
        decision = decisions[task.tensor]
        columns, is_output = decision.tensor.columns, decision.tensor.tags.role is Role.OUTPUT
        if task.piece.size % columns:
            raise BadValueError(f"{decision.tensor.label} has rows too long to train: {columns}.")
        [encoded] = encoder.encode(task)
        rows = decode(encoded.data, decision.qtype).reshape(-1, columns)
        for index_map in self._maps[task.tensor]:
            if (index_map.name, is_output) in out:
                flat = out[index_map.name, is_output].view(-1)
                index_map.put_back(rows, task.piece.start // columns, flat)


def _differs(decision: Decision, model: LazyModel, unpruned: list[LazyTensor]) -> bool:
    """Return whether the file's tensor has other values than the model's."""
    tensor = model.tensors[decision.index]
    # A vector that is fused from several weights has no single index map, and is left as it is.
    if not tensor.size or (len(tensor.shape) < 2 and len(tensor.checkpoint_names) > 1):
        return False
    return decision.converts or tensor.read is not unpruned[decision.index].read
