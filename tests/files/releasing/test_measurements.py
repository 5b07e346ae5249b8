"""The steps of a release that run the model in llama.cpp."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from ggmlq import evaluate_models, quantize_file, release_model
from ggmlq.errors import RuntimeFailedError
from ggmlq.measuring import child
from testkit.builders import write_gguf
from testkit.encoders import add_modules, bert_checkpoint
from testkit.runnable import decoder, write_decoder
from testkit.support import contents, metadata_of, refused, warned

from ..test_evaluate import reranker
from .folders import NAMED, card, kept, models, uploaded

pytestmark = pytest.mark.peer


def test_calibrated_evaluated_and_continued(monkeypatch):
    write_decoder("in.gguf")
    text = Path("my data.txt").absolute()
    text.write_text("".join(f"Line {n} of the text.\n" for n in range(1500)))
    options = {"text": text, "tokens": 512, "threads": 1, "metadata": NAMED}
    report = release_model("in.gguf", "out", ["q8_0", "q4_0"], **options)
    assert report.skipped == () and warned(report, "Q4_0: Fallback")
    assert 0 < report.files[0].mean_kld < report.files[1].mean_kld
    file = report.files[1]
    assert f"| {file.mean_kld:.5f} ± {file.mean_kld_error:.5f} |" in card()
    assert f"| {file.same_top:.1%} ± {file.same_top_error:.1%} |" in card()
    assert "the publisher's text, which calibration did not see" in card()
    assert "(Tiny-1M.quality.png)" in card() and "unquantized GGUF's perplexity is" in card()
    assert all(b"my data" not in data for data in contents("out").values())
    assert "imatrix" not in report.upload_command + card()
    assert Path(report.chart).read_bytes().startswith(b"\x89PNG")
    assert all(os.getcwd().encode() not in data for data in contents("out").values())
    quantize_file("in.gguf", "alone.gguf", "q4_0", imatrix=report.imatrix, metadata=NAMED)
    assert Path("alone.gguf").read_bytes() == Path(report.files[1].paths[0]).read_bytes()

    monkeypatch.setattr("ggmlq.release.measurements.run_calibration", None)
    again = release_model("in.gguf", "out", "q5_0", **options)
    assert kept(again) == {"Q8_0": True, "Q5_0": False, "Q4_0": True}
    assert [file.mean_kld for file in again.files[::2]] == [f.mean_kld for f in report.files]
    assert again.files[0].mean_kld < again.files[1].mean_kld < again.files[2].mean_kld

    monkeypatch.setattr(child, "find_spec", lambda name: None)
    release_model("in.gguf", "out", "q8_0", **options | {"metadata": {"general.name": "New 1M"}})
    assert {"New-1M-Q8_0.gguf", "New-1M.imatrix.gguf"} < set(models())
    assert {"Tiny-1M-Q8_0.gguf", "Tiny-1M.imatrix.gguf"}.isdisjoint(models())
    assert "not measured" in card() and not os.path.exists(report.chart)


def test_room_for_the_logits_is_checked_before_calibrating(monkeypatch):
    write_decoder("in.gguf")
    vocabulary = len(decoder()[0]["token_embd.weight"])
    usage = SimpleNamespace(total=10**12, free=2 * vocabulary * 7680)  # for the logits alone
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr("ggmlq.release.measurements.run_calibration", None)
    with refused("The release needs about", "space"):
        release_model("in.gguf", "out", "q8_0", threads=1)
    usage.free //= 2
    write_gguf("embedder.gguf", *decoder(pooling_type=1))  # which saves no logits
    assert evaluate_models("embedder.gguf", "embedder.gguf", threads=1).scored_unit == "passage"


def test_a_long_calibration_asks_for_no_long_evaluation():
    write_decoder("in.gguf")
    Path("text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(1000)))
    report = release_model("in.gguf", "out", "q8_0", text="text.txt", tokens=8192, threads=1)
    assert report.files[0].mean_kld > 0 and not warned(report, "too short")


def test_an_embedder_is_judged_by_its_cosines():
    bert_checkpoint(Path("model"))
    add_modules(Path("model"))
    report = release_model("model", "out", "q8_0", tokens=128, threads=1)
    assert report.files[0].mean_cosine > 0.999 and "Mean cosine" in card()
    assert "--embeddings" in card() and Path(report.imatrix).name in uploaded(report)


def test_a_model_that_does_not_run_gets_no_card():
    write_decoder("in.gguf", block_count=3)
    with refused("in.gguf", "No card", error=RuntimeFailedError):
        release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    tensors, metadata = decoder()
    tensors["output_norm.weight"].fill(3e38)
    write_gguf("in.gguf", tensors, metadata)
    with refused("NaN", error=RuntimeFailedError):
        release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    assert not os.path.exists("out/README.md")


@pytest.mark.parametrize("step", ["run_calibration", "run_evaluation"])
def test_a_failure_of_llama_cpp_leaves_the_earlier_release_whole(step, monkeypatch):
    def killed(*arguments, **keywords):
        raise RuntimeFailedError("It was killed.")

    def published():
        return {name: data for name, data in contents("out").items() if name[0] != "."}

    write_decoder("in.gguf")
    release_model("in.gguf", "out", "q4_0", tokens=32, threads=1)
    before = published()
    with monkeypatch.context() as patch, refused("killed", "No card"):
        patch.setattr(f"ggmlq.release.measurements.{step}", killed)
        release_model("in.gguf", "out", "q4_0", tokens=64, threads=1)
    with monkeypatch.context() as patch, refused("were calibrated", "force"):
        patch.setattr(child, "find_spec", lambda name: None)
        release_model("in.gguf", "out", "q4_0", tokens=96)
    assert published() == before
    report = release_model("in.gguf", "out", "q4_0", tokens=64, threads=1)
    assert kept(report) == {"Q4_0": step == "run_evaluation"} and "on 64 tokens" in card()
    assert sorted(os.listdir("out")) == [".ggmlq-release.json", *uploaded(report)]


def test_the_chunk_size_reaches_the_calibration_and_the_card(cli):
    write_decoder("in.gguf", context_length=1024)
    release = partial(release_model, "in.gguf", "out", "q4_0", tokens=600, threads=1)
    release()
    out = cli("release in.gguf out q4_0 --tokens 600 --chunk-size 600 --threads 1 --json").out
    report = json.loads(out)
    assert metadata_of(report["imatrix"])["imatrix.chunk_size"] == 600
    assert not report["files"][0]["kept"] and "wrote, in chunks of 600." in card()
    with refused("chunk_size", "imatrix"):
        release(chunk_size=600, imatrix=report["imatrix"])


def test_a_reranker_is_judged_by_its_scores():
    write_gguf("model", *reranker())
    report = release_model("model", "out", ["q8_0", "q4_0"], tokens=256, threads=1)
    assert 0 < report.files[0].mean_score_change < report.files[1].mean_score_change
    assert "| Score change | Same order |" in card() and "cosine" not in card()


def test_an_unknown_architecture_is_still_written_but_a_short_text_is_refused():
    tensors, metadata = decoder()
    metadata = {key.replace("llama.", "future."): value for key, value in metadata.items()}
    write_gguf("in.gguf", tensors, metadata | {"general.architecture": "future"})
    report = release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    assert report.skipped == ("calibration", "evaluation", "chart") and len(models()) == 1
    assert warned(report, "not calibrated or evaluated", "in.gguf") and "were not run" in card()

    write_decoder("in.gguf")
    Path("short.txt").write_text("Too short.")
    with refused("short.txt is too short"):
        release_model("in.gguf", "other", "q8_0", text="short.txt", threads=1)
    assert not os.path.exists("other")
