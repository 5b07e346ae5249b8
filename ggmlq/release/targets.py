"""The targets of a release, named, checked and sized from the headers alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from ..errors import BadValueError, GgmlqError, option, quoted
from ..job import Job
from ..model.tensor import LazyTensor
from ..plan.exact import exact_type, keeps_codes
from ..plan.presets import parse_size
from ..plan.recipes import Recipe
from ..qtype import QType
from ..quantizing.targets import Target, as_recipe, file_label, target_text
from ..remarks import note
from ..runtimes.layers import layers_to_keep
from ..runtimes.runtime import runtime_of
from .identity import as_file_name

# Each ladder goes from the largest down.
_PRESETS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M")
_CALIBRATED_PRESETS = ("IQ3_XS", "IQ2_M")
_FOR_ODD_ROWS = ("Q8_0", "6.5bpw", "5.5bpw", "5bpw", "4.5bpw")
_FOR_OTHER_LOADERS = ("Q8_0", "Q5_0", "Q4_0")
_FOR_ADAPTERS = ("F16",)
_MOST_ODD_SHARE = 1 / 3  # of the weights, in rows that K-quants do not fit
_LEAST_STEP = 0.15  # between two of a ladder's targets, in bits for each weight of a matrix


@dataclass(frozen=True)
class ReleaseTarget:
    label: str  # the preset; or the size or the recipe's name, which a file's tag then follows
    is_preset: bool
    recipe: Recipe
    nbytes: int  # for a size, this is an upper bound
    keeps_codes: bool  # of a packed source

    @property
    def key(self) -> str:
        """Return the key of its file in the record."""
        return f"file {self.label.lower()}"

    @property
    def definition(self) -> str:
        """Return a text that is equal for two spellings of one target."""
        if self.is_preset:
            return self.label
        base = target_text(self.recipe.base)
        return repr(replace(self.recipe, base=_size_label(base) if parse_size(base) else base))


def given_targets(job: Job, given: Sequence[Target], **changes: Any) -> list[ReleaseTarget]:
    """Return each target once, from the largest down. The `changes` are as for `Job.draft`."""
    targets: dict[str, ReleaseTarget] = {}
    for target in (_drafted(job, one, changes) for one in given):
        if targets.setdefault(target.key, target).definition != target.definition:
            raise BadValueError(f"Two targets would both be called {quoted(target.label)}.")
    return sorted(targets.values(), key=lambda target: -target.nbytes)


def default_ladder(
    job: Job, *, is_adapter: bool, is_calibrated: bool, **changes: Any
) -> tuple[list[ReleaseTarget], dict[str, str]]:
    """Return the usual targets that suit the model, and the reason for each that is left out."""
    layers = layers_to_keep(job.model, None, job.options.prune_layers)
    model = layers.apply(job.model) if layers else job.model
    matrices = [tensor for tensor in model.tensors if not tensor.tags.kept]
    least_step = _LEAST_STEP * sum(tensor.size for tensor in matrices) / 8

    exact = exact_type(job.model, runtime_of(job.model))
    if exact and not job.options.allow_requantize:
        note(f"Smaller files would be rounded twice, and need {option('allow_requantize', True)}.")
        return [_drafted(job, exact.name, changes)], {}
    first, *others = _FOR_ADAPTERS if is_adapter else _usual_targets(job, matrices)
    if exact:
        first, others = exact.name, [name for name in (first, *others) if name != exact.name]
    targets, left_out = [_drafted(job, first, changes)], {}
    for name in others:
        if name in _CALIBRATED_PRESETS and not is_calibrated:
            left_out[name] = "It needs a calibration."
            continue
        try:
            target = _drafted(job, name, changes)
        except GgmlqError as error:
            left_out[name] = str(error)
            continue
        if targets[-1].nbytes - target.nbytes > least_step:
            targets.append(target)
        elif exact and target.nbytes >= targets[0].nbytes:
            continue  # a larger file than the exact one could only be worse
        else:
            left_out[name] = f"It would be hardly smaller than {targets[-1].label}."
    return targets, left_out


def _usual_targets(job: Job, matrices: Sequence[LazyTensor]) -> tuple[str, ...]:
    if not runtime_of(job.model).uses_mixtures:
        return _FOR_OTHER_LOADERS
    odd = sum(tensor.size for tensor in matrices if tensor.columns % QType.Q4_K.block_size)
    if odd <= _MOST_ODD_SHARE * sum(tensor.size for tensor in matrices):
        return _PRESETS + _CALIBRATED_PRESETS
    note(
        "This model's rows do not fit the K-quants, so presets such as Q4_K_M would all "
        "come out much alike. The smaller files are made to sizes instead."
    )
    return _FOR_ODD_ROWS


def _drafted(job: Job, target: Target, changes: dict[str, Any]) -> ReleaseTarget:
    recipe, label = as_recipe(target, job.model), target_text(target)
    draft = job.draft(recipe, **changes)
    is_exact = keeps_codes(job.model, recipe, runtime_of(job.model))
    if (name := file_label(target)) is not None:
        label = name
    elif parse_size(label):
        label = _size_label(label)
    elif label != "recipe":
        return ReleaseTarget(draft.target, True, recipe, draft.nbytes, is_exact)
    return ReleaseTarget(as_file_name(label) or "recipe", False, recipe, draft.nbytes, is_exact)


def _size_label(text: str) -> str:
    """Return a size in its one spelling: 4.5bpw, 3.8GB, 3.5GiB."""
    number, unit = re.split(r" *(?=[a-z])", text.lower(), maxsplit=1)
    if unit != "bpw":
        unit = unit.upper().removesuffix("B").replace("I", "i") + "B"
    return f"{Decimal(number).normalize():f}{unit}"
