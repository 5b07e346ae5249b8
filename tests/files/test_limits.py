"""Huge tensors, huge headers and many shards, within limits on memory and open files."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, quantize_file
from ggmlq.files import descriptors
from ggmlq.files.output_file import FileLayout, writing
from testkit.builders import (
    Stored,
    gguf_entry,
    gguf_head,
    ints,
    string,
    weights,
    write_gguf,
    write_shards,
)
from testkit.support import (
    encoded,
    needs_linux,
    needs_posix,
    plan,
    raw_tensors,
    refused,
    run_python,
)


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


def write_many_shards(count):
    tensors = {f"t{n:03}.weight": weights(2, 32, seed=n) for n in range(count)}
    return tensors, write_shards("in", tensors, {"general.architecture": "x"}, [1] * (count - 1))


@needs_posix
def test_300_shards_in_and_out_with_64_descriptors():
    tensors, paths = write_many_shards(300)
    done = run_python(
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "ggmlq.quantize_file(sys.argv[1], 'out.gguf', 'q8_0', keep_split=True, threads=64)",
        paths[0],
    )
    assert done.stderr == ""
    expected = {name: ggmlq.quantize_array(x, "q8_0").tobytes() for name, x in tensors.items()}
    assert raw_tensors("out-00001-of-00300.gguf") == expected


def test_a_shard_that_changes_while_it_is_closed_is_noticed(monkeypatch):
    monkeypatch.setattr(descriptors, "_share_of_limit", lambda: 8)
    _, paths = write_many_shards(20)
    with ggmlq.open_model(paths[0]) as model:
        os.utime(paths[-1], (0, 0))
        with pytest.raises(ggmlq.GgmlqError, match=r"00020-of-00020\.gguf changed"):
            model.tensors[-1].read()


def test_the_limit_on_layers():
    write_gguf("last.gguf", {"blk.65535.ffn_up.weight": weights(2, 32)})
    assert plan("last.gguf", "q8_0").tensors[0].qtype is QType.Q8_0
    write_gguf("named.gguf", {"blk.65536.ffn_up.weight": weights(2, 32)})
    write_gguf("stated.gguf", {}, {"general.architecture": "x", "x.block_count": 65537})
    for path in ("named.gguf", "stated.gguf"):
        with refused(path, "65537 layers", "65536"):
            ggmlq.open_model(path)
