"""`verify_model`: whether a file is the model of a checkpoint."""

from __future__ import annotations  # so that help() shows the types by their short names

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import (
    BadValueError,
    GgmlqError,
    RuntimeFailedError,
    UnknownArchitectureError,
    printable,
)
from ..files.hub import HUB
from ..files.scratch import scratch_folder
from ..inputs import StrPath, as_path
from ..job import Job
from ..kernels.cpu import usable_cpus
from ..measuring.child import run_in_child
from ..measuring.runnable import check_tokens
from ..model.metadata import Kind
from ..model.model import Container, LazyModel
from ..plan.options import VERIFYING_OPTIONS, Options, takes_options
from ..quantizing import source_at
from ..remarks import collecting
from ..runtimes.architectures import PROJECTOR
from ..runtimes.weight_scales import with_scales_applied
from ..source import SourceSpec
from . import chats, llama_cpp, text, vocabulary
from .computation import SUBJECT, Run, compare_computation
from .original import Original, lack_of, quiet_transformers
from .pairing import Pairing, pair_by_content, pair_by_name
from .probe import write_scratch_file
from .projector import compare_projector, compare_projector_beside
from .report import Errors, Finding, VerificationReport, reason_of, subjects
from .settings import compare_settings
from .weights import compare_weights

_TOKENS = "tokenizer.ggml.tokens"


@takes_options(VERIFYING_OPTIONS)
def verify_model(
    source: StrPath, file: StrPath, *, tokens: int | None = None, **keywords: Any
) -> VerificationReport:
    """Check that a GGUF file, made by any tool and quantized or not, is a checkpoint's model.

    source  a checkpoint's folder, or "hf://owner/name"
    file    a GGUF file, or its first shard. A projector beside it is checked too
    tokens  the length of the longer text that is run; by default about 1,024

    The other keywords are as for `quantize_file`. The report's `same` is the verdict. Its
    `findings` say what agrees, what differs and why, and what could not be checked. Running the
    model needs the `verify` extra. Nothing is printed, and none of the source's code is run.
    """
    started, options = time.perf_counter(), Options.of(keywords)
    check_tokens(tokens)
    spec, file_spec = source_at(source, options), SourceSpec(as_path(file, "file"))
    with collecting(), ExitStack() as stack:
        opened = stack.enter_context(closing(file_spec.open()))
        if not _is_ggml(opened):
            raise BadValueError(
                f"{printable(opened.path)} is not a GGUF file. Give the checkpoint first, and then "
                "the file that was made from it."
            )
        model = stack.enter_context(closing(_open_source(spec)))
        if _is_ggml(model):
            raise BadValueError(
                f"{printable(spec.path)} is already converted. Give the checkpoint that it was "
                "made from; `ggmlq compare` and `ggmlq evaluate` take two converted files."
            )
        original = stack.enter_context(_original_of(spec, model))
        run = Run(stack.enter_context(scratch_folder()), options.threads or usable_cpus(), tokens)
        if opened.architecture == PROJECTOR:
            findings, errors = compare_projector(original, opened, run), Errors()
        else:
            findings, errors = _verify(original, opened, run)
            findings += compare_projector_beside(original, file_spec, opened, run)
        model.files.check_unchanged()
        opened.files.check_unchanged()
    return VerificationReport(
        source=spec.path,
        file=file_spec.path,
        same=not subjects(findings, "different"),
        complete=not subjects(findings, "unchecked"),
        findings=tuple(findings),
        wiring_error=errors.wiring,
        stored_error=errors.stored,
        seconds=time.perf_counter() - started,
    )


def verify_conversion(job: Job, work: str) -> list[Finding]:
    """Verify ggmlq's conversion of a job's checkpoint, of which only the first layers are written.

    There are no findings for a source that is converted already, or is no text model.
    """
    model, threads = job.model, job.options.threads or usable_cpus()
    if _is_ggml(model) or _TOKENS not in model.metadata:
        return []
    if lack := lack_of("llama_cpp", "transformers", "jinja2"):
        return [Finding(subject, "unchecked", lack) for subject in ("tokens", SUBJECT)]
    assert isinstance(job.source, SourceSpec)
    with collecting(), _original_of(job.source, model) as original, scratch_folder(work) as scratch:
        findings = _compare_text(original, model, scratch)
        if lack := lack_of("torch"):
            return [*findings, Finding(SUBJECT, "unchecked", lack)]
        exact, run = (
            _pair(original, original.base, model).expected,
            Run(scratch, threads, as_stored=False),
        )
        return findings + compare_computation(original, model, exact, run)[0]


def _is_ggml(model: LazyModel) -> bool:
    """Say whether the model was read from a GGUF or legacy file, and not from a checkpoint."""
    return model.format == "gguf" or (model.container is Container.LEGACY and model.origin is None)


def _open_source(spec: SourceSpec) -> LazyModel:
    try:
        return spec.open()
    except GgmlqError:
        if not spec.path.startswith(HUB):
            raise
        return spec.open(headers_only=True)  # what ggmlq cannot convert is not downloaded


@contextmanager
def _original_of(spec: SourceSpec, model: LazyModel) -> Iterator[Original]:
    adapters = [path for path, _ in spec.conversion.lora or ()]
    if not adapters:
        yield Original.of(model, model, [])
        return
    with closing(replace(spec, conversion=spec.conversion._replace(lora=False)).open()) as base:
        yield Original.of(model, base, adapters)


def _pair(original: Original, converted: LazyModel, file: LazyModel) -> Pairing:
    if original.is_converted:
        return pair_by_name(converted, file, original.stored())
    return pair_by_content(original.stored(), file)


def _verify(original: Original, file: LazyModel, run: Run) -> tuple[list[Finding], Errors]:
    converted, errors = original.model, Errors()
    file = with_scales_applied(file, file.tensors)  # as NVFP4 has them
    pairing = _pair(original, converted, file)
    findings, right = compare_weights(pairing, file, run.threads)
    if refusal := converted.refusal or converted.gguf_refusal:
        detail = f"ggmlq would not convert the source. {refusal}"
        if not original.is_converted:
            detail = (
                f"ggmlq cannot convert this {printable(original.config.get('model_type', 'model'))}"
                ", so it paired the tensors by their values, and compared no settings."
            )
        findings.append(Finding("conversion", "unchecked", detail))
    if _TOKENS not in file.metadata and _TOKENS not in converted.metadata:
        detail = "It is not a text model of llama.cpp's, so only its weights were compared."
        return [*findings, Finding(SUBJECT, "unchecked", detail)], errors

    findings += _compare_tokenizers(original, file, run.scratch)
    if not (computed := _why_it_cannot_run(file)):
        if original.base is not converted:
            pairing = _pair(original, original.base, file)
        exact = {name: tensor for name, tensor in pairing.expected.items() if name in right}
        computed, errors = compare_computation(original, file, exact, run)
    if original.is_converted:
        findings += compare_settings(converted, file, was_run=computed[0].outcome == "same")
    return findings + computed, errors


def _why_it_cannot_run(file: LazyModel) -> list[Finding]:
    try:
        if not lack_of("llama_cpp"):
            task = partial(llama_cpp.check_loading, file.files.paths[0], file.path)
            run_in_child(task, file.path)
    except UnknownArchitectureError as error:
        return [Finding(SUBJECT, "unchecked", str(error))]
    except RuntimeFailedError as error:
        return [Finding(SUBJECT, "different", str(error))]
    lack = lack_of("llama_cpp", "torch", "transformers")
    return [Finding(SUBJECT, "unchecked", lack)] if lack else []


def _compare_tokenizers(original: Original, file: LazyModel, scratch: str) -> list[Finding]:
    """Compare the text, and for what cannot be run, the keys with those that ggmlq would write."""
    if _TOKENS not in file.metadata or file.metadata[_TOKENS].kind is not Kind.ARRAY:
        return [Finding("vocabulary", "different", "The file has none.")]
    findings, converted = _compare_text(original, file, scratch), original.model
    if _TOKENS not in converted.metadata:
        return findings
    if "tokens" in subjects(findings, "unchecked"):
        findings += vocabulary.compare_tokenizer_keys(converted, file)
    if _generates(file) and all(finding.subject != chats.SUBJECT for finding in findings):
        findings += chats.compare_template_texts(converted, file)
    return vocabulary.compare_vocabulary(converted, file) + findings


def _generates(file: LazyModel) -> bool:
    return bool(file.count_setting("attention.causal", 1)) and not file.count_setting(
        "pooling_type"
    )


def _compare_text(original: Original, file: LazyModel, scratch: str) -> list[Finding]:
    """Compare token ids, special tokens and chats with those of the source's own tokenizer."""
    if lack := lack_of("transformers", "jinja2"):
        return [Finding("tokens", "unchecked", lack)]
    with quiet_transformers() as transformers:
        try:
            tokenizer = text.load_tokenizer(transformers, original, scratch)
        except Exception as error:  # transformers may raise anything
            detail = f"transformers cannot load the source's tokenizer: {reason_of(error)}."
            return [Finding("tokens", "unchecked", detail)]
        rendered = chats.compare_chats(tokenizer, file) if _generates(file) else []
        if lack := lack_of("llama_cpp"):
            return [Finding("tokens", "unchecked", lack), *rendered]
        path = os.path.join(scratch, "vocabulary.gguf")
        write_scratch_file(replace(file, tensors=[]), path)
        try:
            read = text.compare_tokens(tokenizer, original, file, path, generates=_generates(file))
        except UnknownArchitectureError as error:
            read = [Finding("tokens", "unchecked", str(error))]
        except RuntimeFailedError as error:
            read = [Finding("tokens", "different", str(error))]
        return read + rendered
