"""Array-likes that are not what `np.asarray` makes of them give the right bytes, or are refused."""

import pickle
from functools import partial

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import LazyNumpyTensor

import ggmlq
from ggmlq import GgmlqError, Uniform, reference

from .samples import bell, skewed_importance
from .test_arrays import BOTH, same

X = bell(4, 256)
BLOCKS = ggmlq.quantize_array(X, "q4_k")
IMPORTANCE = skewed_importance(256)
CORRELATIONS = bell(256, 2) / np.abs(bell(256, 2)).max() / 2


def lazy(array, load=None):
    meta = LazyNumpyTensor.eager_to_meta(array)
    return LazyNumpyTensor(meta=meta, func=load or (lambda: array))


def unread(array):
    return lazy(array, lambda: pytest.fail("The tensor was read."))


@BOTH
@pytest.mark.parametrize(
    ("name", "x", "qtype", "keywords"),
    [
        *[("quantize_array", X, qtype, {}) for qtype in ("f32", "f16", "bf16", "q8_0", "q4_k")],
        ("quantize_array", X[0, 0, ...], "f16", {}),
        ("quantize_array", X.astype(ml_dtypes.bfloat16), "q4_0", {"effort": "best"}),
        ("quantize_array", X, "q4_k", {"importance": IMPORTANCE, "correlations": CORRELATIONS}),
        ("quantize_array", X.reshape(2, 2, 256), "q4_k", {"importance": X[:2].clip(0)}),
        ("dequantize_array", BLOCKS, "q4_k", {"dtype": np.float16}),
        ("fake_quantize_array", X.astype(">f2"), "q4_0", {"importance": IMPORTANCE}),
        ("fake_quantize_array", X, Uniform(4, groups=2, rounding="stochastic"), {"seed": 1}),
    ],
)
def test_lazy_tensors_give_the_same_bytes_lazily(module, name, x, qtype, keywords):
    function = getattr(module, name)
    expected = function(x, qtype, **keywords)
    pending = function(unread(x), qtype, **keywords)
    assert (pending.shape, pending.dtype) == (expected.shape, expected.dtype)
    assert same(LazyNumpyTensor.to_eager(function(lazy(x), qtype, **keywords)), expected)


@BOTH
def test_lazy_calibrations_and_rows_are_read(module):
    quantize = partial(module.quantize_array, qtype="q4_k")
    expected = quantize(X, importance=IMPORTANCE, correlations=CORRELATIONS)
    rows = [lazy(row) for row in X]
    assert same(
        quantize(rows, importance=lazy(IMPORTANCE), correlations=lazy(CORRELATIONS)), expected
    )


def test_a_calibration_may_be_overwritten_before_the_result_is_read():
    buffers = {"importance": IMPORTANCE.copy(), "correlations": CORRELATIONS.copy()}
    expected = ggmlq.quantize_array(X, "q4_k", **buffers)
    pending = ggmlq.quantize_array(lazy(X), "q4_k", **buffers)
    for buffer in buffers.values():
        buffer[:] = 0
    assert same(LazyNumpyTensor.to_eager(pending), expected)


def test_a_histogram_and_out_read_at_once():
    assert same(ggmlq.histogram(lazy(BLOCKS), "q4_k"), ggmlq.histogram(BLOCKS, "q4_k"))
    for function, x in [
        (ggmlq.quantize_array, X),
        (ggmlq.dequantize_array, BLOCKS),
        (ggmlq.fake_quantize_array, X),
    ]:
        expected = function(x, "q4_k")
        out = np.zeros_like(expected)
        assert function(lazy(x), "q4_k", out=out) is out and same(out, expected)
        for word, unusable in (("LazyNumpyTensor", lazy(out)), ("masked", np.ma.array(out))):
            with pytest.raises(GgmlqError, match=f"out .*{word}"):
                function(x, "q4_k", out=unusable)


@BOTH
def test_the_arguments_are_checked_before_a_lazy_tensor_is_read(module):
    for message, call in [
        ("importance", lambda: module.quantize_array(unread(X), "q4_k", importance=[1])),
        ("not weights", lambda: module.quantize_array(unread(BLOCKS), "f16")),
        ("whole Q8_0 blocks", lambda: module.dequantize_array(unread(BLOCKS), "q8_0")),
        ("equal groups", lambda: module.fake_quantize_array(unread(X), Uniform(4, groups=3))),
    ]:
        with pytest.raises(GgmlqError, match=message):
            call()


@BOTH
@pytest.mark.parametrize("wrap", [np.asarray, unread])
def test_rows_that_do_not_fit_raise_ggufs_error_too(module, wrap):
    with pytest.raises(gguf.QuantError, match="rows of 48") as caught:
        module.quantize_array(wrap(X[:, :48]), "q8_0")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert all(isinstance(error, kind) for kind in (GgmlqError, ValueError, gguf.QuantError))
        assert "rows of 48" in str(error)


class Proxy:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


class Packed:
    shape = X.shape

    def __array__(self, dtype=None, copy=None):
        return X[:1]


@BOTH
@pytest.mark.parametrize("name", ["quantize_array", "fake_quantize_array"])
def test_what_hides_its_values_is_refused(module, name):
    function, masked = getattr(module, name), np.ma.masked_less(X, 0)
    for message, x in [
        ("masked", masked),
        ("masked", masked.view(type("Derived", (np.ma.MaskedArray,), {}))),
        ("masked", list(masked)),
        ("masked", lazy(X, lambda: masked)),
        ("placeholder", Proxy(lazy(X))),
        ("dense", Packed()),
    ]:
        with pytest.raises(GgmlqError, match=message):
            LazyNumpyTensor.to_eager(function(x, "q8_0"))
    assert same(function(Proxy(X), "q8_0"), function(X, "q8_0"))


@pytest.mark.peer
def test_torch_tensors_without_plain_values_are_refused():
    import torch

    x = torch.from_numpy(X)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 256)
    hiding = [x.to("meta"), fake, torch.nn.UninitializedParameter(), x.to_sparse()]
    for tensor in hiding:
        for function in (ggmlq.quantize_array, reference.fake_quantize_array):
            with pytest.raises(GgmlqError):
                function(tensor, "q8_0")
    with pytest.raises(GgmlqError, match="no values"):
        ggmlq.quantize_array(X, "q4_k", importance=x[0].to("meta"))
    with pytest.raises(GgmlqError, match="negated"):
        ggmlq.fake_quantize_array(x, "q8_0", out=torch.complex(x, x).conj().imag)
