"""Matching an imatrix that was measured under other names, such as a checkpoint's, to a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..files.imatrix import Imatrix
from ..kernels.array_checks import Floats
from ..model import views
from ..model.tensor import LazyTensor, position_of
from ..runtimes.joined import with_same_input

# When transformers loads a multimodal checkpoint, it adds these parts to names, or reorders them.
_WRAPPERS = ("model", "language_model")


def under_models_names(imatrix: Imatrix, tensors: Sequence[LazyTensor]) -> Imatrix:
    """Return the imatrix with its entries renamed, if that makes it cover more of the tensors."""
    imatrix = _in_either_form(imatrix, tensors)
    matches = _matches(imatrix.entries, tensors)
    if len(matches) <= sum(tensor.name in imatrix.entries for tensor in tensors):
        return imatrix
    # The other entries move to the model's stacks too, so that one of another depth shows.
    stacks = {position_of(name).stack: tensor.tags.stack for tensor, name in matches.items()}
    entries, correlations = {}, dict(imatrix.correlations)
    for name in sorted(imatrix.entries.keys() - matches.values()):
        stack, layer, part = position_of(name)[:3]
        moved = f"{stacks[stack]}.{layer}.{part}" if stack and stacks.get(stack) else name
        entries[moved] = imatrix.entries[name]
    for tensor, name in matches.items():
        load, factor = imatrix.entries[name], imatrix.correlations.get(name)
        order = list(tensor.checkpoint_columns or ())
        if order and load().size == len(order):  # an entry of another size is refused later
            load, factor = partial(_in_order, load, order), factor and _with_rows(factor, order)
        entries[tensor.name] = load
        if factor is not None:
            correlations[tensor.name] = factor
    return replace(imatrix, entries=entries, correlations=correlations)


def _in_either_form(imatrix: Imatrix, tensors: Sequence[LazyTensor]) -> Imatrix:
    """Let a joined matrix's entry serve its parts, and a part's entry the joined matrix."""
    twins = {
        tensor.name: twin
        for tensor in tensors
        for twin in with_same_input(tensor.name)
        if twin in imatrix.entries and tensor.name not in imatrix.entries
    }
    if not twins:
        return imatrix
    entries = {**imatrix.entries, **{name: imatrix.entries[twin] for name, twin in twins.items()}}
    known = imatrix.correlations
    shared = {name: known[twin] for name, twin in twins.items() if twin in known}
    return replace(imatrix, entries=entries, correlations={**known, **shared})


def _matches(entries: Collection[str], tensors: Sequence[LazyTensor]) -> dict[LazyTensor, str]:
    """Return each plain matrix's entry. Joined matrices share an input, so any one's serves."""
    uses = Counter(tensor.name for tensor in tensors)  # names repeat in a Bark bundle
    stored = {
        tensor: tensor.checkpoint_names or (tensor.name,)
        for tensor in tensors
        if len(tensor.shape) == 2 and uses[tensor.name] == 1
    }
    pairs = _paired({name for names in stored.values() for name in names}, set(entries))
    return {tensor: pairs[n] for tensor, names in stored.items() for n in names if n in pairs}


def _paired(stored: set[str], entries: set[str]) -> dict[str, str]:
    """Pair equal names, and then those that differ only in wrappers, such as `model.`."""
    equal = stored & entries
    stored, entries = stored - equal, entries - equal
    pairs = {(name, end) for name in stored for end in _endings(name) if end in entries}
    pairs |= {(end, name) for name in entries for end in _endings(name) if end in stored}
    alike = defaultdict[tuple[str, ...], list[str]](list)
    for name in entries:
        alike[_unwrapped(name)].append(name)
    pairs |= {(name, entry) for name in stored for entry in alike[_unwrapped(name)]}
    uses = Counter(name for pair in pairs for name in pair)
    certain = {ours: theirs for ours, theirs in pairs if uses[ours] == uses[theirs] == 1}
    return certain | {name: name for name in equal}


def _unwrapped(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


def _endings(name: str) -> Iterator[str]:
    while name := name.partition(".")[2]:
        yield name


def _in_order(load: Callable[[], Floats], order: list[int]) -> Floats:
    return load()[order]


def _with_rows(factor: LazyTensor, order: list[int]) -> LazyTensor:
    return views.constant(factor.name, views.float_rows(factor)[order])
