"""`ggmlq evaluate`."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ggmlq import evaluate_models, quantize_file
from ggmlq.errors import RuntimeFailedError, UnknownArchitectureError
from ggmlq.evaluation.scoring import record, score
from ggmlq.measuring.child import run_model
from ggmlq.measuring.loaded_model import LoadedModel, ModelFile
from ggmlq.measuring.memory import Footprint, Placement
from ggmlq.measuring.texts import evaluation_text
from ggmlq.remarks import watching
from testkit import runnable
from testkit.builders import U32, Typed, write_gguf
from testkit.cache import download
from testkit.peers import run
from testkit.real import real_file
from testkit.support import refused

pytestmark = pytest.mark.peer


def with_quants(model, *targets):
    write_gguf("in.gguf", *model)
    return [
        quantize_file("in.gguf", f"{target}.gguf", target).destinations[0] for target in targets
    ]


def test_it_agrees_with_llama_perplexity():
    """From a checkpoint, and on source code, whose backslashes must stay as they are."""
    original, text = real_file("smollm2-bf16.gguf"), real_file("code.txt")
    quantize_file(original, "q.gguf", "q4_0")
    common = ("-c", 512, "-b", 512, "--chunks", 2, "-t", 1, "--kl-divergence-base", "logits")
    run("llama-perplexity", "-m", original, "-f", text, *common)
    compared = ("-m", "q.gguf", *common, "--kl-divergence")
    done = run("llama-perplexity", *compared, last_words="Same top p:")

    def theirs(label):
        return float(re.search(label + r"\s*([0-9.]+)", done.stdout + done.stderr)[1])

    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    report = evaluate_models(folder, "q.gguf", text=text, tokens=1024, threads=1)
    (ours,) = report.models
    assert (report.tokens, report.scored) == (1024, 510)
    assert ours.mean_kld == pytest.approx(theirs(r"Mean\s+KLD:"), rel=0.05)
    assert ours.mean_kld_error == pytest.approx(theirs(r"Mean\s+KLD:.*±"), rel=0.15)
    assert ours.median_kld == pytest.approx(theirs(r"Median\s+KLD:"), rel=0.15)
    assert ours.p99_kld == pytest.approx(theirs(r"99.0%\s+KLD:"), rel=0.15)
    assert ours.same_top == pytest.approx(theirs("Same top p:") / 100, abs=0.03)
    assert ours.same_top_error == pytest.approx(theirs("Same top p:.*±") / 100, rel=0.15)
    assert ours.perplexity == pytest.approx(theirs(r"Mean PPL\(Q\)\s*:"), rel=0.02)
    assert report.original_perplexity == pytest.approx(theirs(r"Mean PPL\(base\)\s*:"), rel=0.01)


def test_several_files_as_json_and_as_a_chart(cli):
    files = ["in.gguf", *with_quants(runnable.decoder(), "q8_0", "q4_0")]
    status, out, _ = cli("evaluate in.gguf", *files, "--tokens 256 --threads 1 --json --plot a.svg")
    report = json.loads(out)
    assert (status, report["version"], report["text"]) == (0, 1, None)
    assert [(m["path"], m["nbytes"]) for m in report["models"]] == [
        (name, Path(name).stat().st_size) for name in files
    ]
    same, fine, coarse = report["models"]
    assert same["mean_kld"] < 1e-6 < fine["mean_kld"] < coarse["mean_kld"] < coarse["p99_kld"]
    assert same["same_top"] == 1 and same["perplexity"] == report["original_perplexity"]
    assert "q4_0" in Path("a.svg").read_text()


def test_progress_counts_every_pass_once():
    steps = []
    files = with_quants(runnable.decoder(), "q8_0", "q4_0")
    evaluate_models("in.gguf", files, tokens=64, threads=1, progress=lambda *s: steps.append(s))
    assert steps == sorted(steps) and (steps[0], steps[-1]) == ((0, 3 * 64), (3 * 64, 3 * 64))


@pytest.mark.parametrize(("share", "scored"), [(0.5, 31), (0, 63), (0.125, 55)])
def test_scoring_starts_where_a_benchmark_says(share, scored):
    runnable.write_decoder("in.gguf")
    file = ModelFile("in.gguf", "in.gguf", 1)
    task = partial(record, evaluation_text(), 64, "outputs", context_share=share)
    recording = run_model(task, file)
    figures = run_model(partial(score, recording), file)
    assert recording.scored == scored
    assert figures["mean_kld"] < 1e-6 and figures["perplexity"] == recording.perplexity


def test_most_of_each_chunk_is_scored_on_any_number_of_threads():
    files = with_quants(runnable.decoder(), "q4_0")
    one, two = (evaluate_models("in.gguf", files, tokens=64, threads=n) for n in (1, 2))
    assert (one.tokens, one.scored) == (64, 59) and one.models == two.models


@pytest.mark.parametrize(("rows", "stages"), [(20, 1), (59, 1), (20, 2)])
def test_a_large_vocabulary_is_run_in_batches_with_the_same_result(rows, stages, monkeypatch):
    runnable.write_decoder("in.gguf", context_length=64)
    file, heights, run = ModelFile("in.gguf", "in.gguf", 1), [], LoadedModel.run
    whole = record(evaluation_text(), 128, "outputs", file, context_share=1 / 16)
    monkeypatch.setattr("ggmlq.evaluation.scoring._MOST_LOGITS", rows * whole.width)
    monkeypatch.setattr(LoadedModel, "run", lambda *c: heights.append(len(x := run(*c))) or x)
    placement = Placement(Footprint(layers=(1,) * stages), memory=1)
    figures = score(whole, replace(file, placement=placement, scratch="."))
    assert (max(heights), sum(heights)) == (rows, 120 * stages) and figures["mean_kld"] < 1e-5
    assert figures["perplexity"] == pytest.approx(whole.perplexity, rel=1e-3)


def test_an_encoder_with_a_decoder(cli):
    files = with_quants(runnable.encoder_and_decoder(), "q8_0", "q4_0")
    out = cli("evaluate in.gguf", *files, "--tokens 512 --threads 1").out
    fine, coarse = (float(line.split()[3]) for line in out.splitlines()[1:3])
    assert fine < coarse and "255 tokens of ggmlq's evaluation text" in out


def test_embedding_models_are_compared_by_cosine():
    files = with_quants(runnable.decoder(pooling_type=1), "q8_0", "q4_0")
    report = evaluate_models("in.gguf", files, tokens=512, threads=1)
    fine, coarse = report.models
    assert 0.8 < coarse.min_cosine < coarse.mean_cosine < fine.mean_cosine < 1
    assert (report.scored, fine.mean_kld, fine.perplexity) == (4, None, None)


def reranker(**keys):
    tensors, metadata = runnable.decoder(pooling_type=4)
    tensors["cls.output.weight"] = tensors.pop("output.weight")[:2]
    for layer in range(runnable.LAYERS):
        for part in "qk":
            tensors[f"blk.{layer}.attn_{part}_norm.weight"] = np.ones(32, np.float32)
    metadata = {key.replace("llama.", "qwen3."): value for key, value in metadata.items()}
    keys |= {"general.architecture": "qwen3", "qwen3.classifier.output_labels": ["yes", "no"]}
    return tensors, metadata | keys


@pytest.mark.parametrize("keys", [{}, {"tokenizer.chat_template.rerank": "{query}</s>{document}"}])
def test_a_rerankers_scores_are_compared(cli, keys):
    tensors, metadata = reranker(**keys)
    files = ["in.gguf", *with_quants((tensors, metadata), "q4_0"), "reversed.gguf"]
    write_gguf(files[2], tensors | {"cls.output.weight": -tensors["cls.output.weight"]}, metadata)
    report = evaluate_models("in.gguf", files, tokens=1100, threads=1)
    same, coarse, reverse = report.models
    assert (report.scored, report.scored_unit, same.mean_cosine) == (8, "pair", None)
    assert (same.max_score_change, same.same_order, same.same_top) == (0, 1, 1)
    assert 0 < coarse.mean_score_change < coarse.max_score_change < reverse.max_score_change
    assert (reverse.same_order, reverse.same_top) == (0, 0) and coarse.same_order > 0.5
    out = cli("evaluate in.gguf reversed.gguf --tokens 32 --threads 1 --plot a.svg").out
    assert "same order" in out and "2 pairs" in out and "of a score" in Path("a.svg").read_text()


def test_a_chart_that_exists_is_kept(cli):
    Path("a.svg").write_text("mine")
    status, _, err = cli("evaluate in.gguf q.gguf --plot a.svg")
    assert status == 1 and "--force" in err and Path("a.svg").read_text() == "mine"


def test_a_chart_that_appears_meanwhile_is_kept(cli):
    runnable.write_decoder("in.gguf")
    with watching(lambda *step: Path("a.svg").write_text("mine")):
        status, _, err = cli("evaluate in.gguf in.gguf --tokens 32 --threads 1 --plot a.svg")
    assert status == 1 and "--force" in err and Path("a.svg").read_text() == "mine"


def test_files_that_do_not_run():
    runnable.write_decoder("in.gguf")
    tensors, metadata = runnable.decoder()
    write_gguf("lacking.gguf", {k: v for k, v in tensors.items() if "1.ffn_up" not in k}, metadata)
    write_gguf("aborts.gguf", tensors, metadata | {"llama.expert_used_count": Typed(U32, 3)})
    write_gguf("other.gguf", tensors, metadata | {"tokenizer.ggml.tokens": ["a", "b"]})
    tensors["output.weight"][5, 5] = np.nan
    write_gguf("damaged.gguf", tensors, metadata)
    for name, words in {
        "lacking.gguf": ("cannot load", "blk.1.ffn_up.weight"),
        "aborts.gguf": ("llama.cpp", "n_expert_used"),
        "damaged.gguf": ("NaN",),
    }.items():
        with refused(name, *words, error=RuntimeFailedError):
            evaluate_models("in.gguf", name, tokens=32, threads=1)
    with refused("other.gguf", "not made from", "2 tokens", "259 tokens"):
        evaluate_models("in.gguf", "other.gguf")
    runnable.write_decoder("embeds.gguf", pooling_type=1)
    with refused("embeds.gguf", "an embedding model", "a language model"):
        evaluate_models("in.gguf", "embeds.gguf", tokens=32, threads=1)


def test_an_architecture_that_llama_cpp_lacks():
    tensors, metadata = runnable.decoder()
    write_gguf("in.gguf", tensors, metadata | {"general.architecture": "unheard"})
    with refused("in.gguf", "unheard", error=UnknownArchitectureError):
        evaluate_models("in.gguf", "in.gguf", tokens=32, threads=1)


def test_a_file_that_changes_meanwhile_is_refused():
    files = with_quants(runnable.decoder(), "q8_0")

    def change(done, total):
        if done == total:
            with open(files[0], "ab") as file:
                file.write(b"more")

    with pytest.raises(ValueError, match="changed"):
        evaluate_models("in.gguf", files, tokens=32, threads=1, progress=change)
