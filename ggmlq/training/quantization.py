"""`prepare`, and the handle that it returns."""

import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..errors import BadTypeError, BadValueError
from ..files.scratch import scratch_folder
from ..inputs import StrPath, read_document
from ..job import Job
from ..kernels.array_checks import Effort
from ..plan.options import Options
from ..plan.recipes import Recipe
from ..plan.rules import plan_as_recipe
from ..quantizing import targets
from ..remarks import collecting
from ..training_configs import TrainingConfig, parse
from .effective_weights import EffectiveWeights, WeightHooks
from .live_source import LiveSource
from .modules import NamedModules
from .shipping import FileQuantizer, plan_for_training, training_pruner
from .techniques import Techniques

_STEPS = "ggmlq_steps"  # a buffer of the model, if its config has schedules
_prepared = weakref.WeakSet[nn.Module]()


def prepare(
    model: nn.Module,
    target: targets.Target,
    *,
    imatrix: StrPath | None = None,
    effort: Effort = "normal",
    feedback: bool = True,
    pure: bool = False,
    allow_estimated_importance: bool = False,
    threads: int | None = None,
) -> "Quantization":
    """Make `model` compute with the weights that `quantize_file` would store for it.

    `target` is a preset, a size, a recipe, or a DeepSpeed or Paddle config. It and the keywords
    are those of `quantize_file`; ship with the same. Gradients pass straight through to the float
    weights. Call this before making the optimizer, and `remove()` before the final save.
    """
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if model in _prepared:
        raise BadValueError("The model is prepared already; call remove() on that result first.")
    keywords = {
        "imatrix": imatrix, "effort": effort, "feedback": feedback, "pure": pure,
        "allow_estimated_importance": allow_estimated_importance, "threads": threads,
    }  # fmt: skip
    return Quantization(model, target, Options.of(keywords))


class Quantization:
    """What `prepare` did to a model.

    recipe  the target with every type fixed. Ship a size with this, since it depends on the weights
    steps   of the optimizer so far, which a config's schedules follow. It counts by itself
    """

    def __init__(self, model: nn.Module, target: targets.Target, options: Options) -> None:
        with ExitStack() as files:
            live = LiveSource(model, files.enter_context(scratch_folder(catch_signals=False)))
            with collecting() as remarks:
                job = files.enter_context(Job(live, options, training_pruner))
                recipe = targets.as_recipe(target, job.model)
                plan = plan_for_training(job, recipe)
            for warning in dict.fromkeys(remarks.warnings + plan.remarks.warnings):
                warnings.warn(warning, stacklevel=3)
            modules = NamedModules(model, recipe.kept_layers, job.model.layer_count)
            self._techniques = Techniques(model, _training_config(target), modules)
            quantizer = early = FileQuantizer(live, job, plan, recipe.prunings)
            if recipe.prune and self._techniques.pruned_from:
                unpruned = plan_for_training(job, replace(recipe, prune=()))
                early = FileQuantizer(live, job, unpruned, ())
            self._weights = EffectiveWeights(model, self._techniques, quantizer, early)
            self._close = weakref.finalize(self, files.pop_all().close)
        self.recipe: Recipe = plan_as_recipe(plan, recipe)
        self._model, self._steps = model, 0
        self._stepped = weakref.WeakSet[torch.optim.Optimizer]()  # in the step counted last
        self._attach(modules)

    @property
    def steps(self) -> int:
        return int(getattr(self._model, _STEPS, self._steps))

    @steps.setter
    def steps(self, steps: int) -> None:
        if type(steps) is not int or steps < 0:
            raise BadValueError(f"steps must be a whole number from 0 up, not {steps!r}.")
        self._steps = steps
        if hasattr(self._model, _STEPS):
            self._model.get_buffer(_STEPS).fill_(steps)

    def remove(self) -> None:
        """Leave an ordinary model with the float weights, in which what was pruned is zero."""
        if not self._close.alive:
            return
        self._steps = steps = self.steps
        self._weight_hooks.remove()
        self._weights.write_masks(steps)
        self._techniques.state.remove()
        for hook in self._hooks:
            hook.remove()
        _prepared.discard(self._model)
        self._close()
        if self._weights.is_unfinished(steps):
            warnings.warn(
                f"The config's schedules are not over after {steps} steps, so training has not "
                "seen the weights that will be shipped.",
                stacklevel=2,
            )

    def __reduce__(self) -> NoReturn:
        raise BadTypeError(
            "A prepared model cannot be copied or pickled: copy it before prepare(), or save its "
            "state_dict()."
        )

    def _attach(self, modules: NamedModules) -> None:
        model, techniques = self._model, self._techniques
        if techniques.has_schedules:
            device = next(model.parameters()).device
            techniques.state.add(model, _STEPS, torch.zeros((), dtype=torch.int64, device=device))
        techniques.state.attach()
        self._weight_hooks = WeightHooks(model, self._weights, lambda: self.steps)
        # The hook is for all optimizers, and must not keep the model alive.
        after_step = weakref.WeakMethod(self._after_step)
        counting = register_optimizer_step_post_hook(
            lambda optimizer, *_: (method := after_step()) and method(optimizer)
        )
        weakref.finalize(self, counting.remove)
        self._hooks = [counting, model.register_forward_pre_hook(self._before_forward)]
        self._hooks += [
            m.register_forward_pre_hook(self._quantize_input) for m in techniques.inputs
        ]
        self._hooks += [layer.register_forward_hook(_skip_layer) for layer in modules.dropped]
        _prepared.add(model)

    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            self._stepped.clear()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count a step. Optimizers that share the model make one together after a forward pass."""
        own = {id(parameter) for parameter in self._model.parameters()}
        if not any(id(each) in own for group in optimizer.param_groups for each in group["params"]):
            return
        self._weight_hooks.withdraw()
        if optimizer in self._stepped or not self._stepped:
            self._stepped.clear()
            self.steps += 1
            if self._techniques.snip:
                self._techniques.snip.after_step(self.steps)
        self._stepped.add(optimizer)

    def _quantize_input(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        quantizer = self._techniques.inputs[module]
        if self.steps < quantizer.offset or not inputs or not inputs[0].numel():
            return inputs
        return (quantizer.quantized(module, inputs[0]), *inputs[1:])


def _training_config(target: targets.Target) -> TrainingConfig | None:
    if isinstance(target, Mapping):
        return parse(target, "the training config")
    path = targets.recipe_path(target)
    return None if path is None else parse(read_document(path), path)


def _skip_layer(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """Pass a layer's input on in place of its output, as a forward hook."""
    return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]
