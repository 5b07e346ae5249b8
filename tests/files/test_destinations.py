"""Nothing is replaced without `--force`, and an input never is."""

import json
import os
from pathlib import Path

import pytest

from ggmlq import GgmlqError, quantize_file
from ggmlq.source import SourceSpec
from testkit import builders, checkpoints
from testkit.support import contents, needs_posix, plan, refused


@pytest.mark.parametrize("flags", ["", "--no-clobber", "--force --no-clobber"])
@pytest.mark.parametrize("words", ["out.gguf q4_0", "q4_0", "out.gguf q4_0 --split-max-size 30K"])
def test_a_second_run_needs_force(cli, model, words, flags):
    assert cli("quantize in.gguf", words, flags).status == 0
    before = contents(".")
    status, _, err = cli("quantize in.gguf", words, "--pure", flags)
    assert status == 1 and "exists" in err and "--force" in err and contents(".") == before
    assert cli("quantize in.gguf", words, "--pure", flags, "--force")[::2] == (0, "")
    assert contents(".") != before


def test_the_keywords_are_one_setting(model):
    Path("out.gguf").write_text("older")
    for keywords in ({}, {"no_clobber": True}, {"force": False}):
        with refused("force=True", error=FileExistsError):
            quantize_file(model, "out.gguf", "q4_0", **keywords)
    with refused("force", "no_clobber"):
        quantize_file(model, "out.gguf", "q4_0", force=True, no_clobber=True)
    for keywords in ({"no_clobber": False}, {"force": True}):
        assert quantize_file(model, "out.gguf", "q4_0", **keywords).nbytes > 5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.gguf", {}),
        ("out-00001-of-00099.gguf", {"split_max_size": "30K"}),
        ("plan.toml", {"save_recipe": "plan.toml"}),
        ("plan.toml", {"save_recipe": "plan.toml", "dry_run": True}),
    ],
)
def test_it_is_refused_before_the_source_is_opened(model, monkeypatch, name, options):
    Path(name).write_text("older")
    monkeypatch.delattr(SourceSpec, "open")
    with refused(name, "exists"):
        quantize_file(model, "out.gguf", "5bpw", **options)


def test_a_dry_run_says_that_the_real_one_would_be_refused(model):
    Path("out.gguf").write_text("older")
    assert "force=True" in " ".join(plan(model, "q4_0").notices)
    assert Path("out.gguf").read_text() == "older"


def test_a_file_that_appears_during_the_run_is_kept_too(model):
    with pytest.raises(FileExistsError):
        quantize_file(model, "out.gguf", "q4_0", progress=lambda *_: Path("out.gguf").touch())
    assert contents(".")["out.gguf"] == b"" and len(contents(".")) == 2


@pytest.mark.peer
def test_a_plot(cli, model):
    Path("errors.png").write_text("older")
    assert "--force" in cli("compare in.gguf in.gguf --plot errors.png").err
    assert Path("errors.png").read_text() == "older"
    assert cli("compare in.gguf in.gguf --plot errors.png --force").status == 0
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def sharded():
    checkpoints.checkpoint(Path("ck"))
    shard = Path("ck/model.safetensors").rename("ck/model-00001-of-00001.safetensors")
    index = {"weight_map": {"model.norm.weight": shard.name}}
    Path("ck/model.safetensors.index.json").write_text(json.dumps(index))
    Path("ck/pytorch_model.bin").write_text("not read, since there are safetensors")
    return "ck"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "config.json", "chat_template.jinja"]
)
def test_a_checkpoints_files_are_never_replaced_or_shadowed(sharded, name):
    before = contents("ck")
    with refused(name, "source"):
        quantize_file(sharded, f"ck/{name}", "f16", force=True)
    assert contents("ck") == before


@needs_posix
def test_nor_through_a_link(sharded):
    os.symlink("ck/model.safetensors", "link.safetensors")
    with refused("own checkpoint"):
        quantize_file(sharded, "link.safetensors", "f16", force=True)


def test_other_files_may_lie_beside_a_checkpoint(sharded):
    report = quantize_file(sharded, None, "q8_0", save_recipe="ck/plan.toml")
    assert report.destinations == (os.path.join("ck", "ggml-model-Q8_0.gguf"),)


@pytest.mark.parametrize("resume", [False, True])
def test_a_source_that_is_overwritten_during_the_run(model, tensors, resume):
    builders.write_gguf(
        "other.gguf", {k: -v for k, v in tensors.items()}, builders.transformer(4)[1]
    )

    def overwrite(done, total):
        if done > total / 2 and os.path.exists("other.gguf"):
            with open(model, "r+b") as file:
                file.write(Path("other.gguf").read_bytes())
            os.utime(model, (1, 1))  # a coarse clock may not have moved yet
            os.unlink("other.gguf")

    with pytest.raises(ValueError, match="changed while it was being read"):
        quantize_file(model, "out.gguf", "q4_0", progress=overwrite, resume=resume, threads=1)
    assert not os.path.exists("out.gguf") and not list(Path().glob(".*/state.json"))


@pytest.mark.parametrize(
    "keywords",
    [{"force": "no"}, {"force": "false"}, {"force": False, "no_clobber": False}],
    ids=str,
)
def test_nothing_that_reads_as_a_no_replaces_a_file(model, keywords):
    Path("out.gguf").write_text("older")
    with refused("force"):
        quantize_file(model, "out.gguf", "q4_0", **keywords)


def test_a_dry_run_notes_the_shards_that_are_in_the_way(model):
    def notices(**options):
        return " ".join(quantize_file(model, "out.gguf", "q4_0", dry_run=True, **options).notices)

    [first, *_] = quantize_file(model, "out.gguf", "q4_0", split_max_size="20K").destinations
    assert f"{first} exists" in notices(split_max_size="20K") and "exists" not in notices()


def test_a_dry_run_does_not_offer_force_for_an_input(model):
    notices = " ".join(quantize_file(model, model, "q4_0", dry_run=True).notices)
    assert "same file as a source" in notices and "force" not in notices


@pytest.mark.parametrize("folder", [".", "out/"])
def test_shards_are_not_named_for_a_folder(model, folder):
    Path("out").mkdir()
    with pytest.raises(GgmlqError, match="is a folder"):
        quantize_file(model, folder, "q4_0", split_max_size="20K")
