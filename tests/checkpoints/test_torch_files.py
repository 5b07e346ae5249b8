"""Reading what torch.save writes."""

import argparse
import collections
import math
import pickle
import struct
import tracemalloc
import zipfile
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlq import GgmlqError
from ggmlq.files import safetensors, torch_pickle
from ggmlq.files.input_file import InputFile
from ggmlq.files.torch_file import read_torch
from testkit.torch_files import Called, Named, Raw, Saver, dumps, torch_save

both_forms = pytest.mark.parametrize("old_form", [False, True])
MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6).copy()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def read(path):
    with closing(InputFile(path)) as file:
        entries = read_torch(file)[0]
        return {e.name: (e.shape, e.read(0, math.prod(e.shape)).tobytes()) for e in entries}


def as_read(arrays):
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def assert_refused(path, data, words):
    path.write_bytes(data)
    with pytest.raises(GgmlqError, match=rf"model\.pt .*{words}"):
        read(path)


@both_forms
def test_views_of_one_storage(path, old_form):
    arrays = {"whole": MATRIX, "tied": MATRIX, "rows": MATRIX[1:3], "transposed": MATRIX.T}
    arrays |= {"columns": MATRIX[:, 1::2], "scalar": MATRIX[2, 3, ...], "empty": MATRIX[:0]}
    arrays |= {"bfloat16": MATRIX.astype(ml_dtypes.bfloat16), "integers": np.arange(3)}
    arrays |= {"fp8": MATRIX.astype(ml_dtypes.float8_e4m3fn)[1:].T}
    assert read(torch_save(arrays, path, old_form)) == as_read(arrays)


@given(data=st.data())
def test_any_piece_of_any_view(tmp_path_factory, data):
    whole = np.arange(3 * 5 * 4 * 7, dtype=np.float16).reshape(3, 5, 4, 7).copy()
    slices = st.builds(slice, st.integers(0, 2), st.none(), st.integers(1, 3))
    view = whole[data.draw(st.tuples(*[slices] * 4))]
    view = view.transpose(data.draw(st.permutations(range(4))))
    start = data.draw(st.integers(0, view.size))
    count = data.draw(st.integers(0, view.size - start))
    path = torch_save({"w": view}, tmp_path_factory.getbasetemp() / "view.pt")
    with closing(InputFile(path)) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors, "_BYTES_WORTH_A_READ", 8)
        piece = read_torch(file)[0][0].read(start, count)
    assert piece.tobytes() == view.ravel()[start : start + count].tobytes()


def test_wrappers_are_opened_and_other_nesting_is_spelled_with_dots(path):
    inner = {"encoder": {"w": MATRIX}, "_extra_state": None}
    state = {"epoch": 3, "optimizer": {0: MATRIX}, "state_dict": {"model": inner}}
    assert read(torch_save(state, path)) == as_read({"encoder.w": MATRIX})
    with closing(InputFile(path)) as file:
        assert read_torch(file)[1] == ["optimizer"]


@both_forms
@pytest.mark.parametrize("name", ["os.mkdir", "builtins.eval", "argparse.Namespace", "torch.load"])
def test_other_names_are_refused_and_never_called(path, old_form, name):
    witness = path.with_name("called")
    state = {"w": MATRIX, "extra": Called(name, (str(witness),))}
    assert_refused(path, Saver(old_form).bytes(state), f"names '{name}'")
    assert not witness.exists()


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("key", ["model", "generator"])
def test_a_trainers_objects_beside_the_weights_are_passed_over(path, key, protocol):
    objects = [argparse.Namespace(lr=0.1), np.float64(1), collections.deque([1]), path, {int: 1}]
    objects += [collections.defaultdict(list, a=[1]), zipfile.ZipInfo(), "".join]
    beside = {"args": Raw(pickle.dumps(objects, protocol)[2:-1])}
    beside["hook"] = Called("os.mkdir", (str(path.with_name("called")),))
    name = "w" if key == "model" else "generator.w"
    assert read(torch_save({key: {"w": MATRIX}} | beside, path)) == as_read({name: MATRIX})
    assert not path.with_name("called").exists()


def test_weights_beside_the_models_are_not_lost(path):
    saver = Saver()
    module = Called("nets.Head", (saver.tensor(MATRIX),))
    assert_refused(path, saver.bytes({"encoder": {"w": MATRIX}, "head": module}), "'nets.Head'")
    assert_refused(path, saver.bytes({"model": module, "optimizer": {0: MATRIX}}), "'nets.Head'")
    state = {"model": {"w": MATRIX}, "head": {"weight": MATRIX}}
    assert_refused(path, Saver().bytes(state), "more weights under 'head'")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_plain_pickles(path, protocol):
    assert_refused(path, pickle.dumps({"w": [1.5]}, protocol), "torch.save did not write")
    assert_refused(path, pickle.dumps(math.floor, protocol), "torch.save did not write")


@both_forms
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offset": 1}, "reaches byte 100 of a storage that has 96"),
        ({"strides": (7, 1)}, "reaches byte"),
        ({"strides": (-6, 1)}, "valid offset, shape or strides"),
        ({"strides": (1,)}, "valid offset, shape or strides"),
        ({"shape": (1,) * 9, "strides": (1,) * 9}, "rank up to 8"),
        ({"shape": (2**20, 2**20), "strides": (0, 0)}, "repeats a far smaller storage"),
        ({"storage": Named("torch.Size")}, "describes a storage wrongly"),
        ({"metadata": {"neg": True}}, "negated"),
    ],
)
def test_impossible_tensors(path, old_form, changes, words):
    saver = Saver(old_form)
    data = saver.bytes({"good": MATRIX, "w": saver.tensor(MATRIX, **changes)})
    assert_refused(path, data, words)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"data/0": None}, "'data/0' is missing"),
        ({"data/0": bytes(95)}, "95 bytes, not 96"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"constants.pkl": b""}, "TorchScript"),
        ({"data.pkl": None}, "no PyTorch checkpoint"),
        ({"data.pkl": dumps({"step": 1})}, "holds no tensors"),
        ({"data.pkl": dumps([1])}, "no dictionary"),
    ],
)
def test_archives_that_hold_no_model(path, members, words):
    assert_refused(path, Saver().bytes({"w": MATRIX}, members), words)


def test_a_recompressed_archive(path):
    data = Saver().bytes({"w": MATRIX}, compression=zipfile.ZIP_DEFLATED)
    assert_refused(path, data, "compressed")


@both_forms
def test_cut_off_anywhere(path, old_form):
    data = Saver(old_form).bytes({"w": MATRIX})
    for size in range(4, len(data), 7):
        assert_refused(path, data[:size], "cut off")


@pytest.mark.parametrize(
    ("opcodes", "words"),
    [
        (b"]q\1h\1a", "depth"),  # a list inside itself
        (b")" + b"q\1h\1\x86" * 28, "number of values"),  # 2^28 values from 28 tuples
        (b"}N" + b"\x85" * 5000 + b"h\7s", "never stored"),
        (b"\x8e" + struct.pack("<Q", 2**60), "cut off"),
        (b"N" * 20000, "limit of 10000 instructions"),
    ],
    ids=range(5),
)
def test_small_pickles_cannot_ask_for_much(path, monkeypatch, opcodes, words):
    monkeypatch.setattr(torch_pickle, "MAX_INSTRUCTIONS", 10000)
    assert_refused(path, Saver().bytes({"w": MATRIX, "x": Raw(opcodes)}), words)


def test_zip64_beyond_4_gib_in_flat_memory(path):
    saver = Saver()
    state = {"w": saver.tensor(MATRIX.T)}
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", dumps(state))
        archive.start_dir = 5 << 30  # leaves a hole
        archive.writestr("model/data/0", MATRIX.tobytes())
    tracemalloc.start()
    try:
        assert read(path) == as_read({"w": MATRIX.T})
        assert tracemalloc.get_traced_memory()[1] < 1 << 20 < 5 << 30 < path.stat().st_size
    finally:
        tracemalloc.stop()
        path.unlink()


@pytest.mark.peer
@both_forms
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_against_torch_save(path, old_form, protocol):
    import torch

    base = torch.randn(6, 10, 8, generator=torch.Generator().manual_seed(0))
    state = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3)).state_dict()
    dtypes = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    for dtype in f"{dtypes} float8_e8m0fnu int8 int16 int32 uint8 uint16 bool".split():
        state[dtype] = base.abs().to(getattr(torch, dtype))[1:]
    state |= {"permuted": base.permute(2, 0, 1), "sliced": base[2:, ::3, 1], "none": base[:0]}
    state |= {"expanded": base[0, 0].expand(3, 8), "parameter": torch.nn.Parameter(base)}
    state |= {"labelled": base.clone(), "labelled parameter": torch.nn.Parameter(base)}
    state["labelled"].note = state["labelled parameter"].note = "an attribute"
    extras = [{1}, b"bytes", b"", base.shape, base.dtype, base.device, 2**70]
    options = {"_use_new_zipfile_serialization": not old_form, "pickle_protocol": protocol}
    torch.save({"model": state, "extras": extras}, path, **options)
    assert read(path) == {
        name: (tensor.shape, bytes(tensor.detach().flatten().clone().view(torch.uint8).tolist()))
        for name, tensor in state.items()
    }
    torch.save(torch.nn.Linear(2, 2), path, **options)
    assert_refused(path, path.read_bytes(), "names 'torch.nn.modules.linear.Linear'")
