"""`quantize_file`: one source, one target and one destination."""

from __future__ import annotations  # so that help() shows the types by their short names

import os
import time
from dataclasses import replace
from glob import escape, glob
from typing import Any

from ..errors import BadValueError, ExistsError, UnwritableError, option, printable
from ..files.destinations import check_destinations, check_folder, try_folder
from ..files.hub import HUB
from ..files.output_file import FileLayout, own_descriptor
from ..files.scratch import remove_leftovers
from ..inputs import StrPath, as_path
from ..job import QUANTIZING, Job
from ..plan.options import QUANTIZING_OPTIONS, Options, takes_options
from ..plan.plan import Plan
from ..plan.presets import find_preset, usual_name
from ..plan.recipes import Recipe, recipe_as_text
from ..plan.rules import plan_as_recipe
from ..remarks import Progress, collecting, note, reporting_progress, warn
from ..run.report import Report, make_report
from ..runtimes.runtime import Safetensors, runtime_of
from ..source import SourceSpec
from . import new_job, source_at, targets
from .projector import (
    USUAL_TYPE,
    ProjectorFile,
    checkpoint_projector,
    projector_path,
    refuse_type_for_no_projector,
)
from .targets import Target


@takes_options(QUANTIZING_OPTIONS)
def quantize_file(
    source: StrPath,
    destination: StrPath | None,
    target: Target,
    *,
    progress: Progress | None = None,
    **keywords: Any,
) -> Report:
    """Quantize a model, streaming it. The destination ends up complete or untouched.

    source       a GGUF, legacy GGML or safetensors file; a checkpoint's folder; "hf://owner/name"
    destination  the file to write; with None, ggml-model-TARGET.gguf beside the source. One
                 that ends in .safetensors gets the result as floats, in a checkpoint's form
    target       a preset or type ("q4_k_m"), a size ("4.5bpw", "3.8GB"), a recipe, or a GGUF
                 file whose types to take

    The keywords are the flags of `ggmlq quantize`, whose --help explains each. Most needed:

    imatrix      a calibration file, for much lower error at few bits
    context      a size in bytes is then the memory that llama.cpp takes for so many tokens
    effort       "fast", "normal" or "best"
    force        replace files that exist; without it they are refused
    dry_run      plan and report, but write no model
    lora         adapters to merge first: a path, (path, scale), or a list of those
    mmproj       the type of mmproj-DESTINATION, a multimodal model's projector, or "none"
    tensor_type  types by pattern, such as {"attn_v": "q6_k"}
    override_kv  metadata to set, such as {"general.name": "Mine"}
    resume       keep finished work if the run is stopped, and go on from it
    progress     called in this thread with the weights done and their total

    Nothing is printed: warnings are in the `Report`. Bad input raises a `GgmlqError`.
    """
    started, typed = time.perf_counter(), targets.target_text(target)
    is_preset = find_preset(typed) is not None or typed.isdigit()
    with collecting() as remarks:
        options = Options.of(keywords)
        spec = source_at(source, options)
        path = None if destination is None else as_path(destination, "destination")
        _check_arguments(spec.path, path, target, options)
        if path is not None and spec.path.startswith(HUB):
            _check_projector_before_download(spec, path, options)
        with (
            new_job(spec, options, headers_only=options.dry_run and is_preset) as job,
            reporting_progress(progress, QUANTIZING, job.model.size),
        ):
            recipe = targets.as_recipe(target, job.model)
            path = _checked_destination(job, path, target)
            projector = _planned_projector(job, path)
            if projector and options.context:
                job.projector_memory = projector.memory()
            if not options.dry_run:
                job.find_unfinished_work(path, recipe)
            report = _write(job, job.plan(recipe, path), recipe, path, projector)
    is_recipe = not (is_preset or targets.is_named_target(typed))
    return replace(
        report,
        target=typed if is_recipe and not runtime_of(job.model).weight_types else report.target,
        seconds=time.perf_counter() - started,
        projector=projector.report() if projector else None,
        warnings=(*remarks.warnings, *report.warnings),
        notices=(*remarks.notices, *report.notices),
    )


def _check_arguments(source: str, path: str | None, target: Target, options: Options) -> None:
    """Refuse what needs no model, since opening one may read weights, or download them."""
    if path is not None:
        targets.check_order(path, target)
        if (options.resume or options.ray) and path.lower().endswith(Safetensors.ending):
            flag = option("resume", True) if options.resume else option("ray")
            raise BadValueError(f"{flag} is for GGUF and legacy files, not for safetensors.")
    _check_names(path, [source, targets.recipe_path(target) or "", *options.input_paths], options)
    if source.startswith(HUB):
        targets.check_spelling(target)


def _check_names(path: str | None, inputs: list[str], options: Options) -> None:
    recipe = options.save_recipe
    names = [] if recipe is None or own_descriptor(recipe) is not None else [recipe]
    if path is not None:
        check_folder(path)
        names += [] if options.dry_run else _files_in_the_way(path, options)
    check_destinations([FileLayout(name) for name in names], inputs, force=options.force)


def _files_in_the_way(path: str, options: Options) -> list[str]:
    """Return the destination, or for shards, whose count only the plan tells, any first one."""
    is_folder = os.path.basename(path) in ("", os.curdir, os.pardir)
    if (options.keep_split or options.split_max_size is not None) and not is_folder:
        return glob(f"{escape(path.removesuffix('.gguf'))}-00001-of-?????.gguf")
    return [path]


def _checked_destination(job: Job, given: str | None, target: Target) -> str:
    """Check the destination, or the default one, now that the source's files are known."""
    options, path = job.options, given or _default_destination(job, target)
    if runtime_of(job.model).weight_types and path.lower().endswith(".gguf"):
        raise BadValueError(
            f"{printable(path)} is named as a GGUF file, but this model's runtime reads only "
            "legacy GGML files; give a name that ends in .bin."
        )
    outputs = [] if options.dry_run else _files_in_the_way(path, options)
    targets.protect_lender(target, job.model, outputs, options.save_recipe)
    if not options.dry_run:
        remove_leftovers(path)  # before the free space is judged
        _check_names(path, job.input_paths, options)
        return path
    try:
        try_folder(path)
    except UnwritableError as error:
        if given:
            raise
        warn(str(error))  # with no name given, the question was about the model alone
        return path
    _check_free(job, _files_in_the_way(path, options))
    return path


def _check_free(job: Job, names: list[str]) -> None:
    """Refuse names that are taken, or in a dry run only say so."""
    try:
        check_destinations(list(map(FileLayout, names)), job.input_paths, force=job.options.force)
    except (BadValueError, ExistsError, UnwritableError) as error:
        if not job.options.dry_run:
            raise
        note(f"A real run would be refused: {error}")


def _check_projector_before_download(spec: SourceSpec, destination: str, options: Options) -> None:
    """Only the source can tell whether a file of the projector's name is in the way."""
    if os.path.lexists(projector_path(destination)) and not (options.force or options.dry_run):
        with collecting(), new_job(spec, replace(options, ray=None), headers_only=True) as job:
            _planned_projector(job, destination)


def _planned_projector(job: Job, destination: str) -> ProjectorFile | None:
    """Plan a multimodal checkpoint's second file. A safetensors file has the encoders in it."""
    is_one_file = runtime_of(job.model, destination).decodes
    model = None if is_one_file else checkpoint_projector(job.model, job.options)
    path = projector_path(destination)
    if model is None:
        refuse_type_for_no_projector(job.model, job.options)
        is_from_checkpoint = job.model.origin is not None and job.options.mmproj is None
        if is_from_checkpoint and not is_one_file and os.path.isfile(path):
            warn(
                f"{printable(path)} is left as it is, and `release` would take it for this model's "
                "projector. Delete it if it is another's."
            )
        return None
    if not job.options.dry_run:
        remove_leftovers(path)
    _check_free(job, [path])
    return ProjectorFile(job, model, job.options.mmproj or USUAL_TYPE, path)


def _default_destination(job: Job, target: Target) -> str:
    """Return llama-quantize's name: beside the source, and named for the target."""
    source, runtime, label = job.source.path, runtime_of(job.model), targets.target_text(target)
    if name := targets.file_label(target):
        label = name
    else:
        label = label.upper() if runtime.weight_types else usual_name(label) or label
    folder = source if os.path.isdir(source) else os.path.dirname(source)
    name = f"ggml-model-{label}{runtime.ending}"
    return name if source.startswith(HUB) else os.path.join(folder, name)


def _write(
    job: Job, plan: Plan, recipe: Recipe, path: str, projector: ProjectorFile | None
) -> Report:
    """Write the model, unless this is a dry run, and the plan as a recipe if that is wanted."""
    options, beside, stream, text = job.options, [], None, b""
    if options.save_recipe is not None:
        saved = plan_as_recipe(plan, recipe, options.include)
        text = recipe_as_text(saved, options.save_recipe).encode()
        stream = own_descriptor(options.save_recipe)  # such as /dev/stdout, which is added to
        if stream is None:
            beside.append(FileLayout(options.save_recipe))
            beside[0].add_bytes(text)
    if plan.format == Safetensors.format:
        from ..exporting import export  # late, since it loads every family

        report = export(job, plan, path, beside)
    elif options.dry_run:
        with job.writing(beside):
            report = make_report(job.model, plan, None)
    elif projector:
        [report] = job.run([plan], [*beside, *projector.plan.layouts], fill_beside=projector.fill)
    else:
        [report] = job.run([plan], beside)
    if stream is not None:
        with open(stream, "wb", closefd=False) as file:
            file.write(text)
    return report
