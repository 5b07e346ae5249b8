"""The families with recurrent layers in two builds of llama.cpp, and beside its own tools."""

import shutil

import pytest

import ggmlq
from testkit import converter
from testkit.checkpoints import assert_close, edit_json
from testkit.hybrids import CONFIGS, checkpoint
from testkit.oracles import bpe_tokenizer, corpus, logit_error
from testkit.support import float_tensors, plan, run_python, types_in
from testkit.verifying import assert_converts, assert_verified

pytestmark = pytest.mark.peer

IN_BUILD_9222 = [case for case in CONFIGS if case != "qwen4_exp"]
ONE_OF_EACH = ["lfm2_moe", "granite-h", "nemotron_h-latent", "qwen3_next", "qwen4_exp"]
VARIANTS = {
    "granite4-moe": (
        "granite-h-moe", {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}
    ),
    "granite-h-rope": ("granite-h", {"position_embedding_type": "rope"}),
    "nemotron_h-groups": ("nemotron_h-moe", {"n_group": 2, "norm_topk_prob": False}),
    "qwen4_exp-no-ngrams": ("qwen4_exp", {"ple_layer_ids": []}),
}  # fmt: skip
# One side states these, and llama.cpp assumes the same or does not read them.
IDLE_KEYS = (
    "key_length", "value_length", "rope.dimension_count", "vocab_size", "layer_norm_rms_epsilon",
    "nemotron_h.rope.scaling.finetuned", "nemotron_h_moe.rope.scaling.finetuned",
)  # fmt: skip
QUANTIZE = """
import sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.nthread = 1
for source in sys.argv[1:]:
    for preset in ("Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS"):
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{preset}")
        paths = source.encode(), f"{source}.{preset}".encode()
        assert llama_cpp.llama_model_quantize(*paths, options) == 0
"""


def written(folder, case, **changes):
    checkpoint(folder, case, with_head=case == "qwen4_exp", **changes)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    for case in CONFIGS:
        ggmlq.quantize_file(written(root / case, case), root / case / "f32.gguf", "f32", threads=1)
    return {case: root / case / "f32.gguf" for case in CONFIGS}


@pytest.fixture(scope="module")
def theirs(files, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("theirs"), []
    for case, path in files.items():
        folder = shutil.copytree(path.parent, root / case)
        # Through transformers' classes, the converter would misread these two configs.
        if case in ("nemotron_h", "qwen4_exp"):
            edit_json(folder / "config.json", model_type="read as it is")
        flags = ["--no-mtp"] if case == "qwen3_next" else []
        jobs.append(
            converter.job(folder, folder / "theirs.gguf", pre_tokenizer="gpt-2", flags=flags)
        )
    converter.convert_all(jobs)
    return {case: root / case / "theirs.gguf" for case in files}


@pytest.mark.parametrize("case", CONFIGS)
def test_each_is_the_model(files, case):
    assert_verified(files[case].parent, files[case])


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings(folder, name):
    case, changes = VARIANTS[name]
    assert_converts(written(folder, case, **changes))


@pytest.mark.parametrize("case", IN_BUILD_9222)
def test_an_older_build_runs_it_too(files, case):
    assert logit_error(files[case], load(files[case].parent)) < 1e-4


@pytest.mark.parametrize("case", ONE_OF_EACH)
@pytest.mark.parametrize("published", [True, False], ids=["published", "as-in-memory"])
def test_what_transformers_saves_gives_the_same_file(files, folder, convert, out, case, published):
    load(files[case].parent).save_pretrained(folder, save_original_format=published)
    shutil.copy(files[case].with_name("tokenizer.json"), folder)
    expected = float_tensors(files[case])
    if case == "qwen4_exp":  # transformers drops the prediction head
        expected = {name: x for name, x in expected.items() if not name.startswith("blk.4.")}
    assert_close(convert(folder), expected)
    assert_verified(folder, out)


@pytest.mark.parametrize("case", IN_BUILD_9222)
def test_the_converter_agrees(files, theirs, case):
    found = converter.differences(files[case], theirs[case])
    idle = IDLE_KEYS + (("_count", "shared_feed_forward_length") if case == "granite-h" else ())
    assert {k: v for k, v in found.items() if not (k.endswith(idle) and None in v)} == {}


def test_the_converter_agrees_but_for_joining_matrices(files, theirs):
    ours, joined = files["qwen4_exp"], theirs["qwen4_exp"]
    found = converter.differences(ours, joined)
    assert [k for k, v in found.items() if not (k.startswith("blk.") and None in v)] == [
        "qwen4exp.vocab_size"
    ]
    assert_verified(ours.parent, joined)


def test_the_mixtures_are_those_of_llama_quantize(theirs):
    sources = [theirs[case] for case in ONE_OF_EACH]
    run_python(QUANTIZE, *map(str, sources))
    for source in sources:
        for preset in ("Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS"):
            with ggmlq.open_model(f"{source}.{preset}") as model:
                expected = types_in(model)
            if "blk.1.ple_conv1d.weight" in expected:  # which llama-quantize leaves to a fallback
                expected["blk.1.ple_conv1d.weight"] = "F32"
            assert types_in(plan(source, preset)) == expected, (source, preset)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_calibrates_every_matrix_and_evaluates(files, tmp_path, case):
    source, text = files[case].parent, tmp_path / "text.txt"
    text.write_text("\n".join(corpus()), encoding="utf-8")
    imatrix, quantized = tmp_path / "calibration.gguf", tmp_path / "quantized.gguf"
    report = ggmlq.calibrate_model(
        source, imatrix, text=text, tokens=1024, chunk_size=128, threads=1
    )
    assert not report.warnings
    ggmlq.quantize_file(source, quantized, "7bpw", imatrix=imatrix, threads=1)
    with ggmlq.open_model(quantized) as model:
        rounded = {name for name, qtype in types_in(model).items() if "F" not in qtype}
    measured = {name.removesuffix(".in_sum2") for name in float_tensors(imatrix)}
    assert {name for name in rounded - measured if name.startswith("blk.")} == {
        name for name in rounded if name.startswith("blk.4.") and case == "qwen4_exp"
    }
    ggmlq.quantize_file(source, plain := tmp_path / "plain.gguf", "7bpw", threads=1)
    paths = [files[case], quantized, plain]
    models = ggmlq.evaluate_models(source, paths, text=text, tokens=512, threads=1).models
    exact, calibrated, uncalibrated = (model.mean_kld for model in models)
    assert exact < 1e-4 < calibrated < uncalibrated


@pytest.mark.parametrize(
    ("case", "layers"),
    [("lfm2", [1, 2]), ("lfm2_moe", [2, 3]), ("granite-h", [1, 3]), ("nemotron_h", [2, 3, 4]),
     ("nemotron_h-moe", [1, 2, 0])],
)  # fmt: skip
def test_fewer_layers_are_the_pruned_checkpoint(files, folder, out, case, layers):
    folder.mkdir()
    for destination in (out, folder / "model.safetensors"):
        recipe = ggmlq.Recipe("f32", keep_layers=layers)
        ggmlq.quantize_file(files[case].parent, destination, recipe, threads=1)
    shutil.copy(files[case].with_name("tokenizer.json"), folder)
    assert_verified(folder, out)


@pytest.mark.parametrize(
    ("case", "inputs"), [("granite-h-moe", "gate_up_proj"), ("nemotron_h-latent", "up_proj")]
)
def test_peft_adapters_of_fused_experts(files, tmp_path, folder, convert, case, inputs):
    import peft
    import torch

    torch.manual_seed(0)
    parameters = [f"experts.{inputs}", "experts.down_proj"]
    settings = peft.LoraConfig(
        r=2, target_modules=["in_proj"], target_parameters=parameters, init_lora_weights=False
    )
    model = peft.get_peft_model(load(files[case].parent), settings)
    model.save_pretrained(lora := tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(folder)
    shutil.copy(files[case].with_name("tokenizer.json"), folder)
    assert_close(convert(files[case].parent, lora=lora), convert(folder), 1e-5)


def test_llama_cpp_applies_an_adapter_file_to_the_cut_projections(files, tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    targets = ["in_proj_qkvz", "in_proj_ba", "out_proj"]
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(load(files["qwen3_next"].parent), settings)
    model.save_pretrained(tmp_path / "adapter")
    ggmlq.quantize_file(tmp_path / "adapter", lora := tmp_path / "lora.gguf", "f32", threads=1)
    assert logit_error(files["qwen3_next"], model, "--lora", lora) < 1e-4
