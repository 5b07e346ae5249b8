"""`--stream`, with huggingface_hub itself against servers on this machine."""

import itertools
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import ggmlq
from ggmlq.calibration.calibrate_model import run_calibration
from ggmlq.evaluation.evaluate_models import run_evaluation
from ggmlq.files.hub import folder_at
from ggmlq.files.input_file import InputFiles
from ggmlq.files.scratch import scratch_folder
from ggmlq.kernels.threads import run_jobs
from ggmlq.measuring import child
from ggmlq.plan.options import Options
from ggmlq.quantizing import new_job, source_at
from ggmlq.remarks import watching
from testkit.builders import transformer, write_gguf, write_shards
from testkit.checkpoints import checkpoint, shard
from testkit.hub_server import COMMIT, serving
from testkit.runnable import write_decoder
from testkit.support import metadata_of, raw_tensors, types_in, warned

pytestmark = pytest.mark.peer
FAULTS = ["drop", "cut", "", "limit", "short", "fail", "", ""]


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    from huggingface_hub import constants

    def nearly_tied(tensors):
        large = tensors["model.embed_tokens.weight"].repeat(40, axis=0)
        other = large.copy()
        other[-1, -1] += 1
        tensors |= {"model.embed_tokens.weight": large, "lm_head.weight": other}

    shard(
        folder, checkpoint(folder, change=nearly_tied, vocab_size=12000, tie_word_embeddings=True)
    )
    with serving(folder) as server:
        url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        server.waits = []
        clock = SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        yield server


def cached_weights(tmp_path):
    return [p for p in (tmp_path / "cache").rglob("*") if p.suffix in (".safetensors", ".gguf")]


@pytest.mark.parametrize(("inside", "target"), [("", "iq4_nl"), ("/m-00001-of-00002.gguf", "6bpw")])
def test_an_unreliable_hub_gives_a_plain_runs_bytes(hub, folder, out, tmp_path, inside, target):
    write_shards(folder / "m", *transformer(rows=512), [9])
    hub.faults = iter(FAULTS * 2)  # too few for any one request to run out of tries
    ggmlq.quantize_file(f"hf://o/n{inside}", out, target, stream=True, threads=2, force=True)
    assert set(hub.faults_made) == set(FAULTS) and hub.waits
    assert hub.revisions_asked == {COMMIT} and not cached_weights(tmp_path)
    streamed = out.read_bytes()
    ggmlq.quantize_file(f"hf://o/n{inside}", out, target, force=True)
    assert streamed == out.read_bytes() and "output.weight" in raw_tensors(out)


@pytest.mark.parametrize("place", ["hf://o/n/{}", "https://huggingface.co/o/n/resolve/main/{}?a=b"])
def test_a_files_types_are_taken_from_its_headers_alone(hub, folder, out, tmp_path, place):
    source = write_gguf(tmp_path / "in.gguf", *transformer(rows=2048))
    theirs = ggmlq.quantize_file(source, folder / "m.gguf", "q5_1", split_max_size="3M")
    first, *others = (Path(path).name for path in theirs.destinations)
    ours = ggmlq.quantize_file(source, out, place.format(first), dry_run=True)
    assert others and types_in(ours) == types_in(theirs) and not cached_weights(tmp_path)
    assert 0 < sum(hub.sent.values()) < theirs.nbytes / 2


def test_the_storage_gets_no_login_and_its_address_is_renewed(hub, folder, out):
    with serving(folder) as hub.storage:
        hub.storage.faults = iter(["", "", "", "expire"])
        ggmlq.quantize_file("hf://o/n", out, "q8_0", stream=True)
    assert hub.storage.logins == {None} and hub.logins == {"Bearer hf_made_up"}
    assert hub.storage.faults_made["expire"] == 1
    resolves = [span for name, span in hub.resolves if name.endswith(".safetensors")]
    most = len(list(folder.glob("*.safetensors"))) + 2  # one more to pin the commit, one to renew
    assert set(resolves) == {None} and len(resolves) <= most < len(hub.storage.resolves)


def test_a_lasting_failure_is_resumed_unless_the_commit_has_changed(hub, out):
    def fail(done, total):
        if done:
            hub.faults = itertools.repeat("fail")
            raise KeyboardInterrupt

    def run(**options):
        return ggmlq.quantize_file("hf://o/n", out, "q8_0", stream=True, resume=True, **options)

    for commit in (COMMIT, "1" * 40):
        with pytest.raises(KeyboardInterrupt):
            run(progress=fail)
        hub.waits.clear()
        with pytest.raises(ggmlq.GgmlqError, match=r"could not be fetched.*503"):
            run()
        assert hub.waits
        hub.faults, hub.commit = iter(()), commit
        if commit != COMMIT:
            with pytest.raises(ggmlq.GgmlqError, match="source has changed"):
                run()
        report = run(force=commit != COMMIT)
        out.unlink()
        assert ("Resumed" in " ".join(report.notices)) == (commit == COMMIT)
        assert warned(report, "source has changed") == (commit != COMMIT)


def test_ctrl_c_does_not_wait_for_a_retry(hub, monkeypatch):
    waiting, released = threading.Event(), threading.Event()

    def sleep(seconds):
        waiting.set()
        released.wait(60)
        woken.append(seconds)

    def work(number):
        if threading.current_thread() is threading.main_thread():
            assert waiting.wait(60)
            raise KeyboardInterrupt
        file.read(0, 1 << 17)

    folder, woken = folder_at("hf://o/n", InputFiles(stream=True)), []
    shards = (folder.open(name) for name in folder.names() if name.endswith(".safetensors"))
    file = max(shards, key=lambda shard: shard.size)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", sleep)
    hub.faults = iter(["fail"])
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        run_jobs(work, range(2), 2)
    assert waiting.is_set() and not woken
    released.set()
    for thread in set(threading.enumerate()) - before:
        if thread.name == "ggmlq request":
            thread.join()


def test_an_outage_is_bridged_only_by_a_cache_that_knows_every_file(hub, folder, tmp_path):
    (folder / "chat_template.jinja").write_text("template")
    online = metadata_of("hf://o/n")
    hub.is_down = True
    assert metadata_of("hf://o/n") == online and online["tokenizer.chat_template"] == "template"
    cache = tmp_path / "cache" / "models--o--n"
    (cache / "snapshots" / COMMIT / "chat_template.jinja").unlink()
    with pytest.raises(ggmlq.GgmlqError, match=r"chat_template\.jinja could not be fetched"):
        ggmlq.quantize_file("hf://o/n", tmp_path / "out.gguf", "q8_0")
    next(cache.glob(".ggmlq-files-*")).unlink()
    with pytest.raises(ggmlq.GgmlqError, match=r"could not be fetched.*give its path") as refusal:
        ggmlq.quantize_file("hf://o/n", tmp_path / "out.gguf", "q8_0")
    assert str(cache / "snapshots" / COMMIT) in str(refusal.value)


def test_a_downloaded_snapshot_serves_offline(hub, folder, monkeypatch):
    import huggingface_hub

    (folder / "chat_template.jinja").write_text("template")
    huggingface_hub.snapshot_download("o/n", endpoint=hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.is_down = True
    assert metadata_of("hf://o/n")["tokenizer.chat_template"] == "template"


def test_a_release_calibrates_on_a_copy_that_it_removes(hub, folder, tmp_path, monkeypatch):
    write_decoder(folder / "m.gguf")
    source, options = "hf://o/n/m.gguf", {"tokens": 64, "threads": 1}
    report = ggmlq.release_model(source, tmp_path / "a", "q4_0", stream=True, **options)
    assert "calibration" not in report.skipped and "evaluation" not in report.skipped
    assert not cached_weights(tmp_path) and ".ggmlq-work" not in os.listdir(tmp_path / "a")
    again = ggmlq.release_model(source, tmp_path / "b", "q4_0", stream=True, imatrix=report.imatrix)
    assert "evaluation" in again.skipped and not cached_weights(tmp_path)
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    plain = ggmlq.release_model(source, tmp_path / "c", "q4_0", imatrix=report.imatrix)
    files = [Path(each.files[0].paths[0]) for each in (report, again, plain)]
    assert metadata_of(files[0]) == metadata_of(files[2])
    assert len({path.read_bytes() for path in files}) == 1


def test_a_streamed_model_is_fetched_once_to_calibrate_and_evaluate(hub, folder, tmp_path):
    write_decoder(folder / "m.gguf")
    options = Options.of({"stream": True, "threads": 1, "prune_layers": "1"})
    imatrix, starts = str(tmp_path / "m.imatrix"), []
    with (
        new_job(source_at("hf://o/n/m.gguf", options), options) as job,
        scratch_folder(str(tmp_path)) as scratch,
        watching(lambda stage, done, total: done or starts.append(stage)),
    ):
        calibration = run_calibration(job, scratch, imatrix, [], 64, force=False)
        evaluation = run_evaluation(job, scratch, [str(folder / "m.gguf")], None, 64)
    assert starts == ["fetching", "calibrating", "evaluating"] and not cached_weights(tmp_path)
    assert calibration.matrices == 15 and evaluation.models[0].mean_kld < 1e-6


def test_a_local_source_is_only_warned_of(llama, out):
    assert warned(ggmlq.quantize_file(llama, out, "q8_0", stream=True), "does nothing")
