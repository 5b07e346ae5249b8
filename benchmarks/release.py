"""A default release's CPU time on one thread, beside that of llama.cpp's tools for the same work.

    python -m benchmarks.release [SIDE...] [--jobs N] [--model NAME] [--tokens N] [--preset NAME]...

    ggmlq   `ggmlq release`: a quarter of an hour
    peer    llama-imatrix, then llama-quantize and llama-perplexity for each file: 40 minutes

Both calibrate on as many tokens, write the same presets, and score as many tokens of each file.
A side's result is kept, so each can run alone; the peer's is measured once for each of its builds.
With --jobs 2, two steps run at once. Each still has one thread, and counts its own CPU time.
"""

import argparse
import json
import os
import re
import shutil
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ggmlq
from ggmlq.calibration.calibrate_model import DEFAULT_TOKENS as CALIBRATED_TOKENS
from ggmlq.evaluation.evaluate_models import DEFAULT_TOKENS as EVALUATED_TOKENS
from ggmlq.evaluation.scoring import EVALUATING, OPENING
from ggmlq.job import QUANTIZING
from ggmlq.measuring.loaded_model import CHUNK, LoadedModel, ModelFile
from ggmlq.measuring.texts import cut_into_chunks, evaluation_text
from ggmlq.release.record import digest
from ggmlq.remarks import watching
from testkit.cache import cache_folder
from testkit.peers import program, run
from testkit.real import real_file

from .divergence import digest_of
from .files import scratch
from .subjects import SUBJECTS
from .tables import print_table

SIDES, STAGES = ("ggmlq", "peer"), ("calibrating", QUANTIZING, EVALUATING)
LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XS", "IQ2_M")
# These were the peer's quickest: flash attention, and four chunks for each decoding of the weights.
_PEERS_FLAGS = ("-t", 1, "-c", CHUNK, "-b", 2048, "-ub", 2048, "-fa", "on")

Seconds = dict[str, float]  # by stage


class Work(NamedTuple):
    source: Path
    presets: tuple[str, ...]
    calibrated: int  # tokens
    scored: int  # tokens of each file


def cpu_seconds() -> float:
    """Return this process's time, with that of its children that have ended."""
    return sum(os.times()[:4])


def scored_tokens(source: Path, tokens: int) -> int:
    """Return how many tokens a release will score, so that the peer need not wait for one."""
    loaded = LoadedModel(ModelFile(str(source), source.name, 1), repack=False)
    chunks = cut_into_chunks(loaded, [evaluation_text()], min(tokens, EVALUATED_TOKENS), CHUNK)
    return len(chunks) * (CHUNK - int(CHUNK * OPENING) - 1)


def release(work: Work, folder: Path, result: Path) -> None:
    """Save a release's time by stage. The card and the chart count as evaluating."""
    starts = {STAGES[0]: cpu_seconds()}
    targets = None if work.presets == LADDER else work.presets
    tokens = None if work.calibrated == CALIBRATED_TOKENS else work.calibrated
    with watching(lambda stage, *_: starts.setdefault(stage, cpu_seconds())):
        report = ggmlq.release_model(work.source, folder, targets, tokens=tokens, threads=1)
    times = [*(starts[stage] for stage in STAGES), cpu_seconds()]
    seconds = {stage: times[n + 1] - times[n] for n, stage in enumerate(STAGES)}
    print("ggmlq:", ", ".join(f"{stage} {s:.1f} s" for stage, s in seconds.items()), flush=True)
    card = Path(report.card).read_text("utf-8")
    same_tokens = all(f"on {count:,} tokens" in card for count in (work.calibrated, work.scored))
    if not same_tokens or {file.target for file in report.files} != set(work.presets):
        raise RuntimeError(f"The release did other work than {work}:\n{card}")
    shutil.rmtree(folder)
    result.write_text(json.dumps(seconds))


def timed(label: str, name: str, *arguments: object, chunks: int = 0) -> float:
    """Return a peer's CPU time. One that runs the model must have taken so many chunks."""
    start = cpu_seconds()
    flags = (*_PEERS_FLAGS, "--chunks", chunks) if chunks else ()
    done = run(name, *arguments, *flags)
    seconds = cpu_seconds() - start
    if chunks and not re.search(f"over {chunks} chunks", done.stdout + done.stderr):
        raise RuntimeError(f"{name} did not run {chunks} chunks:\n{done.stderr[-2000:]}")
    print(f"{name}, {label}: {seconds:.1f} s", flush=True)
    return seconds


def peers_file(source: Path, folder: Path, chunks: int, preset: str) -> Seconds:
    file, imatrix = folder / f"{preset}.gguf", folder / "imatrix.gguf"
    quantizing = timed(preset, "llama-quantize", "--imatrix", imatrix, source, file, preset, 1)
    compared = ("--kl-divergence", "--kl-divergence-base", folder / "logits")
    evaluating = timed(preset, "llama-perplexity", "-m", file, *compared, chunks=chunks)
    file.unlink()
    return {QUANTIZING: quantizing, EVALUATING: evaluating}


def peers_release(work: Work, folder: Path, pool: Executor) -> Seconds:
    """llama-perplexity scores half of each chunk. The count is rounded down, in its favour."""
    chunks = work.scored // (CHUNK // 2 - 1)
    on_source = partial(pool.submit, timed, "the source")
    calibrating = on_source(
        "llama-imatrix", "-m", work.source, "-f", real_file("calibration.txt"), "--no-ppl",
        "-o", folder / "imatrix.gguf", chunks=work.calibrated // CHUNK,
    )  # fmt: skip
    recording = on_source(
        "llama-perplexity", "-m", work.source, "-f", real_file("evaluation.txt"),
        "--kl-divergence-base", folder / "logits", chunks=chunks,
    )  # fmt: skip
    seconds = Counter({STAGES[0]: calibrating.result(), EVALUATING: recording.result()})
    slowest_first = work.presets[::-1]
    for of_file in pool.map(partial(peers_file, work.source, folder, chunks), slowest_first):
        seconds.update(of_file)
    return seconds


def print_results(title: str, ours: Seconds, theirs: Seconds) -> None:
    def row(stage: str, mine: float, peers: float) -> list[str]:
        figures = [f"{seconds:.0f}" if seconds else "" for seconds in (mine, peers)]
        return [stage, *figures, f"{peers / mine:.2f}x" if mine and peers else ""]

    rows = [row(stage, ours.get(stage, 0), theirs.get(stage, 0)) for stage in STAGES]
    rows.append(row("the whole release", sum(ours.values()), sum(theirs.values())))
    print_table(title, ["stage", "CPU s", "peer's CPU s", "speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sides", nargs="*", metavar="SIDE")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--model", choices=list(SUBJECTS), default="granite-4.0-350m")
    parser.add_argument("--tokens", type=int, default=CALIBRATED_TOKENS)
    parser.add_argument("--preset", action="append", type=str.upper)
    arguments = parser.parse_args()
    sides = arguments.sides or SIDES
    if set(sides) - set(SIDES) or arguments.tokens % CHUNK:
        parser.error(f"the sides are {' and '.join(SIDES)}, and the tokens a multiple of {CHUNK}")
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}  # or idle threads would spin

    source = SUBJECTS[arguments.model].path()
    with ProcessPoolExecutor(1) as pool:  # which frees the model again
        scored = pool.submit(scored_tokens, source, arguments.tokens).result()
    work = Work(source, tuple(arguments.preset or LADDER), arguments.tokens, scored)
    name = f"{source.stem}.release.{digest(*work[1:])[:12]}"
    kept = {
        "ggmlq": cache_folder() / f"{name}.json",
        "peer": cache_folder() / f"{name}.{digest_of(program('llama-perplexity'))}.json",
    }
    with scratch() as folder, ProcessPoolExecutor(arguments.jobs) as pool:
        ours = "ggmlq" in sides and pool.submit(release, work, folder / "release", kept["ggmlq"])
        if "peer" in sides and not kept["peer"].exists():
            kept["peer"].write_text(json.dumps(peers_release(work, folder, pool)))
        if ours:
            ours.result()
    title = (
        f"{arguments.model} to {len(work.presets)} files, one thread: {work.calibrated:,} tokens "
        f"calibrated, and {work.scored:,} scored"
    )
    print_results(title, *(json.loads(p.read_text()) if p.exists() else {} for p in kept.values()))


if __name__ == "__main__":
    main()
