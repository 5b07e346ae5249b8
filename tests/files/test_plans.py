"""A plan is plain data, and the source is read once for several."""

import pickle
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from ggmlq import GgmlqError, Recipe, quantize_file
from ggmlq.checkpoints.options import conversion_options
from ggmlq.files.output_file import writing
from ggmlq.plan.options import Options
from ggmlq.plan.planner import inputs_for, make_plan
from ggmlq.run.passes import run_plans
from ggmlq.source import SourceSpec
from testkit import builders, checkpoints
from testkit.support import run_python

RUN_PICKLED = """
import pickle
from ggmlq.files.output_file import writing
from ggmlq.run.passes import run_plans
plan = pickle.load(open("plan.pickle", "rb"))
with plan.inputs.open() as inputs, writing(plan.layouts) as files:
    run_plans([plan], inputs, files, threads=2)
"""


@contextmanager
def opened(path, recipe, options, lora=None):
    spec = SourceSpec(str(path), conversion_options(lora, None, None, None))
    with (
        closing(spec.open()) as source,
        inputs_for(spec, source, recipe, options).open(source) as inputs,
    ):
        yield inputs


def assert_runs_elsewhere(source, recipe, lora=None, **options):
    with opened(source, recipe, Options(**options), lora) as inputs:
        plan = make_plan(inputs, "elsewhere", recipe, Options(**options))
    Path("plan.pickle").write_bytes(pickle.dumps(plan))
    assert run_python(RUN_PICKLED).stderr == ""
    quantize_file(source, "here", recipe, lora=lora, **options)
    assert Path("elsewhere").read_bytes() == Path("here").read_bytes()


def test_a_size_with_an_imatrix_and_reordered_layers_runs_in_another_process(model, imatrix):
    assert_runs_elsewhere(model, Recipe("6bpw", keep_layers="3,0,0"), imatrix=str(imatrix))


def test_a_checkpoint_with_an_adapter_runs_in_another_process(tmp_path):
    checkpoints.checkpoint(tmp_path / "model", "gpt2")
    module = "transformer.h.1.mlp.c_fc"
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (256, 4)}
    checkpoints.adapter(tmp_path / "adapter", shapes)
    assert_runs_elsewhere("model", Recipe("iq4_nl"), lora=("adapter", 0.5))


def test_a_legacy_file_runs_in_another_process():
    converted, copied = builders.legacy_tensors("whisper")
    Path("in.bin").write_bytes(builders.legacy_bytes("whisper", converted | copied))
    assert_runs_elsewhere("in.bin", Recipe("q5_0"))


def test_a_plan_refuses_a_source_that_is_another_model_now(model):
    with opened(model, Recipe("q8_0"), Options()) as inputs:
        plan = make_plan(inputs, "out.gguf", Recipe("q8_0"), Options())
    builders.write_gguf(model, *builders.transformer(layers=4, rows=4))
    with plan.inputs.open() as inputs, pytest.raises(GgmlqError, match="no longer has"):
        run_plans([plan], inputs, [], threads=1)


def test_several_plans_in_one_pass_have_the_bytes_of_single_runs(model, imatrix):
    targets, options = ["q4_k_m", "iq2_xs", "7bpw", "f16"], Options(imatrix=str(imatrix))
    with opened(model, Recipe("copy"), options) as inputs:
        plans = [make_plan(inputs, target, Recipe(target), options) for target in targets]
        with writing([layout for plan in plans for layout in plan.layouts]) as files:
            run_plans(plans, inputs, files, threads=3)
    for target in targets:
        quantize_file(model, "single.gguf", target, imatrix=imatrix, force=True)
        assert Path(target).read_bytes() == Path("single.gguf").read_bytes()
