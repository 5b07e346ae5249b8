"""Another file's types as the target."""

from pathlib import Path

import pytest

from ggmlq import QType, quantize_file, release_model
from testkit.builders import Stored, transformer, write_gguf, write_shards
from testkit.support import contents, entry, metadata_of, plan, refused, types_in, warned

MIXTURE = {r"blk\.0\.ffn_down": "q8_0", r"blk\.3\.attn_v": "bf16", r"blk\.1\.attn_k": "iq4_nl"}


def header(types=None, rest="Q4_K", keys=None, path="other.gguf", **sizes):
    """A publisher's file. Its weights are zeros, and of other sizes than in.gguf's."""
    tensors, metadata = transformer(**{"layers": 4, "rows": 4, "hollow": True} | sizes)
    types = {f"{name}.weight": qtype for name, qtype in (types or {}).items()}
    usual = {name: rest if len(t.shape) > 1 else "F32" for name, t in tensors.items()}
    shapes = {name: t.shape for name, t in tensors.items()}
    stored = {n: Stored(shapes.get(n, (4, 256)), QType[q]) for n, q in (usual | types).items() if q}
    return write_gguf(path, stored, metadata | {"general.file_type": 15} | (keys or {}))


def test_a_file_made_like_another_has_its_bytes(model, cli):
    quantize_file(model, "other.gguf", "q3_k_l", tensor_type=MIXTURE)
    status, out, _ = cli("quantize in.gguf out.gguf other.gguf --save-recipe saved.toml")
    assert status == 0 and "as in other.gguf" in out
    quantize_file(model, "again.gguf", "saved.toml")
    files = contents(".")
    assert files["out.gguf"] == files["other.gguf"] == files["again.gguf"]


def test_shards_give_their_types_and_are_never_replaced(model):
    made = quantize_file(model, "other.gguf", "q4_k_s", tensor_type=MIXTURE, split_max_size="20k")
    first, second, *_ = made.destinations
    assert types_in(plan(model, Path(first))) == types_in(made)
    for name in (first, second):
        with refused("same file"):
            quantize_file(model, name, first, force=True)
    with refused("same file"):
        quantize_file(model, "out.gguf", first, force=True, save_recipe=second)


def test_flags_come_first(model):
    types = types_in(plan(model, header(), tensor_type={"attn_q": "q8_0"}))
    assert (types["blk.0.attn_q.weight"], types["blk.0.attn_v.weight"]) == ("Q8_0", "Q4_K")
    with refused("pure", "other.gguf"):
        plan(model, "other.gguf", pure=True)


def test_another_depth_is_stretched(model):
    other = header({"blk.0.ffn_down": "Q8_0", "blk.9.ffn_down": "Q6_K"}, layers=10)
    report = plan(model, other)
    downs = [types_in(report)[f"blk.{n}.ffn_down.weight"] for n in range(4)]
    assert downs == ["Q8_0", "Q4_K", "Q4_K", "Q6_K"] and warned(report, "10 layers")
    with refused("10 layers", "strict"):
        plan(model, other, strict=True)


def test_layers_keep_their_types_when_others_are_dropped(model):
    report = plan(model, header({"blk.2.ffn_up": "Q8_0"}), prune_layers=[0])
    assert [name for name, q in types_in(report).items() if q == "Q8_0"] == ["blk.1.ffn_up.weight"]
    assert not report.warnings


def test_a_prediction_head_that_the_other_file_lacks_changes_no_layer():
    tensors, metadata = transformer(layers=5)
    write_gguf("in.gguf", tensors, metadata | {"llama.nextn_predict_layers": 1})
    report = plan("in.gguf", header({"blk.3.ffn_up": "Q8_0"}))
    assert [name for name, q in types_in(report).items() if q == "Q8_0"] == ["blk.3.ffn_up.weight"]
    assert not report.warnings and types_in(report)["blk.4.ffn_up.weight"] == "Q4_K"


def test_the_matrix_that_gives_the_logits_gets_the_type_of_the_others(model):
    write_gguf("tied.gguf", *transformer(layers=4, tied=True))
    assert types_in(plan("tied.gguf", header({"output": "Q8_0"})))["token_embd.weight"] == "Q8_0"
    assert (
        types_in(plan(model, header({"token_embd": "Q5_K"}, tied=True)))["output.weight"] == "Q5_K"
    )


def test_fused_matrices_and_their_parts_stand_for_each_other(model):
    fused = header({"blk.1.attn_qkv": "Q5_K"}, arch="falcon")
    report = plan(model, fused)
    assert {types_in(report)[f"blk.1.attn_{x}.weight"] for x in "qkv"} == {"Q5_K"}
    assert warned(report, "falcon", "llama")
    write_gguf("falcon.gguf", *transformer("falcon", layers=4))
    types = types_in(plan("falcon.gguf", header({"blk.1.attn_v": "Q6_K"})))
    assert (types["blk.0.attn_qkv.weight"], types["blk.1.attn_qkv.weight"]) == ("Q4_K", "Q6_K")


def test_rows_that_do_not_fit_fall_back():
    write_gguf("in.gguf", *transformer(layers=4, hidden=288))
    assert entry(plan("in.gguf", header()), "blk.0.ffn_down.weight").fallback_from is QType.Q4_K


def test_a_few_missing_tensors_get_the_preset_and_many_are_refused(model):
    report = plan(model, header({"blk.3.attn_v": None}))
    assert warned(report, "blk.3.attn_v.weight", "Q4_K_M")
    assert types_in(report)["blk.3.attn_v.weight"] == "Q6_K"
    other = header(experts=4)
    with refused("another kind of model", "blk.0.ffn_gate.weight"):
        plan(model, other)


def test_types_that_need_an_imatrix_still_do(model, imatrix):
    other = header(rest="IQ2_XS", keys={"quantize.imatrix.entries_count": 28})
    with refused("IQ2_XS", "imatrix"):
        quantize_file(model, "out.gguf", other)
    assert not plan(model, other, imatrix=imatrix).warnings
    assert warned(plan(model, header(keys={"quantize.imatrix.entries_count": 28})), "made with an")


@pytest.mark.parametrize(("stated", "written"), [(14, 14), (1, 17), (999, 17), ("x", 17)])
def test_the_file_type_is_the_other_files_unless_that_is_stale(model, stated, written):
    quantize_file(model, "out.gguf", header(rest="Q5_K", keys={"general.file_type": stated}))
    assert metadata_of("out.gguf")["general.file_type"] == written


def test_what_is_no_model_is_refused(model, imatrix):
    Path(imatrix).rename("imatrix.gguf")
    Path("page.gguf").write_text("<!DOCTYPE html><html>")
    for target, word in [
        ("imatrix.gguf", "to imatrix"), ("page.gguf", "page.gguf"), ("no.gguf", "does not exist"),
        ("hf://owner/name", "hf://owner/name/"),
    ]:  # fmt: skip
        with refused(word):
            plan(model, target)


def test_a_swap_loses_nothing(model, cli):
    header(keys={"general.name": "Theirs"})
    quantize_file(model, "mine.gguf", "other.gguf")
    before = contents(".")
    for words in ("other.gguf new.gguf", "other.gguf mine.gguf", "hf://o/n/other.gguf new.gguf"):
        status, _, err = cli("quantize in.gguf", words, "--force")
        assert status == 1 and "swapped" in err and contents(".") == before
    assert cli("quantize in.gguf mine.gguf other.gguf --force").status == 0


def test_a_recipe_of_any_name_is_not_lost_in_a_swap(model):
    Path("recipe.txt").write_text('version = 1\nbase = "q4_0"\n')
    quantize_file(model, "mine.gguf", "recipe.txt")
    before = contents(".")
    with refused("swapped", "recipe.txt"):
        quantize_file(model, "recipe.txt", "mine.gguf", force=True)
    assert contents(".") == before
    Path("again").touch()
    for _ in range(2):  # an empty file, an earlier output and a saved recipe are all replaced
        quantize_file(model, "again", "mine.gguf", force=True, save_recipe="recipe.txt")
    assert contents(".")["again"] == before["mine.gguf"]


def test_a_release_takes_it(model):
    first, _ = write_shards("theirs", *transformer(layers=4), [10])
    [file] = release_model(model, "out", first).files
    assert file.target == "theirs" and file.bits_per_weight > 15
