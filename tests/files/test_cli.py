import inspect
import json
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, quantize_file
from ggmlq.plan.presets import PRESETS
from testkit import checkpoints
from testkit.builders import legacy_bytes, transformer, weights, write_gguf
from testkit.support import COMMAND, contents, float_tensors, needs_posix, relative_rmse, run_python


def widest(text):
    return max(
        sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line)
        for line in text.splitlines()
    )


@pytest.mark.parametrize(
    ("words", "destination", "target"),
    [
        ("in.gguf out.gguf Q4_K_M", "out.gguf", "Q4_K_M"),
        ("in.gguf out.gguf 7 2", "out.gguf", "Q8_0"),
        ("in.gguf out 2", "out", "Q4_0"),
        ("in.gguf 7b.gguf q8_0 -1", "7b.gguf", "Q8_0"),
        ("in.gguf q4_k_m", "ggml-model-Q4_K_M.gguf", "Q4_K_M"),
        ("in.gguf q8_0 2", "ggml-model-Q8_0.gguf", "Q8_0"),
        ("./in.gguf 15 0", os.path.join(".", "ggml-model-Q4_K.gguf"), "Q4_K_M"),
        ("in.gguf 6bpw 1", "ggml-model-6bpw.gguf", "6bpw"),
        ("--pure in.gguf --threads=1 out.gguf --effort FAST 0 --strict", "out.gguf", "F32"),
    ],
)
def test_positional_forms(cli, model, words, destination, target):
    status, out, err = cli("quantize", words, "--json")
    report = json.loads(out)
    assert (status, err, report["destinations"], report["target"]) == (0, "", [destination], target)
    assert os.path.getsize(destination) == report["nbytes"]


@pytest.mark.parametrize(
    "words",
    ["", "quantise a b", "quantize in.gguf", "quantize in.gguf out.gguf", "quantize a b q4_0 x",
     "quantize a b q4_0 1 2", "quantize a b q4_0 --dry", "quantize a b q4_0 --effort max",
     "quantize a b q4_0 --imatrix", "inspect", "compare a", "types x", "--json inspect a"],
)  # fmt: skip
def test_wrong_usage_exits_with_2(cli, words):
    status, out, err = cli(words)
    assert (status, out) == (2, "") and err.startswith("usage: ggmlq")


@pytest.mark.parametrize(
    ("words", "cause"),
    [("quantize no.gguf out.gguf q4_0", "no.gguf"), ("quantize in.gguf q4_9", "Closest"),
     ("quantize in.gguf no.toml", "no.toml"), ("quantize in.gguf q4_0 --imatrix no", "no:"),
     ("quantize in.gguf q4_0 --prune-layers x", "--prune-layers"), ("inspect no.gguf", "no.gguf"),
     ("compare in.gguf in.gguf --plot x.txt", ".png")],
)  # fmt: skip
def test_failures_are_one_line_and_exit_with_1(cli, model, words, cause):
    status, out, err = cli(words)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("ggmlq: error: ") and cause in err
    assert list(contents(".")) == [model]


def test_every_flag_is_a_keyword_and_the_reverse(cli):
    flags = set(re.findall(r"^  --([a-z-]+)", cli("quantize --help").out, re.M)) - {
        "json",
        "quiet",
        "verbose",
        "max-buffer-size",
        "no-lora",
    }
    parameters = inspect.signature(quantize_file).parameters.values()
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"progress"}
    named = {
        flag.replace("no-estimate", "estimate").replace("no-feedback", "feedback") for flag in flags
    }
    assert {name.replace("-", "_") for name in named} == keywords


def test_flags_reach_their_keywords(cli, model, imatrix):
    flags = "--prune-layers 0 --prune-layers 2-3 --no-estimate-importance --effort best"
    flags += " --exclude attn_k"
    assert (
        cli(
            "quantize in.gguf a.gguf q4_0", flags, "--imatrix", imatrix, "--include-weights ffn"
        ).status
        == 0
    )
    keywords = {"estimate_importance": False, "exclude": "attn_k", "include_weights": "ffn"}
    quantize_file(
        model, "b.gguf", "q4_0", prune_layers=[0, 2, 3], effort="best", imatrix=imatrix, **keywords
    )
    assert contents(".")["a.gguf"] == contents(".")["b.gguf"]


@pytest.mark.parametrize("command", ["", "quantize", "inspect", "compare", "types"])
def test_help(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = cli(command, "--help")
    assert status == 0 and out.startswith(f"usage: ggmlq {command}") and widest(out) <= 80


def test_version_and_starting_without_numpy(cli):
    assert cli("--version").out == f"ggmlq {ggmlq.__version__}\n"
    code = "import ggmlq.cli; print('numpy' in sys.modules)"
    assert run_python(code).stdout == "False\n"  # so that `main` can still configure it


def test_quiet_prints_only_warnings_and_the_library_prints_nothing(cli, capsys):
    write_gguf("in.gguf", {"a.weight": weights(2, 32)})
    assert cli("quantize in.gguf out.gguf q4_0 --quiet") == (0, "", "")
    status, out, err = cli("quantize in.gguf out.gguf q4_k --quiet", "--force")
    assert (status, out) == (0, "") and err.startswith("ggmlq: warning: Fallback")
    assert quantize_file("in.gguf", "out.gguf", "q4_k", force=True).warnings
    assert capsys.readouterr() == ("", "")


def test_report_starts_with_a_summary_and_shows_each_tensor_on_request(cli, model):
    out = cli("quantize in.gguf out.gguf q4_0").out
    assert out.startswith("Wrote out.gguf (Q4_0) in ") and "blk." not in out
    assert all(word in out for word in ("bits per weight", "relative RMSE", "base type"))
    out = cli("quantize in.gguf out.gguf q4_0 --verbose", "--force").out
    assert re.search(r"^blk.3.attn_q.weight +8x256 +Q4_0 +\d\.\d\d% +[▁-█]{16}$", out, re.M)


def test_dry_run_shows_whole_reasons(cli):
    write_gguf("in.gguf", *transformer(layers=32, width=576, rows=1536, hidden=1536, hollow=True))
    out = cli("quantize in.gguf q4_k_m --dry-run").out
    assert "rows of 576 do not fit Q4_K" in out
    assert "feed-forward outputs in the outer layers and every third" in " ".join(out.split())
    assert out.startswith("Would write") and list(contents(".")) == ["in.gguf"]


@pytest.mark.parametrize("flag", ["", "--dry-run"])
def test_report_of_1000_tensors_is_short_and_narrow(cli, flag):
    tensors, metadata = transformer("mine", layers=100, experts=2, rows=2, hidden=288)
    tensors |= {f"{'犬' * 60}.weight": weights(2, 32), f"{'long.' * 30}weight": weights(2, 32)}
    write_gguf("in.gguf", tensors, metadata)
    out = cli("quantize in.gguf out.gguf q4_k_m", flag).out
    assert len(tensors) > 1000 and widest(out) <= 80 and out.count("\n") < 25
    assert widest(cli("quantize in.gguf q4_k_m --dry-run --verbose").out) <= 80
    for command in ("inspect in.gguf", "compare in.gguf out.gguf")[: 1 if flag else 2]:
        short, full = cli(command).out, cli(command, "--verbose").out
        assert widest(short + full) <= 80 and short.count("\n") < 60 < 500 < full.count("\n")
        assert re.search(r"^blk.N.attn_q.weight +0-99 ", short, re.M)


def test_progress_is_called_in_order_up_to_the_total(tensors, model):
    calls, total = [], sum(tensor.size for tensor in tensors.values())
    quantize_file(model, "out.gguf", "q4_0", threads=3, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, total), (total, total))


@needs_posix
@pytest.mark.parametrize(("flags", "shown"), [([], True), (["--quiet"], False)])
def test_progress_bar_on_a_terminal(model, flags, shown):
    import termios

    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run([*COMMAND, "quantize", model, "q4_0", *flags], stderr=terminal, check=True)
    os.write(terminal, b"end")
    text = b""
    while not text.endswith(b"end"):
        text += os.read(reader, 4096)
    for descriptor in (reader, terminal):
        os.close(descriptor)
    assert (b"ETA" in text) == shown


def test_output_that_is_not_unicode(model):
    os.rename(model, "犬.gguf")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [*COMMAND, "quantize", "犬.gguf", "é.gguf", "q4_0"], env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"") and b"\\xe9.gguf" in done.stdout


def test_a_closed_pipe_is_no_traceback(model):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", model], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_json_fields_of_quantize(cli, model):
    report = json.loads(cli("quantize in.gguf out.gguf q4_0 --json").out)
    fields = """version source destinations format target effort dry_run source_nbytes nbytes
        bits_per_weight relative_rmse histogram seconds warnings notices tensors memory projector"""
    assert list(report) == fields.split() and report["version"] == 1
    tensor = report["tensors"][2]
    assert 0 < tensor.pop("max_error") < tensor.pop("relative_rmse") < 0.1
    assert sum(tensor.pop("histogram")) == 16 * 256
    assert tensor == {
        "name": "token_embd.weight", "section": None, "shape": [16, 256], "source_qtype": "F16",
        "qtype": "Q4_0", "source_nbytes": 8192, "nbytes": 2304, "reason": "base type",
        "fallback_from": None, "importance": None,
    }  # fmt: skip
    same = quantize_file(model, "out.gguf", "q4_0", force=True).to_dict()
    assert same | {"seconds": 0, "tensors": 0} == report | {"seconds": 0, "tensors": 0}


def test_inspect(cli):
    write_gguf("in.gguf", {"a": weights(2, 32)}, {"nan": float("nan"), "tokens": [b"\xff"] * 999})
    assert json.loads(cli("inspect in.gguf --json").out) == {
        "version": 1, "path": "in.gguf", "format": "gguf", "nbytes": os.path.getsize("in.gguf"),
        "bits_per_weight": 16, "metadata": {"nan": None, "tokens": ["\udcff"] * 999},
        "context": None, "memory": None,
        "tensors": [
            {"name": "a", "section": None, "shape": [2, 32], "qtype": "F16", "nbytes": 128}
        ],
    }  # fmt: skip
    out = cli("inspect in.gguf").out
    assert "999 x STRING" in out and re.search(r"^a +2x32 +F16 +128 B$", out, re.M)
    Path("in.bin").write_bytes(legacy_bytes("bark"))
    out = cli("inspect in.bin").out
    assert "coarse:model/wte/0" in out and "fine.n_embd" in out


def test_types_lists_every_type_and_preset(cli):
    out = cli("types").out
    first_words = {line.split()[0] for line in out.splitlines() if line}
    assert {qtype.name for qtype in QType} | set(PRESETS) <= first_words and widest(out) <= 80
    assert re.search(r"^Q5_0 +6 +8 +32 +5.5000", out, re.M)


def test_compare(cli, tensors, model):
    quantize_file(model, "q.gguf", "q4_k_m")
    decoded = float_tensors("q.gguf")
    decoded |= {"new": decoded.pop("output.weight"), "token_embd.weight": weights(3, 256)}
    decoded["output_norm.weight"] = decoded["output_norm.weight"][None]
    decoded["blk.1.attn_norm.weight"][5] = np.nan
    write_gguf("changed.gguf", decoded)
    result = json.loads(cli("compare in.gguf changed.gguf --json").out)
    damaged, *rows = result.pop("tensors")
    assert 0.03 < result.pop("relative_rmse") < 0.1
    assert result == {
        "version": 1, "original": "in.gguf", "quantized": "changed.gguf",
        "only_in_original": ["output.weight"], "only_in_quantized": ["new"],
        "shape_mismatches": [
            {"name": "token_embd.weight", "original_shape": [16, 256], "shape": [3, 256]}
        ],
    }  # fmt: skip
    assert damaged == {
        "name": "blk.1.attn_norm.weight", "section": None, "shape": [256], "original_qtype": "F32",
        "qtype": "F32", "relative_rmse": 0, "max_error": 0, "not_finite": 1,
    }  # fmt: skip
    errors = [row["relative_rmse"] for row in rows]
    expected = [relative_rmse(tensors[row["name"]], decoded[row["name"]]) for row in rows]
    assert errors == sorted(errors, reverse=True) == pytest.approx(expected, rel=1e-4)
    out = cli("compare in.gguf changed.gguf --verbose").out
    assert out.splitlines()[6].startswith(rows[0]["name"])
    assert "shape 16x256 against 3x256" in out and "3 were not compared" in out


def test_compare_tells_the_sections_of_a_bundle_apart(cli):
    Path("in.bin").write_bytes(legacy_bytes("bark"))
    quantize_file("in.bin", "out.bin", "q4_0")
    assert "18 tensors differ" in cli("compare in.bin out.bin").out
    assert "0 tensors differ" in cli("compare out.bin out.bin").out


def test_plot_without_matplotlib_says_what_to_install(cli, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = cli("compare in.gguf in.gguf --plot x.png")
    assert (status, out) == (1, "") and "matplotlib" in err


@pytest.mark.peer
def test_plot(cli, model):
    import matplotlib

    quantize_file(model, "q.gguf", "q4_k_m")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert cli("compare in.gguf q.gguf --plot x.svg")[::2] == (0, "")
    labels = re.findall(r">([^<>]+)</text>", Path("x.svg").read_text())
    assert {"layer", "relative RMSE", "attn_v", "ffn_down", "token_embd"} <= set(labels)
    assert cli("compare in.gguf in.gguf --plot x.PNG").status == 0
    assert Path("x.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("dtype", ["I32", "F4"])
def test_inspect_shows_weights_that_cannot_be_converted(cli, tmp_path, dtype):
    checkpoints.checkpoint(tmp_path / "model", quantization_config={"quant_method": "gptq"})
    stored = {"layers.0.qweight": (dtype, (8, 8), bytes(256 if dtype == "I32" else 32))}
    checkpoints.raw_safetensors(tmp_path / "model" / "model.safetensors", stored)
    for source in ("model", "model/model.safetensors"):
        status, out, err = cli("inspect --json", source)
        assert status == 0 and "cannot be converted" in err
        assert [(t["name"], t["qtype"]) for t in json.loads(out)["tensors"]] == [(*stored, dtype)]
