"""Finds the searches' tuned constants again, and prints them as csrc/tuning.c has them.

    python -m benchmarks.tune TYPE... [--effort normal] [--real] [--set widths.count=4]

It moves each range of trials, one number at a time, for as long as the error falls. Two kinds of
constant are choices that no error of weights can settle, so it leaves them alone: the counts, which
trade error for speed (try others with --set), and the emphasis, which trades RMSE for KL divergence
(judge it with `python -m benchmarks.quality`).
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ggmlq import QType, dequantize_array
from ggmlq.kernels import _kernels
from ggmlq.kernels.array_checks import EFFORTS, normalised_importance
from ggmlq.kernels.cpu import backend
from ggmlq.kernels.feedback import THOROUGH_TYPES
from ggmlq.qtype import SEARCHED, SEARCHED_ON_REQUEST, nbytes
from testkit import weights
from testkit.weights import Floats

PLANS = (*EFFORTS, "thorough")  # the last is what "normal" means with error feedback
SAMPLE_WEIGHTS = 1 << 15
REAL_MATRICES = (
    ("GPT-2", "blk.0.attn_qkv"),
    ("GPT-2", "blk.4.attn_output"),
    ("GPT-2", "blk.7.ffn_up"),
    ("GPT-2", "blk.11.ffn_down"),
    ("SmolLM2", "blk.16.ffn_down"),
    ("SmolLM2", "blk.29.ffn_down"),  # a few of its columns have nearly all the importance
)
GUESSES = ("scale_per_rms", "scale_per_peak")  # shared by all efforts
LEAST_GAIN = 1e-4  # a smaller one is the samples' luck


class Sample(NamedTuple):
    x: Floats
    importance: Floats | None


class Knob(NamedTuple):
    """A number to move: `holder[key]`."""

    holder: dict[str, Any]
    key: str
    stride: float


def samples(real: bool) -> list[Sample]:
    """Each matrix with and without importance."""
    rows = SAMPLE_WEIGHTS // 1024
    pairs = [
        (weights.synthetic(k, rows), weights.synthetic_importance()) for k in weights.SYNTHETIC
    ]
    for model, name in REAL_MATRICES if real else ():
        matrix = weights.real_matrices(model, name)[f"{name}.weight"]
        some_rows = matrix[:: matrix.size // SAMPLE_WEIGHTS].copy()
        pairs.append((some_rows, weights.real_importance(model, f"{name}.weight")))
    weighted = [Sample(x, normalised_importance(importance[None])[0]) for x, importance in pairs]
    return weighted + [Sample(x, None) for x, _ in pairs]


def encode(sample: Sample, qtype: QType, effort: int, tuning: Any) -> Any:
    blocks = np.empty((len(sample.x), nbytes(qtype, sample.x.shape[1])), np.uint8)
    source = sample.x.reshape(-1).view(np.uint8)
    out = blocks.reshape(-1)
    backend().convert(source, QType.F32, out, qtype, sample.importance, effort, tuning=tuning)
    return blocks


def mean_error(cases: list[Sample], qtype: QType, effort: int, tuning: Any) -> float:
    """The geometric mean of the relative RMSEs."""
    logs = []
    for sample in cases:
        decoded = dequantize_array(encode(sample, qtype, effort, tuning), qtype, threads=1)
        logs.append(math.log(weights.relative_rmse(sample.x, decoded, sample.importance)))
    return math.exp(sum(logs) / len(logs))


def weights_per_second(cases: list[Sample], qtype: QType, effort: int, tuning: Any) -> float:
    started = time.process_time()
    for sample in cases:
        encode(sample, qtype, effort, tuning)
    return sum(sample.x.size for sample in cases) / (time.process_time() - started)


def knobs_of(tuning: Any, effort: int) -> list[Knob]:
    knobs = []
    for trials in tuning["efforts"][effort].values():
        if isinstance(trials, dict) and trials["count"]:
            spacing = abs(trials["step"]) or max(abs(trials["first"]) / 20, 0.05)
            knobs.append(Knob(trials, "first", spacing / 2))
            if trials["count"] > 1:
                knobs.append(Knob(trials, "step", spacing / 4))
    if PLANS[effort] == "normal":
        knobs += [Knob(tuning, key, tuning[key] / 10) for key in GUESSES if tuning[key]]
    return knobs


def descend(knobs: list[Knob], error: Callable[[], float]) -> float:
    """Coordinate descent, with ever smaller strides. Leaves the knobs at their best."""
    least = error()

    def moved(knob: Knob, distance: float) -> bool:
        nonlocal least
        before = knob.holder[knob.key]
        knob.holder[knob.key] = before + distance
        trial = error()
        if trial < least * (1 - LEAST_GAIN):
            least = trial
            return True
        knob.holder[knob.key] = before
        return False

    for shrink in (1, 1, 0.5, 0.5, 0.25):
        for knob in knobs:
            distance = knob.stride * shrink
            while moved(knob, distance) or moved(knob, -distance):
                pass
    return least


def apply_setting(plan: Any, setting: str) -> None:
    """As in `refits=1` or `widths.count=4`."""
    path, _, value = setting.partition("=")
    *parents, key = path.split(".")
    for parent in parents:
        plan = plan[parent]
    plan[key] = type(plan[key])(value)


def as_c(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f".{key} = {as_c(v)}" for key, v in value.items() if v) + "}"
    number = f"{value:.4g}"
    return f"{number}f" if "." in number else number


def tune(qtype: QType, effort: int, cases: list[Sample], settings: list[str]) -> None:
    if qtype in SEARCHED_ON_REQUEST and PLANS[effort] != "best":  # else a formula encodes them
        cases = [sample for sample in cases if sample.importance is not None]
    built_in: Any = _kernels.tuning(qtype)
    tuning = copy.deepcopy(built_in)
    for setting in settings:
        apply_setting(tuning["efforts"][effort], setting)
    found = descend(knobs_of(tuning, effort), lambda: mean_error(cases, qtype, effort, tuning))
    error_ratio = found / mean_error(cases, qtype, effort, built_in)
    speeds = [weights_per_second(cases, qtype, effort, t) for t in (tuning, built_in)]
    print(
        f"{qtype.name}, {PLANS[effort]}: {error_ratio:.4f} times the built-in constants' error, "
        f"at {speeds[0] / speeds[1]:.2f} times their speed"
    )
    for key in GUESSES:
        if tuning[key]:
            print(f"    .{key} = {as_c(tuning[key])},")
    for key, value in tuning["efforts"][effort].items():
        if value["count"] if isinstance(value, dict) else value:
            print(f"        .{key} = {as_c(value)},")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tune",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("types", nargs="+", metavar="TYPE", type=QType)
    parser.add_argument("--effort", choices=PLANS, default="normal")
    parser.add_argument(
        "--real", action="store_true", help="add two real models' weights (downloads)"
    )
    parser.add_argument("--set", action="append", default=[], help="start from FIELD=VALUE")
    arguments = parser.parse_args()
    if unsearched := set(arguments.types) - SEARCHED:
        parser.error(f"no search to tune in {', '.join(qtype.name for qtype in unsearched)}")
    if arguments.effort == "thorough" and set(arguments.types) - THOROUGH_TYPES:
        parser.error("only the K-quants have a thorough effort")
    cases = samples(arguments.real)
    for qtype in arguments.types:
        tune(qtype, PLANS.index(arguments.effort), cases, arguments.set)


if __name__ == "__main__":
    main()
