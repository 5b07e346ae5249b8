"""`ggmlq calibrate`, mostly on tiny random models."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest

from ggmlq import QType, Recipe, Rule, calibrate_model, evaluate_models, quantize_file
from ggmlq.errors import ExistsError, RuntimeFailedError
from ggmlq.files.imatrix import read_imatrix
from ggmlq.files.input_file import InputFile
from ggmlq.kernels.array_checks import normalised_importance
from ggmlq.kernels.feedback import Feedback
from ggmlq.measuring import own_kernels
from ggmlq.measuring.child import run_in_child
from ggmlq.measuring.graph import NodeWatcher
from ggmlq.measuring.loaded_model import LoadedModel, ModelFile, _repacks_safely
from ggmlq.measuring.texts import cut_into_chunks, read_text_file
from testkit import runnable
from testkit.builders import legacy_bytes, write_gguf
from testkit.peers import run
from testkit.support import needs_linux, raw_tensors, refused, warned

peer = pytest.mark.peer


@pytest.fixture
def text():
    letters = np.random.default_rng(0).integers(33, 92, 1100, np.uint8)
    Path("text.txt").write_bytes(letters.tobytes())
    return "text.txt"


def calibrated(model, **options):
    write_gguf("in.gguf", *model)
    return calibrate_model(
        "in.gguf", "out.gguf", **{"tokens": 1024, "threads": 1, "force": True} | options
    )


def arrays_in(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def table_in(path, name):
    fields = gguf.GGUFReader(path).fields
    names, values = (fields[f"ggmlq.{name}.{key}"].contents() for key in ("matrices", "values"))
    return dict(zip(names, values, strict=True))


def test_a_file_of_the_first_release_opens_whole():
    path = str(Path(__file__).parent / "released" / "calibration.gguf")
    arrays, numbers = arrays_in(path), table_in(path, "correlations")
    with closing(InputFile(path)) as file:
        imatrix = read_imatrix(file)
        assert imatrix.entries.keys() == imatrix.correlations.keys() == numbers.keys()
        for name, number in numbers.items():
            means = arrays.get(f"importance.{number}", arrays[f"{name}.in_sum2"] / 256)
            assert np.array_equal(imatrix.entries[name]().ravel(), means.ravel())
            factor = imatrix.correlations[name].read_floats()
            assert np.array_equal(factor.ravel(), arrays[f"correlations.{number}"].ravel())
    assert imatrix.sensitivities == table_in(path, "sensitivities")
    assert (len(numbers), len(imatrix.sensitivities), imatrix.chunks) == (8, 9, 2)
    tensors, metadata = runnable.decoder(block_count=1)
    write_gguf("in.gguf", {k: v for k, v in tensors.items() if "blk.1" not in k}, metadata)
    for name, feedback in (("with.gguf", True), ("without.gguf", False)):
        quantize_file("in.gguf", name, "q4_0", imatrix=path, feedback=feedback, threads=1)
    assert raw_tensors("with.gguf") != raw_tensors("without.gguf")


def test_a_missing_extra_is_named(cli, monkeypatch):
    runnable.write_decoder("in.gguf")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    for command in ("calibrate in.gguf out.gguf", "evaluate in.gguf in.gguf"):
        status, _, err = cli(command)
        assert status == 1 and err.count("\n") == 1 and "pip install llama-cpp-python" in err


@pytest.mark.parametrize("tokens", [0, -5, 31, 1 << 25, 1.5, "64", True])
def test_an_unusable_number_of_tokens(tokens):
    with refused("tokens"):
        calibrate_model("in.gguf", "out.gguf", tokens=tokens)


def test_a_destination_that_exists_is_refused_before_the_source_is_opened(text):
    with refused(text, "force=True", error=ExistsError):
        calibrate_model("absent.gguf", text)


@peer
def test_force_replaces(cli, text):
    runnable.write_decoder("in.gguf")
    assert cli("calibrate in.gguf", text, "--tokens 32 --threads 1 --force").status == 0
    assert "output.weight.in_sum2" in arrays_in(text)


@peer
def test_a_file_that_appears_meanwhile_is_kept():
    def appear(*counts):
        Path("out.gguf").write_text("mine")

    with pytest.raises(ExistsError):
        calibrated(runnable.decoder(), tokens=32, force=False, progress=appear)
    assert Path("out.gguf").read_text() == "mine"


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] + m.content + eos_token }}"
    "{{ raise_exception('No system role') if m.role == 'system' }}{% endfor %}"
)


def chunk_of(name):
    loaded = LoadedModel(ModelFile("in.gguf", "in.gguf", 1))
    return cut_into_chunks(loaded, [read_text_file(name, 32)], 8, 8)[0].tolist()


@peer
def test_chats_reach_the_model_in_its_template_and_markers_as_control_tokens():
    tensors, metadata = runnable.decoder()
    write_gguf("in.gguf", tensors, metadata | {"tokenizer.chat_template": TEMPLATE})
    Path("a.jsonl").write_text(9 * '{"messages": [{"role": "user", "content": "?"}]}\n')
    Path("a.txt").write_text(9 * "<s>u?</s>")
    for name in ("a.jsonl", "a.txt"):
        chunk = run_in_child(partial(chunk_of, name), "in.gguf")
        assert chunk == [1, 3 + ord("u"), 3 + ord("?"), 2] * 2
    Path("b.jsonl").write_text('"a"\n[{"role": "system", "content": "?"}]')
    with refused("b.jsonl", "record 2", "No system role"):
        calibrate_model("in.gguf", "out.gguf", text="b.jsonl", threads=1)
    report = calibrated((tensors, metadata), text="a.jsonl", tokens=32)
    assert "no chat template" in report.notices[0]


@peer
def test_a_models_own_prompts_go_through_its_template():
    tensors, metadata = runnable.decoder()
    sums = []
    for template in (TEMPLATE, "{{ raise_exception('Broken') }}"):
        report = calibrated((tensors, metadata | {"tokenizer.chat_template": template}))
        assert bool(warned(report, "template", "Broken")) == (template != TEMPLATE)
        sums.append(arrays_in("out.gguf")["blk.0.attn_q.weight.in_sum2"])
    assert not np.array_equal(*sums)


@peer
def test_refusals_before_any_work(model, text):
    runnable.write_decoder("runs.gguf")
    Path("whisper.bin").write_bytes(legacy_bytes("whisper"))
    Path("short.txt").write_text("Too few words.")
    for source in (model, "whisper.bin"):
        with refused(source, "not a text model"):
            calibrate_model(source, "out.gguf")
    for destination in ("runs.gguf", text):
        with refused(destination, "same file"):
            calibrate_model("runs.gguf", destination, text=text, force=True)
    with refused("missing", "does not exist"):
        calibrate_model("runs.gguf", "missing/out.gguf")
    with refused("short.txt", "too short", "512"):
        calibrate_model("runs.gguf", "out.gguf", text=[text, "short.txt"])


@peer
@pytest.mark.parametrize("experts", [0, 4])
def test_llama_cpp_agrees_with_the_file_and_accepts_it(text, experts):
    report = calibrated(runnable.decoder(experts=experts), text=text)
    size = ("-c", 512, "-b", 512, "-t", 1, "--no-ppl", "--process-output")
    run("llama-imatrix", "-m", "in.gguf", "-f", text, "-o", "theirs.gguf", *size)
    ours = arrays_in("out.gguf")
    for name, theirs in arrays_in("theirs.gguf").items():
        if "gate_inp" not in name:  # which is never quantized
            assert ours[name].ravel() == pytest.approx(theirs.ravel(), rel=0.05), name
    assert (report.tokens, report.texts, report.warnings) == (1024, (text,), ())
    done = run("llama-quantize", "--imatrix", "out.gguf", "in.gguf", "q.gguf", "iq4_nl", 1)
    assert f"{report.matrices} importance matrix entries" in done.stdout + done.stderr

    numbers = table_in("out.gguf", "correlations")
    ending = "_exps" if experts else ""
    assert len({numbers[f"blk.1.attn_{part}.weight"] for part in "qkv"}) == 1
    assert numbers[f"blk.1.ffn_gate{ending}.weight"] == numbers[f"blk.1.ffn_up{ending}.weight"]
    assert "output.weight" in numbers and "blk.1.ffn_down_exps.weight" not in numbers
    assert f"blk.1.ffn_down{ending}.weight" in table_in("out.gguf", "sensitivities")


@peer
def test_a_model_writes_its_own_text(cli):
    runnable.write_decoder("in.gguf", tied=True)
    report = json.loads(cli("calibrate in.gguf out.gguf --tokens 600 --threads 1 --json").out)
    assert (report["version"], report["tokens"], report["texts"]) == (1, 600, [])
    assert report["matrices"] == report["correlations"] == report["sensitivities"] == 15
    assert arrays_in("out.gguf")["token_embd.weight.counts"] == 600

    steps = []
    calibrate_model(
        "in.gguf", "again.gguf", tokens=600, threads=1, progress=lambda *s: steps.append(s)
    )
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
    assert steps == sorted(steps) and steps[0][0] == 0 and steps[-1][0] == steps[-1][1] > 600


@peer
@pytest.mark.parametrize("size", [128, 1024])
def test_chunks_of_another_size_agree_with_llama_cpp(size):
    Path("text.txt").write_bytes(np.random.default_rng(0).integers(33, 92, 2100, np.uint8).data)
    model = runnable.decoder(context_length=1024)
    calibrated(model, text="text.txt", tokens=2048, chunk_size=size)
    flags = ("-c", size, "-b", size, "--chunks", 2048 // size, "-t", 1, "--no-ppl")
    run("llama-imatrix", "-m", "in.gguf", "-f", "text.txt", "-o", "theirs.gguf", *flags)
    ours = arrays_in("out.gguf")
    for name, theirs in arrays_in("theirs.gguf").items():
        assert ours[name].ravel() == pytest.approx(theirs.ravel(), rel=0.02), name
    assert ours["output.weight.counts"] == 2048


@peer
@pytest.mark.parametrize(
    "model",
    [runnable.decoder(), runnable.decoder(pooling_type=1), runnable.encoder_and_decoder()],
    ids=["writer", "embedder", "t5"],
)
def test_long_chunks_without_a_text(model):
    tensors, metadata = model
    context = {f"{metadata['general.architecture']}.context_length": 600}
    report = calibrated((tensors, metadata | context), tokens=1300, chunk_size=np.int64(600))
    assert gguf.GGUFReader("out.gguf").fields["imatrix.chunk_size"].contents() == 600
    assert report.tokens == 1200 and report.sensitivities > 0


@peer
def test_the_last_round_writes_only_the_chunks_that_are_left():
    assert calibrated(runnable.decoder(), tokens=67 * 32, chunk_size=32).tokens == 67 * 32
    assert arrays_in("out.gguf")["output.weight.counts"] == 67 * 32


@peer
def test_an_unusable_chunk_size():
    runnable.write_decoder("in.gguf")
    for size, words in {
        513: ("in.gguf", "context of 512", "chunk_size"),
        2048: ("1024 tokens do not fill",),
        0: ("chunk size", "from 32"),
        "64": ("whole number",),
    }.items():
        with refused(*words):
            calibrate_model("in.gguf", "out.gguf", tokens=1024, chunk_size=size)


@peer
def test_attentions_inputs_favour_first_tokens_and_the_mean(text):
    tensors, metadata = runnable.decoder()
    calibrated((tensors, metadata), text=text, tokens=512)
    arrays, numbers = arrays_in("out.gguf"), table_in("out.gguf", "correlations")
    weighted = {name for name, number in numbers.items() if f"importance.{number}" in arrays}
    assert weighted == {f"blk.{layer}.attn_{part}.weight" for layer in (0, 1) for part in "qkv"}

    rows = tensors["token_embd.weight"][run_in_child(first_chunk, "in.gguf")]
    x = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
    x *= tensors["blk.0.attn_norm.weight"]
    expected = np.square(x).mean(axis=0) + 300 * x[0] ** 2 / len(x) + 2 * x.mean(axis=0) ** 2
    found = arrays[f"importance.{numbers['blk.0.attn_v.weight']}"]
    assert found == pytest.approx(expected, rel=0.02)


def first_chunk():
    loaded = LoadedModel(ModelFile("in.gguf", "in.gguf", 1))
    return cut_into_chunks(loaded, [read_text_file("text.txt", 512)], 512, 512)[0]


@peer
def test_sensitivities_predict_what_quantizing_one_matrix_does(text):
    tensors, metadata = runnable.decoder()
    # In a random model, attention fades along a text: probes and scores would see different ones.
    for layer in (0, 1):
        tensors[f"blk.{layer}.attn_output.weight"] /= 100
    tensors["blk.0.ffn_down.weight"] /= 8
    calibrated((tensors, metadata), text=[text] * 8, tokens=8192)
    found, numbers = (table_in("out.gguf", name) for name in ("sensitivities", "correlations"))
    arrays, predicted = arrays_in("out.gguf"), []
    names = ["output.weight", "blk.0.ffn_up.weight", "blk.1.ffn_up.weight", "blk.1.ffn_down.weight"]
    for name in names:
        recipe = Recipe("copy", [Rule(f"^{name}", "iq4_nl")])
        quantize_file("in.gguf", name, recipe, imatrix="out.gguf")
        importance = normalised_importance(arrays[f"{name}.in_sum2"].reshape(1, -1))
        feedback = Feedback(importance, arrays[f"correlations.{numbers[name]}"])
        predicted.append(found[name] * feedback.remaining_error(tensors[name], QType.IQ4_NL, 1))
    measured = evaluate_models("in.gguf", names, text=text, tokens=1024, threads=1).models
    assert max(predicted) > 2 * min(predicted)
    assert predicted == pytest.approx([model.mean_kld for model in measured], rel=0.5)


@peer
def test_unreached_experts_and_a_short_text_are_reported(text):
    tensors, metadata = runnable.decoder(experts=5)
    # One of each pair of opposite rows always scores above the row of zeros.
    router = tensors["blk.1.ffn_gate_inp.weight"]
    router[2:4], router[4] = -router[:2], 0
    report = calibrated((tensors, metadata), text=text, tokens=4096)
    parts = ("gate", "up", "down")
    assert report.unreached_experts == {f"blk.1.ffn_{part}_exps.weight": (4,) for part in parts}
    assert warned(report, "expert 4") and warned(report, "too short", "4096", "1024")


@peer
def test_models_that_cannot_write():
    report = calibrated(runnable.decoder(pooling_type=3))
    assert "Python manual" in report.notices[0] and report.sensitivities == 15
    calibrated(runnable.encoder_and_decoder())
    for table in ("correlations", "sensitivities"):
        assert {"enc.blk.0.attn_v.weight", "dec.blk.1.cross_attn_k.weight"} < set(
            table_in("out.gguf", table)
        )


@peer
def test_damaged_weights(text):
    tensors, metadata = runnable.decoder()
    tensors["blk.0.ffn_up.weight"][3, 3] = np.nan
    write_gguf("in.gguf", tensors, metadata)
    with refused("in.gguf", "NaN", "blk.0.ffn_down.weight"):
        calibrate_model("in.gguf", "out.gguf", text=text, threads=1)
    tensors, metadata = runnable.decoder()
    tensors["output.weight"][3, 3] = np.nan
    write_gguf("in.gguf", tensors, metadata)
    for given in (text, None):
        with refused("in.gguf", "NaN", error=RuntimeFailedError):
            calibrate_model("in.gguf", "out.gguf", text=given, tokens=64, threads=1)


@peer
@needs_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_leaves_no_file_and_no_process(number):
    runnable.write_decoder("in.gguf")
    command = "-m ggmlq calibrate in.gguf out.gguf --tokens 9000000 --threads 1"
    with subprocess.Popen(
        [sys.executable, *command.split()],
        stderr=subprocess.DEVNULL,
        # A shell's background job inherits SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while not (child := children.read_text().strip()) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(number)
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert os.listdir() == ["in.gguf"] and not os.path.exists(f"/proc/{child}")


def test_weights_are_not_repacked_for_amx():
    assert _repacks_safely(b"CPU : AVX2 = 1 | AVX512 = 1 | REPACK = 1 | ")
    assert not _repacks_safely(b"CPU : AVX2 = 1 | AMX_INT8 = 1 | REPACK = 1 | ")


class Lookups(NodeWatcher):
    def __init__(self):
        self.rows = []

    def wants(self, node):
        return node.operation == "GET_ROWS" and node.source(0).name == "token_embd.weight"

    def sees(self, node):
        self.rows.append(node.source(1).read().ravel().tolist())


def looked_up():
    loaded = LoadedModel(ModelFile("in.gguf", "in.gguf", 1))
    loaded.prepare(watched=True)
    loaded.watcher = Lookups()
    loaded.run(np.array([7, 8, 9], np.int32))
    return loaded.watcher.rows


@peer
def test_branches_that_are_not_taken_stay_unseen():
    """llama.cpp's graphs have a second look-up, for batches that mix tokens with images."""
    runnable.write_decoder("in.gguf")
    assert run_in_child(looked_up, "in.gguf") == [[7, 8, 9]]


def logits_of(own, threads):
    own_kernels._FEWEST_MULTIPLICATIONS = own_kernels._MULTIPLICATIONS_TO_START_A_THREAD = 1
    loaded = LoadedModel(ModelFile("in.gguf", "in.gguf", threads), own_kernels=own)
    if own:  # whatever this CPU is best at
        loaded._kernels = own_kernels.OwnKernels({QType.F32, QType.F16}, threads)
    tokens = np.arange(3, 63, dtype=np.int32)
    loaded.prepare()
    logits = [loaded.run(text).copy() for text in (tokens, tokens[::-1], tokens[:5])]
    loaded.prepare(sequences=20)
    logits += [loaded.step(tokens[position::3], position).copy() for position in range(3)]
    return np.concatenate(logits), len(loaded._kernels._steps) if own else 0


@peer
@pytest.mark.parametrize(("experts", "dtype", "matrices"), [(0, "f2", 15), (4, "f4", 11)])
def test_own_kernels_agree_with_llama_cpps(experts, dtype, matrices):
    heads = {"attention.head_count": 4, "attention.head_count_kv": 1}
    tensors, metadata = runnable.decoder(experts=experts, **heads)
    tensors |= {name: x[:16] for name, x in tensors.items() if "_k." in name or "_v." in name}
    tensors = {name: x.astype(dtype) if x.ndim > 1 else x for name, x in tensors.items()}
    write_gguf("in.gguf", tensors, metadata)
    (theirs, _), (ours, computed), (shared, _) = (
        run_in_child(partial(logits_of, *options), "in.gguf")
        for options in ((False, 1), (True, 1), (True, 2))
    )
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert computed == matrices and 0 < np.quantile(errors, 0.95) < 2e-3
    assert np.array_equal(shared, ours)
