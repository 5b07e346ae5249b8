"""The family that docs/architecture.md adds, as one file that nothing else mentions."""

import re
from pathlib import Path

import pytest

from testkit.checkpoints import adapter, checkpoint
from testkit.oracles import logit_error, random_model
from testkit.support import metadata_of, run_python

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")


@pytest.fixture
def with_the_family(tmp_path):
    [(name, code)] = re.findall(r"^```python file=(\S+)\n(.*?)^```", PAGE, re.M | re.S)
    (tmp_path / name).write_text(code)

    def run(code, *arguments):
        prelude = "import ggmlq.checkpoints.families; ggmlq.checkpoints.families.__path__.append(sys.argv.pop())\n"
        done = run_python(prelude + code, *arguments, tmp_path)
        assert done.stderr == ""
        return done.stdout

    return run


def test_it_gets_every_feature(with_the_family, folder, out, tmp_path):
    checkpoint(folder, head_dim=16)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"ernie4_5"'))
    module = "model.layers.2.mlp.up_proj"
    adapter(
        tmp_path / "a", {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (96, 4)}
    )
    code = (
        "report = ggmlq.quantize_file(*sys.argv[1:3], '6bpw', lora=sys.argv[3], prune_layers=[0],"
        " effort='best')\nprint(report.tensors['blk.1.ffn_down.weight'].importance)"
    )
    assert with_the_family(code, folder, out, tmp_path / "a") == "estimated\n"
    assert metadata_of(out)["ernie4_5.block_count"] == 2


@pytest.mark.peer
def test_it_runs_in_llama_cpp(with_the_family, folder, out):
    model = random_model(folder, "ernie4_5", head_dim=16)
    with_the_family("ggmlq.quantize_file(*sys.argv[1:], 'f32')", folder, out)
    assert logit_error(out, model) < 1e-5
