"""What training leaves in a checkpoint: wrappers' names, and adapters that were never merged."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..errors import BadValueError, GgmlqError, option, printable, quoted
from ..model.tensor import LazyTensor
from ..remarks import collecting, note

Result = TypeVar("Result")

# Of DistributedDataParallel and DeepSpeed, Lightning, and PEFT.
_OUTER_WRAPPERS = ("module.", "_forward_module.", "base_model.model.")
# Of torch.compile, FSDP and activation checkpointing, which may also wrap single layers.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_MOST_PREFIXES = 4
LORA_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(?:[ABab]|up|down)(?:\..+)?", re.S)


def renamed(tensors: Sequence[LazyTensor], names: Iterable[str]) -> list[LazyTensor]:
    pairs = zip(tensors, names, strict=True)
    return [t if t.name == n else replace(t, name=n, checkpoint_names=(n,)) for t, n in pairs]


def without_wrappers(tensors: list[LazyTensor]) -> list[LazyTensor]:
    """Take out of the names what training frameworks put there, unless two would clash."""
    names = [_INNER_WRAPPERS.sub("", tensor.name) for tensor in tensors]
    for _ in range(_MOST_PREFIXES):
        for prefix in _OUTER_WRAPPERS:
            if all(name.startswith(prefix) for name in names):
                names = [name.removeprefix(prefix) for name in names]
    return renamed(tensors, names) if len(set(names)) == len(names) else tensors


def without_value_head(tensors: list[LazyTensor]) -> list[LazyTensor]:
    """Drop the value head that TRL saves beside a model that it trains by reinforcement."""
    kept = [tensor for tensor in tensors if not tensor.name.startswith("v_head.summary.")]
    if len(kept) < len(tensors):
        note("The value head, v_head, served only in training and is left out.")
    return kept


def without_averages(tensors: list[LazyTensor]) -> list[LazyTensor]:
    """Drop the moving averages that Stable Diffusion's training keeps, which no loader reads."""
    kept = [tensor for tensor in tensors if not tensor.name.startswith("model_ema.")]
    if 0 < len(kept) < len(tensors):
        note("The copies under model_ema served only in training and are left out.")
    return kept or tensors


def _attempt(place: Callable[[list[LazyTensor]], Result], tensors: list[LazyTensor]) -> Result:
    """Call `place`, and keep its warnings and notices only if it succeeds."""
    with collecting() as remarks:
        result = place(tensors)
    remarks.pass_on()
    return result


def under_any_prefix(
    place: Callable[[list[LazyTensor]], Result], tensors: list[LazyTensor]
) -> Result:
    """Call `place`, and if that fails, again without each prefix that all the names share.

    A script's own module may hold the model under any name.
    """
    try:
        return _attempt(place, tensors)
    except GgmlqError:
        prefix = ""
        for _ in range(_MOST_PREFIXES):
            parts = [tensor.name.partition(".") for tensor in tensors]
            if len({first for first, _, _ in parts}) != 1:
                break
            prefix += parts[0][0] + "."
            tensors = renamed(tensors, (rest for _, _, rest in parts))
            try:
                result = _attempt(place, tensors)
            except GgmlqError:
                continue
            note(f"The prefix {quoted(prefix)} of the tensors' names is ignored.")
            return result
        raise


def unmerged_lora(path: str, tensors: Sequence[LazyTensor]) -> GgmlqError | None:
    """Return the refusal for a model in which a weight has LoRA factors beside it."""
    names = {tensor.name for tensor in tensors}
    for tensor in tensors:
        factor = LORA_FACTOR.fullmatch(tensor.name)
        if factor and names & {f"{factor[1]}.weight", f"{factor[1]}.base_layer.weight"}:
            return BadValueError(
                f"{printable(path)} holds LoRA factors, such as {quoted(tensor.name)}, that must "
                "be merged first: use PEFT's merge_and_unload, or save the adapter alone and give "
                f"it to the base model as {option('lora')}."
            )
    return None
