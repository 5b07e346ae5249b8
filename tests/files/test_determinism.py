"""The same input gives the same bytes, and a dry run foretells them."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ggmlq import quantize_file
from ggmlq.kernels import _kernels, pieces
from testkit import builders
from testkit.builders import weights, write_gguf
from testkit.support import (
    contents,
    needs_linux,
    needs_posix,
    plan,
    run_python,
)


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
