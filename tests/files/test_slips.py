"""What people type by mistake or from habit, and what they expect of Python objects."""

import json
import os
import pickle
import pydoc
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import quantize_file
from ggmlq.files import output_file
from testkit import checkpoints
from testkit.builders import legacy_bytes, legacy_tensors, transformer, write_gguf
from testkit.support import (
    COMMAND,
    contents,
    metadata_of,
    needs_posix,
    plan,
    refused,
    types_in,
    warned,
)


@pytest.fixture
def whisper():
    converted, copied = legacy_tensors("whisper", width=256)
    Path("in.bin").write_bytes(legacy_bytes("whisper", converted | copied))
    return "in.bin"


def test_a_target_in_the_destinations_place(cli, model):
    Path("old.gguf").write_text("older")
    for name in ("out.gguf", "old.gguf", "out"):
        status, _, err = cli("quantize in.gguf q4_k_m", name)
        assert status == 1 and "order is swapped" in err
    assert "order is swapped" in cli("quantize in.gguf recipe.toml old.gguf").err
    status, _, err = cli("quantize in.gguf q4_k_m q8_0")
    assert status == 1 and "both targets" in err and "release" in err
    assert not os.path.exists("q4_k_m") and cli("quantize in.gguf ./q4_k_m q8_0").status == 0
    status, _, err = cli("quantize in.gguf q4_k_m q5_k_m q8_0")
    assert status == 2 and "release" in err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("fp16", "f16"), ("float32", "f32"), ("bfloat16", "bf16"), ("60k", "60KB"), (".06M", "60KB")],
)
def test_other_spellings(model, typed, meant):
    assert types_in(plan(model, typed)) == types_in(plan(model, meant))


@pytest.mark.parametrize(("wide", "plain"), [("Q4_K_L", "q4_k_m"), ("q3_k_xl", "q3_k_l")])
def test_presets_with_a_wide_embedding_and_output(model, wide, plain):
    ends = {"output_tensor_type": "q8_0", "token_embedding_type": "q8_0"}
    assert quantize_file(model, "a.gguf", wide).target == wide.upper()
    quantize_file(model, "b.gguf", plain, **ends)
    assert contents(".")["a.gguf"] == contents(".")["b.gguf"]


def test_llama_quantizes_other_flags(cli, model):
    assert cli("quantize -t 4 --max-buffer-size 512 in.gguf out.gguf q4_0")[::2] == (0, "")


@pytest.mark.parametrize(("target", "words"), [("4,5bpw", "comma"), ("4.5", "no unit")])
def test_mistyped_sizes(model, whisper, target, words):
    for source in (model, whisper):
        with refused(words, "4.5bpw"):
            plan(source, target)


def test_a_size_for_a_legacy_file_gives_the_best_type_that_fits(whisper):
    sizes = {name: plan(whisper, name).nbytes for name in ("F16", "Q6_K", "Q5_K", "Q5_1", "Q2_K")}
    assert plan(whisper, f"{sizes['F16']}B").target == "F16"
    assert plan(whisper, f"{sizes['Q6_K']}B").target == "Q6_K"
    assert plan(whisper, f"{sizes['Q5_1']}B").target == "Q5_K"
    with refused("smallest is Q2_K", sizes["Q2_K"]):
        plan(whisper, f"{sizes['Q2_K'] - 1}B")


def test_a_legacy_file_that_is_named_as_a_gguf(whisper):
    with refused("out.gguf", "legacy", ".bin"):
        quantize_file(whisper, "out.gguf", "q8_0")
    assert not warned(quantize_file(whisper, "out.bin", "q8_0"), "legacy")


@pytest.mark.parametrize("options", [{"target": "q4_0", "pure": True}, {"target": "f32"}], ids=str)
def test_a_tensor_type_applies_without_a_mixture(model, options):
    report = plan(model, tensor_type={"attn_q": "q6_k"}, **options)
    assert report.tensors["blk.2.attn_q.weight"].qtype.name == "Q6_K" and not report.warnings


def shell(line):
    command = ["sh", "-c", f'"$@" {line}', "sh", *COMMAND]
    return subprocess.run(command, capture_output=True, text=True)


@needs_posix
@pytest.mark.parametrize("streams", [">&-", "2>&-", "<&- >&- 2>&-", "--json | true", "2>&1 | true"])
def test_closed_streams(streams):
    write_gguf("in.gguf", *transformer(layers=40, width=32, rows=2))
    quantize_file("in.gguf", "expected.gguf", "q4_k")
    done = shell(f"quantize in.gguf out.gguf q4_k {streams}")
    assert done.returncode == 0 and "Traceback" not in done.stderr and "ignored" not in done.stderr
    assert ("Fallback" in done.stderr) == ("2>" not in streams)
    assert contents(".")["out.gguf"] == contents(".")["expected.gguf"]


@needs_posix
def test_standard_output_as_a_file_keeps_its_earlier_lines(model):
    Path("log").write_text("earlier\n")
    assert shell("quantize in.gguf q4_0 --dry-run --save-recipe /dev/stdout >> log").stderr == ""
    text = Path("log").read_text()
    assert text.startswith("earlier\nversion = 1\n") and "Would write" in text
    assert shell("quantize in.gguf /dev/stdout q4_0 >> log").returncode == 1
    assert Path("log").read_text() == text


def test_leftovers_go_but_a_live_runs_files_stay(model):
    stale = [".out.gguf.0123456789ab.tmp", ".out-00002-of-00009.gguf.ba9876540001.tmp"]
    others = [".other.gguf.aaaaaaaa0000.tmp", ".out.gguf.mine.tmp"]
    for name in stale + others:
        Path(name).write_text("left")

    def run_again(done, total):
        if done == total:
            quantize_file(model, "out.gguf", "q8_0", split_max_size="10K")

    first = quantize_file(model, "out.gguf", "q4_0", split_max_size="10K", progress=run_again)
    assert sorted(name for name in contents(".") if name.endswith(".tmp")) == others
    assert sum(map(os.path.getsize, first.destinations)) == first.nbytes


def test_a_file_that_is_not_sized_first_has_the_same_bytes(model, whisper, monkeypatch):
    write_gguf("padded.gguf", {"a.weight": np.ones((3, 32), np.float16)})
    for source in (model, whisper, "padded.gguf"):
        quantize_file(source, "sized", "q4_0", force=True)
        with monkeypatch.context() as patch:
            patch.setattr(output_file, "_SIZED_FIRST", False)
            patch.delattr(os, "ftruncate")
            quantize_file(source, "grown", "q4_0", threads=3, force=True)
        assert contents(".")["grown"] == contents(".")["sized"]


def test_hints_that_would_not_help_are_left_out(cli, model):
    assert "--imatrix" in cli("quantize in.gguf 1bpw").err
    write_gguf("odd.gguf", *transformer(width=96))
    assert "--imatrix" not in cli("quantize odd.gguf 1bpw").err
    assert "Closest" not in cli("quantize in.gguf out.gguf model-f32.txt").err


def test_odd_rows_are_mentioned_once_with_a_size_that_works():
    write_gguf("in.gguf", *transformer(layers=8, width=576, rows=32))
    [warning] = plan("in.gguf", "q4_k_m").warnings
    size = next(word for word in warning.split() if word.endswith("bpw"))
    assert "576" in warning and not plan("in.gguf", size).warnings


@pytest.mark.parametrize("dtype", ["I32", "F4"])
def test_inspect_shows_weights_that_cannot_be_converted(cli, tmp_path, dtype):
    checkpoints.checkpoint(tmp_path / "model", quantization_config={"quant_method": "gptq"})
    stored = {"layers.0.qweight": (dtype, (8, 8), bytes(256 if dtype == "I32" else 32))}
    checkpoints.raw_safetensors(tmp_path / "model" / "model.safetensors", stored)
    for source in ("model", "model/model.safetensors"):
        status, out, err = cli("inspect --json", source)
        assert status == 0 and "cannot be converted" in err
        assert [(t["name"], t["qtype"]) for t in json.loads(out)["tensors"]] == [(*stored, dtype)]


def test_tensors_by_name(model):
    with ggmlq.open_model(model) as opened:
        for tensors in (opened.tensors, pickle.loads(pickle.dumps(plan(model, "q4_0"))).tensors):
            assert isinstance(tensors, tuple) and tensors[tensors[5].name] is tensors[5]
            assert "output.weight" in tensors and tensors[0] in tensors and "x" not in tensors
            with pytest.raises(KeyError, match=r"Closest: output\.weight"):
                tensors["output"]


def test_reports_and_help_are_short(model):
    report = quantize_file(model, "out.gguf", "q4_0")
    assert "out.gguf" in repr(report) and len(repr(report)) < 120 > len(repr(report.tensors[0]))
    text = pydoc.render_doc(quantize_file)
    assert "collections.abc" not in text and "a calibration file" in text


def test_plain_values_as_overrides(model):
    given = {"a": "Mine: v2", "b": "str:int:3", "c": "int:3", "d": np.int64(4), "e": np.True_}
    quantize_file(model, "out.gguf", "copy", override_kv=given)
    assert [metadata_of("out.gguf")[key] for key in given] == ["Mine: v2", "int:3", 3, 4, True]


def test_errors_name_keywords_in_python_and_flags_on_the_command_line(cli, model):
    quantize_file(model, "q8.gguf", "q8_0")
    assert "pass --allow-requantize." in cli("quantize q8.gguf q4_0").err
    with refused("pass allow_requantize=True."):
        plan("q8.gguf", "q4_0")
