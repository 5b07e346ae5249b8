"""From an open source, a recipe and options to a plan."""

from ..model.model import LazyModel
from ..pruning.planning import pruning_edits
from ..remarks import collecting
from ..runtimes.layers import layers_to_keep
from ..runtimes.runtime import runtime_of
from .decide import decide
from .importance import ImatrixSpec
from .options import Options
from .plan import Inputs, InputSpec, Plan, Source
from .recipes import Recipe


def inputs_for(spec: Source, source: LazyModel, recipe: Recipe, options: Options) -> InputSpec:
    layers = layers_to_keep(source, recipe.kept_layers, options.prune_layers)
    imatrix = None if options.imatrix is None else ImatrixSpec(options.imatrix)
    unpruned = InputSpec(spec, () if layers is None else (layers,), imatrix)
    if not recipe.prune:
        return unpruned
    with unpruned.open(source) as inputs:
        return inputs.edited(pruning_edits(recipe.prunings, inputs, options)).spec


def make_plan(inputs: Inputs, path: str, recipe: Recipe, options: Options) -> Plan:
    with collecting():
        plan = decide(inputs, recipe, options, runtime_of(inputs.model)).finish(path)
    plan.remarks.pass_on()
    return plan
