"""The four promises: same bytes, early checks, a complete or untouched destination, flat memory."""

import errno
import itertools
import os
import signal
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, quantize_file
from ggmlq.files.output_file import FileLayout, writing
from ggmlq.kernels import _kernels, pieces
from testkit import builders
from testkit.builders import Stored, gguf_entry, gguf_head, ints, string, weights, write_gguf
from testkit.support import contents, encoded, needs_linux, needs_posix, plan, refused, run_python


@pytest.fixture
def experts():
    """Keywords for a run in which experts, an imatrix and an estimate all play a part."""
    tensors, metadata = builders.transformer(experts=2, tied=True, hidden=1024, rows=5)
    entries = builders.importances(tensors)
    builders.write_imatrix("in.imatrix", {k: v for k, v in entries.items() if "attn_q" not in k})
    dense = {"norm": 1 + weights(256, dtype="f4"), "up": weights(256, 256), "down": weights(3, 256)}
    tensors |= {f"blk.2.ffn_{part}.weight": values for part, values in dense.items()}
    source = write_gguf("in.gguf", tensors, metadata)
    return {"source": source, "target": "q4_k_m", "imatrix": "in.imatrix"}


def output_of(run, name="out.gguf", **options):
    quantize_file(destination=name, **run | options, force=True)
    return Path(name).read_bytes()


@pytest.mark.parametrize("target", ["q4_k_m", "q5_0", "5bpw"])
def test_same_bytes_for_any_thread_count_and_piece_size(experts, monkeypatch, target):
    expected = output_of(experts, target=target, threads=1)
    for piece, threads in [(256, 3), (768, 2), (2048, 1), (1 << 19, 7)]:
        monkeypatch.setattr(pieces, "PIECE_WEIGHTS", piece)
        assert output_of(experts, target=target, threads=threads) == expected


@pytest.mark.parametrize("backend", [kernels.name for kernels in _kernels.backends()])
def test_same_bytes_on_every_back_end(experts, backend):
    code = "ggmlq.quantize_file('in.gguf', 'other.gguf', '5bpw', imatrix='in.imatrix')"
    assert run_python(code, env=os.environ | {"GGMLQ_ISA": backend}).stderr == ""
    assert Path("other.gguf").read_bytes() == output_of(experts, target="5bpw")


def test_same_bytes_without_positioned_reads_and_writes(experts, monkeypatch):
    expected = output_of(experts)
    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.delattr(os, "pwrite", raising=False)
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 256)
    assert output_of(experts, threads=4) == expected


@needs_linux
def test_short_reads_and_writes_are_continued(experts, monkeypatch):
    expected, read, write = output_of(experts), os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: read(file, [parts[0][:101]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:101], at))
    assert output_of(experts) == expected


def test_calls_from_many_threads(experts):
    with ThreadPoolExecutor(4) as pool:
        outputs = set(pool.map(lambda n: output_of(experts, f"{n}.gguf", threads=2), range(8)))
    assert outputs == {output_of(experts)}


@needs_posix
def test_calls_after_fork(model):
    done = run_python(
        "ggmlq.quantize_file('in.gguf', 'parent.gguf', 'q4_k', threads=2)\n"
        "if os.fork() == 0:\n"
        "    ggmlq.quantize_file('in.gguf', 'child.gguf', 'q4_k', threads=2)\n"
        "else:\n"
        "    os.wait()"
    )
    assert done.stderr == "" and contents(".")["child.gguf"] == contents(".")["parent.gguf"]


@pytest.mark.parametrize(
    "options",
    [{"target": "iq2_xs"}, {"tensor_type": "nothing=q8_0"}, {"override_kv": "a=b"},
     {"imatrix": "in.gguf"}, {"target": "0.1bpw"}, {"prune_layers": "0-3"}],
    ids=str,
)  # fmt: skip
def test_nothing_is_created_for_what_the_headers_rule_out(model, monkeypatch, options):
    monkeypatch.setattr(os, "open", lambda *arguments: pytest.fail("a file was created"))
    with refused():
        quantize_file(model, "out.gguf", **{"target": "q4_0"} | options)


def test_dry_run_foretells_the_run_and_writes_nothing(experts):
    before = contents(".")
    foretold = plan(**experts)
    assert contents(".") == before
    report = quantize_file(destination="out.gguf", **experts)
    assert foretold.nbytes == report.nbytes == os.path.getsize("out.gguf")
    assert [(t.qtype, t.reason) for t in foretold.tensors] == [
        (t.qtype, t.reason) for t in report.tensors
    ]
    assert before.items() < contents(".").items()


def fail_call(monkeypatch, name, number, error):
    """Returns a list that is filled once the call of that number has failed."""
    real, calls, failed = getattr(os, name), itertools.count(), []

    def failing(*arguments):
        is_for_lock = sys._getframe(1).f_globals["__name__"].startswith("filelock")
        if not is_for_lock and next(calls) == number:
            failed.append(arguments)
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, name, failing)
    return failed


@needs_posix
@pytest.mark.parametrize("call", ["open", "ftruncate", "pwrite", "fsync", "link", "replace"])
@pytest.mark.parametrize("older", [True, False], ids=["older files", "no older files"])
@pytest.mark.parametrize(
    "options", [{}, {"split_max_size": 700, "save_recipe": "r.toml"}], ids=["one", "several"]
)
@pytest.mark.parametrize("error", [OSError(errno.EIO, "injected"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_call_leaves_the_old_files_or_the_new(
    monkeypatch, call, older, options, error
):
    write_gguf("in.gguf", {f"{n}.weight": weights(8, 32, seed=n) for n in range(3)})
    quantize_file("in.gguf", "out.gguf", "q8_0", **options)
    new = contents(".")
    outputs = new.keys() - {"in.gguf"}
    for number in itertools.count():
        for name in outputs:
            Path(name).unlink(missing_ok=True)
            if older:
                Path(name).write_text(f"older {name}")
        old = contents(".")
        with monkeypatch.context() as patch:
            failed = fail_call(patch, call, number, error)
            try:
                quantize_file("in.gguf", "out.gguf", "q8_0", threads=1, **options, force=True)
            except OSError as raised:
                assert raised.filename in outputs and contents(".") == old
            except KeyboardInterrupt:
                assert contents(".") in (old, new)
            else:  # only syncing the folder, and linking to an older file, are optional
                assert contents(".") == new
                assert not failed or call == "link" or number >= len(outputs)
        if not failed:
            break
    assert number >= len(outputs) or call == "link"


@needs_posix
def test_shards_come_back_where_there_are_no_hard_links(model, monkeypatch):
    quantize_file(model, "out.gguf", "q4_0", split_max_size="20K")
    fail_call(monkeypatch, "link", 0, OSError(errno.EPERM, "no links"))
    fail_call(monkeypatch, "replace", 2, OSError(errno.EIO, "injected"))
    with refused("injected", error=OSError):
        quantize_file(model, "out.gguf", "iq4_nl", split_max_size="20K", pure=True, force=True)


def test_an_error_in_the_progress_function_stops_the_run(model):
    with refused(error=ZeroDivisionError):
        quantize_file(model, "out.gguf", "q4_0", threads=2, progress=lambda done, _: done and 1 / 0)


SIGNAL_AT_FIFTH_WRITE = """
import itertools, signal
from ggmlq.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal, whoever runs the tests
signal.signal(signal.SIGHUP, signal.SIG_DFL)
write, calls = os.pwrite, itertools.count(1)
def signalling(*arguments):
    if next(calls) == 5:
        os.kill(os.getpid(), int(sys.argv[1]))
    return write(*arguments)
os.pwrite = signalling
sys.exit(main(["quantize", "in.gguf", "out.gguf", "q4_0", "2", "--force"]))
"""


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_signals_part_way(model, name):
    Path("out.gguf").write_text("older")
    before, number = contents("."), getattr(signal, name)
    done = run_python(SIGNAL_AT_FIFTH_WRITE, int(number))
    expected = (130, "ggmlq: interrupted\n") if name == "SIGINT" else (-number, "")
    assert (done.returncode, done.stderr) == expected
    assert before.items() <= contents(".").items()
    assert len(contents(".")) == len(before) + 2 * (name == "SIGKILL")  # with its lock
    quantize_file(model, "out.gguf", "q8_0", force=True)
    assert contents(".").keys() == before.keys()


@needs_posix
def test_signal_handlers_are_left_as_they_were(model):
    for handler in (signal.SIG_DFL, lambda *arguments: None):
        original = signal.signal(signal.SIGTERM, handler)
        quantize_file(model, "out.gguf", "q4_0", force=True)
        assert signal.signal(signal.SIGTERM, original) == handler


@pytest.mark.parametrize("threads", [1, 2])
def test_a_source_that_shrinks(model, threads):
    def shrink(done, total):
        os.truncate(model, 50_000)

    with pytest.raises(ggmlq.GgmlqError, match=r"in\.gguf shrank"):
        quantize_file(model, "out.gguf", "q4_0", threads=threads, progress=shrink)
    assert list(contents(".")) == [model]


@needs_linux
def test_no_file_stays_open(model, imatrix):
    before = os.listdir("/proc/self/fd")
    quantize_file(model, "out.gguf", "q4_0", imatrix=imatrix, prune_layers=[1])
    with pytest.raises(ggmlq.GgmlqError) as still_referenced:
        quantize_file(model, "out.gguf", "q4_0", imatrix=imatrix, exclude="nothing")
    assert len(os.listdir("/proc/self/fd")) <= len(before), still_referenced


@needs_linux
def test_a_tensor_of_over_2_to_the_31_weights_in_flat_memory():
    rows, edge = 2**19 + 3, weights(2, 4096)
    tensors = {"a.weight": Stored((rows, 4096), QType.F16, edge[0].tobytes()), "b": weights(16)}
    with open(write_gguf("huge.gguf", tensors), "r+b") as file:
        file.seek(-32 - edge[1].nbytes, os.SEEK_END)
        file.write(edge[1].tobytes())
    write_gguf("small.gguf", {"a.weight": Stored((4096, 4096), QType.F16)})
    code = "ggmlq.quantize_file(sys.argv[1], 'out.gguf', 'q1_0', threads=2, force=True)\n"
    code += "print(kib('VmHWM'))"
    try:
        small, huge = (int(run_python(code, name).stdout) for name in ("small.gguf", "huge.gguf"))
        assert huge < min(small + 16 * 1024, 128 * 1024)
        first, last = (encoded(row, "q1_0") for row in edge)
        ending = last + bytes(-rows * len(last) % 32) + tensors["b"].tobytes()
        with open("out.gguf", "rb") as file:
            file.seek(-(rows - 1) * len(last) - len(ending), os.SEEK_END)
            assert file.read(len(first)) == first
            file.seek(-len(ending), os.SEEK_END)
            assert file.read() == ending
    finally:
        for path in Path().iterdir():
            path.unlink()


@needs_linux
def test_writing_beyond_4_gib():
    with writing([FileLayout("out", size=2**32 + 8)]) as (file,):
        file.write(2**32 + 4, np.arange(4, dtype=np.uint8))
    with open("out", "rb") as file:
        file.seek(2**32)
        assert file.read() == bytes([0, 0, 0, 0, 0, 1, 2, 3])
    os.unlink("out")


def one_value(kind, *numbers):
    return gguf_head(0, 1) + string("k") + struct.pack(f"<I{'I' * (kind == 9)}Q", kind, *numbers)


# Each header promises more than a limit allows. It starts a sparse file that could hold it all.
OVER_LIMITS = {
    "tensors": gguf_head(2**18 + 1, 0),
    "keys": gguf_head(0, 2**16 + 1),
    "name": gguf_head(0, 1) + struct.pack("<Q", 2**16),
    "string": one_value(8, 2**30),
    "numbers": one_value(9, 4, 2**28),
    "strings": one_value(9, 8, 2**23 + 1),
    "long strings": one_value(9, 8, 2**20) + struct.pack("<Q", 2**29),
    "rank": gguf_head(1, 0) + gguf_entry("x", (1,) * 9, 0, 0),
    "elements": gguf_head(1, 0) + gguf_entry("x", (2**32, 2**32, 0), 0, 0),
    "mel filters": b"lmgg" + ints(9, 3, 64, 2, 0, 3, 64, 2, 0, 80, 1, 80, 2**22),
    "vocabulary": b"lmgg" + ints(2**28, 8, 64, 2, 1, 1, 2**28),
    "token": b"lmgg" + ints(1, 8, 64, 2, 1, 1, 1, 2**30),
    "safetensors": struct.pack("<Q", 10**8 + 1) + b'{"a":',
    "imatrix": ints(1, 1) + b"x" + ints(1, 2**28),
}
OPEN_UNDER_A_CAP = """
import resource
quantize = ggmlq.quantize_file
resource.setrlimit(resource.RLIMIT_AS, ((kib("VmSize") + 64 * 1024) * 1024, resource.RLIM_INFINITY))
for path in sys.argv[1:]:
    source, imatrix = ("in.gguf", path) if path == "imatrix" else (path, None)
    try:
        quantize(source, "out.gguf", "q4_0", imatrix=imatrix)
    except ggmlq.GgmlqError as error:
        print(error)
"""


@needs_linux
@pytest.mark.parametrize(("size", "words"), [(2**32, ["limit"]), (256, ["limit", "cut off"])])
def test_header_limits_under_a_memory_cap(model, size, words):
    for name, header in OVER_LIMITS.items():
        Path(name).write_bytes(header)
        os.truncate(name, size)
    done = run_python(OPEN_UNDER_A_CAP, *OVER_LIMITS)
    assert done.stderr == ""
    for name, line in zip(OVER_LIMITS, done.stdout.splitlines(), strict=True):
        os.unlink(name)
        assert line.startswith(name) and any(word in line for word in words)
