"""`quantize_array` inside llama.cpp's own converter, as docs/api.md shows it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ggmlq
from testkit import checkpoints
from testkit.converter import llama_cpp_source
from testkit.support import types_in

pytestmark = pytest.mark.peer
PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")

# The converter knows only real tokenizers, and none is needed here.
CONVERSIONS = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, convert_hf_to_gguf
conversion.get_model_class("LlamaForCausalLM").set_vocab = lambda self: None

script = sys.stdin.read()
def run(code, out, *flags):
    sys.argv = ["convert", "model", "--outtype", "q8_0", "--outfile", out, *flags]
    exec(code, globals())
run("convert_hf_to_gguf.main()", "theirs.gguf")
run(script, "lazy.gguf")
run(script, "eager.gguf", "--no-lazy")
assert gguf.quants.quantize is ggmlq.quantize_array
"""
OTHER_LAZY_TENSORS = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import gguf, ggmlq, numpy as np, pytest, torch
from conversion.base import LazyTorchTensor

x = torch.randn(4, 256, generator=torch.manual_seed(0)).bfloat16()
reads, blocks = [], ggmlq.quantize_array(x, "q4_k")
lazy = LazyTorchTensor(meta=x.to("meta"), func=lambda: reads.append(1) or x)
pending = ggmlq.quantize_array(lazy, "q4_k"), ggmlq.fake_quantize_array(lazy, "q4_k")
assert not reads and [type(p) for p in pending] == [gguf.LazyNumpyTensor, LazyTorchTensor]
quantized, moved = LazyTorchTensor.to_eager(pending)
assert np.array_equal(quantized, blocks) and moved.equal(ggmlq.fake_quantize_array(x, "q4_k"))

rows = x.float().numpy()
chunked = gguf.LazyChunkedTensor([lambda: rows[:1], lambda: rows[1:]], rows.shape, rows.dtype)
with pytest.raises(ggmlq.GgmlqError, match="its own .quantize"):
    ggmlq.quantize_array(chunked, "q4_k")
gguf.quants.quantize = ggmlq.quantize_array
with open("chunks", "wb") as file:
    chunked.quantize(gguf.GGMLQuantizationType.Q4_K).tofile(file)
assert np.array_equal(np.fromfile("chunks", np.uint8), blocks.ravel())
"""


def run_beside_the_converter(code, folder, text=""):
    command = [sys.executable, "-c", code, llama_cpp_source()]
    done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_documented_patch_writes_the_converters_own_file(tmp_path):
    def narrow(tensors):  # so that the rows of each down projection fit no block
        for name, values in tensors.items():
            if ".mlp." in name:
                tensors[name] = (values[:, :48] if "down" in name else values[:48]).copy()

    settings = {"intermediate_size": 48, "architectures": ["LlamaForCausalLM"]}
    checkpoints.checkpoint(tmp_path / "model", change=narrow, **settings)
    script = re.search(r"^```python file=convert.py\n(.*?)^```", PAGE, re.M | re.S)[1]
    run_beside_the_converter(CONVERSIONS, tmp_path, script)
    theirs = (tmp_path / "theirs.gguf").read_bytes()
    assert (tmp_path / "lazy.gguf").read_bytes() == (tmp_path / "eager.gguf").read_bytes() == theirs
    with ggmlq.open_model(tmp_path / "lazy.gguf") as model:
        types = types_in(model)
        assert all(tensor.read().any() for tensor in model.tensors)
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("Q8_0", "F16")


def test_lazy_torch_tensors_and_chunked_ones(tmp_path):
    run_beside_the_converter(OTHER_LAZY_TENSORS, tmp_path)
