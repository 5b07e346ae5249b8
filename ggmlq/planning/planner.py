"""From an open source, a recipe and options to a plan."""

from ..errors import option
from ..model.model import Container, LazyModel
from ..remarks import warn
from ..sources.spec import SourceSpec
from ..transforms.layers import layers_to_keep
from .gguf_plan import plan_gguf
from .importance import ImatrixSpec
from .inputs import Inputs, InputSpec
from .legacy_plan import plan_legacy, refuse_gguf_options
from .options import Options
from .plan import Plan
from .recipes.recipe import Recipe
from .targets import target_text


def inputs_for(spec: SourceSpec, source: LazyModel, recipe: Recipe, options: Options) -> InputSpec:
    if source.container is Container.LEGACY:
        refuse_gguf_options(source, recipe, options)
    kept = None if recipe.keep_layers is None else [int(layer) for layer in recipe.keep_layers]
    layers = layers_to_keep(source, kept, options.prune_layers)
    wanted, unwanted = tuple(options.include_weights), tuple(options.exclude_weights)
    imatrix = None
    if options.imatrix is not None:
        imatrix = ImatrixSpec(options.imatrix, wanted, unwanted)
    elif wanted or unwanted:
        warn(
            f"{option('include_weights')} and {option('exclude_weights')} do nothing without "
            f"{option('imatrix')}."
        )
    return InputSpec(spec, () if layers is None else (layers,), imatrix)


def make_plan(inputs: Inputs, path: str, recipe: Recipe, options: Options) -> Plan:
    planner = plan_legacy if inputs.model.container is Container.LEGACY else plan_gguf
    return planner(inputs, path, target_text(recipe.base), recipe, options)
