"""Presets, pruning, metadata overrides and importance, without any peer."""

from pathlib import Path

import numpy as np
import pytest

from ggmlq import quantize_file
from ggmlq.plan.presets import PRESETS
from testkit.builders import importances, transformer, weights, write_gguf, write_imatrix
from testkit.support import (
    encoded,
    entry,
    float_tensors,
    metadata_of,
    plan,
    raw_tensors,
    refused,
    relative_rmse,
    types_in,
    warned,
)

QUERY, DOWN, EMBEDDING = "blk.0.attn_q.weight", "blk.0.ffn_down.weight", "token_embd.weight"
NEED_AN_IMATRIX = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S".split()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs_and_reports_its_true_error(tensors, model, imatrix, preset):
    report = quantize_file(model, "out.gguf", preset, imatrix=imatrix)
    decoded = float_tensors("out.gguf")
    assert report.warnings == () and list(decoded) == [t.name for t in report.tensors]
    assert metadata_of("out.gguf")["general.file_type"] == (
        1 if preset == "COPY" else PRESETS[preset].number
    )
    for tensor in report.tensors:
        x, y = tensors[tensor.name], decoded[tensor.name]
        assert tensor.relative_rmse == pytest.approx(relative_rmse(x, y), rel=1e-4)
        assert tensor.max_error == pytest.approx(np.abs(y - x).max(), rel=1e-4)
        assert tensor.relative_rmse < 0.9
        assert tensor.histogram is None or sum(tensor.histogram) == x.size


def test_mixture_order_and_reasons():
    report = plan(write_gguf("in.gguf", *transformer(layers=32, hollow=True)), "q4_k_m")
    types = types_in(report)
    assert list(types)[:4] == [
        "output.weight",
        "output_norm.weight",
        EMBEDDING,
        "blk.0.attn_k.weight",
    ]
    assert list(types)[-1] == "blk.31.ffn_up.weight"
    wider = [n for n in range(32) if types[f"blk.{n}.ffn_down.weight"] == "Q6_K"]
    assert wider == [0, 1, 2, 3, *range(6, 28, 3), 28, 29, 30, 31]
    reasons = [entry(report, name).reason for name in (QUERY, DOWN, "output_norm.weight")]
    assert reasons[::2] == ["base type", "not a matrix"] and "every third" in reasons[1]


def test_mxfp4_by_its_own_name_is_a_base_type(model):
    assert types_in(quantize_file(model, "out.gguf", "mxfp4"))[QUERY] == "MXFP4"
    assert metadata_of("out.gguf")["general.file_type"] == 38


def test_pruning_keeps_the_right_layers_and_shortens_their_metadata():
    tensors, metadata = transformer(layers=4)
    metadata |= {
        "llama.attention.head_count_kv": [1, 2, 4, 8],
        "llama.leading_dense_block_count": 2,
    }
    unrelated = {"llama.rope.dimension_sections": [9, 8, 7, 6], "general.tags": list("abcd")}
    write_gguf("in.gguf", tensors, metadata | unrelated)
    entries = importances(tensors)
    imatrix = write_imatrix("in.imatrix", entries)
    with refused("no layer 7", "has 4 layers"):
        quantize_file("in.gguf", "out.gguf", "q4_1", prune_layers=[2, 0, 7])
    quantize_file("in.gguf", "out.gguf", "q4_1", prune_layers=[2, 0], imatrix=imatrix)
    raw, keys = raw_tensors("out.gguf"), metadata_of("out.gguf")
    assert len(raw) == 3 + 2 * 9
    for new, old in enumerate([1, 3]):
        name = f"blk.{old}.attn_q.weight"
        expected = encoded(tensors[name], "q4_1", importance=entries[name])
        assert raw[f"blk.{new}.attn_q.weight"] == expected
    assert (keys["llama.block_count"], keys["llama.leading_dense_block_count"]) == (2, 1)
    assert keys["llama.attention.head_count_kv"] == [2, 8] and unrelated.items() <= keys.items()


@pytest.mark.parametrize("name", ["enc.blk.0.attn_q.weight", "blk.2.attn_q.weight"])
def test_layers_that_cannot_be_told_apart_are_not_pruned(name):
    write_gguf("in.gguf", {name: weights(2, 32)}, {"general.architecture": "x", "x.block_count": 2})
    with refused("in.gguf", "blk.N."):
        quantize_file("in.gguf", "out.gguf", "q4_0", prune_layers=[0])


def test_overrides_as_text_and_as_python_values(model):
    values = {"a": 7, "b": -7, "c": 2**40, "d": 0.5, "e": True, "f": "str:x:y=z"}
    quantize_file(model, "one.gguf", "q8_0", override_kv=values)
    texts = f"a=int:7 b=int:-7 c=int:{2**40} d=float:0.5 e=bool:true f=str:x:y=z".split()
    quantize_file(model, "two.gguf", "q8_0", override_kv=texts)
    assert Path("one.gguf").read_bytes() == Path("two.gguf").read_bytes()
    assert (values | {"f": "x:y=z"}).items() <= metadata_of("one.gguf").items()
    for bad in ("a", "a=7", "a=int:x", "a=bool:yes", "a=float:1e99", "split.no=int:1", "=int:1"):
        with refused("override_kv="):
            quantize_file(model, "out.gguf", "q8_0", override_kv=bad)


def test_including_what_llama_cpp_needs_as_floats_is_refused(model):
    with refused("llama.cpp needs output_norm.weight unconverted", "include="):
        plan(model, "q8_0", include="output_norm")
    write_gguf("own.gguf", *transformer("my-runtime"))
    assert types_in(plan("own.gguf", "q8_0", include="output_norm"))["output_norm.weight"] == "Q8_0"


@pytest.mark.parametrize("form", ["gguf", "legacy"])
def test_each_expert_uses_its_own_importance(form):
    name, x = "blk.0.ffn_up_exps.weight", weights(4, 2, 256)
    (means,) = importances({name: x}).values()
    means[2] = 0
    imatrix = write_imatrix("in.imatrix", {name: means}, form)
    report = quantize_file(write_gguf("in.gguf", {name: x}), "out.gguf", "q4_k", imatrix=imatrix)
    means[2] = 1
    expected = [encoded(x[n], "q4_k", importance=means[n]) for n in range(4)]
    assert raw_tensors("out.gguf")[name] == b"".join(expected) != encoded(x, "q4_k")
    assert warned(report, "expert 2", name, "unweighted")
    recorded = [value for key, value in metadata_of("out.gguf").items() if "imatrix" in key]
    assert recorded == ["in.imatrix", "text.txt", 1, 3]


def test_columns_unseen_in_calibration_are_not_erased(tensors, model):
    means = np.float32([0] * 128 + [1, 0] * 64)
    quantize_file(model, "out.gguf", "q4_k_s", imatrix=write_imatrix("i", {QUERY: means}))
    assert (
        relative_rmse(
            tensors[QUERY][:, means == 0], float_tensors("out.gguf")[QUERY][:, means == 0]
        )
        < 0.2
    )


@pytest.mark.parametrize("form", ["gguf", "legacy"])
@pytest.mark.parametrize(
    ("means", "words"),
    [([1] * 255 + [np.nan], ["nan", "255"]), ([1] * 255 + [-1], ["negative"]),
     ([1] * 128, ["(128,)", "(8, 256)"])],
    ids=["NaN", "negative", "length"],
)  # fmt: skip
def test_bad_importance_is_refused(model, form, means, words):
    write_imatrix("bad.imatrix", {QUERY: np.float32(means)}, form)
    with refused("bad.imatrix", QUERY, *words):
        quantize_file(model, "out.gguf", "q4_k", imatrix="bad.imatrix")


def test_a_mis_sized_entry_for_the_embedding_is_ignored(model):
    imatrix = write_imatrix("i", {EMBEDDING: np.ones(16, "f4")}, "legacy", trailer=False)
    assert entry(plan(model, "q4_k", imatrix=imatrix), EMBEDDING).importance is None


def test_damaged_imatrix_files(model):
    write_gguf("half.imatrix", {"a.in_sum2": weights(4, dtype="f4")})
    with refused("half.imatrix", "only one of"):
        plan(model, "q4_k", imatrix="half.imatrix")
    write_gguf("odd.imatrix", {"a.in_sum2": np.ones(4, "f4"), "a.counts": np.ones(3, "f4")})
    with refused("odd.imatrix", "do not agree"):
        plan(model, "q4_k", imatrix="odd.imatrix")
    for form in ("gguf", "legacy"):
        path = write_imatrix("cut.imatrix", {QUERY: np.ones(256, "f4")}, form)
        path.write_bytes(path.read_bytes()[:-300])
        with refused("cut.imatrix", "cut off"):
            plan(model, "q4_k", imatrix=path)


def test_imatrix_filters(model, imatrix):
    def covered(**options):
        report = plan(model, "q4_k", imatrix=imatrix, **options)
        return {t.name.split(".")[2] for t in report.tensors if t.importance == "imatrix"}

    assert covered(include_weights=["attn_q", "down"]) == {"attn_q", "ffn_down"}
    assert covered(exclude_weights=["attn", "down"]) == {"ffn_up", "ffn_gate"}
    for keyword in ("include_weights", "exclude_weights"):
        with refused("contains 'atn'", "attn_q"):
            covered(**{keyword: "atn"})
        with refused(keyword, "needs imatrix="):
            plan(model, "q4_k", **{keyword: "attn"})
    with refused("not both"):
        covered(include_weights="attn", exclude_weights="ffn")


def test_which_presets_need_an_imatrix(model):
    needing = [preset for preset in PRESETS if warned(plan(model, preset), "without an imatrix")]
    assert sorted(needing) == sorted(NEED_AN_IMATRIX)
    assert plan(model, "iq3_xs", pure=True).warnings == ()
    fallbacks = write_gguf("narrow.gguf", *transformer(width=288))
    assert types_in(quantize_file(fallbacks, "out.gguf", "iq1_s"))[QUERY] == "IQ4_NL"


@pytest.mark.parametrize("preset", NEED_AN_IMATRIX)
def test_every_tensor_that_lacks_an_entry_is_listed(model, imatrix, preset):
    lacking = [f"blk.{n}.attn_q.weight" for n in range(4)]
    options = {"imatrix": imatrix, "exclude_weights": "attn_q"}
    with refused("in.gguf", *lacking, "These 4", "allow_estimated_importance="):
        quantize_file(model, "out.gguf", preset, **options)
    report = quantize_file(model, "out.gguf", preset, allow_estimated_importance=True, **options)
    assert {entry(report, name).importance for name in lacking} == {"estimated"}


def test_the_estimate_is_the_default_for_searched_types_only(tensors, model):
    def run(target, **options):
        report = quantize_file(model, "out.gguf", target, **options, force=True)
        is_plain = raw_tensors("out.gguf")[QUERY] == encoded(
            tensors[QUERY], target, effort=report.effort
        )
        return entry(report, QUERY).importance, is_plain

    assert run("q4_k") == run("q4_0", effort="best") == ("estimated", False)
    assert run("q4_0") == run("q8_0", effort="best") == (None, True)
    assert run("q4_k", estimate_importance=False) == (None, True)


def test_the_estimate_never_changes_a_mixture():
    source = write_gguf("in.gguf", *transformer(layers=16, hollow=True))
    for preset in ("q4_0", "iq4_xs", "iq3_xxs"):  # those that an imatrix changes
        with_it = plan(source, preset, effort="best", allow_estimated_importance=True)
        assert types_in(with_it) == types_in(plan(source, preset, estimate_importance=False))


def test_an_imatrix_wins_and_the_estimate_fills_its_gaps():
    tensors, metadata = transformer(tied=True)
    imatrix = write_imatrix("in.imatrix", importances(tensors))
    report = plan(write_gguf("in.gguf", tensors, metadata), "q4_k", imatrix=imatrix)
    origins = [entry(report, name).importance for name in (QUERY, EMBEDDING, "output_norm.weight")]
    assert origins == ["imatrix", "estimated", None]


def test_unknown_architectures_stay_unweighted():
    source = write_gguf("in.gguf", *transformer("novel"))
    assert {tensor.importance for tensor in plan(source, "q4_k").tensors} == {None}
    assert warned(
        plan(source, "iq2_xs", allow_estimated_importance=True), "No importance was estimated"
    )


@pytest.mark.parametrize("form", ["gguf", "legacy"])
@pytest.mark.parametrize(("layers", "words"), [(5, "more layers"), (3, "fewer layers")])
def test_an_imatrix_of_a_model_with_other_layers_is_refused(model, form, layers, words):
    other = write_imatrix("other.imatrix", importances(transformer(layers=layers)[0]), form)
    for options in ({}, {"prune_layers": [0]}, {"include_weights": "blk.0."}):
        with refused("other.imatrix", words, "Calibrate this model"):
            plan(model, "q4_0", imatrix=other, **options)


def test_an_imatrix_for_none_of_the_tensors_is_refused(model):
    other = write_imatrix("other.imatrix", {"fc.weight": np.ones(256, np.float32)})
    with refused("other.imatrix", "no entry for any tensor"):
        plan(model, "q4_k", imatrix=other)


@pytest.mark.parametrize(("preset", "pure"), [("iq2_m", False), ("q2_k_s", True), ("iq1_s", True)])
def test_a_prediction_head_gets_a_type_that_needs_no_imatrix(preset, pure):
    tensors, metadata = transformer("glm4moe", layers=3)
    write_gguf("in.gguf", tensors, metadata | {"glm4moe.nextn_predict_layers": 1})
    imatrix = write_imatrix("in.imatrix", importances(transformer(layers=2)[0]))
    report = quantize_file("in.gguf", "out.gguf", preset, imatrix=imatrix, pure=pure)
    types = types_in(report)
    assert (types[QUERY], types["blk.2.attn_q.weight"]) == (
        PRESETS[preset.upper()].base.name,
        "Q4_K",
    )
    assert report.warnings == ()


@pytest.mark.parametrize(
    ("arch", "preset", "name", "shape", "expected"),
    [
        ("deepseek2", "mxfp4_moe", "blk.0.attn_k_b.weight", (2, 2, 256), "Q8_0"),
        ("deepseek2", "mxfp4_moe", "blk.0.ffn_up_exps.weight", (2, 2, 256), "MXFP4"),
        ("llama", "q2_0", EMBEDDING, (2, 256), "Q4_K"),
        ("glm5-next", "q4_k_m", "blk.0.attn_q_a.weight", (2, 256), "Q8_0"),
        ("muse-spark", "q4_k_m", "blk.0.attn_gate.weight", (2, 256), "Q8_0"),
        ("afmoe", "q4_k_m", "blk.0.attn_gate.weight", (2, 256), "Q4_K"),
    ],
)
def test_mixtures_that_are_newer_than_the_peer(arch, preset, name, shape, expected):
    tensors, metadata = transformer(arch)
    write_gguf("in.gguf", tensors | {name: weights(*shape)}, metadata)
    assert types_in(plan("in.gguf", preset))[name] == expected


def test_an_imatrix_that_is_overwritten_during_the_run_is_refused(model, imatrix):
    def overwrite(done, total):
        if done:
            with open(imatrix, "ab") as file:
                file.write(bytes(32))

    with pytest.raises(ValueError, match=r"imatrix.* changed"):
        quantize_file(model, "out.gguf", "q4_0", imatrix=imatrix, progress=overwrite)
    assert not Path("out.gguf").exists()
