"""The one projector of a multimodal model's release."""

from pathlib import Path

import pytest

import ggmlq
from testkit.checkpoints import adapter
from testkit.seeing import TOWER, smolvlm
from testkit.support import raw_tensors, refused, warned

from .folders import card, front, models, uploaded

NAME = "mmproj-Seer-1M-F16.gguf"


@pytest.fixture
def seer(tmp_path):
    smolvlm(tmp_path / "Seer-1M")
    return tmp_path / "Seer-1M"


def test_it_is_on_the_card_and_in_the_upload(seer):
    report = ggmlq.release_model(seer, "out", ["q8_0", "q4_0"])
    assert models() == ["Seer-1M-Q4_0.gguf", "Seer-1M-Q8_0.gguf", NAME]
    assert NAME in uploaded(report) and Path(report.projector) == Path("out", NAME)
    assert f"--mmproj {NAME} --image" in card() and "text only" not in card()
    assert front()["pipeline_tag"] == "image-text-to-text"


def test_later_runs_keep_replace_or_leave_it(seer):
    first = Path(ggmlq.release_model(seer, "out", "q8_0").projector).stat()
    assert Path(ggmlq.release_model(seer, "out", "q4_0").projector).stat().st_ino == first.st_ino
    report = ggmlq.release_model(seer, "out", "q8_0", mmproj="none")
    assert NAME not in uploaded(report) and "text only" in card() and NAME in models()
    report = ggmlq.release_model(seer, "out", "q8_0", mmproj="q8_0")
    assert models()[2:] == ["mmproj-Seer-1M-Q8_0.gguf"] and all(f.kept for f in report.files)


def test_somebody_elses_file_is_not_replaced(seer):
    Path("out").mkdir()
    Path("out", NAME).write_text("mine")
    with refused(NAME, "in the way"):
        ggmlq.release_model(seer, "out", "q8_0")
    assert models() == [NAME] and Path("out", NAME).read_text() == "mine"


def test_the_one_beside_a_gguf_source_is_taken(seer):
    ggmlq.quantize_file(seer, "other.gguf", "f16", override_kv={"general.name": "Other"})
    ggmlq.quantize_file(seer, "in.gguf", "f16", mmproj="none")
    report = ggmlq.release_model("in.gguf", "out", "q8_0")
    assert report.projector is None and warned(report, "mmproj-other.gguf", "mmproj-in.gguf")

    ggmlq.quantize_file(seer, "wide.gguf", "f16", mmproj="f32")
    ggmlq.quantize_file(seer, "half.gguf", "f16")
    report = ggmlq.release_model("in.gguf", "out", "q8_0")
    assert Path(report.projector).read_bytes() == Path("mmproj-half.gguf").read_bytes()
    assert Path(report.projector).name == NAME and "text only" not in card()

    ggmlq.quantize_file(seer, "in.gguf", "f16", mmproj="q8_0", force=True)
    report = ggmlq.release_model("in.gguf", "out", "q8_0")
    assert raw_tensors(report.projector) == raw_tensors("mmproj-in.gguf")
    assert report.projector.endswith("Q8_0.gguf")


def test_it_is_not_taken_without_an_adapters_change(seer, tmp_path):
    ggmlq.quantize_file(seer, "in.gguf", "f16")
    widths = {"text_model.layers.0": 64, "vision_model.encoder.layers.0": TOWER}
    shapes = {}
    for layer, width in widths.items():
        shapes[f"model.{layer}.self_attn.q_proj.lora_A.weight"] = (4, width)
        shapes[f"model.{layer}.self_attn.q_proj.lora_B.weight"] = (width, 4)
    adapter(tmp_path / "a", shapes)
    with refused("also changes", "vision_model"):
        ggmlq.release_model("in.gguf", "out", "q8_0", lora=tmp_path / "a")
