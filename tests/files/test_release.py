"""`ggmlq release`. Unless a test is marked `peer`, it runs as without the `llama` extra."""

import json
import os
import re
import shlex
import shutil
from collections import Counter, namedtuple
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from safetensors.numpy import save_file

import ggmlq
from ggmlq import quantize_file, release_model
from ggmlq.errors import RuntimeFailedError
from ggmlq.evaluation.chart import divergence_chart
from ggmlq.evaluation.evaluate_models import ModelEvaluation
from ggmlq.files.input_file import InputFile
from ggmlq.measuring import child
from ggmlq.release.report import ReleasedFile, recommended
from testkit.builders import importances, legacy_bytes, transformer, write_gguf, write_imatrix
from testkit.checkpoints import adapter, checkpoint, write_json
from testkit.encoders import add_modules, bert_checkpoint
from testkit.image_models import flux_tensors
from testkit.runnable import decoder, write_decoder
from testkit.support import contents, metadata_of, needs_posix, refused, run_python, warned

from .test_evaluate import reranker

NAMED = {"general.name": "Tiny 1M"}
FACTORS = {"model.layers.0.mlp.up_proj.lora_A.weight": (4, 64)}
FACTORS |= {"model.layers.0.mlp.up_proj.lora_B.weight": (96, 4)}


@pytest.fixture(autouse=True)
def _without_llama(request, monkeypatch):
    if not request.node.get_closest_marker("peer"):
        monkeypatch.setattr(child, "find_spec", lambda name: None)


@pytest.fixture
def named(tensors):
    return write_gguf("in.gguf", tensors, transformer(layers=4)[1] | NAMED)


def models(folder="out"):
    return sorted(name for name in os.listdir(folder) if name.endswith((".gguf", ".bin")))


def kept(report):
    return {file.target: file.kept for file in report.files}


def card(folder="out"):
    return Path(folder, "README.md").read_text("utf-8")


def front(folder="out"):
    return yaml.safe_load(card(folder).split("---")[1])


def uploaded(report):
    words = shlex.split(report.upload_command)
    assert set(words[5::2]) == {"--include"}
    return sorted(words[6::2])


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
    monkeypatch.setattr(InputFile, "read", lambda *call: reads.update([call[1:]]) or read(*call))
    release_model(named, "out", ["q8_0", "q5_0", "q4_0", "f32"], threads=1)
    matrices = [times for (_, size), times in reads.items() if size == 8 * 256 * 2]
    assert len(matrices) >= 28 and set(matrices) == {1}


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


def test_a_second_run_keeps_what_is_finished(named):
    release_model(named, "out", ["q8_0", "q5_0", "q4_0"])
    first = contents("out")
    os.unlink("out/Tiny-1M-Q5_0.gguf")
    os.unlink("out/Tiny-1M-Q4_0.gguf")
    report = release_model(named, "out", ["q8_0", "q5_0", "q4_0"])
    assert kept(report) == {"Q8_0": True, "Q5_0": False, "Q4_0": False}
    assert all(contents("out")[name] == first[name] for name in (*models(), "README.md"))

    report = release_model(named, "out", "q6_k")
    assert kept(report) == {"Q8_0": True, "Q6_K": False, "Q5_0": True, "Q4_0": True}
    assert not kept(release_model(named, "out", "q6_k", effort="fast"))["Q6_K"]


@pytest.mark.parametrize("change", ["weights", "metadata", "imatrix"])
def test_files_from_other_inputs_are_not_passed_off_as_new(change, named, imatrix):
    release_model(named, "out", ["q8_0", "q4_0"])
    options = {"metadata": {"general.license": "mit"}, "imatrix": imatrix}
    if change == "weights":
        os.utime(named, ns=(0, 0))
    report = release_model(
        named, "out", "q8_0", **{k: v for k, v in options.items() if k == change}
    )
    assert kept(report) == {"Q8_0": False} and warned(report, "Left off", "Tiny-1M-Q4_0.gguf")
    assert "Q4_0" not in card() and len(models()) == 2
    assert uploaded(report) == ["README.md", "Tiny-1M-Q8_0.gguf"]


def test_nothing_of_the_users_is_overwritten(named):
    release_model(named, "out", "q8_0")
    Path("out/README.md").write_text(mine := card().replace("Quantized", "My"))
    report = release_model(named, "out", "q4_0")
    assert card() == mine and warned(report, "README.md", "left as it is")
    assert "Q4_0" in Path(report.card).read_text() and "README.md" not in uploaded(report)
    Path(report.card).write_text("Mine too.")
    with refused("README.ggmlq.md", "in the way"):
        release_model(named, "out", "q6_k")
    assert len(models()) == 2
    os.unlink(report.card)
    release_model(named, "out", "q4_0")

    os.unlink("out/README.md")
    assert release_model(named, "out", "q4_0").card == os.path.join("out", "README.md")
    assert "README.ggmlq.md" not in os.listdir("out")

    for name, target in (("Tiny-1M-Q5_0.gguf", "q5_0"), ("Tiny-1M-6bpw-Q5_K_M.gguf", "6bpw")):
        Path("out", name).write_text("mine")
        before = contents("out")
        with refused(name, "in the way"):
            release_model(named, "out", ["q6_k", target])
        assert contents("out") == before


@pytest.mark.parametrize("name", ["Beta 1M", "Tiny 1M"])
def test_another_models_release_is_kept(name, named, tensors):
    release_model(named, "out", ["q8_0", "q4_0"])
    before = contents("out")
    tuned = tensors | {"blk.2.attn_v.weight": -tensors["blk.2.attn_v.weight"]}
    write_gguf("other.gguf", tuned, transformer(layers=4)[1] | {"general.name": name})
    with refused("another model", "force"):
        release_model("other.gguf", "out", "q8_0")
    assert contents("out") == before
    report = release_model("other.gguf", "out", "q8_0", force=True)
    assert uploaded(report) == sorted(["README.md", f"{name.replace(' ', '-')}-Q8_0.gguf"])
    assert {"Tiny-1M-Q4_0.gguf", "Tiny-1M-Q8_0.gguf"} <= set(models())


def test_a_downloaded_releases_card_is_kept(named):
    release_model(named, "out", "q8_0")
    os.unlink("out/.ggmlq-release.json")
    before = card()
    release_model(named, "out", "q8_0", metadata={"general.name": "Beta 1M"})
    assert card() == before and len(models()) == 2


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_changed_file_is_replaced_only_by_force(keeps_time, named, cli):
    path = Path(release_model(named, "out", "q8_0").files[0].paths[0])
    original, time = path.read_bytes(), path.stat().st_mtime_ns
    path.write_bytes(mine := original.replace(b"Tiny 1M", b"Mine 1M"))
    os.utime(path, ns=(time, time if keeps_time else time + 10**10))
    with refused(path.name, "has changed", "force"):
        release_model(named, "out", ["q4_0", "q8_0"], effort="fast")
    assert models() == [path.name] and path.read_bytes() == mine
    assert cli("release in.gguf out q8_0 --effort fast --force").status == 0
    assert path.read_bytes() == original


@pytest.mark.parametrize("force", [False, True])
def test_the_source_is_never_replaced_or_deleted(force, named):
    [source] = release_model(named, "out", "f16").files[0].paths
    before = Path(source).read_bytes()
    with refused("an input"):
        release_model(source, "out", "f16", force=force)
    release_model(source, "out", "f16", force=force, metadata={"general.name": "New 1M"})
    assert Path(source).read_bytes() == before and len(models()) == 2

    checkpoint(Path("model"))
    with refused("source's own folder"):
        release_model("model/model.safetensors", "model", "q8_0", force=force)


def test_a_copied_folder_is_continued(named):
    release_model(named, "first", ["q8_0", "q4_0"])
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    Path("out/README.md").write_bytes(card().encode().replace(b"\n", b"\r\n"))
    report = release_model(named, "out", "q5_0")
    assert kept(report) == {"Q8_0": True, "Q5_0": False, "Q4_0": True} and "Q5_0" in card()


@pytest.mark.parametrize("has_times", [False, True])
def test_a_folder_of_the_first_version_is_renewed(has_times):
    shutil.copytree(Path(__file__).parent / "released" / "release", "out")
    for product in json.loads(Path("out/.ggmlq-release.json").read_text())["products"].values():
        for name, (_, time) in product["stamps"].items():
            os.utime(Path("out", name), ns=(time, time if has_times else 0))
    before = contents("out")
    tensors, metadata = transformer(layers=1, width=64, rows=4)
    others = {name: -x if x.ndim > 1 else x for name, x in tensors.items()}
    write_gguf("in.gguf", others, metadata | NAMED)
    with refused("another model"):
        release_model("in.gguf", "out", "q8_0")
    assert contents("out") == before

    write_gguf("in.gguf", tensors, metadata | NAMED)
    edited = before["Tiny-1M-Q4_0.gguf"].replace(b"Tiny 1M", b"Mine 1M")
    if not has_times:  # so nothing tells of this edit
        Path("out/Tiny-1M-Q4_0.gguf").write_bytes(edited)
    report = release_model("in.gguf", "out", ["q8_0", "q4_0", "11bpw"])
    assert len(report.files) == 3 and report.card == os.path.join("out", "README.md")
    assert all(contents("out")[n] == before[n] for n in ("Tiny-1M-Q8_0.gguf", "Tiny-1M-Q4_0.gguf"))
    aside = {path.name: path.read_bytes() for path in Path("out").glob("earlier-*/*_0.gguf")}
    assert aside.get("Tiny-1M-Q4_0.gguf") == (None if has_times else edited)
    assert "Tiny-1M-Q8_0.gguf" not in aside and not (has_times and len(models()) > 3)


def test_the_upload_names_only_the_releases_files(named, tensors):
    os.makedirs("out/keys")
    for name in ("keys/.env", "customers.txt", "LICENSE", "Tiny-1M-Q5_0.gguf"):
        Path("out", name).write_text("private")
    assert uploaded(release_model(named, "out", "q8_0")) == ["README.md", "Tiny-1M-Q8_0.gguf"]

    imatrix = write_imatrix("in.imatrix", importances(tensors))
    Path("notes.txt").write_text("Private words.")
    report = release_model(named, "out", "q8_0", imatrix=imatrix, text="notes.txt")
    assert "quantize.imatrix.dataset" not in metadata_of(report.files[0].paths[0])


@pytest.mark.peer
def test_hf_takes_the_upload_command(named, monkeypatch):
    from huggingface_hub.cli import hf, upload
    from huggingface_hub.utils import filter_repo_objects

    report = release_model(named, "out", ["q8_0", "q4_0"])
    Path("out/customers.txt").write_text("private")
    api = Mock(**{"upload_folder.return_value": "done"})
    monkeypatch.setattr(upload, "get_hf_api", lambda token: api)
    hf.app(shlex.split(report.upload_command)[1:], standalone_mode=False)
    patterns = api.upload_folder.call_args.kwargs["allow_patterns"]
    sent = filter_repo_objects(os.listdir("out"), allow_patterns=patterns)
    assert sorted(sent) == ["README.md", *models()]


def test_only_licences_are_taken_from_the_sources_folder():
    licences = ["LICENSE-MODEL", "License.txt", "MODEL_LICENSE", "NOTICE", "USE_POLICY.md"]
    others = ["LICENSE.bak", "LICENSE_KEY", "license.key", "licenses.csv", "notice_to_staff.txt"]
    checkpoint(Path("model"))
    for name in licences + others:
        Path("model", name).write_text("Terms.")
    for number, source in enumerate(["model", "model/model.safetensors"]):
        names = uploaded(release_model(source, f"out{number}", "q8_0"))
        assert [name for name in names if name in licences + others] == licences


def test_a_licence_is_never_mistaken_for_the_users():
    checkpoint(Path("model"))
    Path("model/LICENSE").write_text("Terms.")
    release_model("model", "out", "q8_0")
    Path("model/LICENSE").write_text("New terms.")
    assert "LICENSE" in uploaded(release_model("model", "out", "q8_0"))
    assert Path("out/LICENSE").read_text() == "New terms."
    Path("out/LICENSE").write_text("Mine.")
    with refused("LICENSE", "in the way"):
        release_model("model", "out", "q4_0")
    assert len(models()) == 1


@pytest.mark.parametrize(
    ("stated", "fields"),
    [
        ({"": "Apache-2.0"}, {"": "apache-2.0"}),
        ({"": "MIT License,CC BY 4.0", ".link": "gone.txt"}, {"": ["mit", "cc-by-4.0"]}),
        ({"": "Acme Terms v2"}, {"": "other", "_name": "acme-terms-v2"}),
        (
            {"": "other", ".name": "Qwen Research", ".link": "https://example.com/terms"},
            {"": "other", "_name": "qwen-research", "_link": "https://example.com/terms"},
        ),
    ],
)
def test_licences_are_named_as_the_hub_takes_them(stated, fields, named):
    metadata = {f"general.license{key}": text for key, text in stated.items()}
    release_model(named, "out", "q8_0", metadata=metadata)
    assert {key[7:]: x for key, x in front().items() if key.startswith("license")} == fields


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


def test_the_card_gives_the_recommended_files_tag():
    write_decoder("in.gguf")
    [path] = release_model("in.gguf", "out", "7bpw", effort="fast").files[0].paths
    assert path.endswith("-7bpw-Q6_K.gguf") and "add `:Q6_K`" in card()


def test_the_card_claims_no_more_than_the_files_do(tensors):
    keys = {
        "general.tags": ["vision", "chat", "base_model:adapter:/home/anne/x", "image-text-to-text"],
        "ggmlq.text_only": True,
        "ggmlq.prompts.names": ["document", "query"],
        "ggmlq.prompts.texts": ["", "Ask: ```\n"],
        "ggmlq.prompts.default": "query",
    }
    write_gguf("in.gguf", tensors, transformer(layers=4)[1] | keys)
    release_model("in.gguf", "out", "q8_0")
    assert front() == {"tags": ["gguf", "ggmlq", "chat"]} and "text only" in card()
    prompts = json.loads(re.search("```json\n(.*?)\n```", card(), re.S)[1])
    assert prompts == {"document": "", "query": "Ask: ```\n"} and "uses query unless" in card()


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


def test_a_damaged_record_is_refused(named):
    release_model(named, "out", "q8_0")
    record = Path("out/.ggmlq-release.json")
    for text in ("{", record.read_text().replace('"Tiny-1M-Q8_0', '"../in')):
        record.write_text(text)
        with refused(record.name, "start afresh"):
            release_model(named, "out", "q8_0")


@needs_posix
def test_a_killed_run_and_a_second_one_at_once(named):
    code = "ggmlq.release_model('in.gguf', 'out', 'q8_0', progress=lambda n, _: n and os._exit(9))"
    assert run_python(code).returncode == 9 and os.listdir("out/.ggmlq-work")

    def meanwhile(done, total):
        with pytest.raises(ggmlq.GgmlqError, match="Another release"):
            release_model(named, "out", "q4_0")

    release_model(named, "out", "q8_0", progress=meanwhile)
    assert sorted(os.listdir("out")) == [".ggmlq-release.json", "README.md", "Tiny-1M-Q8_0.gguf"]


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


def test_the_advice():
    def advice(**measures):
        [(name, values)] = measures.items()
        files = [
            ReleasedFile(
                target=str(n), paths=(), nbytes=n, bits_per_weight=n, kept=False, **{name: x}
            )
            for n, x in zip((8, 5, 3), values, strict=True)
        ]
        return recommended(files)[0].target

    assert advice(mean_kld=[0.001, 0.02, 0.2]) == advice(mean_kld=[None] * 3) == "5"
    assert advice(mean_kld=[0.1, 0.2, 0.3]) == advice(mean_cosine=[0.999, 0.99, 0.9]) == "8"


@pytest.mark.peer
def test_text_from_the_source_stays_text(named):
    from markdown_it import MarkdownIt

    hostile = 'no\n---\n# x: "y" <img src=a> [l](e.f) **b** `c` _i_ | &amp; \x1b\u2028'
    keys = {f"general.{key}": hostile for key in ("name", "license", "license.link", "tags")}
    release_model(named, "out", "q8_0", metadata=keys)
    found, body = front(), card().split("---", 2)[2]
    assert found["license"] == "other" and re.fullmatch("[a-z0-9.-]+", found["license_name"])
    assert found.keys() == {"license", "license_name", "tags"}
    assert found["tags"] == [
        "gguf",
        "ggmlq",
        'no -- # x: "y" <img src=a> [l](e.f) **b** `c` _i_ | &amp;',
    ]
    tokens = MarkdownIt().parse(body)
    for line in (tokens[1], tokens[4]):  # the title and the introduction
        assert {part.type for part in line.children} == {"text"}
        assert " ".join(hostile[:-2].split()) in "".join(part.content for part in line.children)


@pytest.mark.peer
def test_calibrated_evaluated_and_continued(monkeypatch):
    write_decoder("in.gguf")
    text = Path("my data.txt").absolute()
    text.write_text("".join(f"Line {n} of the text.\n" for n in range(1500)))
    options = {"text": text, "tokens": 512, "threads": 1, "metadata": NAMED}
    report = release_model("in.gguf", "out", ["q8_0", "q4_0"], **options)
    assert report.skipped == () and warned(report, "Q4_0: Fallback")
    assert 0 < report.files[0].mean_kld < report.files[1].mean_kld
    assert f"| {report.files[1].mean_kld:.4f} | {report.files[1].same_top:.1%} |" in card()
    assert "the publisher's text, which calibration did not see" in card()
    assert "(Tiny-1M.quality.png)" in card() and "unquantized GGUF's perplexity is" in card()
    assert all(b"my data" not in data for data in contents("out").values())
    assert "imatrix" not in report.upload_command + card()
    assert Path(report.chart).read_bytes().startswith(b"\x89PNG")
    assert all(os.getcwd().encode() not in data for data in contents("out").values())
    quantize_file("in.gguf", "alone.gguf", "q4_0", imatrix=report.imatrix, metadata=NAMED)
    assert Path("alone.gguf").read_bytes() == Path(report.files[1].paths[0]).read_bytes()

    monkeypatch.setattr("ggmlq.release.measurements.run_calibration", None)
    again = release_model("in.gguf", "out", "q5_0", **options)
    assert kept(again) == {"Q8_0": True, "Q5_0": False, "Q4_0": True}
    assert [file.mean_kld for file in again.files[::2]] == [f.mean_kld for f in report.files]
    assert again.files[0].mean_kld < again.files[1].mean_kld < again.files[2].mean_kld

    monkeypatch.setattr(child, "find_spec", lambda name: None)
    release_model("in.gguf", "out", "q8_0", **options | {"metadata": {"general.name": "New 1M"}})
    assert {"New-1M-Q8_0.gguf", "New-1M.imatrix.gguf"} < set(models())
    assert {"Tiny-1M-Q8_0.gguf", "Tiny-1M.imatrix.gguf"}.isdisjoint(models())
    assert "not measured" in card() and not os.path.exists(report.chart)


@pytest.mark.peer
@pytest.mark.parametrize("least", [0.1, 0.001])
def test_the_charts_axis_has_plain_numbers(least):
    file = ModelEvaluation(path="", nbytes=1, bits_per_weight=1, mean_kld=0.3)
    chart = divergence_chart([("$a$", file), ("b", replace(file, mean_kld=least))], "", "svg")
    assert b"<!-- 0.1 -->" in chart and b"<!-- $a$ -->" in chart and b"mathdefault" not in chart


@pytest.mark.peer
def test_an_embedder_is_judged_by_its_cosines():
    bert_checkpoint(Path("model"))
    add_modules(Path("model"))
    report = release_model("model", "out", "q8_0", tokens=128, threads=1)
    assert report.files[0].mean_cosine > 0.999 and "Mean cosine" in card()
    assert "--embeddings" in card() and Path(report.imatrix).name in uploaded(report)


@pytest.mark.peer
def test_a_model_that_does_not_run_gets_no_card():
    write_decoder("in.gguf", block_count=3)
    with refused("in.gguf", "No card", error=RuntimeFailedError):
        release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    tensors, metadata = decoder()
    tensors["output_norm.weight"].fill(3e38)
    write_gguf("in.gguf", tensors, metadata)
    with refused("NaN", error=RuntimeFailedError):
        release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    assert not os.path.exists("out/README.md")


@pytest.mark.peer
@pytest.mark.parametrize("step", ["run_calibration", "run_evaluation"])
def test_a_failure_of_llama_cpp_leaves_the_earlier_release_whole(step, monkeypatch):
    def killed(*arguments, **keywords):
        raise RuntimeFailedError("It was killed.")

    def published():
        return {name: data for name, data in contents("out").items() if name[0] != "."}

    write_decoder("in.gguf")
    release_model("in.gguf", "out", "q4_0", tokens=32, threads=1)
    before = published()
    with monkeypatch.context() as patch, refused("killed", "No card"):
        patch.setattr(f"ggmlq.release.measurements.{step}", killed)
        release_model("in.gguf", "out", "q4_0", tokens=64, threads=1)
    with monkeypatch.context() as patch, refused("were calibrated", "force"):
        patch.setattr(child, "find_spec", lambda name: None)
        release_model("in.gguf", "out", "q4_0", tokens=96)
    assert published() == before
    report = release_model("in.gguf", "out", "q4_0", tokens=64, threads=1)
    assert kept(report) == {"Q4_0": step == "run_evaluation"} and "on 64 tokens" in card()
    assert sorted(os.listdir("out")) == [".ggmlq-release.json", *uploaded(report)]


@pytest.mark.peer
def test_the_chunk_size_reaches_the_calibration_and_the_card(cli):
    write_decoder("in.gguf", context_length=1024)
    release = partial(release_model, "in.gguf", "out", "q4_0", tokens=600, threads=1)
    release()
    out = cli("release in.gguf out q4_0 --tokens 600 --chunk-size 600 --threads 1 --json").out
    report = json.loads(out)
    assert metadata_of(report["imatrix"])["imatrix.chunk_size"] == 600
    assert not report["files"][0]["kept"] and "wrote, in chunks of 600." in card()
    with refused("chunk_size", "imatrix"):
        release(chunk_size=600, imatrix=report["imatrix"])


@pytest.mark.peer
def test_the_card_claims_no_more_than_was_measured(monkeypatch):
    write_decoder("in.gguf")
    Path("odd.toml").write_text(
        'version = 1\nbase = "f32"\n[[rules]]\npattern = "output|ffn"\ntype = "q4_0"\n'
    )
    release = partial(release_model, "in.gguf", "out", tokens=64, threads=1)
    larger, smaller = release(["odd.toml", "q8_0"]).files
    assert larger.mean_kld > smaller.mean_kld and "more faithful" not in card()
    assert "All were run" in card()
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    assert release("q4_0").files[-1].mean_kld is None
    assert "Those with figures were run" in card()


@pytest.mark.peer
def test_a_reranker_is_judged_by_its_scores():
    write_gguf("model", *reranker())
    report = release_model("model", "out", ["q8_0", "q4_0"], tokens=256, threads=1)
    assert 0 < report.files[0].mean_score_change < report.files[1].mean_score_change
    assert "| Score change | Same order |" in card() and "cosine" not in card()


@pytest.mark.peer
def test_an_unknown_architecture_is_still_written_but_a_short_text_is_refused():
    tensors, metadata = decoder()
    metadata = {key.replace("llama.", "future."): value for key, value in metadata.items()}
    write_gguf("in.gguf", tensors, metadata | {"general.architecture": "future"})
    report = release_model("in.gguf", "out", "q8_0", tokens=64, threads=1)
    assert report.skipped == ("calibration", "evaluation", "chart") and len(models()) == 1
    assert warned(report, "not calibrated or evaluated", "in.gguf") and "were not run" in card()

    write_decoder("in.gguf")
    Path("short.txt").write_text("Too short.")
    with refused("short.txt is too short"):
        release_model("in.gguf", "other", "q8_0", text="short.txt", threads=1)
    assert not os.path.exists("other")


def test_the_page_is_true(cli):
    page = (Path(__file__).parents[2] / "docs" / "releasing.md").read_text("utf-8")
    checkpoint(Path("my-model"))
    Path("about.toml").write_text('general.name = "Pirate"')
    [command] = re.findall("^ggmlq (release my-model .*)", page, re.M)
    result = json.loads(cli(command, "--json").out)
    assert len(result["files"]) == 3 and all(name.startswith("Pirate-") for name in models())
    assert [field for field in (*result, *result["files"][0]) if f"`{field}`" not in page] == []
    exec(re.search("```python\n(.*?)```", page, re.S)[1], {})
    assert "My-Model-112K-Q8_0.gguf" in models()
