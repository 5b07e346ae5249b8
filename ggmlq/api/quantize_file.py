"""`quantize_file`: open, plan, check, run, report."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from ..containers.destinations import check_destinations, check_folder, try_folder
from ..containers.layout import FileLayout
from ..containers.output_file import writing
from ..encoding.array_checks import Effort, effort_number
from ..encoding.codec import backend
from ..encoding.threads import check_threads
from ..errors import BadTypeError, BadValueError, UnwritableError, option, quoted
from ..parsing.byte_sizes import parse_byte_size
from ..parsing.layer_lists import parse_layers
from ..parsing.paths import StrPath, as_path
from ..parsing.text_files import read_words
from ..planning import targets
from ..planning.options import Options, as_pairs, as_strings
from ..planning.planner import inputs_for, make_plan
from ..planning.presets.table import find_preset
from ..planning.recipes.recipe import recipe_as_toml, storable_type
from ..planning.recipes.rules import plan_as_recipe
from ..qtype import QType
from ..remarks import collecting, warn
from ..run.local import Progress, run_plans
from ..sources.adapter_list import Adapters
from ..sources.conversion_options import conversion_options
from ..sources.hub_address import HUB
from ..sources.spec import SourceSpec
from ..stages import watching
from .make_report import make_report
from .report import Report

Strings = str | Iterable[str] | None


def quantize_file(
    source: StrPath,
    destination: StrPath | None,
    target: targets.Target,
    *,
    imatrix: StrPath | None = None,
    effort: Effort = "normal",
    threads: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    strict: bool = False,
    allow_requantize: bool = False,
    include: Strings = None,
    exclude: Strings = None,
    pure: bool = False,
    leave_output_tensor: bool = False,
    output_tensor_type: QType | str | None = None,
    token_embedding_type: QType | str | None = None,
    tensor_type: Mapping[str, QType | str] | Strings = None,
    tensor_type_file: StrPath | None = None,
    include_weights: Strings = None,
    exclude_weights: Strings = None,
    estimate_importance: bool = True,
    allow_estimated_importance: bool = False,
    prune_layers: Iterable[int] | str | None = None,
    override_kv: Mapping[str, Any] | Strings = None,
    keep_split: bool = False,
    split_max_size: int | str | None = None,
    save_recipe: StrPath | None = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
) -> Report:
    """Quantize a model, streaming it. The destination ends up complete or untouched.

    `target` is a type or preset, a size such as "4.5bpw" or "3.8GB", or a recipe. With
    `destination=None` the file is `ggml-model-TARGET.gguf`, beside the source. `progress` is called
    in this thread with the weights done and their total. The other keywords are the flags of
    `ggmlq quantize`. Nothing is printed: warnings are in the report.
    """
    started = time.perf_counter()
    target_text = targets.target_text(target)
    effort_number(effort)
    check_threads(threads)
    backend()
    if progress is not None and not callable(progress):
        raise BadTypeError("progress must be a function of the weights done and their total.")
    type_file = _optional_path(tensor_type_file, "tensor_type_file")
    type_items = read_words(type_file) if type_file else None
    options = Options(
        effort=effort,
        threads=threads,
        dry_run=dry_run,
        strict=strict,
        allow_requantize=allow_requantize,
        include=as_strings(include, "include"),
        exclude=as_strings(exclude, "exclude"),
        pure=pure,
        leave_output_tensor=leave_output_tensor,
        output_tensor_type=_optional_type(output_tensor_type),
        token_embedding_type=_optional_type(token_embedding_type),
        tensor_type=as_pairs(tensor_type, option("tensor_type"), "PATTERN=TYPE")
        + as_pairs(
            type_items, option("tensor_type_file", str(type_file)), "items such as attn_v=q6_k"
        ),
        imatrix=_optional_path(imatrix, "imatrix"),
        include_weights=as_strings(include_weights, "include_weights"),
        exclude_weights=as_strings(exclude_weights, "exclude_weights"),
        estimate_importance=estimate_importance,
        allow_estimated_importance=allow_estimated_importance,
        prune_layers=[]
        if prune_layers is None
        else parse_layers(prune_layers, option("prune_layers")),
        override_kv=as_pairs(override_kv, option("override_kv"), "KEY=TYPE:VALUE"),
        keep_split=keep_split,
        split_max_size=_optional_size(split_max_size),
    )
    spec = SourceSpec(
        as_path(source, "source"), conversion_options(lora, arch, pre_tokenizer, mapping)
    )
    path, recipe_out = (
        _optional_path(destination, "destination"),
        _optional_path(save_recipe, "save_recipe"),
    )
    for named in filter(None, (path, recipe_out)):  # opening may read weights, or download them
        check_folder(named)
    if spec.path.startswith(HUB):
        targets.check_spelling(target)
        check_destinations([FileLayout(path)] if path and not dry_run else [], [])

    is_preset = find_preset(target_text) is not None or target_text.isdigit()
    with collecting() as remarks, ExitStack() as stack:
        if type_items == []:
            warn(f"{option('tensor_type_file', str(type_file))} is empty.")
        model = stack.enter_context(closing(spec.open(headers_only=dry_run and is_preset)))
        recipe = targets.as_recipe(target, model)
        if path is None:
            path = targets.default_destination(spec.path, model, target)
            _check_default_folder(path, dry_run)
        elif dry_run:
            try_folder(path)
        inputs = stack.enter_context(inputs_for(spec, model, recipe, options).open(model))
        with watching(lambda *stage: progress and progress(0, inputs.model.size)):
            plan = make_plan(inputs, path, recipe, options)

        layouts = [] if dry_run else list(plan.layouts)
        if recipe_out:
            saved = plan_as_recipe(plan, [*options.include, *recipe.include])
            layouts.insert(0, FileLayout(recipe_out))
            layouts[0].add_bytes(recipe_as_toml(saved).encode())
        read = [*inputs.paths, type_file, targets.recipe_path(target)]
        check_destinations(layouts, filter(None, read))
        with writing(layouts) as files:
            outcomes = None if dry_run else run_plans([plan], inputs, files, threads, progress)[0]
    return make_report(plan, model, target_text, outcomes, remarks, time.perf_counter() - started)


def _check_default_folder(path: str, dry_run: bool) -> None:
    """A dry run that names no destination is a question about the model, wherever that lies."""
    try:
        check_folder(path)
    except UnwritableError as error:
        if not dry_run:
            raise
        warn(str(error))


def _optional_path(value: StrPath | None, what: str) -> str | None:
    return None if value is None else as_path(value, what)


def _optional_type(value: QType | str | None) -> QType | None:
    return None if value is None else storable_type(value)


def _optional_size(value: int | str | None) -> int | None:
    if value is None:
        return None
    size = parse_byte_size(f"{value}B" if str(value).isdecimal() else str(value))
    if not size:
        raise BadValueError(
            f"{option('split_max_size')} takes a size such as 500M or 2G, not {quoted(value)}."
        )
    return size
