"""The weights of the file that `quantize` would write now, in the torch model's layout."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..errors import BadValueError
from ..kernels.array_checks import Floats
from ..kernels.codec import decode
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Role
from ..plan.importance import ImportanceKind, Importances
from ..plan.options import Options
from ..plan.plan import Decision, Edit, Inputs
from ..plan.planner import inputs_for, make_plan
from ..plan.presets import parse_size
from ..plan.recipes import Recipe, prunings_of
from ..plan.rules import plan_as_recipe
from ..pruning.edits import Shrink
from ..pruning.planning import pruning_edits
from ..quantizing import targets
from ..remarks import collecting, warn
from ..run.tasks import Task, TaskEncoder
from ..runtimes.layers import KeepLayers
from .index_maps import IndexMap, trace
from .live_source import LiveSource, has_vocabulary, lazy_tensors

Weights = Mapping[str, torch.Tensor]
# A weight's first name, and whether this is the file's output matrix, which may be a second copy.
WeightKey = tuple[str, bool]


class FileQuantizer:
    """Encodes the live weights by one plan, as `quantize` would, and decodes them again."""

    def __init__(
        self,
        live: LiveSource,
        weights: Weights,
        source: LazyModel,
        recipe: Recipe,
        options: Options,
        files: ExitStack,
    ) -> None:
        self._live, self._prunings = live, prunings_of(recipe)
        # Training makes up for a guess at what to prune, and a config's masks replace it.
        self._options = replace(options, allow_estimated_importance=True)
        if parse_size(targets.target_text(recipe.base)) and not has_vocabulary(source):
            warn("The model's tokenizer was not found, so the size leaves out its vocabulary.")
        with collecting():  # what pruning says of untrained weights will not hold
            spec = inputs_for(live.spec, source, recipe, self._options)
        inputs = files.enter_context(spec.open(source))
        self._plan = make_plan(inputs, live.spec.path + "/model", recipe, options)
        self._imatrix = inputs.importances.imatrix
        self.recipe = plan_as_recipe(self._plan, recipe)

        self._layer_edits = [edit for edit in inputs.spec.edits if isinstance(edit, KeepLayers)]
        self._shrinks = [edit for edit in inputs.spec.edits if isinstance(edit, Shrink)]
        unpruned = _edited(source, self._layer_edits).tensors
        self._decisions = [d for d in self._plan.decisions if _differs(d, inputs.model, unpruned)]
        self._shrunk = [d for d in self._decisions if d.tensor.shape != unpruned[d.index].shape]
        self._maps = self._trace(weights, self._decisions)
        self._decoded: dict[WeightKey, torch.Tensor] = {}
        self._estimates: dict[int, Floats] = {}

    @property
    def keys(self) -> set[WeightKey]:
        return self._keys_of(*self._decisions)

    def decoded(self, weights: Weights, changed: Collection[str]) -> dict[WeightKey, torch.Tensor]:
        """Return the file's weights. `changed` names those that differ from the last call's."""
        with collecting():  # all was said when it was planned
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

    def _inputs(self, weights: Weights) -> Inputs:
        """Pruning chooses anew, as it will when the weights are shipped."""
        source = self._live.open(lazy_tensors(weights))
        model = _edited(source, self._layer_edits)
        inputs = Inputs(self._plan.inputs, source, model, Importances(model, self._imatrix))
        if not self._prunings:
            return inputs
        edits = pruning_edits(self._prunings, inputs, self._options)
        shrinks = [edit for edit in edits if isinstance(edit, Shrink)]
        if shrinks != self._shrinks:
            self._shrinks = shrinks
            self._maps |= self._trace(weights, self._shrunk)
        model = _edited(model, edits)
        return inputs._replace(model=model, importances=Importances(model, self._imatrix))

    def _trace(self, weights: Weights, decisions: list[Decision]) -> dict[int, list[IndexMap]]:
        def convert(probes: list[LazyTensor]) -> LazyModel:
            return _edited(self._live.open(probes), [*self._layer_edits, *self._shrinks])

        with collecting():
            return trace(weights, convert, [decision.index for decision in decisions])

    def _keys_of(self, *decisions: Decision) -> set[WeightKey]:
        return {
            (index_map.name, decision.tensor.tags.role is Role.OUTPUT)
            for decision in decisions
            for index_map in self._maps[decision.index]
        }

    def _is_stale(self, decision: Decision, inputs: Inputs, changed: Collection[str]) -> bool:
        """Estimated importance follows from other weights, so a frozen tensor may change too."""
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


def _edited(model: LazyModel, edits: Sequence[Edit]) -> LazyModel:
    for edit in edits:
        model = edit.apply(model)
    return model


def _differs(decision: Decision, model: LazyModel, unpruned: list[LazyTensor]) -> bool:
    """A vector that is fused from several has no single index_map, and is left as it is."""
    tensor = model.tensors[decision.index]
    if not tensor.size or (len(tensor.shape) < 2 and len(tensor.checkpoint_names) > 1):
        return False
    return decision.converts or tensor.read is not unpruned[decision.index].read
