"""The array functions, in million weights a second, on one thread unless stated.

This is `ggmlq bench` at length, on real weights. "reference" is `ggmlq.reference`, the baseline
where no peer is installed.
"""

import statistics
import timeit
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ggmlq import QType, dequantize_array, quantize_array
from ggmlq.benchmarking.peers import PEERS, installed_ggml
from ggmlq.benchmarking.timing import OURS, decoding, encoding, peers_encoding, rates, times
from ggmlq.calibration.statistics import RANK
from ggmlq.qtype import ALWAYS_SEARCHED, CODEBOOKS, SEARCHED, SEARCHED_ON_REQUEST
from testkit import weights
from testkit.peers import UnavailableError
from testkit.weights import Floats, relative_rmse

from .tables import print_table

CLASSIC = (QType.Q4_0, QType.Q4_1, QType.Q5_0, QType.Q5_1, QType.Q8_0)
BLOCK_TYPES = [qtype for qtype in QType if qtype.block_size > 1]


@cache
def inputs() -> tuple[Floats, Floats]:
    """226 MB of weights, far more than any cache, and their importance."""
    importance = weights.synthetic_importance(768)
    try:
        x = np.concatenate(list(weights.real_matrices("GPT-2", "ffn_up").values()) * 2)
    except UnavailableError as reason:
        print(f"Using synthetic weights: {reason}")
        return np.tile(weights.synthetic("normal", 9216, 768), (8, 1)), importance
    with suppress(UnavailableError):
        importance = weights.real_importance("GPT-2", "blk.5.ffn_up.weight")
    return x, importance


def sample(rows: int) -> Floats:
    """Rows from every layer, for the slower encoders."""
    half = len(inputs()[0]) // 2
    return np.ascontiguousarray(inputs()[0][: half : half // rows][:rows])


def _weights_for_formula(qtype: QType, peer: str) -> Floats:
    if peer == "ggml" and qtype in CLASSIC:
        return inputs()[0]
    return sample(1024 if peer == "reference" else 4096)


def formulas() -> None:
    """Compares each formula with its peers, and with the rate at which NumPy merely reads.

    The float16 and bfloat16 columns give the speed from those inputs over that from float32.
    """
    x, rows, shares = inputs()[0], [], {}
    narrow = {"float16": x.astype(np.float16)}
    with suppress(ImportError):
        import ml_dtypes

        narrow["bfloat16"] = x.astype(ml_dtypes.bfloat16)
    for qtype in (t for t in BLOCK_TYPES if t not in ALWAYS_SEARCHED):
        calls = {"read": (x.view(np.int32).max, x.size), OURS: encoding(x, qtype)}
        calls |= {
            name: encoding(array, qtype) for name, array in narrow.items() if qtype in CLASSIC
        }
        calls |= peers_encoding(qtype, None, partial(_weights_for_formula, qtype))
        rate = rates(calls)
        shares[qtype] = rate[OURS] / rate["read"]
        narrower = (
            times(rate, OURS, name) if name in rate else "" for name in ("float16", "bfloat16")
        )
        peers = (times(rate, name) for name in PEERS)
        rows.append([qtype.name, f"{rate[OURS]:.0f}", f"{shares[qtype]:.0%}", *narrower, *peers])
    heads = ["type", "M/s", "of read", "float16", "bfloat16", *(f"vs {name}" for name in PEERS)]
    print_table("Formula encoders", heads, rows)
    share = statistics.geometric_mean(shares[qtype] for qtype in CLASSIC)
    print(f"The classic five: {share:.0%} of NumPy's read rate")
    row = x[0, :256].copy()
    for name in ("q4_0", "q4_k"):
        seconds = (
            min(timeit.repeat(partial(quantize_array, row, name), number=2000, repeat=5)) / 2000
        )
        print(f"One row of 256 as {name}: {seconds * 1e6:.1f} microseconds")


def decoders() -> None:
    """Compares each decoder with its peers, and with the rate of `out.fill`.

    It can pass that rate, because a reused output of 32 MiB or more is written past the cache.
    """
    out, rows = np.zeros_like(inputs()[0]), []
    for qtype in BLOCK_TYPES:
        few = quantize_array(sample(2048), qtype, effort="fast")
        calls = {"fill": (partial(out.fill, 1), out.size), **decoding(few, qtype, out)}
        rate = rates(calls, rounds=4)
        share = f"{rate[OURS] / rate['fill']:.0%}"
        rows.append(
            [qtype.name, f"{rate[OURS]:.0f}", share, *(times(rate, name) for name in PEERS)]
        )
    print_table("Decoders", ["type", "M/s", "of fill", *(f"vs {name}" for name in PEERS)], rows)


class Search(NamedTuple):
    rates: dict[str, float]  # by effort or peer
    errors: dict[str, float]


def search_cases() -> list[tuple[QType, bool]]:
    """Those in which ggml searches too."""
    types = sorted(SEARCHED, key=lambda t: (t in CODEBOOKS, t.name[0] == "I", t.block_size, t.name))
    plain = [(qtype, False) for qtype in types if qtype not in SEARCHED_ON_REQUEST | CODEBOOKS]
    return plain + [(qtype, True) for qtype in types]


@cache
def measure_search(qtype: QType, weighted: bool) -> Search:
    x, importance = sample(256 if qtype in CODEBOOKS else 1024), inputs()[1] if weighted else None
    calls = {
        e: encoding(x, qtype, importance=importance, effort=e) for e in ("fast", "normal", "best")
    }
    calls |= peers_encoding(qtype, importance, lambda name: x[:32] if name == "reference" else x)
    errors = {
        name: relative_rmse(x, dequantize_array(call(), qtype), importance)
        for name, (call, _) in calls.items()
        if name != "reference"
    }
    return Search(rates(calls), errors)


def case_name(qtype: QType, weighted: bool) -> str:
    return qtype.name + (", importance" if weighted else "")


def searches() -> None:
    rows, codebook_ratios = [], []
    for qtype, weighted in search_cases():
        rate, error = measure_search(qtype, weighted)
        against = f"{error['normal'] / error['ggml']:.3f}" if "ggml" in error else ""
        peers = (times(rate, name, "normal") for name in PEERS)
        rows.append(
            [
                case_name(qtype, weighted),
                f"{rate['normal']:.0f}",
                *peers,
                f"{error['normal']:.4f}",
                against,
            ]
        )
        if qtype in CODEBOOKS and "ggml" in rate:
            codebook_ratios.append(rate["normal"] / rate["ggml"])
    heads = ["type", "M/s", *(f"vs {name}" for name in PEERS), "RMSE", "over ggml's"]
    print_table('Searches at "normal"', heads, rows)
    if codebook_ratios:
        print(f"The codebook types: {statistics.geometric_mean(codebook_ratios):.1f}x ggml")


def efforts() -> None:
    rows, baseline = [], "ggml" if installed_ggml() else "normal"
    for qtype, weighted in search_cases():
        rate, error = measure_search(qtype, weighted)
        fast, best = (f"{error[effort] / error[baseline]:.3f}" for effort in ("fast", "best"))
        rows.append(
            [
                case_name(qtype, weighted),
                times(rate, "normal", "fast"),
                fast,
                times(rate, baseline, "best"),
                best,
            ]
        )
    heads = [
        "type",
        "fast vs normal",
        f"its RMSE over {baseline}'s",
        f"best vs {baseline}",
        f"its RMSE over {baseline}'s",
    ]
    print_table("The other efforts", heads, rows)


def feedback() -> None:
    """On a matrix of a 1.7B model's width, with the preparation that each tensor needs."""
    rows, library = [], installed_ggml()
    x, importance = weights.synthetic("normal", 2048, 2048), weights.synthetic_importance(2048)
    correlations = weights.synthetic_correlations(2048, RANK)
    for qtype in (qtype for qtype, weighted in search_cases() if weighted):
        calls = {
            OURS: encoding(x, qtype, importance=importance, correlations=correlations),
            "without": encoding(x[:256], qtype, importance=importance),
        }
        if library:
            calls["ggml"] = partial(library.quantize, x[:32], qtype, importance), x[:32].size
        rate = rates(calls, rounds=3)
        rows.append([qtype.name, f"{rate[OURS]:.0f}", times(rate, "without"), times(rate, "ggml")])
    heads = ["type", "M/s", "vs importance alone", "vs ggml with importance"]
    print_table(f"Error feedback at rank {RANK}", heads, rows)


def threads() -> None:
    rows = []
    for qtype in (
        QType.Q4_0,
        QType.Q8_0,
        QType.Q2_K,
        QType.Q4_K,
        QType.Q6_K,
        QType.IQ4_XS,
        QType.IQ2_XS,
    ):
        x = inputs()[0] if qtype in CLASSIC else sample(6144 if qtype in CODEBOOKS else 36864)
        rate = rates({"one": encoding(x, qtype), OURS: encoding(x, qtype, threads=2)})
        rows.append([qtype.name, times(rate, "one")])
    print_table("Two threads", ["type", "vs one"], rows)


def draw_chart(path: str) -> None:
    from matplotlib.figure import Figure

    if not installed_ggml():
        raise UnavailableError("the chart compares with ggml")
    cases = [
        (t, t in CODEBOOKS) for t, weighted in search_cases() if t in ALWAYS_SEARCHED and weighted
    ]
    results = [measure_search(*case) for case in cases]
    names = [qtype.name + "*" * weighted for qtype, weighted in cases]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    speed, error = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    ratios = [r.rates["normal"] / r.rates["ggml"] for r in results]
    speed.bar_label(speed.barh(names, ratios), fmt="%.0fx", padding=3)
    speed.axvline(1, color="0.2")
    speed.set(
        title="Encoding speed, as a multiple of ggml's", xlabel="one thread; * with importance"
    )
    gains = [100 * (1 - r.errors["normal"] / r.errors["ggml"]) for r in results]
    error.bar_label(error.barh(names, gains, color="C2"), fmt="%.1f%%", padding=3)
    error.set(title="Less error than ggml", xlabel="RMSE, percent lower")
    speed.invert_yaxis()
    for axes in (speed, error):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.savefig(path, dpi=100)
