"""What the families with recurrent layers share: convolutions, decays, and Mamba 2's mixer."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ...kernels.array_checks import Bytes
from ...kernels.pieces import Piece
from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...remarks import note
from ...settings import Settings
from ..family import Step, Table
from .layer_kinds import layer_count
from .rope import exp, log
from .tables import module

# A function of the config and a layer's number, as a rule's `in_layers` is.
LayerTest = Callable[[Settings, int], bool]

KEY_HEADS = "attention.head_count_kv"
# transformers 5 writes infinity as an object, because JSON has no such number.
_INFINITE = (math.inf, {"__float__": "Infinity"})


def _each(function: Callable[[float], float], tensor: LazyTensor, config: Settings) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        values = [function(value) for value in tensor.read_floats(piece).tolist()]
        with np.errstate(over="ignore"):
            return np.array(values, np.float32).view(np.uint8)

    return replace(tensor, qtype=QType.F32, read=read)


def _without_middle_axis(tensor: LazyTensor, config: Settings) -> LazyTensor:
    shape = tensor.shape
    return replace(tensor, shape=shape[::2]) if len(shape) == 3 and shape[1] == 1 else tensor


# Checkpoints store the logarithm of the rate at which a state decays, and llama.cpp its negative.
DECAY = Step(partial(_each, lambda x: -exp(x)), partial(_each, lambda x: log(-x)))
# A convolution of each channel by itself has an axis of length 1, which llama.cpp leaves out.
KERNEL = Step(_without_middle_axis, lambda t, _: replace(t, shape=(t.shape[0], 1, t.columns)))


def _in_rows(count: str) -> Step:
    """Returns a step that cuts a vector into this many rows."""

    def cut(tensor: LazyTensor, config: Settings) -> LazyTensor:
        rows = config.count(count)
        fits = len(tensor.shape) == 1 and tensor.size % rows == 0
        return replace(tensor, shape=(rows, tensor.size // rows)) if fits else tensor

    return Step(cut, lambda tensor, _: replace(tensor, shape=(tensor.size,)))


def where(test: LayerTest, rules: Iterable[Table]) -> list[Table]:
    """Returns the rules for only those layers that pass the test."""
    return [rule | {"in_layers": test} for rule in rules]


def size_by_layer(config: Settings, size: str, test: LayerTest) -> Value:
    """Returns the size for each layer that passes the test. llama.cpp knows the others by a 0."""
    layers = range(layer_count(config))
    return Value.array(Kind.I32, [config.count(size) if test(config, n) else 0 for n in layers])


def without_prediction_head(stored: list[LazyTensor]) -> list[LazyTensor]:
    """Drops the multi-token prediction head, for architectures that had none in llama.cpp."""
    kept = [tensor for tensor in stored if not tensor.name.startswith(("mtp.", "model.mtp."))]
    if len(kept) < len(stored):
        note(
            "The head for multi-token prediction is left out, since older builds of llama.cpp "
            "load no file that has it. The model's results do not depend on it."
        )
    return kept


def mamba2_table(
    block: str, *, inner: str, heads: str, groups: str, state: str, kernel: str
) -> tuple[list[Table], Table]:
    """Returns the rules and the metadata of a Mamba 2 mixer, whose sizes these formulas give."""
    channels = f"{inner} + 2 * {groups} * {state}"
    of_heads = {"shape": [heads, 1], "float32": True}
    rules = [
        module(f"{block}.in_proj", "blk.{n}.ssm_in", f"{inner} + {channels} + {heads}",
               "hidden_size"),
        module(f"{block}.conv1d", "blk.{n}.ssm_conv1d", channels, kernel, steps=[KERNEL],
               float32=True),
        {"from": f"{block}.conv1d.bias", "to": "blk.{n}.ssm_conv1d.bias", "shape": [channels]},
        {"from": f"{block}.dt_bias", "to": "blk.{n}.ssm_dt.bias", "shape": [heads]},
        {"from": f"{block}.A_log", "to": "blk.{n}.ssm_a", "steps": [DECAY, _in_rows(heads)],
         **of_heads},
        {"from": f"{block}.D", "to": "blk.{n}.ssm_d", "steps": [_in_rows(heads)], **of_heads},
        module(f"{block}.norm", "blk.{n}.ssm_norm", groups, f"{inner} / {groups}",
               steps=[_in_rows(groups)], float32=True),
        module(f"{block}.out_proj", "blk.{n}.ssm_out", "hidden_size", inner),
    ]  # fmt: skip
    metadata = {
        "ssm.conv_kernel": kernel,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.inner_size": inner,
        "ssm.time_step_rank": heads,
    }
    return rules, metadata


def check_mamba2(config: Settings, *, inner: str, heads: str, groups: str, kernel: str) -> None:
    """Refuses the sizes on which llama.cpp aborts, and a limit on time steps, which it lacks."""
    config.count(f"{inner} / {heads}")
    config.count(f"{heads} / {groups}")
    config.count(kernel, least=2)
    if config.get("time_step_limit") not in (None, *([0, most] for most in _INFINITE)):
        raise config.wrong("time_step_limit", "from 0 to infinity for llama.cpp")
