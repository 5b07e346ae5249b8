"""What was trained is what ships: through a plain loop or the Trainer, and after resuming."""

import copy
import shutil

import numpy as np
import pytest

import ggmlq
from testkit.builders import write_gguf
from testkit.calibrations import calibration

pytestmark = pytest.mark.peer


@pytest.fixture(autouse=True)
def _imports():
    global torch, prepare
    import torch

    from ggmlq.training import prepare


def tokens():
    return torch.arange(48).view(3, 16) * 7 % 300


def train(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    losses = []
    for _ in range(steps):
        loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def weights_seen(model):
    """By the modules themselves, during a forward pass."""
    seen, names = {}, [name for name, _ in model.named_parameters(remove_duplicate=False)]

    def look(*_):
        for name in names:
            path, _, attribute = name.rpartition(".")
            seen[name] = getattr(model.get_submodule(path), attribute).detach().clone()

    with model.get_input_embeddings().register_forward_hook(look), torch.no_grad():
        model(tokens())
    return seen


def converted(model, folder, target, **options):
    shutil.copytree(model.config.name_or_path, folder)
    model.save_pretrained(folder)
    ggmlq.quantize_file(folder, folder / "model.gguf", target, **options)
    with ggmlq.open_model(folder / "model.gguf") as file:
        return {tensor.name: tensor.read() for tensor in file.tensors}


def with_weights(model, weights):
    twin = copy.deepcopy(model)
    for name, value in weights.items():
        path, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(path), attribute, torch.nn.Parameter(value))
    twin.config.tie_word_embeddings = False
    return twin


def assert_ships_what_was_seen(model, quantization, folder, target, **options):
    seen = weights_seen(model)
    quantization.remove()
    shipped = converted(model, folder / "shipped", target, **options)
    expected = converted(with_weights(model, seen), folder / "seen", "f32")
    shipped.setdefault("output.weight", shipped["token_embd.weight"])
    assert shipped.keys() == expected.keys()
    for name, values in shipped.items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name)
    assert sum(not torch.equal(seen[name], value) for name, value in model.named_parameters()) > 4


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "opt", "mixtral", "lfm2_moe"])
def test_the_file_holds_the_weights_that_training_saw(model_type, make_model, tmp_path):
    model = make_model(model_type)
    names = list(model.state_dict())
    quantization = prepare(model, "q2_k")
    assert list(model.state_dict()) == names
    losses = train(model, 3)
    assert losses[-1] < losses[0] and quantization.steps == 3
    assert_ships_what_was_seen(model, quantization, tmp_path, "q2_k")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_buffer_that_the_file_widens_is_not_trained(make_model):
    model = make_model("lfm2_moe").to(torch.bfloat16)
    before = model(tokens()).logits
    prepare(model, "q4_0")
    assert 0 < (model(tokens()).logits - before).norm() < before.norm()


def test_with_error_feedback(make_model, tmp_path):
    model = make_model()
    floats = converted(model, tmp_path / "floats", "f32")
    write_gguf(tmp_path / "calibration.gguf", *calibration(floats))
    options = {"imatrix": tmp_path / "calibration.gguf", "effort": "fast"}
    quantization = prepare(model, "q3_k_m", **options)
    train(model, 1)
    assert_ships_what_was_seen(model, quantization, tmp_path, "q3_k_m", **options)


def test_a_size_ships_by_its_recipe_and_a_frozen_matrix_follows_its_norm(make_model, tmp_path):
    model = make_model(tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    quantization = prepare(model, "4bpw")
    train(model, 2)
    assert_ships_what_was_seen(model, quantization, tmp_path, quantization.recipe)


def test_a_recipes_pruning_trains_the_neurons_that_ship(make_model, tmp_path):
    model = make_model()
    recipe = ggmlq.Recipe("q4_0", prune=[{"unit": "neurons", "keep": 0.5, "score": "l1"}])
    quantization = prepare(model, recipe)
    train(model, 1)
    seen = weights_seen(model)["model.layers.1.mlp.down_proj.weight"].numpy()
    quantization.remove()
    shipped = converted(model, tmp_path / "shipped", recipe)["blk.1.ffn_down.weight"]
    assert seen[:, 256:].any()
    np.testing.assert_array_equal(seen[:, seen.any(0)], shipped)


def test_dropped_layers_are_skipped(make_model):
    model = make_model(num_hidden_layers=3)
    student = copy.deepcopy(model)
    del student.model.layers[1]
    student.config.num_hidden_layers = 2
    prepare(model, ggmlq.Recipe("q4_0", keep_layers=[0, 2]))
    prepare(student, "q4_0")
    assert torch.equal(model(tokens()).logits, student(tokens(), use_cache=False).logits)
    with pytest.raises(ggmlq.GgmlqError, match="not repeat or reorder"):
        prepare(make_model(), ggmlq.Recipe("q4_0", keep_layers=[1, 0]))


def section(modules, shared=(), related=None, **params):
    group = {"params": params, "modules": modules, "related_modules": related}
    return {
        "shared_parameters": {"enabled": True, **dict(shared)},
        "different_groups": {"a": group},
    }


def pruning_config(method):
    shared = {"method": method, "schedule_offset": 1}
    heads = {"schedule_offset": 2, "num_heads": 4}
    sections = {
        "weight_quantization": section(
            ["proj"], start_bits=5, target_bits=4, quantization_period=2
        ),
        "sparse_pruning": section(["q_proj"], shared, dense_ratio=0.5),
        "row_pruning": section(["(gate|up)_proj"], shared, [["down_proj"]], dense_ratio=0.5),
        "head_pruning": section(["o_proj"], heads, [["[qkv]_proj"]], dense_ratio=0.5),
    }
    return {"compression_training": sections}


@pytest.mark.parametrize("method", ["l1", "topk"])
def test_a_pruned_file_computes_what_training_saw(method, make_model, tmp_path):
    model, config = make_model(), pruning_config(method)
    quantization = prepare(model, config)
    train(model, 4)
    seen = weights_seen(model)
    quantization.remove()
    shipped = converted(model, tmp_path / "shipped", config)
    seen = {name: value for name, value in seen.items() if "ggmlq" not in name}
    expected = converted(with_weights(model, seen), tmp_path / "seen", "f32")
    assert shipped["blk.1.ffn_down.weight"].shape == (256, 256)
    assert shipped["blk.1.attn_output.weight"].shape == (256, 128)
    for name in (name for name in shipped if name.startswith("blk") and "norm" not in name):
        cut, whole = shipped[name], expected[name]
        cut, whole = (x[x.any(1)][:, x.any(0)] for x in (cut, whole))
        np.testing.assert_array_equal(cut, whole, err_msg=name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant, make_model):
    gradients = []
    for checkpointing in (False, True):
        model = make_model().train()
        prepare(model, pruning_config("topk")).steps = 5
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(tokens(), labels=tokens()).loss.backward()
        gradients.append({name: value.grad for name, value in model.named_parameters()})
    torch.testing.assert_close(*gradients)
    assert all(value.any() for value in gradients[0].values())


def test_the_trainer_resumes_where_it_was(make_model, tmp_path):
    from transformers import Trainer, TrainingArguments

    config = pruning_config("topk")
    static = {"schedule_offset": 1, "range_calibration": "static"}
    config["compression_training"]["activation_quantization"] = section(["mlp"], static, bits=8)
    results = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = make_model()
        quantization = prepare(model, config)
        arguments = TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, gradient_accumulation_steps=2, use_cpu=True,
            per_device_train_batch_size=1, learning_rate=1e-3, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in tokens()[:2]]
        Trainer(model, arguments, train_dataset=data).train(resume)
        assert quantization.steps == 4
        results.append(weights_seen(model) | model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_slips(make_model):
    model = make_model()
    with pytest.raises(ggmlq.GgmlqError, match="matches no module"):
        prepare(
            model, {"compression_training": {"weight_quantization": section(["x9"], target_bits=4)}}
        )
    quantization = prepare(model, pruning_config("l1"))
    with pytest.raises(ggmlq.GgmlqError, match="prepared already"):
        prepare(model, "q4_0")
    with pytest.raises(ggmlq.GgmlqError, match="copy it before"):
        copy.deepcopy(model)
    with pytest.warns(UserWarning, match="not over after 0 steps"):
        quantization.remove()
    assert model.state_dict().keys() == make_model().state_dict().keys()


def test_a_merged_adapters_leftover_config_is_no_obstacle(make_model, tmp_path):
    model = make_model()
    (tmp_path / "start" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    prepare(model, "q4_0")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights_seen(model)[name], model.get_parameter(name))
