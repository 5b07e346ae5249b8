"""Each multimodal family in llama.cpp, against transformers and the usual converter."""

import shutil

import pytest

import ggmlq
from testkit import converter, seeing
from testkit.checkpoints import assert_close
from testkit.models import read_json
from testkit.support import float_tensors
from testkit.verifying import assert_verified

pytestmark = pytest.mark.peer

CASES = list(seeing.cases())
CONVERTED = [case for case in CASES if "square" not in case]  # The converter's would be misread.
NEW_TEXT_MODELS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
CONVERTERS_OWN = {
    "gemma3": "mm.input_projection.weight",  # It rounds this to F16 in any file.
    "mistral3": "v.token_embd.img_break",  # It loses this, without which the file does not load.
    "qwen2_vl": "clip.vision.feed_forward_length",  # It writes the text model's width here.
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    for case in CASES:
        seeing.from_transformers(root / case, case)
        ggmlq.quantize_file(root / case, root / case / "f32.gguf", "f32", mmproj="f32", threads=1)
    return {case: root / case for case in CASES}


@pytest.fixture(scope="module")
def theirs(folders, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("theirs"), []
    for case in CONVERTED:
        folder = shutil.copytree(
            folders[case], root / case, ignore=shutil.ignore_patterns("*.gguf")
        )
        seeing.as_published(folder)
        ggmlq.quantize_file(folder, folder / "f32.gguf", "f32", mmproj="f32", threads=1)
        jobs.append(converter.job(folder, root / f"mmproj-{case}.gguf", flags=["--mmproj"]))
        if case in NEW_TEXT_MODELS:
            jobs.append(converter.job(folder, root / f"{case}.gguf", vocabulary=False))
    converter.convert_all(jobs)
    return root


def assert_same_embeddings(folder, projector):
    report = ggmlq.verify_model(folder, projector, threads=1)
    hears = read_json(folder / "config.json").get("audio_config") is not None
    subjects = ["projector", "image embeddings", *["audio embeddings"] * hears]
    print(folder.name, *(finding.detail for finding in report.findings[1:]))
    assert report.same and report.complete and report.subjects("same") == subjects, report.findings


@pytest.mark.parametrize("case", CASES)
def test_embeddings_agree_with_transformers(case, folders, tmp_path):
    """`verify` runs it both with exact weights and in its own types."""
    ggmlq.quantize_file(folders[case], tmp_path / "m.gguf", "q8_0", mmproj="q8_0", threads=1)
    assert_same_embeddings(folders[case], tmp_path / "mmproj-m.gguf")


@pytest.mark.parametrize("case", NEW_TEXT_MODELS)
def test_the_text_models_agree_with_transformers(case, folders):
    report = assert_verified(folders[case], folders[case] / "f32.gguf", tokens=100)
    assert "image embeddings" in report.subjects("same")


@pytest.mark.parametrize("case", CONVERTED)
def test_files_agree_with_those_of_llama_cpps_converter(case, folders, theirs):
    for name in ("f32.gguf", "mmproj-f32.gguf"):
        assert converter.differences(folders[case] / name, theirs / case / name) == {}
    found = converter.differences(
        folders[case] / "mmproj-f32.gguf", theirs / f"mmproj-{case}.gguf", tolerance=1e-6
    )
    found.pop(CONVERTERS_OWN.get(case), None)
    if case in NEW_TEXT_MODELS:
        text = converter.differences(folders[case] / "f32.gguf", theirs / f"{case}.gguf")
        found |= {key: pair for key, pair in text.items() if pair[1] is not None}
    assert found == {}


def test_mistrals_rows_of_patches_end_in_its_own_token(folders):
    text, projector = (folders["mistral3"] / name for name in ("f32.gguf", "mmproj-f32.gguf"))
    [added] = read_json(folders["mistral3"] / "tokenizer.json")["added_tokens"][-1:]
    expected = float_tensors(text)["token_embd.weight"][added["id"]]
    assert added["content"] == "[IMG_BREAK]"
    assert (float_tensors(projector)["v.token_embd.img_break"] == expected).all()


def test_the_layers_that_a_projector_feeds_cannot_be_dropped(folders, refused, out):
    refused("its first 2 must stay", folders["qwen3_vl"], prune_layers=[1])
    assert ggmlq.quantize_file(folders["qwen3_vl"], out, "q8_0", prune_layers=[2]).projector


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "gemma4_unified", "qwen2_5_vl", "mistral3"])
def test_an_adapter_from_peft_is_merged_as_peft_merges_it(case, folders, tmp_path):
    import peft
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(folders[case])
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path / "lora")
    merged = shutil.copytree(folders[case], tmp_path / "merged")
    model.merge_and_unload().save_pretrained(merged)
    ggmlq.quantize_file(merged, tmp_path / "a.gguf", "f32", mmproj="f32")
    ggmlq.quantize_file(
        folders[case], tmp_path / "b.gguf", "f32", mmproj="f32", lora=tmp_path / "lora"
    )
    for name in ("{}.gguf", "mmproj-{}.gguf"):
        assert_close(*(float_tensors(tmp_path / name.format(x)) for x in "ab"), 1e-5)


def test_verify_finds_what_is_wrong_with_a_projector(folders, tmp_path, out):
    folder, projector = folders["qwen2_5_vl"], tmp_path / "mmproj-wrong.gguf"

    def differences(keys):
        ggmlq.quantize_file(
            folder / "mmproj-f32.gguf", projector, "copy", metadata=keys, force=True
        )
        return ggmlq.verify_model(folder, projector, threads=1).subjects("different")

    assert differences({"clip.use_silu": None}) == ["image embeddings"]
    assert differences({"clip.vision.image_mean": [0.5] * 3}) == ["projector"]
    assert not ggmlq.verify_model(folder, folders["qwen2_vl"] / "mmproj-f32.gguf").same
