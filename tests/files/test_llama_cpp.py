"""ggmlq beside llama-quantize, and its output in llama.cpp and the gguf package."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ggmlq import quantize_file
from ggmlq.plan.presets import PRESETS
from testkit import builders, peers
from testkit.builders import Typed, transformer, weights, write_gguf, write_imatrix, write_shards
from testkit.real import real_file, real_imatrix
from testkit.support import contents, float_tensors, plan, types_in

pytestmark = pytest.mark.peer

SHARED_PRESETS = PRESETS.keys() - {"NVFP4", "Q2_0"}  # the two are newer than the peer
REAL_MODELS = ["gpt2-f16.gguf", "smollm2-bf16.gguf"]
SYNTHETIC_MODELS = {
    "dense": {"layers": 18},
    "grouped": {"layers": 32, "key_heads": 2},
    "tied": {"layers": 9, "key_heads": 4, "tied": True},
    "4 experts": {"layers": 9, "experts": 4},
    "8 experts": {"layers": 16, "experts": 8, "key_heads": 2},
    "falcon": {"arch": "falcon", "layers": 32, "key_heads": 1},
    "70B": {"layers": 80, "key_heads": 1},
    "qwen2 72B": {"arch": "qwen2", "layers": 80},
}
_DRY_RUN_LINE = re.compile(
    r"\] +(\S+) +- \[[^]]*\], type = +(\w+), size = +[\d.]+ MiB(?: -> +[\d.]+ MiB \((\w+)\))?"
)


def their_types(source, preset, *flags):
    """In their output order."""
    done = peers.run("llama-quantize", "--dry-run", *flags, source, "unused.gguf", preset, 1)
    lines = _DRY_RUN_LINE.findall(done.stderr + done.stdout)
    return [(name, (new or old).upper()) for name, old, new in lines]


def assert_same_mixtures(source, imatrix, presets=SHARED_PRESETS):
    for preset in sorted(presets):
        ours = list(types_in(plan(source, preset, imatrix=imatrix)).items())
        flags = ["--imatrix", imatrix] if imatrix else []
        assert ours == their_types(source, preset, *flags), preset


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("kind", SYNTHETIC_MODELS)
def test_mixtures_of_synthetic_models(kind, with_imatrix):
    tensors, metadata = transformer(**SYNTHETIC_MODELS[kind], hollow=True)
    imatrix = write_imatrix("in.imatrix", builders.importances(tensors)) if with_imatrix else None
    assert_same_mixtures(write_gguf("in.gguf", tensors, metadata), imatrix)


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("name", REAL_MODELS)
def test_mixtures_of_real_models(name, with_imatrix):
    imatrix = real_imatrix(name) if with_imatrix else None
    # SmolLM2's rows do not fit Q1_0, for which llama-quantize has no fallback and fails.
    presets = SHARED_PRESETS - {"Q1_0"} if name.startswith("smollm2") else SHARED_PRESETS
    assert_same_mixtures(real_file(name), imatrix, presets)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "flags",
    ["--pure", "--leave-output-tensor --output-tensor-type q4_0", "--output-tensor-type Q5_K",
     "--token-embedding-type q8_0 --output-tensor-type f16", "--prune-layers 0,5,6",
     "--pure --output-tensor-type q8_0", "--keep-split",
     "--tensor-type blk.[0-2].attn_k=q8_0 --tensor-type FFN_DOWN=q5_0 --tensor-type ffn=q3_k",
     "--tensor-type embd=q4_1 --output-tensor-type q5_1", "--tensor-type norm=f32",
     "--override-kv llama.attention.head_count_kv=int:1"],
)  # fmt: skip
def test_flags_choose_the_same_types(cli, flags, tied):
    write_gguf("in.gguf", *transformer(layers=16, tied=tied, hollow=True))
    # That build ignores some flags under `copy`, a float preset or --pure, and for a tied output.
    # ggmlq obeys them, which test_recipes.py shows.
    if tied and "output" in flags and ("--pure" in flags or "--leave" in flags):
        flags += " --token-embedding-type q5_0"
    presets = ["q4_k_m", "q2_k"]
    if "--tensor-type" not in flags and not (tied and flags.startswith("--output")):
        presets.append("f16")
    if "-type" not in flags:
        presets.append("copy")
    for preset in presets:
        report = json.loads(cli("quantize --dry-run --json in.gguf", preset, flags).out)
        ours = [tensor["qtype"] for tensor in report["tensors"]]
        assert ours == [qtype for _, qtype in their_types("in.gguf", preset, *flags.split())], (
            preset
        )


def assert_same_files(cli, flags, source, preset):
    for folder in ("ours", "theirs"):
        Path(folder).mkdir()
    peers.run("llama-quantize", *flags.split(), source, "theirs/out.gguf", preset, 1)
    assert cli("quantize", flags, source, "ours/out.gguf", preset, 1).status == 0
    ours, theirs = contents("ours"), contents("theirs")
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize(
    "flags",
    ["", "--pure", "--keep-split", "--leave-output-tensor", "--prune-layers 3,2",
     "--output-tensor-type bf16 --token-embedding-type q4_0", "--tensor-type-file types.txt",
     "--override-kv a=int:7 --override-kv b=float:0.1 --override-kv general.file_type=int:3 "
     "--override-kv c=bool:true --override-kv general.name=str:a=b:c",
     "--imatrix in.imatrix", "--imatrix old.imatrix --include-weights attn_q",
     "--imatrix bare.imatrix --exclude-weights ffn --exclude-weights blk.0",
     "--imatrix in.imatrix --exclude-weights blk",
     "--imatrix in.imatrix --override-kv a=int:1 --prune-layers 3 --keep-split"],
)  # fmt: skip
def test_q8_0_is_byte_identical(cli, flags, split):
    tensors, metadata = transformer(layers=4)
    metadata |= {"general.name": "x", "tokens": [b"\xff", "a"], "none": Typed(builders.I8, [])}
    entries = builders.importances(tensors)
    write_imatrix("in.imatrix", entries)
    write_imatrix("old.imatrix", entries, "legacy")
    write_imatrix("bare.imatrix", entries, "legacy", trailer=False)
    Path("types.txt").write_text("attn_q=q5_1\nblk.1.ffn=f16 attn=q4_1\n")
    whole = write_gguf("in.gguf", tensors, metadata)
    source = write_shards("in", tensors, metadata, [0, 15])[0] if split else whole
    assert_same_files(cli, flags, source, "q8_0")


@pytest.mark.parametrize("preset", ["f32", "f16", "bf16", "copy", "q4_1", "q5_1"])
def test_requantizing_is_byte_identical(cli, preset):
    tensors, metadata = transformer()
    quantize_file(write_gguf("in.gguf", tensors, metadata), "q.gguf", "q4_k_m")
    assert_same_files(cli, "--allow-requantize --pure", Path("q.gguf"), preset)


def test_names_that_are_never_converted(cli):
    tensors, metadata = transformer(layers=1)
    names = """position_embd token_types a.position_embd blk.0.q_norm blk.0.ffn_gate_inp altup_proj
        blk.0.laurel_l per_layer_model_proj blk.0.ssm_conv1d blk.0.shortconv.conv blk.0.attn_rel_b
        blk.0.time_mix_w1 blk.0.time_mix_lerp_fused blk.0.time_mix_key per_layer_token_embd
        blk.0.ffn_gate_inp_shexp a.patch_embd a.rel_pos sam.neck.0 blk.0.attn_kv_b"""
    tensors |= {f"{name}.weight": weights(2, 256) for name in names.split()}
    del metadata["general.file_type"]
    source = write_gguf("in.gguf", tensors | {"blk.0.a.bias": weights(2, 256)}, metadata)
    assert list(types_in(plan(source, "q3_k_m")).items()) == their_types(source, "q3_k_m")
    assert_same_files(cli, "", source, "copy")


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_q8_0_is_byte_identical(cli, name):
    assert_same_files(cli, "", real_file(name), "q8_0")


def test_shards_of_llama_gguf_split_both_ways(model):
    quantize_file(model, "whole.gguf", "q8_0")
    peers.run("llama-gguf-split", "--split-max-tensors", 20, model, "in")
    report = quantize_file("in-00001-of-00002.gguf", "out.gguf", "q8_0", split_max_size="30K")
    peers.run("llama-gguf-split", "--merge", report.destinations[0], "merged.gguf")
    quantize_file("merged.gguf", "again.gguf", "q8_0")
    assert Path("again.gguf").read_bytes() == Path("whole.gguf").read_bytes()


@pytest.mark.parametrize(
    "preset", sorted(PRESETS.keys() - {"Q1_0", "Q2_0"})
)  # gguf decodes neither
def test_the_gguf_package_reads_the_same_values(preset):
    import gguf

    tensors, metadata = transformer(layers=1, experts=2, rows=2)
    write_gguf("in.gguf", tensors, metadata | {"general.alignment": 64})
    imatrix = write_imatrix("in.imatrix", builders.importances(tensors))
    quantize_file("in.gguf", "out.gguf", preset, imatrix=imatrix)
    ours, theirs = float_tensors("out.gguf"), gguf.GGUFReader("out.gguf").tensors
    assert [tensor.name for tensor in theirs] == list(ours)
    for tensor in theirs:
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), ours[tensor.name])


def continuation(path, prompt):
    settings = (
        "-n",
        6,
        "-c",
        64,
        "-t",
        1,
        "--temp",
        0,
        "-no-cnv",
        "--no-warmup",
        "--no-display-prompt",
    )
    return peers.complete(path, prompt, *settings).stdout


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [("gpt2-f16.gguf", "q4_k_m", {}), ("gpt2-f16.gguf", "iq4_xs", {"split_max_size": "40M"}),
     ("gpt2-f16.gguf", "iq3_xxs", {"imatrix": True, "effort": "fast"}),
     ("smollm2-bf16.gguf", "q4_0", {"imatrix": True, "override_kv": {"general.alignment": 64}}),
     ("smollm2-bf16.gguf", "6bpw", {}), ("smollm2-bf16.gguf", "q8_0", {"prune_layers": [15]})],
    ids=str,
)  # fmt: skip
def test_llama_cpp_generates_sensible_text(name, target, options):
    imatrix = real_imatrix(name) if options.get("imatrix") else None
    report = quantize_file(real_file(name), "out.gguf", target, **options | {"imatrix": imatrix})
    assert "Friday" in continuation(report.destinations[0], "Monday, Tuesday, Wednesday, Thursday,")
