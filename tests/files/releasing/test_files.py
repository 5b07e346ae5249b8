"""The files that `ggmlq release` writes: their targets, bytes, names and tags."""

import json
import os
import re
import shlex
import shutil
from collections import Counter, namedtuple
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq import quantize_file, release_model
from ggmlq.files.input_file import InputFile
from ggmlq.kernels.codec import Conversion
from ggmlq.plan import size_fit
from testkit.builders import importances, legacy_bytes, transformer, write_gguf, write_imatrix
from testkit.checkpoints import adapter, checkpoint, write_json
from testkit.image_models import flux_tensors
from testkit.support import contents, refused

from .folders import FACTORS, card, front, kept, models


def test_each_file_has_quantizes_bytes_and_a_conventional_name(named, imatrix):
    Path("my mix.toml").write_text('version = 1\nbase = "q4_0"\nkeep_layers = "0,2"\n')
    targets = {"q4_k": "Q4_K_M", "5.50 BPW": "5.5bpw", "my mix.toml": "my-mix", "7": "Q8_0"}
    options = {"imatrix": imatrix, "effort": "fast", "metadata": {"general.license": "mit"}}
    report = release_model(named, "out", [*targets, "Q4_K_M", "5.5bpw"], **options)
    paths = {file.target: Path(file.paths[0]) for file in report.files}
    for target, label in targets.items():
        quantize_file(named, "alone.gguf", target, **options, force=True)
        assert paths[label].read_bytes() == Path("alone.gguf").read_bytes()
    sized = paths["5.5bpw"].name
    assert sized.removeprefix("Tiny-1M-5.5bpw-").startswith(("Q", "IQ")) and models() == [
        sized, "Tiny-1M-Q4_K_M.gguf", "Tiny-1M-Q8_0.gguf", paths["my-mix"].name
    ]  # fmt: skip
    assert paths["my-mix"].name.startswith("Tiny-1M-my-mix-Q")
    assert all(f"]({name})" in card() for name in models()) and front()["license"] == "mit"
    assert all(os.getcwd().encode() not in data for data in contents("out").values())


def test_the_source_is_read_once(named, monkeypatch):
    reads, read = Counter(), InputFile.read

    def counted(file, offset, size):
        if file.path == "in.gguf":  # the results' headers are read too
            reads[offset, size] += 1
        return read(file, offset, size)

    monkeypatch.setattr(InputFile, "read", counted)
    release_model(named, "out", ["q8_0", "q5_0", "q4_0", "f32"], threads=1)
    matrices = [times for (_, size), times in reads.items() if size == 8 * 256 * 2]
    assert len(matrices) >= 28 and set(matrices) == {1}


def test_a_tensor_is_encoded_once_for_all_files_that_give_it_one_type(named, tensors, monkeypatch):
    convert, targets = Conversion.convert_and_measure, []
    monkeypatch.setattr(
        Conversion,
        "convert_and_measure",
        lambda *call: targets.append(call[0].target) or convert(*call),
    )
    release_model(named, "out", ["q6_k", "q5_k_m", "q4_k_m"], threads=1)
    assert targets.count(ggmlq.QType.Q6_K) == sum(x.ndim > 1 for x in tensors.values())
    quantize_file(named, "alone.gguf", "q4_k_m")
    assert Path("alone.gguf").read_bytes() == Path("out/Tiny-1M-Q4_K_M.gguf").read_bytes()


def test_size_targets_share_their_trials(named, monkeypatch):
    trials = Mock(wraps=size_fit.measure_candidates)
    monkeypatch.setattr(size_fit, "measure_candidates", trials)
    quantize_file(named, "alone.gguf", "6bpw", effort="fast", threads=1)
    alone = trials.call_count
    report = release_model(named, "out", ["7bpw", "6bpw"], effort="fast", threads=1)
    assert trials.call_count == 2 * alone > 0
    assert Path("alone.gguf").read_bytes() == Path(report.files[1].paths[0]).read_bytes()


def test_many_targets_take_several_passes(named, monkeypatch):
    monkeypatch.setattr("ggmlq.release.steps._MOST_PER_PASS", 2)

    def stop_in_second_pass(done, total):
        if os.path.exists("out/Tiny-1M-Q8_0.gguf"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        release_model(named, "out", ["q4_0", "q8_0", "q5_0"], progress=stop_in_second_pass)
    assert sorted(os.listdir("out")) == [".ggmlq-release.json", *models()]
    report = release_model(named, "out", ["q4_0", "q8_0", "q5_0"])
    assert kept(report) == {"Q8_0": True, "Q5_0": True, "Q4_0": False}


def test_the_ladder_suits_the_model():
    tensors, metadata = transformer(layers=8)
    write_gguf("in.gguf", tensors, metadata)
    imatrix = write_imatrix("in.imatrix", importances(tensors))

    def ladder(folder, **options):
        report = release_model("in.gguf", folder, effort="fast", **options)
        assert sorted(models(folder)) == sorted(Path(f.paths[0]).name for f in report.files)
        return [file.target for file in report.files]

    usual = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M"]
    assert ladder("plain") == usual
    assert ladder("weighted", imatrix=imatrix) == [*usual, "IQ3_XS", "IQ2_M"]
    write_imatrix(imatrix, {k: v for k, v in importances(tensors).items() if "attn" in k})
    assert "IQ2_M" not in ladder("half-weighted", imatrix=imatrix)
    write_gguf("in.gguf", *transformer(width=288, rows=32))
    assert ladder("odd")[:4] == ["Q8_0", "6.5bpw", "5.5bpw", "5bpw"]
    write_gguf("in.gguf", *transformer(width=172))
    assert ladder("unfit") == ["Q8_0"]
    assert "Left out of the usual set: IQ3_XS, IQ2_M." in card("plain")
    assert "Left out" not in card("weighted") and "6.5bpw, 5.5bpw" in card("unfit")
    notices = release_model("in.gguf", "unfit", effort="fast").notices
    assert sum("bpw was left out. " in notice for notice in notices) == 4


def test_files_over_the_hubs_limit_are_split(named, monkeypatch):
    monkeypatch.setattr("ggmlq.release.steps._HUB_FILE_LIMIT", 55_000)
    monkeypatch.setattr("ggmlq.release.steps._SHARD_SIZE", 50_000)
    report = release_model(named, "out", ["q8_0", "q4_0", "70kB"])
    assert {f.target: len(f.paths) for f in report.files} == {"Q8_0": 2, "70KB": 2, "Q4_0": 1}
    alone = quantize_file(named, "alone.gguf", "q8_0", split_max_size=50_000).destinations
    assert Path("out/Tiny-1M-Q8_0-00002-of-00002.gguf").read_bytes() == Path(alone[1]).read_bytes()
    for file in report.files:
        ggmlq.open_model(file.paths[0]).close()


def test_each_file_has_a_tag_of_its_own_near_its_bits():
    def check(report):
        for file in report.files:
            name = Path(file.paths[0]).name
            tag = name.removesuffix(".gguf").rpartition("-")[2]
            found = [n for n in models() if re.search(f"(^|[-./]){re.escape(tag)}[.-]", n, re.I)]
            assert found == [name] and f"]({name})" in card()
            if file.target.endswith("bpw") and tag != file.target:
                assert -0.5 < file.bits_per_weight - int(re.search("[0-9]", tag)[0]) < 1.2
        return tag

    tensors, metadata = transformer(width=288, rows=32)
    write_gguf("in.gguf", tensors, metadata | {"general.name": "Tiny 1M qat q8_0"})
    Path("like-q8_0.toml").write_text('version = 1\nbase = "q8_0"\n')
    tag = check(release_model("in.gguf", "out", effort="fast"))
    report = release_model("in.gguf", "out", [tag, "like-q8_0.toml"], effort="fast")
    assert check(report) and sum(kept(report).values()) == len(models()) - 2


def test_all_is_checked_before_anything_is_written(named, monkeypatch):
    quantize_file(named, "small.gguf", "q8_0")
    for words, source, folder, targets in [
        ("Closest: Q4_", named, "out", ["q8_0", "q4_9"]),
        ("cannot be made 45bpw", named, "out", ["q8_0", "45bpw"]),
        ("without an imatrix", named, "out", ["q8_0", "iq2_xs"]),
        ("both be called", named, "out", [ggmlq.Recipe("q8_0"), ggmlq.Recipe("q4_0")]),
        ("already quantized", "small.gguf", "out", None),
        ("is a target", named, "q4_k_m", "q8_0"),
        ("is a file", named, "small.gguf", None),
        ("does not exist", named, "out/deeper", None),
        ("source's own folder", ".", os.getcwd(), None),
    ]:
        with refused(words):
            release_model(source, folder, targets)
        assert not os.path.exists("out")

    usage = namedtuple("usage", "total free")(10**9, os.path.getsize("small.gguf") + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with refused("The release needs about", "space"):
        release_model(named, "out", ["q8_0", "q4_0"])
    assert not os.path.exists("out")


def test_a_checkpoint_without_the_extra(cli):
    source = Path("models--anne--Pirate-chat/snapshots", "5e" * 20)
    source.parent.mkdir(parents=True)
    checkpoint(source)
    (source / "README.md").write_text("---\nlicense: mit\nlanguage: [no, en-GB]\n---\n")
    (source / "LICENSE").write_text("Terms.")
    write_json(source / "tokenizer_config.json", {"chat_template": "{{ messages }}"})
    write_json(source / "generation_config.json", {"temperature": 0.3})
    status, out, err = cli("release", source, Path("my out"), "q8_0")
    assert status == 0 and "not calibrated or evaluated" in err and "`llama` extra" in err
    *lines, command = out.splitlines()
    assert "skipped  calibration, evaluation" in out and max(map(len, lines)) <= 80
    assert shlex.split(command)[:4] == [
        "hf", "upload", "Pirate-Chat-112K-GGUF", "my out"
    ]  # fmt: skip
    assert front("my out").items() >= {
        "base_model": ["anne/Pirate-chat"], "base_model_relation": "quantized",
        "language": ["no", "en"],
    }.items()  # fmt: skip
    assert "--include LICENSE" in out
    for words in (
        "llama-server -m Pirate-Chat-112K-Q8_0.gguf",
        "PARAMETER temperature 0.3\n",
    ):
        assert words in card("my out")
    assert Path("my out/LICENSE").read_text() == "Terms."
    result = json.loads(cli("release", source, Path("my out"), "q8_0 --json").out)
    assert result["version"] == 1 and result["files"][0]["kept"]
    assert cli("release", source, "quiet --quiet").out == ""


def test_other_kinds_of_model():
    def release(source, **options):
        shutil.rmtree("out", ignore_errors=True)
        release_model(source, "out", effort="fast", **options)
        return models()

    Path("ggml-tiny.en.bin").write_bytes(legacy_bytes("whisper"))
    assert release("ggml-tiny.en.bin") == [f"ggml-tiny.en-q{n}_0.bin" for n in "458"]
    assert "whisper-cli -m ggml-tiny.en-q5_0.bin" in card()

    save_file(flux_tensors(), "painter-12K.safetensors")
    assert "Painter-12K-Q8_0.gguf" in release("painter-12K.safetensors") and "ComfyUI" in card()

    checkpoint(Path("Sailor-112K"))
    adapter(Path("rum"), FACTORS, base_model_name_or_path="Sailor-112K")
    assert release("rum") == ["Rum-F16-LoRA.gguf"] and "--lora Rum-F16-LoRA.gguf" in card()
    assert release("Sailor-112K", targets="q8_0", lora="rum") == ["Sailor-112K-rum-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("keys", "file", "stem"),
    [
        ({"name": "5e" * 20, "size_label": "7B"}, "Yi-Coder.BF16.gguf", "Yi-Coder-7B"),
        ({"name": "../.. A/b: $(c)", "size_label": "7B"}, "in.gguf", "b-c-7B"),
        (
            {"name": "E5 v2", "basename": "e5", "version": "v2", "size_label": "3M"},
            "in",
            "e5-3M-v2",
        ),
        ({"name": "Mine 7B", "basename": "Llama", "size_label": "7B"}, "in.gguf", "Mine-7B"),
    ],
)
def test_names(keys, file, stem):
    tensors, metadata = transformer(layers=1)
    write_gguf(file, tensors, metadata | {f"general.{key}": text for key, text in keys.items()})
    release_model(file, "out", "q8_0")
    assert models() == [f"{stem}-Q8_0.gguf"]


def test_the_page_is_true(cli):
    page = (Path(__file__).parents[3] / "docs" / "releasing.md").read_text("utf-8")
    checkpoint(Path("my-model"))
    Path("about.toml").write_text('general.name = "Pirate"')
    [command] = re.findall("^ggmlq (release my-model .*)", page, re.M)
    result = json.loads(cli(command, "--json").out)
    assert len(result["files"]) == 3 and all(name.startswith("Pirate-") for name in models())
    assert [field for field in (*result, *result["files"][0]) if f"`{field}`" not in page] == []
    exec(re.search("```python\n(.*?)```", page, re.S)[1], {})
    assert "My-Model-112K-Q8_0.gguf" in models()
