"""Values, shapes and files that break other quantizers."""

import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, open_model, quantize_file
from testkit.builders import Stored, legacy_bytes, legacy_tensors, weights, write_gguf
from testkit.support import (
    contents,
    encoded,
    entry,
    float_tensors,
    needs_posix,
    plan,
    raw_tensors,
    refused,
    types_in,
    warned,
)

NAME = "blk.0.ffn_up.weight"


def write_one(tensor):
    return write_gguf("in.gguf", {NAME: tensor})


def with_value(value, dtype=np.float32):
    x = weights(4, 256, dtype=dtype)
    x[2, 77] = value
    return x


def as_bfloat16(x):
    return Stored(x.shape, QType.BF16, encoded(x, "bf16"))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("target", ["q4_0", "q8_0", "q4_k_m", "iq3_s"])
def test_values_that_are_not_finite_are_refused_by_index(value, word, target):
    write_gguf("in.gguf", {NAME: with_value(value), "other.weight": weights(256, 256)})
    with refused("in.gguf", NAME, word, "(2, 77)"):
        quantize_file("in.gguf", "out.gguf", target)


def test_the_index_counts_from_the_start_of_a_large_tensor():
    x = np.zeros((3, 700, 512), np.float16)
    x[2, 699, 5] = np.nan
    converted, copied = legacy_tensors("gpt2", width=576)
    converted["model/h0/mlp/c_fc/w"][2099, 5] = np.nan
    Path("in.bin").write_bytes(legacy_bytes("gpt2", converted | copied))
    write_one(x)
    with refused("(2, 699, 5)"):
        quantize_file("in.gguf", "out.gguf", "q4_0")
    with refused("in.bin", "model/h0/mlp/c_fc/w", "(2099, 5)"):
        quantize_file("in.bin", "out.bin", "q4_0")


@pytest.mark.parametrize("target", ["f16", "bf16", "copy"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_float_targets_and_copies_refuse_what_is_not_finite(target, value):
    large = weights(600, 256, dtype=np.float32)  # which the extension reads and writes by itself
    large[555, 7] = value
    for values, index in ((with_value(value), "(2, 77)"), (large, "(555, 7)")):
        write_one(values)
        with refused("in.gguf", NAME, index, "undamaged copy"):
            quantize_file("in.gguf", "out.gguf", target)


@pytest.mark.parametrize("name", ["output_norm.weight", "blk.0.attn_q.bias"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_vector_that_is_not_finite_is_refused(name, value):
    write_gguf("in.gguf", {NAME: weights(4, 256), name: with_value(value)[2]})
    with refused("in.gguf", name, "(77,)"):
        quantize_file("in.gguf", "out.gguf", "q8_0")


def test_copied_blocks_with_a_nan_scale_are_refused():
    write_one(Stored((2, 32), QType.Q8_0, (np.float16(np.nan).tobytes() + bytes(32)) * 2))
    with refused("in.gguf", NAME, "NaN"):
        quantize_file("in.gguf", "out.gguf", "q8_0")


@pytest.mark.parametrize("name", ["attn_mask", "blk.0.attn.bias"])
def test_a_mask_keeps_its_negative_infinity_but_no_nan(name):
    mask = np.triu(np.full((32, 32), -np.inf, np.float32), 1)
    write_gguf("in.gguf", {NAME: weights(4, 256), name: mask})
    assert quantize_file("in.gguf", "out.gguf", "q8_0").warnings == ()
    assert np.array_equal(float_tensors("out.gguf")[name], mask)
    mask[9, 2] = np.nan
    write_gguf("damaged.gguf", {name: mask})
    with refused(name, "(9, 2)"):
        quantize_file("damaged.gguf", "other.gguf", "q8_0")


@pytest.mark.parametrize(
    ("value", "target", "holder"),
    [(1e6, "q4_0", "Q8_0"), (1e7, "q8_0", "BF16"), (1e5, "f16", "BF16"), (1e300, "f32", "rescale")],
)
def test_too_large_values_name_a_type_that_holds_them(value, target, holder):
    write_one(with_value(value, np.float64 if value > 1e38 else np.float32))
    with refused("in.gguf", NAME, "too large", holder):
        quantize_file("in.gguf", "out.gguf", target)


def test_bfloat16_is_never_narrowed_through_float16():
    large = np.full((2, 32), 2.0**18, np.float32)
    write_gguf("in.gguf", {NAME: as_bfloat16(large), "odd.weight": as_bfloat16(large[:, :14])})
    assert types_in(quantize_file("in.gguf", "out.gguf", "q8_0"))["odd.weight"] == "BF16"
    assert np.allclose(float_tensors("out.gguf")[NAME], large, rtol=1e-3)


@pytest.mark.parametrize("target", ["q4_0", "q5_1", "q2_k", "q4_k", "q6_k", "iq4_xs", "iq3_s"])
def test_zero_constant_and_tiny_rows(target):
    x = np.float32([0, -0.0, 0.25, 1e-38, 1e-7, 1e-20, 1e-44])[:, None] * np.ones(256, np.float32)
    x[4:] *= weights(3, 256, dtype=np.float32) * 20
    write_gguf("in.gguf", {NAME: x, "zero.weight": 0 * x})
    report = quantize_file("in.gguf", "out.gguf", target)
    decoded = float_tensors("out.gguf")
    assert report.warnings == () and entry(report, "zero.weight").relative_rmse == 0
    assert not decoded[NAME][:2].any() and np.abs(decoded[NAME][3:]).max() < 1e-6
    assert np.isfinite(decoded[NAME]).all() and raw_tensors("out.gguf")[NAME] == encoded(x, target)


@pytest.mark.parametrize("target", ["q4_k_m", "f32", "7bpw"])
def test_empty_scalar_and_integer_tensors_pass_through(target):
    odd = {"no_rows.weight": weights(0, 256), "no_columns.weight": weights(4, 0)}
    odd |= {"scalar.weight": np.array(1.5, "f4"), "ids.weight": np.arange(512).reshape(2, 256)}
    write_gguf("in.gguf", odd | {f"{n}.weight": weights(16, 256, seed=n) for n in range(32)})
    assert types_in(quantize_file("in.gguf", "out.gguf", target))["ids.weight"] == "I64"
    decoded = float_tensors("out.gguf")
    assert all(np.array_equal(decoded[name], x) for name, x in odd.items())


def test_rows_of_288_fall_back_and_the_report_says_so():
    write_one(weights(256, 288))
    with refused("in.gguf", NAME, "strict="):
        quantize_file("in.gguf", "out.gguf", "q4_k_s", strict=True)
    report = quantize_file("in.gguf", "out.gguf", "q4_k_s")
    (tensor,) = report.tensors
    assert (tensor.qtype, tensor.fallback_from, report.bits_per_weight) == (
        QType.Q5_0,
        QType.Q4_K,
        5.5,
    )
    assert "rows of 288" in tensor.reason and warned(report, "Q4_K to Q5_0", NAME)


@pytest.mark.parametrize("columns", [172, 14])
@pytest.mark.parametrize("options", [{}, {"pure": True}, {"tensor_type": "ffn=q8_0"}])
def test_rows_that_fit_no_block_stay_float(columns, options):
    x = weights(32, columns)
    for target in ("q4_0", "q4_k_m", "iq2_xs", "mxfp4_moe", "q1_0"):
        quantize_file(write_one(x), "out.gguf", target, **options, force=True)
        assert raw_tensors("out.gguf") == {NAME: x.tobytes()}


def test_rank_four_is_quantized_and_keeps_its_rank():
    x = weights(2, 1, 3, 64)
    quantize_file(write_one(x), "out.gguf", "q5_0")
    assert raw_tensors("out.gguf") == {NAME: encoded(x, "q5_0")}
    assert float_tensors("out.gguf")[NAME].shape == x.shape


IMPOSTORS = [
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    (b"\xef\xbb\xbf\n<!DOCTYPE html><html>403</html>", "HTML page"),
    (b"", "is empty"),
    (b"PK\x03\x04" + bytes(60), "zip archive"),
    *((pickle.dumps({"weight": [1.5] * 9}, protocol), "pickle") for protocol in (2, 3, 4, 5)),
    (gzip.compress(b"GGUF"), "unpack it"),
    (b"tjgg" + bytes(60), "before GGUF"),
    (b"some notes that are no model at all", "is not a"),
]


@pytest.mark.parametrize(("data", "words"), IMPOSTORS, ids=[words for _, words in IMPOSTORS])
def test_impostors_are_called_by_name(model, data, words):
    Path("odd.bin").write_bytes(data)
    with refused("odd.bin", words):
        quantize_file("odd.bin", "out.gguf", "q4_0")
    with refused("odd.bin", words):
        quantize_file(model, "out.gguf", "q4_0", imatrix="odd.bin")


def test_destination_is_never_an_input(model, imatrix):
    os.mkdir("folder")
    os.link(model, "hard.gguf")
    Path("recipe.toml").write_text('version = 1\nbase = "q4_0"')
    for destination in (
        model,
        f"./folder/../{model}",
        Path(model).resolve(),
        "hard.gguf",
        imatrix,
        "recipe.toml",
    ):
        with refused(destination, "same file as a source"):
            quantize_file(model, destination, "recipe.toml", imatrix=imatrix)
    with refused("same file as a source"):
        plan(model, "q4_0", save_recipe=model)
    with refused("same name"):
        quantize_file(model, "out.gguf", "q4_0", save_recipe="./out.gguf")


@needs_posix
def test_links_modes_and_special_files(model):
    os.symlink(model, "to-source.gguf")
    with refused("same file as a source"):
        quantize_file(model, "to-source.gguf", "q4_0")
    Path("real.gguf").touch(0o600)
    os.symlink("real.gguf", "link.gguf")
    report = quantize_file(model, "link.gguf", "q4_0", force=True)
    status = os.stat("real.gguf")
    assert os.path.islink("link.gguf")
    assert (status.st_size, status.st_mode & 0o777) == (report.nbytes, 0o600)
    os.mkfifo("pipe")
    with refused("pipe", "not a regular file"):
        open_model("pipe")
    with refused("pipe", "name a file"):
        quantize_file(model, "pipe", "q4_0")


def no_work(done, total):
    pytest.fail("work began")


def test_unusable_destinations_are_refused_before_any_work(model):
    os.mkdir("folder")
    for path, words in [
        ("no/out.gguf", "does not exist"),
        ("no/", "does not exist"),
        ("folder", "name a file"),
        ("", "usable path"),
        ("a\0b", "usable path"),
    ]:
        with refused(words):
            quantize_file(model, path, "q4_0", progress=no_work)
    with refused(error=OSError):
        quantize_file(model, "n" * 300, "q4_0", progress=no_work)


def test_space_is_checked_before_any_work(model, monkeypatch):
    needed, real = plan(model, "q4_0").nbytes, shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: real._replace(free=needed - 1))
    with refused("out.gguf", needed, needed - 1, "make room"):
        quantize_file(model, "out.gguf", "q4_0", progress=no_work)
    for usage in (real._replace(free=needed), real._replace(total=0, free=0)):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder, usage=usage: usage)
        assert quantize_file(model, "out.gguf", "q4_0", force=True).nbytes == needed


def test_quantized_source(model):
    quantize_file(model, "q8.gguf", "q8_0")
    for target in ("q4_0", "f16", "6bpw"):
        with refused("q8.gguf", "allow_requantize="):
            quantize_file("q8.gguf", "out.gguf", target)
    quantize_file("q8.gguf", "out.gguf", "q8_0")
    assert contents(".")["out.gguf"] == contents(".")["q8.gguf"]
    for target in ("f32", "f16", "bf16", "q4_1"):
        quantize_file("q8.gguf", "out.gguf", target, allow_requantize=True, force=True)
        assert raw_tensors("out.gguf")[NAME] == encoded(float_tensors("q8.gguf")[NAME], target)


def test_paths_with_spaces_cyrillic_and_cjk(model, cli):
    source = Path(model).rename("моя модель 模型.gguf")
    destination = Path("犬" * 80 + " б.gguf")
    assert cli("quantize", source, destination, "q4_0").status == 0
    assert sorted(contents(".")) == sorted([source.name, destination.name])


def test_control_characters_are_kept_in_files_and_escaped_in_print(cli):
    name = b"a\x1b[2J\n\xff.weight"
    write_gguf("in.gguf", {name: weights(2, 32)}, {"k\x07": "v\x1b"})
    write_gguf("nan.gguf", {name: with_value(np.nan)})
    for command in (
        "quantize in.gguf out.gguf q4_k",
        "inspect in.gguf",
        "compare in.gguf out.gguf",
        "quantize nan.gguf x.gguf q4_0",
    ):
        _, out, err = cli(command)
        assert "a\\x1b[2J\\n" in out + err
        assert (out + err).replace("\n", "").isprintable()
    assert name in Path("out.gguf").read_bytes()


@pytest.mark.parametrize("spelling", ["Q4KM", "q4-k-m", "Q4_K", " q4_k_m ", 15, "15", QType.Q4_K])
def test_spellings_of_a_preset(model, spelling):
    assert plan(model, spelling).target == "Q4_K_M"


def test_unknown_targets_get_suggestions(model):
    with refused("q4_9", "Closest: Q4_"):
        quantize_file(model, "out.gguf", "q4_9")
    for target in ("99", "q8_k", "i32", "-2", ""):
        with refused("is not a preset"):
            quantize_file(model, "out.gguf", target)


@pytest.mark.parametrize(
    ("arguments", "built_in"),
    [({"source": 3}, TypeError), ({"target": 4.5}, TypeError), ({"target": None}, TypeError),
     ({"threads": 0}, ValueError), ({"threads": "2"}, TypeError), ({"effort": "max"}, ValueError),
     ({"progress": True}, TypeError), ({"exclude": [1]}, TypeError), ({"exclude": "*"}, ValueError),
     ({"output_tensor_type": "q8_1"}, ValueError), ({"tensor_type": "attn"}, ValueError),
     ({"prune_layers": [-1]}, ValueError), ({"imatrix": 1}, TypeError)],
    ids=str,
)  # fmt: skip
def test_wrong_arguments_are_both_kinds_of_error(model, arguments, built_in):
    with pytest.raises(built_in) as caught:
        quantize_file(**{"source": model, "destination": "out.gguf", "target": "q4_0"} | arguments)
    assert isinstance(caught.value, ggmlq.GgmlqError)
