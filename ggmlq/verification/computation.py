"""Running a file's first layers in llama.cpp, against the checkpoint's in transformers.

Each tensor that holds the source's weights is given to llama.cpp in full precision, with the file's
own names, layout and settings. What still differs is wiring, and not quantization.
"""

import math
import os
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import GgmlqError, RuntimeFailedError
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
from .report import Errors, Finding, reason_of
from .tolerances import usual_error

_STAGE = "running the first layers"
_SHORT, _LONG, _PAST_WINDOW = 48, 1024, 128  # tokens
_CEILING = 2e-3  # Right wiring gives about 1e-5, and the subtlest faults that were tried 1e-2.
_AMPLIFICATION = 5  # of the error of quantized weights that had to be run as they are
_TELLS_NOTHING = 0.7  # Unrelated outputs have an error of 1.4.
_NOUNS = {"logits": "logits", "states": "hidden states", "embedding": "embeddings"}


class Computation(NamedTuple):
    findings: list[Finding]
    errors: Errors = Errors()


def _only(finding: Finding) -> Computation:
    return Computation([finding])


def compare_computation(
    original: Original, file: LazyModel, exact: Tensors, scratch: str, threads: int
) -> Computation:
    """`exact` has the source's weights for those of the file's tensors that hold them."""
    with quiet_transformers() as transformers:
        try:
            return _compare(
                Oracle(transformers, original, file, scratch), file, exact, scratch, threads
            )
        except RuntimeFailedError as error:
            # A family that ggmlq does not know may be one whose layers cannot run alone.
            outcome = "different" if original.is_converted else "unchecked"
            return _only(Finding("computation", outcome, str(error)))
        except (GgmlqError, OSError, MemoryError):
            raise
        except Exception as error:  # transformers may raise anything
            detail = f"transformers cannot run the source: {reason_of(error)}."
            return _only(Finding("computation", "unchecked", detail))


def _compare(
    oracle: Oracle, file: LazyModel, exact: Tensors, scratch: str, threads: int
) -> Computation:
    kinds, count = oracle.layer_kinds, main_layers(file)
    if len(kinds) != count:
        detail = f"The file has {count} layers, and the source {len(kinds)}."
        return _only(Finding("computation", "different", detail))
    cut = choose_cut(file, kinds, all_tokens=oracle.output == "scores")
    if cut.tokens:
        cut = cut._replace(tokens=min(cut.tokens, oracle.config.vocab_size))
    inputs = _inputs(oracle, file, cut)

    def in_llama_cpp(model: LazyModel, given: list[Input]) -> list[Floats]:
        path = os.path.join(scratch, "probe.gguf")
        write_scratch_file(model, path)
        task = partial(llama_cpp.compute, path, file.path, given, oracle.output, threads)
        try:
            return run_in_child(task, file.path)
        finally:
            os.unlink(path)

    advance(_STAGE, 0, 3)
    restored = replace(file, tensors=[_restored(t, exact.get(t.name)) for t in file.tensors])
    actual = in_llama_cpp(probe_of(restored, cut), inputs)
    advance(_STAGE, 1, 3)
    [as_stored] = in_llama_cpp(probe_of(file, cut), inputs[:1])
    advance(_STAGE, 2, 3)
    oracle.load(cut)
    expected = [oracle.run(given, threads) for given in inputs]
    advance(_STAGE, 3, 3)
    if not all(np.isfinite(values).all() for values in expected):
        raise ValueError("it gives NaN")
    what = _description(oracle.output, file, cut)
    if actual[0].shape != expected[0].shape:
        shapes = f"have shape {actual[0].shape}, not {expected[0].shape}"
        detail = f"{what} {shapes}. The file's pooling or head is not the source's."
        return _only(Finding("computation", "different", detail))

    measure = partial(_error, output=oracle.output)
    errors = Errors(max(map(measure, actual, expected)), measure(as_stored, expected[0]))
    # Only tensors that could not be restored bring an error of their own.
    run_as_stored = (t for t in file.tensors if (t.tags.layer or 0) < cut.layers)
    noise = max((usual_error(t.qtype) for t in run_as_stored if t.name not in exact), default=0.0)
    findings = _judge(oracle, inputs, actual, expected, what, noise, threads)
    if not np.isfinite(as_stored).all():
        detail = "In its own types the file gives NaN: it is damaged, or needs BF16 and not F16."
        findings = [Finding("computation", "different", detail)]
    return Computation(findings, errors)


def _judge(
    oracle: Oracle,
    inputs: list[Input],
    actual: list[Floats],
    expected: list[Floats],
    what: str,
    noise: float,
    threads: int,
) -> list[Finding]:
    ceiling, findings = _CEILING + _AMPLIFICATION * noise, []
    measure = partial(_error, output=oracle.output, trimmed=True)
    errors = list(map(measure, actual, expected))
    if max(errors) > ceiling and (habits := oracle.imitate_llama_cpp()):
        before = max(errors)
        errors = [
            measure(x, oracle.run(given, threads)) for x, given in zip(actual, inputs, strict=True)
        ]
        if max(errors) <= ceiling:
            detail = f"llama.cpp {' and '.join(habits)}, which moves the results by {before:.1%}."
            findings.append(Finding("computation", "unavoidable", detail))
    (short, long), lengths = errors, [len(given.tokens) for given in inputs]
    if max(errors) > ceiling:
        cause = "A setting, or the arrangement of a tensor, is wrong"
        if long > 3 * short:
            cause = "As that grows with the length, suspect the rotary settings or a sliding window"
        detail = (
            f"{what} differ from transformers' by {short:.1%} on {lengths[0]} tokens and "
            f"{long:.1%} on {lengths[1]}, which quantization does not explain. {cause}."
        )
        return [Finding("computation", "different", detail)]
    if ceiling > _TELLS_NOTHING:
        detail = "Some tensors could only be run as they are, and their error hides the wiring."
        return [Finding("computation", "unchecked", detail)]
    detail = f"{what} are transformers' within {max(errors):.0e}, on up to {lengths[1]} tokens."
    if noise:
        detail += " That includes quantization's error, so a subtle fault could hide in it."
    return [Finding("computation", "same", detail), *findings]


def _restored(tensor: LazyTensor, exact: LazyTensor | None) -> LazyTensor:
    """Return a file's tensor as float32, in which llama.cpp does not round its inputs either."""
    if tensor.qtype in INTEGERS:
        return tensor
    if exact is not None and exact.size < tensor.size:  # the file's vocabulary is padded
        exact = views.stacked([exact, views.sliced(tensor, exact.shape[0], tensor.shape[0])])
    return replace(tensor, qtype=QType.F32, read=views.as_float32(exact or tensor).read)


def _inputs(oracle: Oracle, file: LazyModel, cut: Cut) -> list[Input]:
    """Return a short and a long text of random tokens. The long one passes a small window."""
    window = file.count_setting("attention.sliding_window")
    longest = max(_LONG, window + _PAST_WINDOW) if window <= _LONG else _LONG
    limits = (
        file.count_setting("context_length"),
        getattr(oracle.config, "max_position_embeddings", 0),
    )
    longest = min(filter(None, (longest, *limits)))
    count = cut.tokens or min(vocabulary_size(file), oracle.config.vocab_size)
    # transformers gives padding no position in some models.
    choices = np.setdiff1d(np.arange(count), [getattr(oracle.config, "pad_token_id", None) or 0])
    tokens = np.random.default_rng(0).choice(choices, longest).tolist()
    has_decoder = oracle.has_decoder and oracle.output == "logits"
    texts = tokens[:_SHORT], tokens
    return [Input(text, text[::-1] if has_decoder else []) for text in texts]


def _error(actual: Floats, expected: Floats, output: Output, trimmed: bool = False) -> float:
    """Return the RMS difference over the spread of what was expected.

    `trimmed` leaves out the worst few tokens, which a near tie may have sent to other experts.
    """
    with np.errstate(all="ignore"):
        squares = np.sort(np.square(actual - expected).mean(axis=1))
    if not np.isfinite(squares).all():
        return math.inf
    kept = squares[: len(squares) - len(squares) // 32] if trimmed else squares
    spread = max(float(expected.std()), 0.1 if output == "scores" else 1e-20)  # as one has none
    return math.sqrt(kept.mean()) / spread


def _description(output: Output, file: LazyModel, cut: Cut) -> str:
    count = main_layers(file)
    layers = f"the first {cut.layers} of {count} layers" if cut.layers < count else "all layers"
    experts = f", with {cut.experts} experts in each," if cut.experts else ""
    return f"The {_NOUNS.get(output, output)} of {layers}{experts}"
