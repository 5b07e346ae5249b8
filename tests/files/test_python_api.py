"""What people expect of the Python functions and their results."""

import pickle
import pydoc

import numpy as np
import pytest

import ggmlq
from ggmlq import quantize_file
from testkit.support import metadata_of, plan, refused


def test_tensors_by_name(model):
    with ggmlq.open_model(model) as opened:
        for tensors in (opened.tensors, pickle.loads(pickle.dumps(plan(model, "q4_0"))).tensors):
            assert isinstance(tensors, tuple) and tensors[tensors[5].name] is tensors[5]
            assert "output.weight" in tensors and tensors[0] in tensors and "x" not in tensors
            with pytest.raises(KeyError, match=r"Closest: output\.weight"):
                tensors["output"]


def test_reports_and_help_are_short(model):
    report = quantize_file(model, "out.gguf", "q4_0")
    assert "out.gguf" in repr(report) and len(repr(report)) < 120 > len(repr(report.tensors[0]))
    text = pydoc.render_doc(quantize_file)
    assert "collections.abc" not in text and "a calibration file" in text


def test_plain_values_as_overrides(model):
    given = {"a": "Mine: v2", "b": "str:int:3", "c": "int:3", "d": np.int64(4), "e": np.True_}
    quantize_file(model, "out.gguf", "copy", override_kv=given)
    assert [metadata_of("out.gguf")[key] for key in given] == ["Mine: v2", "int:3", 3, 4, True]


def test_errors_name_keywords_in_python_and_flags_on_the_command_line(cli, model):
    quantize_file(model, "q8.gguf", "q8_0")
    assert "pass --allow-requantize." in cli("quantize q8.gguf q4_0").err
    with refused("pass allow_requantize=True."):
        plan("q8.gguf", "q4_0")
