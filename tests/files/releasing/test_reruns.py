"""Releasing into a folder that holds an earlier release, or the user's own files."""

import json
import os
import shutil
from pathlib import Path

import pytest

import ggmlq
from ggmlq import release_model
from testkit.builders import transformer, write_gguf
from testkit.checkpoints import checkpoint
from testkit.support import contents, refused, run_python, warned

from .folders import NAMED, card, kept, models, uploaded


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
    shutil.copytree(Path(__file__).parents[1] / "released" / "release", "out")
    record = json.loads(Path("out/.ggmlq-release.json").read_text())
    for product in record["products"].values():
        for name, stamp in product["stamps"].items():
            stamp[1] -= stamp[1] % 100  # Windows keeps times in steps of 100 ns
            os.utime(Path("out", name), ns=(stamp[1], stamp[1] if has_times else 0))
    Path("out/.ggmlq-release.json").write_text(json.dumps(record))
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


def test_a_damaged_record_is_refused(named):
    release_model(named, "out", "q8_0")
    record = Path("out/.ggmlq-release.json")
    for text in ("{", record.read_text().replace('"Tiny-1M-Q8_0', '"../in')):
        record.write_text(text)
        with refused(record.name, "start afresh"):
            release_model(named, "out", "q8_0")


def test_a_killed_run_and_a_second_one_at_once(named):
    code = "ggmlq.release_model('in.gguf', 'out', 'q8_0', progress=lambda n, _: n and os._exit(9))"
    assert run_python(code).returncode == 9 and os.listdir("out/.ggmlq-work")

    def meanwhile(done, total):
        with pytest.raises(ggmlq.GgmlqError, match="Another release"):
            release_model(named, "out", "q4_0")

    release_model(named, "out", "q8_0", progress=meanwhile)
    assert sorted(os.listdir("out")) == [".ggmlq-release.json", "README.md", "Tiny-1M-Q8_0.gguf"]
