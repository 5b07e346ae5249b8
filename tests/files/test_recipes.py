"""Recipes, their precedence with flags, --save-recipe, and size targets."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from ggmlq import QType, Recipe, Rule, quantize_file
from testkit.builders import (
    importances,
    legacy_bytes,
    transformer,
    weights,
    write_gguf,
    write_imatrix,
)
from testkit.real import real_file
from testkit.support import (
    encoded,
    entry,
    metadata_of,
    plan,
    raw_tensors,
    refused,
    types_in,
    warned,
)

# A recipe of version 1, which every later ggmlq must read with the same result.
STORED = """\
version = 1
base = "q4_k_s"
keep_layers = "0,2-3"

[[rules]]
pattern = '^blk\\.\\d+\\.ffn_down\\.weight$'
layers = "1-2"
type = "q8_0"

[[rules]]
pattern = "ffn|token_embd"
type = "keep"
"""
AS_OBJECT = Recipe(
    "q4_k_s",
    [
        Rule(r"^blk\.\d+\.ffn_down\.weight$", QType.Q8_0, range(1, 3)),
        Rule("ffn|token_embd", "keep"),
    ],
    keep_layers=[0, 2, 3],
)


def test_a_stored_recipe_keeps_its_meaning(tensors, model):
    Path("r.toml").write_text(STORED)
    types = types_in(quantize_file(model, "out.gguf", "r.toml"))
    assert [types[f"blk.{n}.ffn_down.weight"] for n in range(3)] == ["F16", "Q8_0", "Q8_0"]
    others = (
        "token_embd",
        "output",
        "blk.1.ffn_up",
        "blk.1.attn_q",
        "blk.1.attn_v",
        "blk.1.ffn_norm",
    )
    assert [types[f"{name}.weight"] for name in others] == "F16 Q6_K F16 Q4_K Q5_K F32".split()
    assert raw_tensors("out.gguf")["blk.1.ffn_down.weight"] == encoded(
        tensors["blk.2.ffn_down.weight"], "q8_0"
    )
    assert metadata_of("out.gguf")["llama.block_count"] == 3


def test_objects_and_mappings_are_the_same_as_the_file(model):
    Path("r.toml").write_text(STORED)
    forms = ("r.toml", Path("r.toml"), AS_OBJECT, tomllib.loads(STORED))
    assert len({plan(model, form).tensors for form in forms}) == 1


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_files_as_editors_save_them(model, encoding, newline):
    Path("r.toml").write_text(STORED + "# été", encoding, newline=newline)
    Path("types.txt").write_text(
        "attn_q=q5_0\n\n# attn_v=q2_k\nattn_k = Q4_1  # été\n", encoding, newline=newline
    )
    expected = plan(model, AS_OBJECT, tensor_type={"attn_q": "q5_0", "attn_k": QType.Q4_1})
    assert plan(model, "r.toml", tensor_type_file="types.txt").tensors == expected.tensors


def test_precedence(model):
    Path("types.txt").write_text("^output.w=q5_1")
    recipe = Recipe("q4_k_m", [Rule(r"^output\.", "q4_0"), Rule("output.w", "q4_1")])
    strongest_first = [
        ("exclude", "^output", "F16", "exclude=^output"),
        ("leave_output_tensor", True, "F16", "leave_output_tensor=True"),
        ("output_tensor_type", "f32", "F32", "output_tensor_type="),
        ("tensor_type", ["OUTPUT=q5_0", "output=q2_k"], "Q5_0", "tensor_type=OUTPUT"),
        ("tensor_type_file", "types.txt", "Q5_1", "tensor_type=^output.w"),
        ("pure", True, "Q4_0", "rule 1"),
    ]
    for start, (_, _, qtype, reason) in enumerate(strongest_first):
        report = plan(model, recipe, **{key: value for key, value, _, _ in strongest_first[start:]})
        output = entry(report, "output.weight")
        assert (output.qtype.name, output.reason) == (qtype, reason)


@pytest.mark.parametrize(("target", "pure"), [("copy", False), ("f16", False), ("q4_0", True)])
def test_type_flags_hold_with_every_target(target, pure):
    write_gguf("in.gguf", *transformer(tied=True))
    for keyword in ("output_tensor_type", "token_embedding_type"):
        report = plan("in.gguf", target, pure=pure, tensor_type="attn_q=q5_0", **{keyword: "q8_0"})
        types = types_in(report)
        assert (types["token_embd.weight"], types["blk.0.attn_q.weight"]) == ("Q8_0", "Q5_0")
        assert report.warnings == ()


def test_a_tied_output_can_be_left():
    write_gguf("in.gguf", *transformer(tied=True))
    assert types_in(plan("in.gguf", "q4_0", leave_output_tensor=True))["token_embd.weight"] == "F16"


@pytest.mark.parametrize(
    "option",
    [
        {"output_tensor_type": "q8_0"},
        {"token_embedding_type": "q8_0"},
        {"leave_output_tensor": True},
    ],
)
def test_flags_for_tensors_that_the_model_lacks_are_refused(option):
    write_gguf("in.gguf", {"a.weight": weights(2, 32)})
    with refused(*option, "matches no tensor"):
        plan("in.gguf", "q4_0", **option)


def test_recipes_that_are_too_large_or_not_text(model):
    Path("r.toml").write_bytes(b"base = '\xe9'")
    with refused("r.toml", "UTF-8"):
        plan(model, "r.toml")
    os.truncate("r.toml", (16 << 20) + 1)
    with refused("r.toml", "over 16 MiB"):
        plan(model, "r.toml")
    with refused("more than 262144 tensors"):
        plan(model, Recipe("copy", keep_layers=[0] * 30_000))


def test_an_empty_list_of_types_is_reported(model):
    Path("types.txt").touch()
    assert warned(plan(model, "q4_0", tensor_type_file="types.txt"), "types.txt is empty")


def test_layers_may_be_reordered_and_repeated(tensors, model):
    quantize_file(model, "out.gguf", Recipe("copy", keep_layers="3,0,0,1"), prune_layers=[1])
    raw = raw_tensors("out.gguf")
    assert len(raw) == 3 + 3 * 9
    for new, old in enumerate([3, 0, 0]):
        assert raw[f"blk.{new}.attn_k.weight"] == tensors[f"blk.{old}.attn_k.weight"].tobytes()


HEAD = 'version = 1\nbase = "q4_0"\n'
RULE = HEAD + "[[rules]]\n"
BAD_RECIPES = [
    ('base = "q4_0"', "r.toml", "version = 1"),
    ("version = 2\nnovelty = 1", "r.toml", "upgrade"),
    (HEAD.replace("1", '"1"'), "r.toml", "without quotes"),
    (RULE + "pattern = 'a'\ntype = 'skip'", "rule 1", '"keep"'),
    ("version = 1", "r.toml", "'base' is missing"),
    (HEAD + "keep_layer = [0]", "r.toml", "Closest: keep_layers"),
    (HEAD + "keep_layers = [4]", "in.gguf", "has 4 layers"),
    (HEAD + "keep_layers = []", "in.gguf", "No layer"),
    (HEAD + "[rules]\npattern = 'a'", "r.toml", "[[rules]]"),
    (HEAD + "a = " + "[" * 5000, "r.toml", "not valid TOML"),
    (HEAD.replace("q4_0", "q4_9"), "q4_9", "Closest: Q4_"),
    (RULE + "patern = 'a'\ntype = 'f16'", "rule 1", "Closest: pattern"),
    (RULE + "pattern = 'a'\ntype = 'f16'\nkeep_layers = [0]", "rule 1", "above the first"),
    (RULE + "pattern = 'a'\ntype = 'q4_k_m'", "rule 1", "Closest: Q4_K"),
    (RULE + "pattern = '*.ffn'\ntype = 'f16'", "rule 1", ".* rather than *"),
    (RULE + 'pattern = "a\\.b"\ntype = "f16"', "r.toml", "single quotes"),
    (RULE + "pattern = 'a'\ntype = 'f16'\nlayers = '3-1'", "rule 1", "0-3,7"),
    (RULE + "pattern = 'a'\ntype = 'f16'\nlayers = [0, 3]", "rule 1", "0-3,7"),
    (RULE + "pattern = 'blk.0.atn_q'\ntype = 'f16'", "rule 1", "Closest: blk.0.attn_q.weight"),
    (RULE + "pattern = 'attn_q'\ntype = 'f16'\nlayers = '8-9'", "rule 1", "in layers 8-9"),
    (RULE + "pattern = 'norm'\ntype = 'q8_0'", "rule 1", "never converted"),
]


@pytest.mark.parametrize(
    ("text", "where", "remedy"), BAD_RECIPES, ids=[row[2] for row in BAD_RECIPES]
)
def test_mistakes_in_recipes(model, text, where, remedy):
    Path("r.toml").write_text(text)
    with refused(where, remedy):
        quantize_file(model, "out.gguf", "r.toml")


@pytest.mark.parametrize(
    "option", [{"tensor_type": "atn_v=q8_0"}, {"include": "atn_v"}, {"exclude": "atn_v"}]
)
def test_flags_that_match_nothing_show_near_names(model, option):
    with refused("atn_v matches no tensor", "attn_v.weight"):
        quantize_file(model, "out.gguf", "q4_0", **option)


@pytest.mark.parametrize(
    ("target", "options"),
    [("q3_k_m", {}), ("q4_k", {"pure": True}), ("5.5bpw", {}), ("copy", {}), (AS_OBJECT, {}),
     ("q5_0", {"prune_layers": [1], "exclude": "embd", "tensor_type": "blk.1=iq4_xs"}),
     ("q8_0", {"include": ["output_norm", "\x1b'\""]})],
)  # fmt: skip
def test_a_saved_recipe_reproduces_the_file(target, options):
    tensors, metadata = transformer(layers=4, hidden=288, tied=True)
    odd = {b"a(\x1b'\"\\\xff\n.weight": weights(2, 256), "犬.weight": weights(2, 14)}
    if "include" in options:  # which llama.cpp would not run
        metadata["general.architecture"] = "my-runtime"
    write_gguf("in.gguf", tensors | odd, metadata)
    quantize_file("in.gguf", "first.gguf", target, save_recipe="saved.toml", **options)
    quantize_file("in.gguf", "second.gguf", "saved.toml")
    assert Path("first.gguf").read_bytes() == Path("second.gguf").read_bytes()


def test_a_saved_recipe_reproduces_a_legacy_file():
    Path("in.bin").write_bytes(legacy_bytes("bark"))
    quantize_file("in.bin", "first.bin", "q5_1", save_recipe="saved.toml")
    quantize_file("in.bin", "second.bin", "saved.toml")
    assert Path("first.bin").read_bytes() == Path("second.bin").read_bytes()


def test_a_dry_run_saves_the_recipe_alone():
    tensors = {f"blk.{n}.ffn_up.weight": weights(2, 32) for n in range(3)}
    plan(write_gguf("in.gguf", tensors), "q4_0", tensor_type="blk.2=keep", save_recipe="r.toml")
    assert sorted(os.listdir()) == ["in.gguf", "r.toml"]
    pattern = r'"^blk\\.\\d+\\.ffn_up\\.weight$"'
    rule = f"\n[[rules]]\npattern = {pattern}\n" + 'layers = "{}"\ntype = "{}"\n'
    assert Path("r.toml").read_text() == HEAD + rule.format("0-1", "q4_0") + rule.format(2, "keep")


@pytest.fixture
def sized():
    """Returns the number of weights in in.gguf, whose header is a tenth of the smaller targets."""
    tensors, metadata = transformer(layers=6, rows=32, hidden=288)
    write_gguf("in.gguf", tensors, metadata | {"tokens": ["token"] * 1000})
    write_imatrix("in.imatrix", importances(tensors))
    return sum(tensor.size for tensor in tensors.values())


@pytest.mark.parametrize(
    ("target", "options"),
    [("4.5bpw", {}), ("6 BPW", {"effort": "fast"}), ("12bpw", {}), ("0.25MB", {}), ("300KiB", {}),
     ("3.3bpw", {"imatrix": "in.imatrix"}), ("250000B", {"split_max_size": "60K"}),
     ("0.0003GB", {"tensor_type": "attn_v=q8_0", "exclude": "embd"}),
     ("0.2MB", {"prune_layers": [0]})],
    ids=str,
)  # fmt: skip
def test_a_size_is_never_exceeded_and_is_met_within_1_percent(sized, target, options):
    number, unit = re.fullmatch(r"([\d.]+) ?(\w+)", target.lower()).groups()
    limit = float(number) * {"bpw": sized / 8, "b": 1, "kib": 1024, "mb": 1e6, "gb": 1e9}[unit]
    report = quantize_file("in.gguf", "out.gguf", target, **options)
    assert 0.99 * limit <= sum(map(os.path.getsize, report.destinations)) <= limit
    assert report.target == target


@pytest.mark.peer
@pytest.mark.parametrize("name", ["gpt2-f16.gguf", "smollm2-bf16.gguf"])
def test_sizes_of_real_models(name):
    for size in (85e6, 97e6, 123e6, 150e6):
        assert 0.99 * size <= plan(real_file(name), f"{size / 1e6}MB").nbytes <= size


def test_rules_come_before_a_size(sized):
    types = types_in(
        plan("in.gguf", Recipe("7bpw", [Rule("attn_k", "f16")]), leave_output_tensor=True)
    )
    assert (
        {types[f"blk.{n}.attn_k.weight"] for n in range(6)} == {types["output.weight"]} == {"F16"}
    )


def test_a_size_uses_types_that_need_an_imatrix_only_with_one(sized):
    layers = [t for t in plan("in.gguf", "4bpw").tensors if t.name.startswith("blk.")]
    assert not any(re.match("IQ1|IQ2|IQ3_XXS", tensor.qtype.name) for tensor in layers)
    assert any(
        "IQ2" in name for name in types_in(plan("in.gguf", "3bpw", imatrix="in.imatrix")).values()
    )


def test_impossible_sizes_give_the_reachable_range(sized):
    for target in ("0bpw", "1KB"):
        with refused("in.gguf", target, "reachable range"):
            quantize_file("in.gguf", "out.gguf", target)
    with pytest.raises(ValueError) as caught:
        plan("in.gguf", "1bpw")
    for size in map(int, re.findall(r"\((\d+) bytes\)", str(caught.value))):
        assert 0.99 * size <= plan("in.gguf", f"{size}B").nbytes <= size
    with refused("pure="):
        plan("in.gguf", "5bpw", pure=True)
    with refused("45bpw", "decimal point"):
        plan("in.gguf", "45bpw")


@pytest.mark.parametrize(
    ("stored", "target", "expected"),
    [("f16", "1GB", "F16"), ("f16", "30bpw", "F16"), ("bf16", "1GB", "BF16"), ("f32", "1GB", "F32"),
     ("f32", "24bpw", "F16")],
)  # fmt: skip
def test_a_size_larger_than_the_model_gives_the_best_file_that_fits(
    sized, stored, target, expected
):
    quantize_file("in.gguf", "source.gguf", stored)
    quantize_file("source.gguf", "out.gguf", target)
    quantize_file("source.gguf", "expected.gguf", expected)
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def test_a_size_refuses_a_nan_that_the_sample_meets():
    tensors = {f"blk.{n}.ffn_up.weight": weights(4, 256) for n in range(40)}
    tensors["blk.3.ffn_up.weight"][:, 7] = float("nan")
    write_gguf("in.gguf", tensors)
    with refused("blk.3.ffn_up.weight", "NaN"):
        quantize_file("in.gguf", "out.gguf", "7bpw")


def test_a_size_makes_room_for_a_large_step():
    """The small tensors all at F16 fall short; the large one at F16 needs them smaller."""
    tensors = {f"blk.{n}.attn_v.weight": weights(4, 256) for n in range(100)}
    write_gguf(
        "in.gguf",
        tensors | {"token_embd.weight": weights(800, 256), "output.weight": weights(2, 256)},
    )
    limit = 13 / 8 * 1202 * 256
    assert 0.99 * limit <= plan("in.gguf", "13bpw").nbytes <= limit


def test_a_recipe_that_is_saved_as_json_is_read_again(model):
    quantize_file(model, "a.gguf", "q4_k_m", prune_layers="1", save_recipe="saved.json")
    quantize_file(model, "b.gguf", "saved.json")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
