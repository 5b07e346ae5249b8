"""From an open source, a recipe and options to a plan."""

from dataclasses import replace

from ..errors import BadValueError, option
from ..model.model import Container, LazyModel
from ..quantizing.targets import target_text
from ..remarks import collecting
from ..runtimes.layers import layers_to_keep
from ..source import SourceSpec
from .decide import plan_gguf
from .importance import ImatrixSpec
from .legacy_plan import plan_legacy, refuse_gguf_options
from .options import Options
from .plan import Inputs, InputSpec, Plan
from .presets import parse_size
from .recipes import Recipe, prunings_of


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
        flag = option("include_weights" if wanted else "exclude_weights")
        raise BadValueError(
            f"{flag} chooses among an imatrix's entries, so it needs {option('imatrix')}. To "
            f"choose which tensors are quantized, use {option('exclude')}."
        )
    unpruned = InputSpec(spec, () if layers is None else (layers,), imatrix)
    return _with_pruning(unpruned, source, recipe, options) if recipe.prune else unpruned


def _with_pruning(
    spec: InputSpec, source: LazyModel, recipe: Recipe, options: Options
) -> InputSpec:
    """Scoring reads the weights, so a plan for the same shapes first finds what is to refuse."""
    from ..pruning.planning import pruning_edits  # late, since it loads the checkpoint code

    with spec.open(source) as inputs:
        with collecting():  # the real plan makes the same remarks
            edits = pruning_edits(prunings_of(recipe), inputs, options, scored=False)
            is_size = parse_size(target_text(recipe.base)) is not None
            with spec._replace(edits=(*spec.edits, *edits)).open(source) as sketch:
                sketched = replace(recipe, base="F16") if is_size else recipe
                make_plan(sketch, "sketch", sketched, replace(options, strict=False))
        edits = pruning_edits(prunings_of(recipe), inputs, options)
    return spec._replace(edits=(*spec.edits, *edits))


def make_plan(inputs: Inputs, path: str, recipe: Recipe, options: Options) -> Plan:
    planner = plan_legacy if inputs.model.container is Container.LEGACY else plan_gguf
    return planner(inputs, path, target_text(recipe.base), recipe, options)
