"""`--resume`."""

import json
import os
import shutil
from collections import namedtuple
from pathlib import Path

import pytest

import ggmlq
from ggmlq import quantize_file, release_model
from ggmlq.files.output_file import OutputFile
from ggmlq.files.scratch import KeptFolder
from ggmlq.measuring import child
from ggmlq.run import resume
from testkit import builders
from testkit.support import contents, refused, run_python, warned

KILLED = """
from ggmlq.run import resume
def kill(done, total):
    if done > total / 2:
        resume._SECONDS_BETWEEN_SAVES = 1e9  # so that some work is written, and not claimed
    if done > total * 0.7:
        os.kill(os.getpid(), 9)
resume._SECONDS_BETWEEN_SAVES = 0
ggmlq.quantize_file("in.gguf", "out.gguf", "q4_k_m", resume=True, progress=kill, force=True,
                    threads=1)
"""


def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


def run(target="q4_k_m", **options):
    return quantize_file("in.gguf", "out.gguf", target, **{"resume": True, "threads": 1} | options)


def stopped(**options):
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt, **options)
    (folder,) = Path().glob(".*.resume")
    return folder


def assert_finishes(*, resumed, **options):
    """With the files and the figures of a plain run, and nothing else left."""
    counts = []
    report = run(progress=lambda done, total: counts.append(done / total), **options)
    assert (counts[0] > 0.4, counts[-1]) == (resumed, 1)
    assert not list(Path().glob(".*"))
    written = contents(".")
    plain = run(**options | {"resume": False, "force": True})
    assert contents(".") == written and report.to_dict()["tensors"] == plain.to_dict()["tensors"]
    return report


def test_after_ctrl_c_with_shards(model, imatrix):
    options = {"imatrix": imatrix, "split_max_size": "20K", "save_recipe": "plan.toml"}
    before = contents(".")
    stopped(**options)
    assert contents(".") == before
    report = assert_finishes(resumed=True, threads=3, **options)
    assert len(report.destinations) > 1 and "Resumed" in " ".join(report.notices)


def test_after_sigkill_only_what_was_synced_counts(model):
    Path("out.gguf").write_bytes(b"older")
    killed = 9 if os.name == "nt" else -9
    assert run_python(KILLED).returncode == killed and Path("out.gguf").read_bytes() == b"older"
    (folder,) = Path().glob(".*.resume")
    claimed = json.loads((folder / "state.json").read_text())["tensors"]
    partial = bytearray((folder / "0.tmp").read_bytes())
    end = len(partial.rstrip(b"\0"))
    partial[end - 512 : end] = b"\xff" * 512  # as a power cut may leave it
    (folder / "0.tmp").write_bytes(partial)
    assert claimed
    assert_finishes(resumed=True, force=True)


def test_work_whose_sync_failed_is_never_claimed(model, monkeypatch):
    failures = [OSError(5, "Input/output error")]

    def sync(file):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(OutputFile, "sync", sync)
    with pytest.raises(OSError, match="Input/output"):
        run()
    assert_finishes(resumed=False)


def test_a_change_is_refused_by_name_unless_forced(model, tensors, imatrix, monkeypatch):
    def check(reason, change=lambda: None, **options):
        folder = stopped(imatrix=imatrix, force=True)
        work = contents(folder)
        change()
        with refused(reason, "force=True"):
            run(imatrix=imatrix, **options)
        assert contents(folder) == work
        report = assert_finishes(resumed=False, imatrix=imatrix, force=True, **options)
        assert warned(report, reason)
        os.unlink("out.gguf")

    def other_weights_with_the_same_time():
        older = os.stat(model)
        changed = {name: -values for name, values in tensors.items()}
        builders.write_gguf(model, changed, builders.transformer(layers=4)[1])
        os.utime(model, ns=(older.st_atime_ns, older.st_mtime_ns))

    check("effort", effort="fast")
    check("target", target="q5_k_m")
    check("override_kv", override_kv={"general.name": "Other"})
    check("source", lambda: os.utime(model, (1, 1)))
    check("source", other_weights_with_the_same_time)
    check("imatrix", lambda: os.utime(imatrix, (1, 1)))
    check("version", lambda: monkeypatch.setattr(ggmlq, "__version__", "99"))


def with_tensors(state, tensors):
    content = {"made_from": state["made_from"], "tensors": tensors}
    return state | content | {"crc32": resume._checksum(content)}


@pytest.mark.parametrize(
    ("reason", "damage"),
    [
        ("damaged", lambda state: []),
        ("damaged", lambda state: state | {"tensors": state["tensors"][1:]}),
        ("damaged", lambda state: with_tensors(state, [[999, 1, state["tensors"][0][2]]])),
        ("damaged", lambda state: with_tensors(state, [[0, 1, [["x", 0, 0, 0, None]]]])),
    ],
)
def test_a_bad_state_starts_afresh(model, reason, damage):
    path = stopped() / "state.json"
    path.write_text(json.dumps(damage(json.loads(path.read_text()))))
    assert warned(assert_finishes(resumed=False), "afresh", reason)


def test_a_later_format_is_kept(model):
    path = stopped() / "state.json"
    path.write_text('{"version": 2}')
    with refused("format", "force=True"):
        run()
    assert path.read_text() == '{"version": 2}'


def test_another_spelling_of_the_target_resumes(model):
    stopped()
    assert_finishes(resumed=True, target="Q4KM")


def test_a_cut_off_file_starts_afresh(model):
    os.truncate(stopped() / "0.tmp", 100)
    assert warned(assert_finishes(resumed=False), "cut off")


def test_two_runs_never_share(model):
    def second_run(done, total):
        if done == total:
            with refused("Another run"):
                run()
            run("q8_0", resume=False, force=True)

    run(progress=second_run, force=True)
    written = contents(".")
    run(resume=False, force=True)
    assert contents(".") == written


def test_a_plain_run_needs_force_and_removes_the_work_only_when_it_has_finished(model, cli):
    folder = stopped()
    with refused("resume=True", "force=True"):
        run(resume=False)
    stopped(resume=False, force=True)
    assert cli("quantize in.gguf out.gguf q4_k_m --dry-run --resume").status == 0
    assert (folder / "state.json").exists()
    assert "--resume was removed" in cli("quantize in.gguf out.gguf q4_k_m --force").err
    assert not folder.exists()


def test_the_space_that_is_held_counts_as_free(model, monkeypatch):
    size = run(dry_run=True).nbytes
    stopped()
    usage = namedtuple("Usage", "total free")(10**9, size * 3 // 4)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with refused("space"):
        run(resume=False, force=True)
    assert run().nbytes == size


def test_a_release(model, imatrix, cli, monkeypatch):
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    targets = ["q8_0", "q4_k_m"]
    with pytest.raises(KeyboardInterrupt):
        release_model(model, "out", targets, imatrix=imatrix, resume=True, progress=interrupt)
    assert "Resumed" in cli("release in.gguf out --resume --imatrix", imatrix, *targets).err
    release_model(model, "plain", targets, imatrix=imatrix)
    assert sorted(os.listdir("out")) == sorted(os.listdir("plain"))
    for path in Path("plain").glob("*.gguf"):
        assert path.read_bytes() == Path("out", path.name).read_bytes()


def test_a_safetensors_destination_is_refused(model):
    with refused("resume", "safetensors"):
        quantize_file(model, "out.safetensors", "q8_0", resume=True)


def test_the_state_of_release_0_1_0_opens(monkeypatch):
    builders.write_gguf("in.gguf", *builders.transformer(layers=3, width=32, rows=2))
    os.utime("in.gguf", (1, 1))
    shutil.copytree(Path(__file__).parent / "released/resume", KeptFolder("out.gguf").path)
    monkeypatch.setattr(ggmlq, "__version__", "0.2.0")
    with refused("version has changed"):
        run("q8_0")
    monkeypatch.setattr(ggmlq, "__version__", "0.1.0")
    assert_finishes(resumed=True, target="q8_0")


def test_a_forgotten_imatrix_is_refused_before_a_size_is_planned(model, imatrix):
    stopped(target="6bpw", imatrix=imatrix)
    with refused("imatrix", "force=True"):
        run("6bpw", progress=lambda done, total: pytest.fail("planning began"))
