"""`quantize_file`: open, plan, check, run, report."""

from __future__ import annotations  # so that help() shows the types by their short names

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..checkpoints.options import Adapters, conversion_options
from ..errors import BadTypeError, BadValueError, option, quoted
from ..files.hub import HUB
from ..inputs import StrPath, as_path, parse_byte_size, parse_layers, read_words
from ..kernels.array_checks import Effort, effort_number
from ..kernels.cpu import backend
from ..kernels.threads import check_threads
from ..plan.metadata_edits import Metadata, read_metadata_edits
from ..plan.options import Options, as_pairs, as_strings
from ..plan.planner import inputs_for, make_plan
from ..plan.presets import find_preset
from ..plan.recipes import recipe_as_toml, storable_type
from ..plan.rules import plan_as_recipe
from ..qtype import QType
from ..remarks import collecting, warn, watching
from ..run.passes import Progress
from ..run.report import Report, make_report
from ..run.runner import Placement, Runner
from ..source import SourceSpec
from . import targets
from .outputs import Outputs, may_replace
from .targets import Target

Strings = str | Iterable[str] | None


def quantize_file(
    source: StrPath,
    destination: StrPath | None,
    target: Target,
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
    feedback: bool = True,
    prune_layers: Iterable[int] | str | None = None,
    override_kv: Mapping[str, Any] | Strings = None,
    keep_split: bool = False,
    split_max_size: int | str | None = None,
    save_recipe: StrPath | None = None,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
    force: bool = False,
    no_clobber: bool | None = None,
    metadata: Metadata = None,
    resume: bool = False,
    stream: bool = False,
    ray: str | None = None,
    placement: Placement | None = None,
) -> Report:
    """Quantize a model, streaming it. The destination ends up complete or untouched.

    source       a GGUF, legacy GGML or safetensors file; a checkpoint's folder; "hf://owner/name"
    destination  the file to write; with None, ggml-model-TARGET.gguf beside the source. One
                 that ends in .safetensors gets the result as floats, in a checkpoint's form
    target       a preset or type ("q4_k_m"), a size ("4.5bpw", "3.8GB"), or a recipe

    The keywords are the flags of `ggmlq quantize`, whose --help explains each. Most needed:

    imatrix      a calibration file, for much lower error at few bits
    effort       "fast", "normal" or "best"
    force        replace files that exist; without it they are refused
    dry_run      plan and report, but write no model
    lora         adapters to merge first: a path, (path, scale), or a list of those
    tensor_type  types by pattern, such as {"attn_v": "q6_k"}
    override_kv  metadata to set, such as {"general.name": "Mine"}
    resume       keep finished work if the run is stopped, and go on from it
    progress     called in this thread with the weights done and their total

    Nothing is printed: warnings are in the `Report`. Bad input raises a `GgmlqError`.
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
        feedback=feedback,
        prune_layers=[]
        if prune_layers is None
        else parse_layers(prune_layers, option("prune_layers")),
        override_kv=_overrides(override_kv),
        metadata=read_metadata_edits(metadata),
        keep_split=keep_split,
        split_max_size=_optional_size(split_max_size),
    )
    conversion = conversion_options(lora, arch, pre_tokenizer, mapping)
    spec = SourceSpec(as_path(source, "source"), conversion, stream)
    outputs = Outputs(
        model=_optional_path(destination, "destination"),
        recipe=_optional_path(save_recipe, "save_recipe"),
        dry_run=dry_run,
        force=may_replace(force, no_clobber),
        splits=keep_split or split_max_size is not None,
    )
    is_preset = find_preset(target_text) is not None or target_text.isdigit()

    with collecting() as remarks, ExitStack() as stack:
        # These come first, since opening may read weights, or download them.
        if outputs.model is not None:
            targets.check_order(outputs.model, target)
        settings = [type_file, options.metadata.path, targets.recipe_path(target)]
        outputs.check_early(outputs.model, filter(None, [spec.path, options.imatrix, *settings]))
        if spec.path.startswith(HUB):
            targets.check_spelling(target)
        if type_items == []:
            warn(f"{option('tensor_type_file', str(type_file))} is empty.")

        if (resume or ray is not None) and str(outputs.model).lower().endswith(".safetensors"):
            flag = option("resume", True) if resume else option("ray")
            raise BadValueError(f"{flag} is for GGUF and legacy files, not for safetensors.")
        runner = Runner(
            stack, resume=resume, ray=ray, placement=placement, dry_run=dry_run, force=outputs.force
        )

        model = stack.enter_context(closing(spec.open(headers_only=dry_run and is_preset)))
        recipe = targets.as_recipe(target, model)
        path = outputs.model_path(targets.default_destination(spec.path, model, target), model)
        if is_safetensors := path.lower().endswith(".safetensors"):
            from ..exporting.export import (  # late, since it loads the checkpoint code
                Export,
                export_options,
            )

            options = export_options(options, recipe)
        runner.prepare(path, spec, model, options, recipe)
        inputs = stack.enter_context(inputs_for(spec, model, recipe, options).open(model))
        with watching(lambda *stage: progress and progress(0, inputs.model.size)):
            plan = make_plan(inputs, path, recipe, options)

        def saved_recipe() -> str:
            saved = plan_as_recipe(plan, [*options.include, *recipe.include])
            return recipe_as_toml(replace(saved, prune=recipe.prune))

        read = filter(None, [*inputs.paths, *settings])
        if is_safetensors:
            export = Export(plan, inputs, path, dry_run=dry_run)
            with outputs.writing(export.plan.layouts, saved_recipe, read) as files:
                outcomes = None if dry_run else export.run(files, threads, progress)
            plan = export.plan
        else:
            opener = partial(runner.writing, plans=[plan], inputs=inputs)
            with outputs.writing(plan.layouts, saved_recipe, read, opener) as files:
                outcomes = (
                    None if dry_run else runner.run([plan], inputs, files, threads, progress)[0]
                )
    report = make_report(plan, model, target_text, outcomes, remarks, time.perf_counter() - started)
    return replace(report, format="safetensors") if is_safetensors else report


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


def _overrides(value: Mapping[str, Any] | Strings) -> list[tuple[str, Any]]:
    """In a mapping, a string needs no type before it, and NumPy's numbers count as Python's."""
    pairs = as_pairs(value, option("override_kv"), "KEY=TYPE:VALUE")
    if not isinstance(value, Mapping):
        return pairs
    plain = []
    for key, item in pairs:
        if isinstance(item, str) and not item.startswith(("int:", "float:", "bool:", "str:")):
            item = f"str:{item}"
        elif isinstance(item, (np.number, np.bool_, np.ndarray)):
            item = item.tolist()
        plain.append((key, item))
    return plain
