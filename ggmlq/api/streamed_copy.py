"""A streamed model as a local file, for llama.cpp, which cannot read from the Hub."""

from ..containers.destinations import check_space
from ..containers.output_file import writing
from ..model.model import LazyModel
from ..planning.options import Options
from ..planning.planner import inputs_for, make_plan
from ..planning.recipes.recipe import Recipe
from ..qtype import QType
from ..remarks import collecting
from ..run.passes import run_plans
from ..sources.spec import SourceSpec
from ..stages import advance
from .runnable import is_runnable_as_stored, usual_type


def write_streamed_copy(spec: SourceSpec, model: LazyModel, path: str, threads: int | None) -> None:
    """With the weights that `calibrate_model` would run."""
    float_type = "F16" if usual_type(model) is QType.F16 else "BF16"
    recipe = Recipe("COPY" if is_runnable_as_stored(spec, model) else float_type)
    options = Options(threads=threads, allow_requantize=True)
    with collecting(), inputs_for(spec, model, recipe, options).open(model) as inputs:
        plan = make_plan(inputs, path, recipe, options)
        check_space(plan.layouts)
        with writing(plan.layouts) as files:
            run_plans([plan], inputs, files, threads, lambda *counts: advance("fetching", *counts))
