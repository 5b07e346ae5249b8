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
from ..kernels.cpu import usable_cpus
from ..measuring.child import run_in_child
from ..model.model import Container, LazyModel
from ..model.tensor import Tensors
from ..plan.options import RUNNING_OPTIONS, Options, takes_options
from ..quantizing import source_at
from ..remarks import collecting
from ..runtimes.weight_scales import with_scales_applied
from ..source import SourceSpec
from . import chats, llama_cpp, text
from .computation import Computation, compare_computation
from .original import Original, lack_of, quiet_transformers
from .pairing import Pairing, pair_by_content, pair_by_name
from .probe import write_scratch_file
from .report import Errors, Finding, VerificationReport, reason_of, subjects
from .settings import compare_settings
from .weights import compare_weights

_TOKENS = "tokenizer.ggml.tokens"


@takes_options(RUNNING_OPTIONS)
def verify_model(source: StrPath, file: StrPath, **keywords: Any) -> VerificationReport:
    """Check that a GGUF file, made by any tool and quantized or not, is a checkpoint's model.

    source  a checkpoint's folder, or "hf://owner/name"
    file    a GGUF file, or its first shard

    The keywords are as for `quantize_file`. The report's `same` is the verdict, and its `findings`
    say what agrees, what differs and why, and what could not be checked. Running the model and its
    tokenizer needs the `verify` extra. Nothing is printed, and none of the source's code is run.
    """
    started, options = time.perf_counter(), Options.of(keywords)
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
                f"{printable(spec.path)} is already converted. Give the checkpoint that it was made "
                "from; `ggmlq compare` and `ggmlq evaluate` take two converted files."
            )
        original = stack.enter_context(_original_of(spec, model))
        scratch = stack.enter_context(scratch_folder())
        findings, errors = _verify(original, opened, scratch, options.threads)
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


def _verify(
    original: Original, file: LazyModel, scratch: str, threads: int | None
) -> tuple[list[Finding], Errors]:
    def paired(converted: LazyModel) -> Pairing:
        if original.is_converted:
            return pair_by_name(converted, file, original.stored())
        return pair_by_content(original.stored(), file)

    file = with_scales_applied(file, file.tensors)  # as NVFP4 has them
    findings, right = compare_weights(paired(original.model), file, threads)
    if refusal := original.model.refusal or original.model.gguf_refusal:
        findings.append(Finding("conversion", "unchecked", f"ggmlq would refuse it. {refusal}"))
    if _TOKENS not in file.metadata and _TOKENS not in original.model.metadata:
        detail = "It is not a text model of llama.cpp's, so only its weights were compared."
        return [*findings, Finding("computation", "unchecked", detail)], Errors()
    exact = {name: t for name, t in paired(original.base).expected.items() if name in right}
    ran = _run(original, file, file.files.paths[0], exact, scratch, threads)
    if original.is_converted:
        outcomes = {f.outcome for f in ran.findings if f.subject == "computation"}
        findings += compare_settings(original.model, file, was_run="same" in outcomes)
    return [*findings, *ran.findings], ran.errors


def verify_conversion(
    spec: SourceSpec, model: LazyModel, scratch: str, threads: int | None
) -> list[Finding]:
    """Verify ggmlq's own conversion of an open checkpoint, without writing all of it."""
    with collecting(), _original_of(spec, model) as original:
        if _is_ggml(model) or _TOKENS not in model.metadata:
            return []
        exact = {tensor.name: tensor for tensor in original.base.tensors}
        return _run(original, model, None, exact, scratch, threads).findings


def _run(
    original: Original,
    file: LazyModel,
    path: str | None,
    exact: Tensors,
    scratch: str,
    threads: int | None,
) -> Computation:
    """Compare the text and the computation. Without a `path`, the file has not been written."""
    problem = _loading_problem(file, path)
    findings = _compare_text(original, file, scratch, can_tokenize=not lack_of("llama_cpp"))
    if problem:
        return Computation([*findings, problem])
    computation = compare_computation(original, file, exact, scratch, threads or usable_cpus())
    return Computation([*findings, *computation.findings], computation.errors)


def _loading_problem(file: LazyModel, path: str | None) -> Finding | None:
    try:
        if path and not lack_of("llama_cpp"):
            run_in_child(partial(llama_cpp.check_loading, path, file.path), file.path)
    except UnknownArchitectureError as error:
        return Finding("computation", "unchecked", str(error))
    except RuntimeFailedError as error:
        return Finding("computation", "different", str(error))
    lack = lack_of("llama_cpp", "torch", "transformers")
    return Finding("computation", "unchecked", lack) if lack else None


def _compare_text(
    original: Original, file: LazyModel, scratch: str, *, can_tokenize: bool
) -> list[Finding]:
    if _TOKENS not in file.metadata:
        return [Finding("vocabulary", "different", "The file has none.")]
    converted, is_known = original.model, _TOKENS in original.model.metadata
    findings = text.compare_vocabulary(converted, file) if is_known else []
    generates = not file.count_setting("pooling_type") and file.count_setting("attention.causal", 1)

    def by_keys(reason: str) -> list[Finding]:
        return [
            *text.compare_tokenizer_keys(converted, file),
            Finding("tokens", "unchecked", reason),
        ]

    if lack := lack_of("transformers", "jinja2"):
        return [*findings, *by_keys(lack), *chats.compare_template_texts(converted, file)]
    with quiet_transformers() as transformers:
        try:
            tokenizer = text.load_tokenizer(transformers, original, scratch)
        except Exception as error:  # transformers may raise anything
            findings += by_keys(f"transformers cannot load the tokenizer: {reason_of(error)}.")
            return [*findings, *chats.compare_template_texts(converted, file)]
        if not can_tokenize:
            findings += by_keys(str(lack_of("llama_cpp")))
        else:
            path = os.path.join(scratch, "vocabulary.gguf")
            write_scratch_file(replace(file, tensors=[]), path)
            try:
                findings += text.compare_tokens(
                    tokenizer, original, file, path, generates=bool(generates)
                )
            except UnknownArchitectureError as error:
                findings += by_keys(str(error))
            except RuntimeFailedError as error:
                findings.append(Finding("tokens", "different", str(error)))
        return findings + (chats.compare_chats(tokenizer, file) if generates else [])
