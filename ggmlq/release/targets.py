"""The targets of a release, checked and sized from the headers alone."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from ..errors import BadValueError, GgmlqError, option, quoted
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, listed
from ..plan.options import Options
from ..plan.plan import Inputs, Plan
from ..plan.planner import inputs_for, make_plan
from ..plan.presets import parse_size
from ..plan.recipes import Recipe
from ..plan.size_fit import SizeFit
from ..plan.weighting import Weighting
from ..qtype import QType
from ..quantizing import targets
from ..remarks import collecting, note
from ..runtimes.architectures import architecture_of
from ..runtimes.runtime import runtime_of
from .identity import as_file_name

# Each from the largest down.
_PRESETS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M")
_CALIBRATED_PRESETS = ("IQ3_XS", "IQ2_M")
_FOR_ODD_ROWS = ("Q8_0", "6.5bpw", "5.5bpw", "5bpw", "4.5bpw")
_FOR_OTHER_LOADERS = ("Q8_0", "Q5_0", "Q4_0")
_FOR_ADAPTERS = ("F16",)
_SHARE_THAT_DEFEATS = 1 / 3  # of the weights, in rows that K-quants do not fit
_LEAST_STEP = 0.15  # between two rungs, in bits for each weight of a matrix


@dataclass(frozen=True)
class Rung:
    label: str  # the preset; or the size or the recipe's name, which a file's tag then follows
    is_preset: bool
    recipe: Recipe
    nbytes: int  # about

    @property
    def recipe_text(self) -> str:
        """Equal for two spellings of one size."""
        base = targets.target_text(self.recipe.base)
        return repr(replace(self.recipe, base=_size_label(base) if parse_size(base) else base))


@dataclass(frozen=True)
class Sketcher:
    inputs: Inputs  # without edits
    options: Options
    will_calibrate: bool
    left_out: list[str] = field(default_factory=list)  # of the ladder's targets

    @property
    def _has_imatrix(self) -> bool:
        return self.will_calibrate or self.inputs.importances.imatrix is not None

    def chosen(self, given: Sequence[targets.Target]) -> list[Rung]:
        rungs: dict[str, Rung] = {}
        for target in given:
            rung = self._rung(target)
            twin = rungs.setdefault(rung.label.lower(), rung)
            if twin.recipe_text != rung.recipe_text and not (twin.is_preset and rung.is_preset):
                raise BadValueError(f"Two targets would both be called {quoted(rung.label)}.")
        return sorted(rungs.values(), key=lambda rung: -rung.nbytes)

    def ladder(self, is_adapter: bool) -> list[Rung]:
        """Those rungs that the model can reach, and that differ in size."""
        first, *others = _FOR_ADAPTERS if is_adapter else self._usual_targets()
        rungs, weights = [self._rung(first)], sum(t.size for t in _matrices(self.inputs.source))
        for target in others:
            try:
                rung = self._rung(target)
            except GgmlqError as error:
                self._leave_out(target, str(error))
                continue
            if 8 * (rungs[-1].nbytes - rung.nbytes) > _LEAST_STEP * weights:
                rungs.append(rung)
            else:
                self._leave_out(target, f"It would be hardly smaller than {rungs[-1].label}.")
        return rungs

    def _leave_out(self, target: str, reason: str) -> None:
        self.left_out.append(target)
        note(f"{target} was left out. {reason}")

    def _usual_targets(self) -> tuple[str, ...]:
        model = self.inputs.source
        if model.container is Container.LEGACY or not architecture_of(model).for_llama_cpp:
            return _FOR_OTHER_LOADERS
        if _odd_share(model) > _SHARE_THAT_DEFEATS:
            note(
                "This model's rows do not fit the K-quants, so presets such as Q4_K_M would all "
                "come out much alike. The smaller files are made to sizes instead."
            )
            return _FOR_ODD_ROWS
        if self._has_imatrix:
            return _PRESETS + _CALIBRATED_PRESETS
        for target in _CALIBRATED_PRESETS:
            self._leave_out(target, "It needs a calibration.")
        return _PRESETS

    def _rung(self, target: targets.Target) -> Rung:
        source = self.inputs.source
        with collecting():  # the real plan makes the same remarks
            recipe = targets.as_recipe(target, source)
            base, nbytes = self._sketch(recipe)
        text, path = targets.target_text(target), targets.recipe_path(target)
        if path is not None:
            text = os.path.splitext(os.path.basename(path))[0]
        elif parse_size(text):
            text = _size_label(text)
        elif text != "recipe":
            return Rung(base, True, recipe, nbytes)
        return Rung(as_file_name(text) or "recipe", False, recipe, nbytes)

    def _sketch(self, recipe: Recipe) -> tuple[str, int]:
        """The preset's name, and the file's size. Importance that is yet to come is assumed."""
        options = replace(
            self.options, allow_estimated_importance=self.will_calibrate, dry_run=True
        )
        spec = inputs_for(self.inputs.spec.source, self.inputs.source, recipe, options)
        model = self.inputs.source
        for edit in spec.edits:
            model = edit.apply(model)
        inputs = self.inputs._replace(spec=spec, model=model)
        size = parse_size(targets.target_text(recipe.base))
        if size is None or model.container is Container.LEGACY:
            plan = make_plan(inputs, "sketch", recipe, options)
            self._check_importance(plan, Weighting(inputs, options, runtime_of(model).types))
            return plan.base, plan.layouts[0].size

        plan = make_plan(inputs, "sketch", replace(recipe, base="F16"), options)
        if recipe.rules:  # only the real plan knows which tensors they leave to the size
            return plan.base, size.budget(model.size)
        header = plan.layouts[0].size - sum(decision.nbytes for decision in plan.decisions)
        fit = SizeFit(
            size,
            model,
            [decision for decision in plan.decisions if decision.selected],
            Weighting(inputs, options, runtime_of(model).types),
            lambda: header + sum(decision.nbytes for decision in plan.decisions),
        )
        return plan.base, fit.check_from_headers()

    def _check_importance(self, plan: Plan, weighting: Weighting) -> None:
        converted = (decision for decision in plan.decisions if decision.converts)
        lacking = [
            d.tensor for d in converted if weighting.is_lacking(d.tensor, d.qtype, plan.base)
        ]
        if lacking:
            raise BadValueError(
                f"{plan.base} would be very poor without a calibration, and there is none for "
                f"{listed(lacking, 2)}. Leave that target out, or pass an {option('imatrix')} that "
                "covers them."
            )


def _matrices(model: LazyModel) -> list[LazyTensor]:
    return [tensor for tensor in model.tensors if not tensor.tags.kept]


def _odd_share(model: LazyModel) -> float:
    matrices = _matrices(model)
    odd = sum(tensor.size for tensor in matrices if tensor.columns % QType.Q4_K.block_size)
    return odd / max(sum(tensor.size for tensor in matrices), 1)


def _size_label(text: str) -> str:
    """One spelling for each: 4.5bpw, 3.8GB, 3.5GiB."""
    number, unit = re.split(r" *(?=[a-z])", text.lower(), maxsplit=1)
    if unit != "bpw":
        unit = unit.upper().removesuffix("B").replace("I", "i") + "B"
    return f"{Decimal(number).normalize():f}{unit}"
