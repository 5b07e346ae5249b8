"""Quantizing with a calibration file: feedback, sensitivities, and files that are damaged."""

from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType, quantize_file
from testkit.builders import F32, STRING, U32, Typed, importances, transformer, write_gguf
from testkit.calibrations import calibration, factor
from testkit.support import encoded, entry, plan, raw_tensors, refused

UP = "blk.0.ffn_up.weight"


def prepared(tensors, metadata, **options):
    write_gguf("in.gguf", tensors, metadata)
    write_gguf("in.imatrix", *calibration(tensors, **options))
    return tensors


def quantized(target, **options):
    quantize_file(
        "in.gguf", "out.gguf", target, imatrix="in.imatrix", pure=True, **options, force=True
    )
    return raw_tensors("out.gguf")


@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("qtype", ["q4_0", "q3_k", "iq2_xs"])
def test_files_get_the_bytes_of_quantize_array(qtype, experts):
    tensors = prepared(*transformer(layers=1, rows=40, experts=experts))
    name = UP.replace("up", "up_exps") if experts else UP
    importance = importances(tensors)[name]
    fed_back = encoded(tensors[name], qtype, importance=importance, correlations=factor(256))
    plain = encoded(tensors[name], qtype, importance=importance)
    assert quantized(qtype)[name] == fed_back != plain
    assert quantized(qtype, feedback=False)[name] == plain


def test_long_rows_stay_whole_on_any_number_of_threads():
    rows = {UP: transformer(layers=1, rows=70, width=8448)[0][UP]}
    prepared(rows, {"general.architecture": "llama"})
    expected = encoded(
        rows[UP], "q4_k", importance=importances(rows)[UP], correlations=factor(8448)
    )
    assert quantized("q4_k", threads=1)[UP] == quantized("q4_k", threads=3)[UP] == expected


def test_an_inputs_own_importance_replaces_the_sums():
    tensors = prepared(*transformer(layers=1, rows=40))
    stored, keys = calibration(tensors)
    importance = stored["importance.256"] = np.linspace(1, 50, 256, dtype=np.float32)
    write_gguf("in.imatrix", stored, keys)
    expected = encoded(tensors[UP], "q4_k", importance=importance, correlations=factor(256))
    assert quantized("q4_k")[UP] == expected


def test_the_flag_and_the_note(cli):
    prepared(*transformer(layers=1))
    command = "quantize in.gguf out.gguf q4_k_m --imatrix in.imatrix"
    assert "7 tensors are rounded with error feedback" in cli(command).err
    assert "feedback" not in cli(command, "--no-feedback").err


def test_kept_layers_keep_their_correlations_and_dropped_entries_lose_them():
    prepared(*transformer(layers=2))
    assert quantized("q4_k", prune_layers=[0])[UP] == quantized("q4_k")["blk.1.ffn_up.weight"]
    dropped = {"exclude_weights": "ffn_up"}
    assert quantized("q4_k", **dropped)[UP] == quantized("q4_k", feedback=False, **dropped)[UP]


def bits(report, name):
    return entry(report, name).qtype.bits_per_weight


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_size_targets_follow_measured_sensitivities_on_any_scale(scale):
    tensors, metadata = transformer(layers=4, rows=32)
    measured = dict.fromkeys(importances(tensors), scale)
    measured |= {"blk.1.attn_q.weight": 100 * scale, "blk.2.attn_v.weight": scale / 100}
    prepared(tensors, metadata, sensitivities=measured)
    report = plan("in.gguf", "5bpw", imatrix="in.imatrix")
    assert bits(report, "blk.1.attn_q.weight") > 6.5 and bits(report, "blk.2.attn_v.weight") < 3
    assert 3 < bits(report, "token_embd.weight") < 7  # which was not measured


def test_size_targets_spend_less_where_feedback_removes_more():
    tensors, metadata = transformer(layers=4, rows=32, hidden=512)
    write_gguf("in.gguf", tensors, metadata)
    by_size = {name: tensors[name].size / 1e4 for name in importances(tensors)}
    stored, keys = calibration(tensors, sensitivities=by_size)
    stored["correlations.256"] *= 0
    write_gguf("in.imatrix", stored, keys)

    def bits_of_down(**options):
        report = plan("in.gguf", "5bpw", imatrix="in.imatrix", **options)
        return np.mean([bits(report, f"blk.{n}.ffn_down.weight") for n in range(4)])

    assert bits_of_down() < bits_of_down(feedback=False) - 0.3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ggmlq.calibration.version": 2}, "version 2, and this ggmlq reads only version 1"),
        ({"ggmlq.calibration.version": "1"}, "not a version"),
        ({"ggmlq.correlations.values": Typed(U32, [256])}, "one value for each"),
        ({"ggmlq.correlations.values": Typed(U32, [9] * 7)}, "lacks its correlations"),
        ({"ggmlq.correlations.values": Typed(F32, [256] * 7)}, "array of U32"),
        ({"ggmlq.sensitivities.matrices": "a"}, "array of STRING"),
        ({"ggmlq.sensitivities.matrices": Typed(STRING, [UP, UP])}, "one value for each"),
        ({"ggmlq.sensitivities.values": [float("nan")]}, "is nan"),
        ({"ggmlq.sensitivities.values": [-1.0]}, "is -1"),
        ({"correlations.256": factor(128)}, "256 rows"),
        ({"correlations.256": factor(256).astype(np.float32)}, "must be F16"),
        ({"correlations.256": factor(256, 513)}, "rank of 1 to 512"),
        ({"correlations.256": factor(256, 0)}, "rank of 1 to 512"),
        ({"correlations.256": factor(256) * 2}, "longer than 1"),
        ({"correlations.256": factor(256) * np.nan}, "not finite"),
        ({"importance.256": np.ones(255, np.float32)}, "must be F32 of shape"),
        ({"importance.256": np.ones(256, np.float16)}, "must be F32 of shape"),
        ({"importance.256": np.full(256, -1, np.float32)}, "negative"),
        ({"importance.256": np.full(256, np.nan, np.float32)}, "finite"),
    ],
)
def test_a_damaged_file_is_refused_even_in_a_dry_run(change, words):
    tensors, metadata = transformer(layers=1)
    write_gguf("in.gguf", tensors, metadata)
    stored, keys = calibration(tensors, sensitivities={UP: 1.0})
    (keys if change.keys() <= keys.keys() else stored).update(change)
    write_gguf("in.imatrix", stored, keys)
    with refused("in.imatrix", words):
        plan("in.gguf", QType.Q4_K, imatrix="in.imatrix")


def test_a_cut_file_is_refused():
    prepared(*transformer(layers=1))
    Path("in.imatrix").write_bytes(Path("in.imatrix").read_bytes()[:-2000])
    with refused("in.imatrix"):
        quantized("q4_k")
