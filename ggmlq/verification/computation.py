"""Running a file's first layers in llama.cpp, against the checkpoint's in transformers.

Each tensor that holds the source's weights is given to llama.cpp in full precision, with the file's
own names, layout and settings. What still differs is wiring, and not quantization.
"""

import math
import os
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import GgmlqError, RuntimeFailedError, UnknownArchitectureError
from ..files.scratch import scratch_folder
from ..inputs import size_text
from ..kernels.array_checks import Floats
from ..measuring.child import run_in_child
from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Tensors
from ..qtype import INTEGERS, QType
from ..remarks import advance
from . import llama_cpp
from .llama_cpp import Input, Output
from .oracle import Oracle
from .original import Original, quiet_transformers
from .pairing import main_layers
from .probe import Cut, choose_cut, probe_of, vocabulary_size, write_scratch_file
from .report import Errors, Finding, Outcome, reason_of
from .tolerances import usual_error

SUBJECT = "computation"
_STAGE = "running the first layers"
_SHORT, _LONG, _PAST_WINDOW = 48, 1024, 128  # tokens
_MOST_BYTES = 64 << 30
_CEILING = 2e-3  # Right wiring gives about 1e-6, and up to 1e-3 with GELU.
_GROWTH = 1.3  # of the error with the length, which points to the positions
_AMPLIFICATION = 5  # of the error of quantized weights that had to be run as they are
_TELLS_NOTHING = 0.7  # Unrelated outputs have an error of 1.4.
_NOUNS = {"logits": "logits", "states": "hidden states", "embedding": "embeddings"}


class Run(NamedTuple):
    """How to run the two sides."""

    scratch: str
    threads: int
    tokens: int | None = None  # in the long text
    as_stored: bool = True  # Whether to run the file in its own types too.


class _Outputs(NamedTuple):
    """One text, and what each side gives for it."""

    given: Input
    actual: Floats
    expected: Floats


def compare_computation(
    original: Original, file: LazyModel, exact: Tensors, run: Run
) -> tuple[list[Finding], Errors]:
    """`exact` has the source's weights for those of the file's tensors that hold them."""
    outcome: Outcome = "unchecked"
    with quiet_transformers() as transformers:
        try:
            with closing(Oracle(transformers, original, file, run.scratch, run.threads)) as oracle:
                return _compare(oracle, original, file, exact, run)
        except UnknownArchitectureError as error:
            detail = str(error)
        except RuntimeFailedError as error:
            # A family that ggmlq does not know may be one whose first layers cannot run alone.
            outcome, detail = "different" if original.is_converted else "unchecked", str(error)
        except (GgmlqError, OSError, MemoryError):
            raise
        except Exception as error:  # transformers may raise anything
            detail = f"transformers cannot run the source: {reason_of(error)}."
    return [Finding(SUBJECT, outcome, detail)], Errors()


def _compare(
    oracle: Oracle, original: Original, file: LazyModel, exact: Tensors, run: Run
) -> tuple[list[Finding], Errors]:
    kinds, count = oracle.layer_kinds, main_layers(file)
    if len(kinds) != count:
        return [_fault(f"The file has {count} layers, and the source {len(kinds)}.")], Errors()
    cut = choose_cut(file, kinds, all_tokens=oracle.output == "scores")
    if cut.tokens:
        cut = cut._replace(tokens=min(cut.tokens, oracle.config.vocab_size))
    inputs, what = _inputs(oracle, file, cut, run.tokens), _description(oracle.output, file, cut)

    needed = 4 * probe_of(file, cut).size
    if needed > min(_MOST_BYTES, shutil.disk_usage(run.scratch).free // 2):
        detail = f"Its first layers take {size_text(needed)} as float32, too much to write and run."
        return [Finding(SUBJECT, "unchecked", detail)], Errors()

    advance(_STAGE, 0, 2)
    restored = replace(file, tensors=[_restored(t, exact.get(t.name)) for t in file.tensors])
    probes = [(restored, inputs), (file, inputs[:1])] if run.as_stored else [(restored, inputs)]
    actual = _in_llama_cpp(probes, cut, oracle.output, run)
    advance(_STAGE, 1, 2)
    oracle.load(cut)
    short, long = (_Outputs(x, y, oracle.run(x)) for x, y in zip(inputs, actual, strict=False))
    advance(_STAGE, 2, 2)
    if not (np.isfinite(short.expected).all() and np.isfinite(long.expected).all()):
        raise ValueError("it gives NaN")
    if short.actual.shape != short.expected.shape:
        shapes = f"have shape {short.actual.shape}, not {short.expected.shape}"
        return [_fault(f"{what} {shapes}. The file's pooling or head is wrong.")], Errors()

    wiring = max(_error(text, oracle.output) for text in (short, long))
    stored = _error(short._replace(actual=actual[2]), oracle.output) if run.as_stored else None
    if stored == math.inf:
        detail = "The file gives NaN. It is damaged, or needs BF16 rather than F16."
        return [_fault(detail)], Errors(wiring, stored)
    # Only tensors that could not be restored bring an error of their own.
    were_run = (t for t in file.tensors if (t.tags.layer or 0) < cut.layers)
    noise = max((usual_error(t.qtype) for t in were_run if t.name not in exact), default=0.0)
    findings = _judge(oracle, [short, long], what, noise)
    if findings[0].outcome == "same":
        findings[0] = replace(findings[0], detail=findings[0].detail + _limits(original, noise))
    return findings, Errors(wiring, stored)


def _fault(detail: str) -> Finding:
    return Finding(SUBJECT, "different", detail)


def _in_llama_cpp(
    probes: list[tuple[LazyModel, list[Input]]], cut: Cut, output: Output, run: Run
) -> list[Floats]:
    name = probes[0][0].path
    with scratch_folder(run.scratch) as folder:
        runs = {}
        for number, (model, inputs) in enumerate(probes):
            path = os.path.join(folder, f"{number}.gguf")
            write_scratch_file(probe_of(model, cut), path)
            runs[path] = inputs
        return run_in_child(partial(llama_cpp.compute, runs, name, output, run.threads), name)


def _judge(oracle: Oracle, texts: list[_Outputs], what: str, noise: float) -> list[Finding]:
    ceiling, findings = _CEILING + _AMPLIFICATION * noise, []
    errors = [_error(text, oracle.output, trimmed=True) for text in texts]
    if max(errors) > ceiling and (habits := oracle.imitate_llama_cpp()):
        detail = f"llama.cpp {' and '.join(habits)}, which moves the results by {max(errors):.1%}."
        findings.append(Finding(SUBJECT, "unavoidable", detail))
        texts = [text._replace(expected=oracle.run(text.given)) for text in texts]
        errors = [_error(text, oracle.output, trimmed=True) for text in texts]
    (short, long), lengths = errors, [len(text.given.tokens) for text in texts]
    if max(errors) > ceiling:
        cause = "A setting, or the arrangement of a tensor, is wrong"
        if long > _GROWTH * short:
            cause = "As that grows with the length, suspect the rotary settings or a sliding window"
        detail = (
            f"{what} differ from transformers' by {short:.1%} on {lengths[0]} tokens and "
            f"{long:.1%} on {lengths[1]}, which quantization does not explain. {cause}."
        )
        return [_fault(detail)]
    if ceiling > _TELLS_NOTHING:
        detail = "Some tensors could only be run as they are, and their error hides the wiring."
        return [Finding(SUBJECT, "unchecked", detail)]
    detail = f"{what} are transformers' within {max(errors):.0e}, on up to {lengths[1]} tokens."
    return [Finding(SUBJECT, "same", detail), *findings]


def _limits(original: Original, noise: float) -> str:
    """Return sentences on what an agreement does not show."""
    is_packed = original.config.get("quantization_config") or original.config.get("quantization")
    limits = {
        " That includes quantization's error, in which a subtle fault could hide.": noise,
        " Both sides ran the weights as ggmlq unpacks them.": is_packed,
        " Both sides ran without the adapters.": original.adapter_folders,
    }
    return "".join(sentence for sentence, applies in limits.items() if applies)


def _restored(tensor: LazyTensor, exact: LazyTensor | None) -> LazyTensor:
    """Return a file's tensor as float32, in which llama.cpp does not round its inputs either."""
    if tensor.qtype in INTEGERS:
        return tensor
    if exact is not None and exact.size < tensor.size:  # an adapter has added tokens
        exact = views.stacked([exact, views.sliced(tensor, exact.shape[0], tensor.shape[0])])
    return replace(tensor, qtype=QType.F32, read=views.as_float32(exact or tensor).read)


def _inputs(oracle: Oracle, file: LazyModel, cut: Cut, length: int | None) -> list[Input]:
    """Return a short and a long text of random tokens. The long one passes a small window."""
    window = file.count_setting("attention.sliding_window")
    longest = max(_LONG, window + _PAST_WINDOW) if window <= _LONG else _LONG
    limits = (
        file.count_setting("context_length"),
        getattr(oracle.config, "max_position_embeddings", 0),
    )
    longest = min(filter(None, (length or longest, *limits)))
    count = cut.tokens or min(vocabulary_size(file), oracle.config.vocab_size)
    # transformers gives padding no position in some models.
    choices = np.setdiff1d(np.arange(count), [getattr(oracle.config, "pad_token_id", None) or 0])
    tokens = np.random.default_rng(0).choice(choices, longest).tolist()
    has_decoder = oracle.has_decoder and oracle.output == "logits"
    texts = tokens[:_SHORT], tokens
    return [Input(text, text[::-1] if has_decoder else []) for text in texts]


def _error(text: _Outputs, output: Output, *, trimmed: bool = False) -> float:
    """Return the RMS difference over the spread of what was expected.

    `trimmed` leaves out the worst few tokens, which a near tie may have sent to other experts.
    """
    with np.errstate(all="ignore"):
        squares = np.sort(np.square(text.actual - text.expected).mean(axis=1))
    if not np.isfinite(squares).all():
        return math.inf
    kept = squares[: len(squares) - len(squares) // 32] if trimmed else squares
    # A single score has no spread.
    spread = max(float(text.expected.std()), 0.1 if output == "scores" else 1e-20)
    return math.sqrt(kept.mean()) / spread


def _description(output: Output, file: LazyModel, cut: Cut) -> str:
    count = main_layers(file)
    layers = f"the first {cut.layers} of {count} layers" if cut.layers < count else "all layers"
    experts = f", with {cut.experts} experts in each," if cut.experts else ""
    return f"The {_NOUNS.get(output, output)} of {layers}{experts}"
