"""`ggmlq release` takes `quantize`'s options."""

import inspect
from pathlib import Path
from unittest.mock import Mock

import pytest

from ggmlq import Recipe, quantize_file, release_model
from ggmlq.plan.importance import Importances
from ggmlq.plan.options import SHAPING
from ggmlq.pruning import planning
from testkit.builders import legacy_bytes
from testkit.checkpoints import checkpoint
from testkit.runnable import write_decoder
from testkit.support import metadata_of, refused, warned

from .folders import card, front, kept, models, uploaded

FROM_THE_HUB = {"general.source.repo_url": "https://huggingface.co/anne/Tiny"}
VALUES = {
    "effort": "fast",
    "feedback": False,
    "include_weights": "attn",
    "exclude_weights": "attn",
    "estimate_importance": False,
    "allow_estimated_importance": True,
    "allow_requantize": True,
    "include": "token_embd",
    "exclude": "ffn_up",
    "tensor_type": {"attn_q": "q8_0"},
    "output_tensor_type": "q8_0",
    "token_embedding_type": "q8_0",
    "leave_output_tensor": True,
    "pure": True,
    "prune_layers": "1",
    "override_kv": {"llama.context_length": 99},
    "metadata": {"general.license": "mit"},
    "keep_split": True,
    "split_max_size": "20kB",
}


def data(paths):
    return [Path(path).read_bytes() for path in paths]


def test_it_takes_what_quantize_takes(named):
    theirs, ours = (inspect.signature(f).parameters.keys() for f in (quantize_file, release_model))
    assert theirs - ours == {"destination", "target", "dry_run", "save_recipe"}
    with pytest.raises(TypeError, match="dry_run"):
        release_model(named, "out", "q8_0", dry_run=True)


# A context shapes only a target that is a size; test_memory_targets.py renews such a file.
@pytest.mark.parametrize("name", sorted({*SHAPING, *VALUES} - {"context"}))
def test_an_option_renews_the_file_with_quantizes_bytes(name, named, imatrix):
    options = {"imatrix": imatrix, name: VALUES[name]}
    release_model(named, "out", "q4_k_m", imatrix=imatrix)
    report = release_model(named, "out", "q4_k_m", **options)
    alone = quantize_file(named, "alone.gguf", "q4_k_m", **options)
    assert kept(report) == {"Q4_K_M": False}
    assert data(report.files[0].paths) == data(alone.destinations)
    assert uploaded(report) == ["README.md", *models()]
    assert kept(release_model(named, "out", "q4_k_m", **options)) == {"Q4_K_M": True}
    assert kept(release_model(named, "out", "q4_k_m", imatrix=imatrix)) == {"Q4_K_M": False}
    assert models() == ["Tiny-1M-Q4_K_M.gguf"]


def test_a_file_of_types_counts_by_what_it_says(named, cli):
    for qtype in ("q8_0", "q5_0"):
        Path("types.txt").write_text(f"attn_q={qtype}")
        assert cli("release in.gguf out q4_0 --tensor-type-file types.txt").status == 0
        quantize_file(named, "alone.gguf", "q4_0", tensor_type={"attn_q": qtype}, force=True)
        assert data(["out/Tiny-1M-Q4_0.gguf"]) == data(["alone.gguf"])
    assert "`--tensor-type`" in card() and "types.txt" not in card()


def test_the_card_names_options_that_make_a_preset_unusual(named):
    release_model(named, "out", ["q8_0", "q4_k_m"])
    assert "differ from the usual" not in card()
    report = release_model(named, "out", "q4_k_m", pure=True)
    assert "differ from the usual files of their names, being made with `--pure`." in card()
    assert "Q8_0" not in card() and warned(report, "Left off", "Q8_0")


def test_the_card_says_what_is_pruned(named):
    release_model(named, "out", ["q8_0", "q4_0"], prune_layers="2,1", metadata=FROM_THE_HUB)
    assert "**Pruned: Q8_0, Q4_0.**" in card() and "(layers 1-2, counted from 0)" in card()
    assert front()["base_model_relation"] == "finetune"
    release_model(named, "out", ["q8_0", Recipe("q8_0", keep_layers="0,2")], metadata=FROM_THE_HUB)
    release_model(named, "out", "q4_0", metadata=FROM_THE_HUB)
    assert "**Pruned: recipe.**" in card() and front()["base_model_relation"] == "quantized"


def test_a_pruned_file_is_not_recommended_unmeasured(named):
    report = release_model(named, "out", ["q8_0", Recipe("q8_0", keep_layers="0,2")])
    assert report.recommended == "Q8_0" and "among those that are not pruned" in card()


def test_the_card_and_the_names_follow_overridden_keys():
    write_decoder("in.gguf")
    overrides = {"general.name": "Mine 2M", "general.license": "mit", "llama.pooling_type": 4}
    release_model("in.gguf", "out", "q8_0", override_kv=overrides, metadata={"general.name": "No"})
    assert models() == ["Mine-2M-Q8_0.gguf"] and front()["license"] == "mit"
    assert metadata_of("out/Mine-2M-Q8_0.gguf")["general.name"] == "Mine 2M"
    assert "# Mine 2M, GGUF" in card() and "--reranking" in card()


def test_the_card_of_split_files():
    write_decoder("in.gguf")
    report = release_model("in.gguf", "out", "7bpw", split_max_size="40kB", effort="fast")
    first, *others = models()
    assert others and list(report.files[0].paths) == [str(Path("out", n)) for n in models()]
    assert f"]({first}) and {len(others)} more" in card() and "download all parts" in card()
    assert f"-m {first}" in card() and "-GGUF:Q6_K " in card()


def test_a_quantized_source_needs_permission_and_is_owned_up_to(named):
    quantize_file(named, "small.gguf", "q8_0")
    with refused("already quantized", "allow_requantize"):
        release_model("small.gguf", "out", "q8_0")
    report = release_model("small.gguf", "out", "q4_0", allow_requantize=True)
    quantize_file("small.gguf", "alone.gguf", "q4_0", allow_requantize=True)
    assert data(report.files[0].paths) == data(["alone.gguf"])
    assert "source was already quantized" in card()
    release_model(named, "other", "q4_0", allow_requantize=True)
    assert "already quantized" not in card("other")


def test_options_are_refused_as_quantize_refuses_them():
    write_decoder("in.gguf")
    with refused("strict"):
        release_model("in.gguf", "out", ["q8_0", "q4_k_m"], strict=True)
    Path("in.bin").write_bytes(legacy_bytes("whisper"))
    with refused("split_max_size", "GGUF only"):
        release_model("in.bin", "out", "q8_0", split_max_size="1M")
    assert not Path("out").exists()


def test_correlations_are_checked_once_and_a_pruning_is_scored_once(named, imatrix, monkeypatch):
    check = Mock()
    monkeypatch.setattr(Importances, "check_correlations", check)
    release_model(named, "ladder", imatrix=imatrix, effort="fast")
    assert check.call_count == 1

    checkpoint(Path("model"))
    prune = [{"unit": "neurons", "keep": 0.5, "score": "l1"}]
    edits = Mock(wraps=planning.pruning_edits)
    monkeypatch.setattr(planning, "pruning_edits", edits)
    release_model("model", "out", ["q8_0", Recipe("q4_0", prune=prune)])
    assert sum(call.kwargs["scored"] for call in edits.call_args_list) == 1
    assert "**Pruned: recipe.**" in card()


@pytest.mark.peer
def test_the_whole_source_is_calibrated_and_is_what_files_are_compared_with():
    write_decoder("in.gguf")
    quantize_file("in.gguf", "small.gguf", "q8_0")
    options = {"prune_layers": "1", "allow_requantize": True, "threads": 1}
    report = release_model("small.gguf", "out", "q4_0", tokens=64, **options)
    quantize_file("small.gguf", "alone.gguf", "q4_0", imatrix=report.imatrix, **options)
    assert data(report.files[0].paths) == data(["alone.gguf"])
    assert "unquantized" not in card() and "quantized source's perplexity" in card()
    whole = release_model("small.gguf", "out", "q4_0", tokens=64, allow_requantize=True, threads=1)
    assert whole.files[0].mean_kld < report.files[0].mean_kld
