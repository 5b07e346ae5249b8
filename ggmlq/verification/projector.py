"""Whether an mmproj file is the projector of a checkpoint: its weights, keys and embeddings."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ..checkpoints.projectors.mistral3 import BREAK
from ..checkpoints.projectors.opening import encoder_tensors, projector_of
from ..errors import BadValueError, GgmlqError, MissingExtraError, RuntimeFailedError, printable
from ..kernels.array_checks import Floats
from ..measuring.child import run_in_child
from ..model import views
from ..model.model import LazyModel
from ..model.naming import last_name
from ..quantizing.projector_beside import projector_beside
from ..remarks import advance
from ..settings import shown
from ..source import SourceSpec
from . import mtmd
from .computation import Run
from .encoder_oracle import EncoderOracle
from .original import Original, lack_of, quiet_transformers
from .pairing import pair_by_name
from .probe import write_scratch_file
from .report import Finding, reason_of
from .weights import compare_weights

SUBJECT = "projector"
_STAGE = "running the projector"
_EMBEDDINGS = {"vision": "image embeddings", "audio": "audio embeddings"}
_CEILING = 1e-2  # ggml's GELU and convolutions round to float16, which gives about 1e-3.
# Converters differ in these. The embeddings show whether the last two matter.
_IDLE = ("feed_forward_length", "num_mel_bins", "is_deepstack_layers", "epsilon", "use_gelu")


def compare_projector_beside(
    original: Original, spec: SourceSpec, file: LazyModel, run: Run
) -> list[Finding]:
    """Verify the projector that lies beside a multimodal source's text model."""
    if not any(encoder_tensors(original.model).values()):
        return []
    if not (beside := projector_beside(spec, file)):
        detail = (
            "None was found beside the file, which alone is blind. Give one as FILE to check it."
        )
        return [Finding(SUBJECT, "unchecked", detail)]
    with closing(beside.open()) as projector:
        findings = compare_projector(original, projector, run)
    name = printable(last_name(beside.path))
    return [
        replace(x, detail=f"{name}: {x.detail}") if x.subject == SUBJECT else x for x in findings
    ]


def compare_projector(original: Original, file: LazyModel, run: Run) -> list[Finding]:
    try:
        converted, base = projector_of(original.model), projector_of(original.base)
    except BadValueError as error:
        return [Finding(SUBJECT, "unchecked", f"ggmlq would refuse it. {error}")]
    if converted is None or base is None:
        detail = f"ggmlq makes no projector of this source to compare {printable(file.path)} with."
        return [Finding(SUBJECT, "unchecked" if _has_towers(original) else "different", detail)]
    weights, _ = compare_weights(pair_by_name(converted, file, {}), file, run.threads)
    findings = [replace(finding, subject=SUBJECT) for finding in weights]
    findings += _compare_keys(converted, file)
    if any(finding.outcome == "different" for finding in findings):
        return findings
    if lack := lack_of("llama_cpp", "torch", "transformers", "PIL"):
        return [*findings, Finding(SUBJECT, "unchecked", lack)]
    try:
        return [*findings, *_compare_embeddings(original, file, base, run)]
    except RuntimeFailedError as error:
        failure = Finding(SUBJECT, "different", str(error))
    except MissingExtraError as error:
        failure = Finding(SUBJECT, "unchecked", str(error))
    except (GgmlqError, OSError, MemoryError):
        raise
    except Exception as error:  # transformers may raise anything
        detail = f"transformers cannot run the source's encoders: {reason_of(error)}."
        failure = Finding(SUBJECT, "unchecked", detail)
    return [*findings, failure]


def _has_towers(original: Original) -> bool:
    return any(original.config.get(f"{sense}_config") is not None for sense in _EMBEDDINGS)


def _compare_keys(converted: LazyModel, file: LazyModel) -> Iterator[Finding]:
    for key in converted.metadata:
        if key.startswith("clip.") and not key.endswith(_IDLE):
            ours, theirs = converted.setting(key), file.setting(key)
            if theirs is not None and not _agree(ours, theirs):
                detail = f"{key} is {shown(theirs)}, but the source has {shown(ours)}."
                yield Finding(SUBJECT, "different", detail)


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and np.shape(ours) == np.shape(theirs):
        return bool(np.allclose(ours, theirs, rtol=1e-4))
    return bool(ours == theirs)


def _compare_embeddings(
    original: Original, file: LazyModel, base: LazyModel, run: Run
) -> Iterator[Finding]:
    """Run the file with the source's own weights, so that only wrong wiring shows, and as it is."""
    encoders = [encoder for encoder, stored in encoder_tensors(original.base).items() if stored]
    scratch, threads = run.scratch, run.threads
    advance(_STAGE, 0, 2)
    with quiet_transformers() as transformers:
        oracle = EncoderOracle(transformers, import_module("torch"), original, scratch)
        media = list(map(oracle.medium_for, encoders))
        expected = [oracle.embed(*pair, threads) for pair in zip(encoders, media, strict=True)]
        del oracle
    vocabulary, exact = (os.path.join(scratch, f"mtmd-{x}.gguf") for x in ("vocabulary", "exact"))
    write_scratch_file(replace(original.base, tensors=[]), vocabulary)
    restored = replace(file, tensors=list(map(views.as_float32, base.tensors)))
    write_scratch_file(restored, exact)
    advance(_STAGE, 1, 2)
    paths, width = [exact, file.files.paths[0]], expected[0].shape[1]
    task = partial(mtmd.embed, paths, file.path, vocabulary, media, width, threads)
    results = run_in_child(task, file.path)
    advance(_STAGE, 2, 2)
    for encoder, actual, as_stored, right in zip(encoders, *results, expected, strict=True):
        yield _judge(_EMBEDDINGS[encoder.sense], _without_breaks(actual, base), as_stored, right)


def _without_breaks(rows: Floats, projector: LazyModel) -> Floats:
    """Leave out the token that ends each row of patches, which transformers puts in the text."""
    for tensor in projector.tensors:
        if tensor.name == BREAK:
            rows = rows[(rows != tensor.read_floats()).any(axis=1)]
    return rows


def _judge(subject: str, actual: Floats, as_stored: Floats, expected: Floats) -> Finding:
    if actual.shape != expected.shape:
        detail = f"llama.cpp makes {len(actual)} tokens where transformers makes {len(expected)}."
        return Finding(subject, "different", detail)
    if not np.isfinite(as_stored).all():
        detail = "In its own types the projector gives NaN: it is damaged, or needs BF16."
        return Finding(subject, "different", detail)
    error = float(np.sqrt(np.square(actual - expected).mean()) / expected.std())
    if not error <= _CEILING:
        detail = f"They differ from transformers' by {error:.1%}, which rounding does not explain."
        return Finding(subject, "different", detail)
    return Finding(
        subject, "same", f"{len(actual)} tokens are within {error:.2%} of transformers'."
    )
