"""What a training config adds to the file's types: schedules, masks and quantized inputs."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..parsing.settings import Settings
from ..parsing.text_files import parse_json, read_text
from ..planning import targets
from ..planning.recipes import compression
from ..planning.recipes.compression import PruningKind, WeightGroup, WeightQuantization
from .activations import RANGE, InputGrid, PaddleInputGrid
from .masks import Mask, masks_for
from .modules import Modules, State
from .snip import Snip


class Techniques:
    """A preset or a recipe has none. Nothing touches the model until `state` is attached."""

    def __init__(self, model: nn.Module, target: targets.Target, modules: Modules) -> None:
        self.state = State()
        self.weights: WeightQuantization | None = None
        self.groups: dict[nn.Module, WeightGroup] = {}
        self.inputs: dict[nn.Module, InputGrid] = {}
        self.masks: list[Mask] = []
        self.snip: Snip | None = None
        self.pruned_from = 0  # the step at which all masks are in force
        config = _document(target)
        self.has_schedules = "compression_training" in config.values
        if self.has_schedules:
            self._read_deepspeed(config.section("compression_training"), model, modules)
        elif qat := compression.paddle_qat(config):
            self.inputs = {
                module: PaddleInputGrid(qat.activation_bits)
                for name, module in modules.matrices().items()
                if not any(text in name for text in qat.skipped)
            }
        self.inputs = {
            m: grid for m, grid in self.inputs.items() if not isinstance(m, nn.Embedding)
        }
        for module, grid in self.inputs.items():
            if grid.static:
                device = module.get_parameter("weight").device
                self.state.add(module, RANGE, grid.first_range().to(device))

    def _read_deepspeed(self, config: Settings, model: nn.Module, modules: Modules) -> None:
        if weights := compression.weight_quantization(config):
            self.weights, self.groups = weights, dict(modules.claimed(weights.groups))
        if inputs := compression.activation_quantization(config):
            self.inputs = {
                module: InputGrid(group.bits, inputs.symmetric, inputs.static, inputs.offset)
                for module, group in modules.claimed(inputs.groups)
            }
        for kind in PruningKind:
            pruning = compression.pruning(config, kind)
            if pruning and pruning.snip:
                self.snip = Snip(pruning, pruning.snip, modules, self.state)
                self.masks += self.snip.masks
                self.pruned_from = max(self.pruned_from, pruning.snip.end, 1)
            elif pruning:
                self.masks += masks_for(
                    pruning, modules, self.state, getattr(model, "config", None)
                )
                self.pruned_from = max(self.pruned_from, pruning.offset)


def _document(target: Any) -> Settings:
    if isinstance(target, Mapping):
        return Settings(target, "the training config")
    path = targets.recipe_path(target)
    if path is None or not path.lower().endswith(".json"):
        return Settings({}, "")
    return Settings(parse_json(read_text(path), path, unique_keys=True), path)
