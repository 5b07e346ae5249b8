"""KL divergence of ggmlq's files beside llama-quantize's.

    python -m benchmarks.quality [PART...] [--model NAME]... [--preset NAME]... [--chart FILE]

    calibrated   both tools given the file of `ggmlq calibrate` (the default)
    imatrix      both tools given llama-imatrix's file
    plain        neither tool given any
    auto-round   against auto-round's Granite, if that is on PATH and has llama.cpp's newest gguf
    tokens       ggmlq's KLD, by the number of tokens that it calibrates on
    cost         the CPU time of calibrating, beside llama-imatrix's

The first part takes about three CPU hours and 15 GB of disk, mostly for SmolLM2-1.7B.
Calibrations and the peer's results are kept, and a file is judged again only if it changed.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import ggmlq
from ggmlq.calibration.calibrate_model import DEFAULT_TOKENS
from ggmlq.files.gguf import lay_out_file, read_one_file
from ggmlq.files.input_file import InputFile
from ggmlq.files.output_file import OutputTensor, writing
from ggmlq.kernels.pieces import Piece
from testkit.cache import cached
from testkit.peers import UnavailableError, program, run
from testkit.real import real_file

from .divergence import METHOD, Judge, Result, digest_of, judging
from .files import usages
from .subjects import SUBJECTS, calibration_passages
from .tables import print_table

PARTS = ("calibrated", "imatrix", "plain", "auto-round", "tokens", "cost")
PRESETS = ("Q2_K", "Q3_K_M", "Q4_K_M")
TOKENS = (2048, 8192, 16384, None)


class Row(NamedTuple):
    theirs: Result
    same_preset: Result
    same_size: Result


def theirs(judge: Judge, preset: str, imatrix: Path | None) -> Result:
    def measure(path: Path) -> None:
        quantized, flags = judge.scratch / "theirs.gguf", ["--imatrix", imatrix] if imatrix else []
        run("llama-quantize", *flags, judge.subject.path(), quantized, preset, judge.threads or 0)
        path.write_text(json.dumps(judge.result_of(quantized)))
        quantized.unlink()

    name = f"{judge.subject.stem}.peer.{preset}.{digest_of(imatrix) if imatrix else 'plain'}"
    return Result(*json.loads(cached(f"{name}.{METHOD}.json", measure).read_text()))


def _mend(source: Path, quantized: Path, path: Path) -> None:
    """auto-round 0.16 takes Granite's layers for recurrent ones, so llama.cpp cannot load its file.

    Its blocks are kept, under the source's header, and with Q's and K's rows in llama.cpp's order.
    """
    with closing(InputFile(str(source))) as first, closing(InputFile(str(quantized))) as second:
        (metadata, _), (_, tensors) = read_one_file(first), read_one_file(second)
        half = metadata["granite.rope.dimension_count"].decode() // 2
        outputs = [OutputTensor(index, t, t.qtype) for index, t in enumerate(tensors)]
        layout = lay_out_file(str(path), metadata, outputs)
        with writing([layout]) as (file,):
            for index, tensor in enumerate(tensors):
                data = tensor.read(Piece(0, tensor.size))
                if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
                    data = data.reshape(-1, 2, half, data.size // tensor.shape[0]).swapaxes(1, 2)
                file.write(layout.offsets[index], data.tobytes())


def auto_rounds(judge: Judge, preset: str) -> Result:
    """Run auto-round as it advises for GGUF: with its importance and search, but no gradients."""

    def measure(path: Path) -> None:
        if not (command := shutil.which("auto-round")):
            raise UnavailableError("auto-round is not on PATH")
        text, folder = judge.scratch / "text.json", judge.scratch / "auto-round"
        text.write_text(json.dumps(calibration_passages()))
        flags = ["--model", judge.subject.checkpoint(), "--format", f"gguf:{preset.lower()}"]
        flags += ["--iters", 0, "--dataset", text, "--seqlen", 512, "--nsamples", 32]
        flags += ["--device", "cpu", "--model_dtype", "fp32", "--output_dir", folder]
        subprocess.run([command, *map(str, flags)], check=True, cwd=judge.scratch)
        (quantized,) = folder.rglob("*.gguf")
        _mend(judge.subject.path(), quantized, folder / "mended.gguf")
        path.write_text(json.dumps(judge.result_of(folder / "mended.gguf")))
        shutil.rmtree(folder)

    name = f"{judge.subject.stem}.auto-round.{preset}.{METHOD}.json"
    return Result(*json.loads(cached(name, measure).read_text()))


def ours(judge: Judge, target: str, imatrix: Path | None) -> Result:
    path = judge.scratch / "ours.gguf"
    path.unlink(missing_ok=True)
    ggmlq.quantize_file(judge.subject.path(), path, target, imatrix=imatrix, threads=judge.threads)
    return judge.result_of(path)


def compare(judge: Judge, part: str, preset: str) -> Row:
    imatrix = None
    if part in ("calibrated", "auto-round"):
        imatrix = judge.subject.calibration(judge.threads)
    elif part == "imatrix":
        imatrix = judge.subject.imatrix()
    peer = auto_rounds(judge, preset) if part == "auto-round" else theirs(judge, preset, imatrix)
    return Row(peer, ours(judge, preset, imatrix), ours(judge, f"{peer.size}B", imatrix))


def print_rows(title: str, rows: dict[str, Row]) -> None:
    def ratios(row: Row) -> list[float]:
        mine = (row.same_preset, row.same_size)
        means = [result.kld / row.theirs.kld for result in mine]
        return means + [result.median / row.theirs.median for result in mine]

    def ratio_with_error(mine: Result, peer: Result) -> str:
        ratio = mine.kld / peer.kld
        return (
            f"{ratio:.2f} ± {ratio * math.hypot(mine.error / mine.kld, peer.error / peer.kld):.2f}"
        )

    lines = [
        [preset, f"{row.theirs.size / 1e6:.0f}", f"{row.theirs.kld:.3g} ± {row.theirs.error:.1g}"]
        + [ratio_with_error(mine, row.theirs) for mine in (row.same_preset, row.same_size)]
        + [f"{ratio:.2f}" for ratio in ratios(row)[2:]]
        for preset, row in rows.items()
    ]
    columns = zip(*map(ratios, rows.values()), strict=True)
    lines.append(
        ["geometric mean", "", ""] + [f"{statistics.geometric_mean(c):.2f}" for c in columns]
    )
    heads = ["preset", "MB", "their KLD", "same preset", "same size"]
    heads += ["medians, same preset", "medians, same size"]
    print_table(f"{title}: ggmlq's KLD over the peer's, ± a standard error", heads, lines)


def print_curve(title: str, judge: Judge, presets: list[str]) -> None:
    lines = []
    for tokens in TOKENS:
        imatrix = judge.subject.calibration(judge.threads, tokens)
        klds = (ours(judge, preset, imatrix).kld for preset in presets)
        lines.append([str(tokens or "default"), *(f"{kld:.3g}" for kld in klds)])
    print_table(f"{title}: ggmlq's KLD", ["tokens", *presets], lines)


def print_cost(title: str, judge: Judge) -> None:
    subject, out, short = judge.subject, judge.scratch / "out.gguf", 8192
    source, text = subject.path(), real_file("calibration.txt")
    calibrate = [sys.executable, "-m", "ggmlq", "calibrate", source, out, "--force", "--threads", 1]
    imatrix = [program("llama-imatrix"), "-m", source, "-f", text, "-o", out, "--no-ppl"]
    imatrix += ["-c", 512, "-b", 512, "--chunks", short // 512, "-t", 1]
    commands = {
        ("ggmlq calibrate, the same text", short): [*calibrate, "--tokens", short, "--text", text],
        ("llama-imatrix", short): imatrix,
        ("ggmlq calibrate, by default", DEFAULT_TOKENS): calibrate,
    }
    used = dict(zip(commands, usages(*commands.values(), rounds=1), strict=True))
    theirs_per_token = used["llama-imatrix", short].seconds / short
    lines = [
        [label, str(tokens), *usage.cells, f"{usage.seconds / tokens / theirs_per_token:.2f}"]
        for (label, tokens), usage in used.items()
    ]
    heads = ["command", "tokens", "CPU s", "MiB", "per token, over llama-imatrix"]
    print_table(f"{title}, one thread", heads, lines)


def draw_chart(path: str, by_model: dict[str, dict[str, Row]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    labels = ("llama-quantize", "ggmlq, same preset", "ggmlq, same size")
    figure = Figure(figsize=(3 * len(by_model) + 1, 4), layout="constrained")
    panels = figure.subplots(1, len(by_model), squeeze=False)[0]
    for axes, (model, rows) in zip(panels, by_model.items(), strict=True):
        series = zip(*rows.values(), strict=True)
        for results, label, colour in zip(series, labels, ("0.45", "C1", "C0"), strict=True):
            points = sorted((result.size / 1e6, result.kld) for result in results)
            axes.semilogy(*zip(*points, strict=True), marker="o", color=colour, label=label)
        axes.set(title=model, xlabel="file size, MB")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("mean KL divergence (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--model", action="append", choices=list(SUBJECTS))
    parser.add_argument("--preset", action="append", type=str.upper)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--chart", metavar="FILE", help="draw the first part")
    arguments = parser.parse_args()
    parts, presets = arguments.parts or ["calibrated"], arguments.preset or list(PRESETS)
    if set(parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")

    charted: dict[str, dict[str, Row]] = {}
    for model in arguments.model or SUBJECTS:
        with judging(SUBJECTS[model], arguments.threads) as judge:
            for part in parts:
                if part == "tokens":
                    print_curve(model, judge, presets)
                elif part == "cost":
                    print_cost(model, judge)
                else:
                    possible = [p for p in presets if part != "plain" or not p.startswith("IQ2")]
                    rows = {preset: compare(judge, part, preset) for preset in possible}
                    print_rows(f"{model}, {part}", rows)
                    charted.setdefault(model, rows)
    if arguments.chart:
        draw_chart(arguments.chart, charted)


if __name__ == "__main__":
    main()
