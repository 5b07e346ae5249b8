"""What training leaves in a checkpoint: wrappers' names, and adapters that were never merged."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..containers.folder import Folder
from ..errors import GgmlqError, option, printable, quoted
from ..model.tensor import LazyTensor
from ..remarks import collecting, current_remarks, note, warn

Result = TypeVar("Result")

# Of DistributedDataParallel and DeepSpeed, Lightning, and PEFT.
_OUTER_WRAPPERS = ("module.", "_forward_module.", "base_model.model.")
# Of torch.compile, FSDP and activation checkpointing, which may also wrap single layers.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_MOST_PREFIXES = 4
_ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}
_LORA_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(?:[ABab]|up|down)(?:\..+)?", re.S)


def renamed(tensors: Sequence[LazyTensor], names: Iterable[str]) -> list[LazyTensor]:
    pairs = zip(tensors, names, strict=True)
    return [t if t.name == n else replace(t, name=n, checkpoint_names=(n,)) for t, n in pairs]


def without_wrappers(tensors: list[LazyTensor]) -> list[LazyTensor]:
    names = [_INNER_WRAPPERS.sub("", tensor.name) for tensor in tensors]
    for _ in range(_MOST_PREFIXES):
        for prefix in _OUTER_WRAPPERS:
            if all(name.startswith(prefix) for name in names):
                names = [name.removeprefix(prefix) for name in names]
    return renamed(tensors, names) if len(set(names)) == len(names) else tensors


def without_value_head(tensors: list[LazyTensor]) -> list[LazyTensor]:
    """TRL saves one beside the model that it trains by reinforcement."""
    kept = [tensor for tensor in tensors if not tensor.name.startswith("v_head.summary.")]
    if len(kept) < len(tensors):
        note("The value head, v_head, served only in training and is left out.")
    return kept


def _attempt(place: Callable[[list[LazyTensor]], Result], tensors: list[LazyTensor]) -> Result:
    """What a failed attempt remarked on is forgotten."""
    with collecting() as remarks:
        result = place(tensors)
    current = current_remarks()
    current.warnings += remarks.warnings
    current.notices += remarks.notices
    current.objections += remarks.objections
    return result


def under_any_prefix(
    place: Callable[[list[LazyTensor]], Result], tensors: list[LazyTensor]
) -> Result:
    """A script's own module may hold the model under any name, so try without what all share."""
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


def unmerged_lora(tensors: Sequence[LazyTensor]) -> str | None:
    """What to say, if a weight has LoRA factors beside it."""
    names = {tensor.name for tensor in tensors}
    for tensor in tensors:
        factor = _LORA_FACTOR.fullmatch(tensor.name)
        if factor and names & {f"{factor[1]}.weight", f"{factor[1]}.base_layer.weight"}:
            return (
                f"The weights hold LoRA factors, such as {quoted(tensor.name)}, that must be "
                "merged first: use PEFT's merge_and_unload, or save the adapter alone and give it "
                f"to the base model as {option('lora')}."
            )
    return None


def warn_of_adapter_beside(folder: Folder, merged: Sequence[str]) -> None:
    """`merged` has the paths of the adapters that were asked for."""
    if _ADAPTER_FILES.isdisjoint(folder.names()):
        return
    given = [os.path.dirname(path) if os.path.isfile(path) else path for path in merged]
    if os.path.realpath(folder.path) not in map(os.path.realpath, given):
        where = printable(folder.path or os.curdir)
        warn(
            f"{where} also holds an adapter, which was left out. Unless the weights have it "
            f"already, merge it with {option('lora', where)}."
        )
