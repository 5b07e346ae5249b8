"""Steps are counted, and the forward pass sees the present weights, however they were changed."""

import pytest

pytestmark = pytest.mark.peer


@pytest.fixture(autouse=True)
def _imports():
    global torch, prepare
    import torch

    from ggmlq.training import prepare


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))


def inputs():
    return torch.arange(128.0).view(2, 64).sin()


def assert_sees_present_weights(model):
    twin = network()
    twin.load_state_dict(model.state_dict())
    prepare(twin, "q4_0")
    assert torch.equal(model[2](inputs()), twin[2](inputs()))
    assert torch.equal(model(inputs()), twin(inputs()))


@pytest.mark.parametrize("layers", [[2], [0, 2], [2, 0]])
@pytest.mark.parametrize("fused", [False, True])
def test_optimizers_of_some_layers_make_one_step_together(layers, fused):
    model, other = network(), network()
    quantization = prepare(model, "q4_0")
    owners = [other, *(model[layer] for layer in layers)]
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2, fused=fused) for each in owners]
    for _ in range(3):
        model.zero_grad()
        model(inputs()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    optimizers[0].step()
    assert quantization.steps == 3
    assert_sees_present_weights(model)


def test_optimizers_that_take_turns_each_count():
    model = network()
    quantization = prepare(model, "q4_0")
    for optimizer in [torch.optim.SGD(model[n].parameters(), 0.1) for n in (0, 2)] * 2:
        model(inputs()).sum().backward()
        optimizer.step()
    assert quantization.steps == 4


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data.copy_(weight.data.flip(0)),
        lambda weight: weight.data.copy_(weight.data.flip(1)),
        lambda weight: setattr(weight, "data", 2 * weight.data),
        lambda weight: weight.data.mul_(2**8),  # adds a multiple of 2**32 to each sum of bits
    ],
)
def test_weights_that_change_through_data(change, frozen):
    model = network().requires_grad_(not frozen)
    prepare(model, "q4_0")
    model(inputs())
    change(model[2].weight)
    assert_sees_present_weights(model)
