"""A plan is plain data, and the source is read once for several."""

import pickle
from pathlib import Path

import pytest

from ggmlq import GgmlqError, Recipe, quantize_file
from ggmlq.files.input_file import InputFile
from ggmlq.job import Job
from ggmlq.plan.options import Options
from ggmlq.quantizing import new_job, source_at
from ggmlq.run.passes import run_plans
from testkit import builders, checkpoints
from testkit.support import run_python

RUN_PICKLED = """
import pickle
from ggmlq.files.output_file import writing
from ggmlq.run.passes import run_plans
plan = pickle.load(open("plan.pickle", "rb"))
with plan.inputs.open() as inputs, writing(plan.layouts, force=False) as files:
    run_plans([plan], inputs, files, threads=2)
"""


def opened(path, **keywords):
    options = Options.of(keywords)
    return new_job(source_at(path, options), options)


def assert_runs_elsewhere(source, recipe, **options):
    with opened(source, **options) as job:
        plan = job.plan(recipe, "elsewhere")
    Path("plan.pickle").write_bytes(pickle.dumps(plan))
    assert run_python(RUN_PICKLED).stderr == ""
    quantize_file(source, "here", recipe, **options)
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
    with opened(model) as job:
        plan = job.plan(Recipe("q8_0"), "out.gguf")
    builders.write_gguf(model, *builders.transformer(layers=4, rows=4))
    with plan.inputs.open() as inputs, pytest.raises(GgmlqError, match="no longer has"):
        run_plans([plan], inputs, [], threads=1)


def test_several_plans_in_one_pass_have_the_bytes_of_single_runs(model, imatrix):
    targets = ["q4_k_m", "iq2_xs", "7bpw", "f16"]
    with opened(model, imatrix=imatrix, threads=3) as job:
        job.run([job.plan(Recipe(target), target) for target in targets])
    for target in targets:
        quantize_file(model, "single.gguf", target, imatrix=imatrix, force=True)
        assert Path(target).read_bytes() == Path("single.gguf").read_bytes()


def test_a_draft_reads_no_weights_and_foretells_the_size(model, monkeypatch):
    with opened(model) as job:
        with monkeypatch.context() as patch:
            patch.delattr(InputFile, "read_into")
            preset, size = (job.draft(Recipe(target)) for target in ("q4km", "6bpw"))
        assert (preset.target, size.target) == ("Q4_K_M", "6bpw")
        reports = job.run([preset.finish("a"), size.finish("b")])
    assert preset.nbytes == reports[0].nbytes
    assert 0.98 * size.nbytes < reports[1].nbytes <= size.nbytes


def test_a_job_opens_an_imatrix_and_scores_a_pruning_once(model, imatrix):
    options, calls = Options.of({"imatrix": imatrix}), []

    def pruner(prunes, inputs, options, *, scored):
        calls.append((scored, inputs.importances.imatrix))
        return []

    with Job(source_at(model, options), options, pruner) as job:
        for target in ("q8_0", "q4_0"):
            recipe = Recipe(target, prune=[{"unit": "neurons", "keep": 0.5}])
            job.draft(recipe), job.plan(recipe, target)
    assert [scored for scored, _ in calls] == [False, True] and calls[0][1] is calls[1][1]
