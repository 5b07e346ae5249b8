"""KL divergence of ggmlq's files beside llama-quantize's, by llama-perplexity.

    python -m benchmarks.quality [presets] [sizes] [codebooks] [--chart FILE]

All three parts take about 45 minutes on one core. Results are kept, so a second run measures only
the files that changed.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ggmlq
from testkit.cache import cached
from testkit.peers import run
from testkit.real import real_file, real_imatrix
from testkit.weights import REAL

from .divergence import CHUNKS, mean_kld
from .tables import print_table

PRESETS = ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "Q4_0")
SIZES_OF = ("Q3_K_M", "Q4_K_M", "Q5_K_M")
CODEBOOK_PRESETS = ("IQ1_M", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_M")


class Case(NamedTuple):
    model: str
    imatrix: bool
    text: str = "evaluation.txt"

    @property
    def label(self) -> str:
        return f"{self.model}, {'imatrix' if self.imatrix else 'no imatrix'}"


class Result(NamedTuple):
    size: int
    kld: float


def measured(case: Case, write: Callable[[Path], object]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"))
        return Result(path.stat().st_size, mean_kld(path, REAL[case.model], case.text))


def theirs(case: Case, preset: str) -> Result:
    original = REAL[case.model]

    def write(path: Path) -> None:
        flags = ["--imatrix", real_imatrix(original)] if case.imatrix else []
        run("llama-quantize", *flags, real_file(original), path, preset)

    name = f"{original}.{preset}.{case.imatrix}.{case.text}.{CHUNKS[case.text]}.json"
    saved = cached(name, lambda path: path.write_text(json.dumps(measured(case, write))))
    return Result(*json.loads(saved.read_text()))


def ours(case: Case, target: str, **options: Any) -> Result:
    source = real_file(REAL[case.model])
    imatrix = real_imatrix(source.name) if case.imatrix else None
    return measured(
        case, lambda path: ggmlq.quantize_file(source, path, target, imatrix=imatrix, **options)
    )


def at_their_size(case: Case, preset: str) -> Result:
    return ours(case, f"{theirs(case, preset).size}B")


def encoders_alone(case: Case, preset: str) -> Result:
    return ours(case, preset, estimate_importance=False)


def compare(
    title: str, cases: list[Case], presets: tuple[str, ...], measure: Callable[[Case, str], Result]
) -> None:
    ratios: dict[Case, list[float]] = {case: [] for case in cases}
    rows = []
    for preset in presets:
        rows.append([preset])
        for case in cases:
            if preset == "Q4_0" and not case.imatrix:  # the same bytes on both sides
                rows[-1].append("")
                continue
            mine, peer = measure(case, preset).kld, theirs(case, preset).kld
            ratios[case].append(mine / peer)
            rows[-1].append(f"{mine / peer:.2f} ({mine:.3g})")
    rows.append(
        ["geometric mean", *(f"{statistics.geometric_mean(r):.2f}" for r in ratios.values())]
    )
    print_table(
        f"{title}: ggmlq's KLD over llama-quantize's (and ggmlq's KLD)",
        ["preset", *(c.label for c in cases)],
        rows,
    )
    pooled = [ratio for column in ratios.values() for ratio in column]
    print(
        f"Overall geometric mean {statistics.geometric_mean(pooled):.3f}, largest {max(pooled):.3f}"
    )


def cases_for(text: str = "evaluation.txt") -> list[Case]:
    return [Case(model, imatrix, text) for model in REAL for imatrix in (False, True)]


def draw_chart(path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, model in zip(figure.subplots(1, 2), REAL, strict=True):
        for imatrix, style in ((False, "-"), (True, "--")):
            for tool, measure, colour in (
                ("llama-quantize", theirs, "0.45"),
                ("ggmlq", at_their_size, "C0"),
            ):
                points = [measure(Case(model, imatrix), preset) for preset in SIZES_OF]
                sizes, divergences = [p.size / 1e6 for p in points], [p.kld for p in points]
                label = f"{tool}, imatrix" if imatrix else tool
                axes.semilogy(sizes, divergences, style, marker="o", color=colour, label=label)
        axes.set(title=model, xlabel="file size, MB", ylabel="mean KL divergence (lower is better)")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="presets, sizes or codebooks")
    parser.add_argument("--chart", metavar="FILE", help="draw KLD against file size")
    arguments = parser.parse_args()
    parts = set(arguments.parts) or {"presets", "sizes", "codebooks"}
    if parts - {"presets", "sizes", "codebooks"}:
        parser.error("the parts are presets, sizes and codebooks")
    if "presets" in parts:
        compare("Same preset, no estimate", cases_for(), PRESETS, encoders_alone)
        plain = [case for case in cases_for() if not case.imatrix]
        compare("Same preset, estimated importance", plain, SIZES_OF, ours)
    if "sizes" in parts:
        for text in CHUNKS:
            compare(f"Same size, {text}", cases_for(text), SIZES_OF, at_their_size)
    if "codebooks" in parts:
        compare("Same preset, no estimate", [Case("GPT-2", True)], CODEBOOK_PRESETS, encoders_alone)
    if arguments.chart:
        draw_chart(arguments.chart)


if __name__ == "__main__":
    main()
