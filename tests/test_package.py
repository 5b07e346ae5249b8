"""The public surface, which is permanent; and the examples that show it."""

import dataclasses
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import ggmlq
from testkit.builders import transformer, write_gguf

ROOT = Path(__file__).parents[1]

NAMES = set(
    "Calibrator GgmlqError Model QType Recipe Report Rule Tensor TensorReport Uniform "
    "calibrate_model dequantize_array evaluate_models fake_quantize_array histogram open_model "
    "quantize_array quantize_file reference release_model verify_model".split()
)


def public_attributes(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_public_names():
    assert set(ggmlq.__all__) == public_attributes(ggmlq) == NAMES
    assert all(hasattr(ggmlq, name) for name in ggmlq.__all__)


def test_the_references_take_the_same_arguments():
    for name in ggmlq.reference.__all__:
        slow, fast = (inspect.signature(getattr(x, name)) for x in (ggmlq.reference, ggmlq))
        assert [*slow.parameters, "threads", "out"] == list(fast.parameters)


def test_attributes(tmp_path):
    write_gguf(tmp_path / "model.gguf", *transformer(layers=1, rows=16))
    with ggmlq.open_model(tmp_path / "model.gguf") as model:
        assert public_attributes(model) == {"path", "format", "metadata", "tensors", "close"}
        expected = {"name", "shape", "qtype", "nbytes", "section", "read", "read_raw"}
        assert public_attributes(model.tensors[0]) == expected
    report = ggmlq.quantize_file(tmp_path / "model.gguf", None, "q8_0", dry_run=True)
    assert public_attributes(report) == set(report.to_dict()) - {"version"} | {"to_dict"}
    assert [f.name for f in dataclasses.fields(ggmlq.TensorReport)] == list(
        report.to_dict()["tensors"][0]
    )


def run_python_examples(page):
    write_gguf("model-f16.gguf", *transformer(layers=8, rows=16))
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S):
        exec(code, names)
    return names


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_python_examples("README.md")
    assert names["blocks"].shape == (4096, 2304) and 5 < names["report"].bits_per_weight <= 5.5


def test_the_api_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = run_python_examples("docs/api.md")["weights"]
    tensors = gguf.GGUFReader("converted.gguf").tensors
    assert [tensor.tensor_type.name for tensor in tensors] == ["Q4_K", "Q5_0", "F32"]
    for tensor in tensors:
        assert gguf.quants.dequantize(tensor.data, tensor.tensor_type) == pytest.approx(
            weights[tensor.name], abs=0.4
        )


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, anchor)


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    (tmp_path / "ggmlq").mkdir()
    shutil.copy(ggmlq.__file__, tmp_path / "ggmlq")
    command = [sys.executable, "-S", "-c", "import ggmlq"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "pip install -e ." in done.stderr.splitlines()[-1]


def test_importing_loads_nothing_optional():
    code = "import sys, ggmlq; ggmlq.quantize_file; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        "torch",
        "ml_dtypes",
        "gguf",
        "safetensors",
        "tqdm",
        "huggingface_hub",
        "matplotlib",
        "ray",
    }


def test_quantizing_an_array_loads_only_the_kernels_and_the_bottom_layer():
    code = "import sys, ggmlq; ggmlq.quantize_array([0.0] * 32, 'q4_0'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {name.split(".")[1] for name in loaded if name.startswith("ggmlq.")}
    assert parts - {"errors", "inputs", "qtype", "remarks", "version"} == {"arrays", "kernels"}


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5, as in Debian 12, matches those wrongly. An atomic group is safe."""
    possessive = re.compile(r"(?<![(\\])\)(?:[*+?]|\{[0-9,]*\})\+")
    sources = list(Path(ggmlq.__file__).parent.rglob("*.py"))
    assert sources
    assert [path.name for path in sources if possessive.search(path.read_text("utf-8"))] == []
