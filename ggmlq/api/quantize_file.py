"""`quantize_file`: open, plan, check, run, report."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import repeat
from typing import Any

from ..containers.layout import FileLayout
from ..containers.output_file import check_destinations, writing
from ..encoding.array_checks import Effort, effort_number
from ..encoding.codec import backend
from ..encoding.threads import check_threads
from ..errors import BadTypeError, BadValueError, quoted
from ..parsing.byte_sizes import parse_byte_size
from ..parsing.layer_lists import parse_layers
from ..parsing.paths import StrPath, as_path
from ..parsing.text_files import read_words
from ..planning import targets
from ..planning.options import Options, as_pairs, as_strings
from ..planning.plan import Decision, Plan, listed
from ..planning.presets.table import find_preset
from ..planning.recipes.recipe import recipe_as_toml, storable_type
from ..planning.recipes.rules import plan_as_recipe
from ..qtype import QType, nbytes
from ..run.local import Outcome, Progress, run_plan
from ..sources.spec import Adapters, open_source
from .report import Report, TensorReport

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
    effort_level, target_text = effort_number(effort), targets.target_text(target)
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
        tensor_type=as_pairs(tensor_type, "--tensor-type", "PATTERN=TYPE")
        + as_pairs(type_items, f"--tensor-type-file {type_file}", "items such as attn_v=q6_k"),
        imatrix=_optional_path(imatrix, "imatrix"),
        include_weights=as_strings(include_weights, "include_weights"),
        exclude_weights=as_strings(exclude_weights, "exclude_weights"),
        estimate_importance=estimate_importance,
        allow_estimated_importance=allow_estimated_importance,
        prune_layers=[] if prune_layers is None else parse_layers(prune_layers, "--prune-layers"),
        override_kv=as_pairs(override_kv, "--override-kv", "KEY=TYPE:VALUE"),
        keep_split=keep_split,
        split_max_size=_optional_size(split_max_size),
    )
    source, path = as_path(source, "source"), _optional_path(destination, "destination")
    recipe_out, notices = _optional_path(save_recipe, "save_recipe"), list[str]()

    if source.startswith("hf://"):  # find the usual slips before a long download
        targets.check_spelling(target)
        check_destinations([FileLayout(path)] if path and not dry_run else [], [])
    opened = open_source(source, lora=lora, arch=arch, pre_tokenizer=pre_tokenizer, mapping=mapping)
    with closing(opened) as model:
        source_nbytes = sum(file.size for file in model.files)
        path = path or targets.default_destination(source, model, target)
        plan = targets.make_plan(model, path, targets.as_recipe(target, model, notices), options)
        if type_items == []:
            plan.warnings.append(f"--tensor-type-file {type_file} is empty.")
        layouts = [] if dry_run else list(plan.layouts)
        if recipe_out:
            layouts.insert(0, FileLayout(recipe_out))
            layouts[0].add_bytes(recipe_as_toml(plan_as_recipe(plan)).encode())
        inputs = [*(file.path for file in model.files), type_file, targets.recipe_path(target)]
        check_destinations(layouts, filter(None, inputs))
        with writing(layouts) as files:
            outcomes = None if dry_run else run_plan(plan, files, effort_level, threads, progress)

    tensors = _tensor_reports(plan.decisions, outcomes)
    weights, overall = sum(d.tensor.size for d in plan.decisions), _overall(plan, outcomes)
    return Report(
        source=source,
        destinations=tuple(layout.path for layout in plan.layouts),
        format=model.format if model.sections else "gguf",
        target=plan.base if model.sections or find_preset(target_text) else target_text,
        effort=effort,
        dry_run=dry_run,
        source_nbytes=source_nbytes,
        nbytes=sum(layout.size for layout in plan.layouts),
        bits_per_weight=8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1),
        relative_rmse=None if dry_run else overall.difference.relative_rmse,
        histogram=tuple(overall.histogram) if overall.histogram else None,
        seconds=time.perf_counter() - started,
        warnings=(*plan.warnings, *_value_warnings(plan, outcomes)),
        notices=tuple(notices),
        tensors=tensors,
    )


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
            f"--split-max-size takes a size such as 500M or 2G, not {quoted(value)}."
        )
    return size


def _tensor_reports(
    decisions: list[Decision], outcomes: list[Outcome] | None
) -> tuple[TensorReport, ...]:
    return tuple(
        TensorReport(
            name=decision.tensor.name,
            section=decision.tensor.section,
            shape=decision.tensor.shape,
            source_qtype=decision.tensor.qtype,
            qtype=decision.qtype,
            source_nbytes=decision.tensor.nbytes,
            nbytes=nbytes(decision.qtype, decision.tensor.size),
            reason=decision.reason,
            fallback_from=decision.fallback_from,
            importance=decision.importance.origin if decision.importance else None,
            relative_rmse=outcome.difference.relative_rmse if outcome else None,
            max_error=outcome.difference.max_error if outcome else None,
            histogram=tuple(outcome.histogram) if outcome and outcome.histogram else None,
        )
        for decision, outcome in zip(decisions, outcomes or repeat(None), strict=False)
    )


def _overall(plan: Plan, outcomes: list[Outcome] | None) -> Outcome:
    """The error is that of the converted tensors alone, which copied norms would dwarf."""
    overall = Outcome()
    for decision, outcome in zip(plan.decisions, outcomes or (), strict=False):
        overall.add(outcome if decision.converts else Outcome(histogram=outcome.histogram))
    return overall


def _value_warnings(plan: Plan, outcomes: list[Outcome] | None) -> list[str]:
    pairs = zip(plan.decisions, outcomes or (), strict=False)
    damaged = [decision.tensor for decision, outcome in pairs if outcome.difference.not_finite]
    if not damaged:
        return []
    return [f"NaN or infinity was carried over from the source, in {listed(damaged, 10)}."]
