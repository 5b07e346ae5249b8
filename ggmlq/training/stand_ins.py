"""The value of each weight in the forward pass: masked, then quantized as the schedule says."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..arrays import fake_quantize_array
from ..errors import BadValueError, quoted
from ..kernels.uniform import MOST_BITS, Grid, Uniform
from ..training_configs.compression import WeightQuantization
from .masks import Mask, Use
from .modules import Place, fingerprint, output_axis, straight_through
from .shipping import Key, Shipment
from .techniques import Stage, Techniques, stage_at


class StandIns:
    """Values are kept until a weight or the step changes."""

    def __init__(
        self, places: Sequence[Place], techniques: Techniques, shipment: Shipment, early: Shipment
    ) -> None:
        """`early` serves until all masks are in force."""
        self._techniques, self._shipment, self._early = techniques, shipment, early
        self._places = {place.name: place for place in places}
        firsts: dict[int, str] = {}
        self._first = {p.name: firsts.setdefault(id(p.parameter), p.name) for p in places}
        self._masks: dict[str, list[tuple[Mask, Use]]] = {name: [] for name in firsts.values()}
        for mask in techniques.masks:
            for use in mask.uses:
                parameter = use.module.get_parameter(use.attribute)
                self._masks[firsts[id(parameter)]].append((mask, use))
        self._groups = {
            firsts[id(module.weight)]: (module, group)
            for module, group in techniques.groups.items()
        }
        shipped = shipment.keys
        self._keys = {place.name: self._key_of(place, shipped) for place in places}
        self.places = [p for p in places if self._keys[p.name] or self._masks[self._first[p.name]]]
        self._stamps: dict[str, object] = {}
        self._changed = {shipment: set[str](), early: set[str]()}  # since each last encoded
        self._steps: int | None = None
        self._values: dict[Key, Tensor] = {}
        for name, (_, group) in self._groups.items():
            if group.start_bits > group.target_bits and (name, False) in shipped:
                self._check_scales(name)

    def tensors(self, places: Sequence[Place], steps: int) -> list[Tensor]:
        # Checkpointing runs each layer again, so a part of the model checks only its own weights.
        is_part = len(places) < len(self.places) and steps == self._steps
        own = (self._first[place.name] for place in places)
        if not (is_part and all(self._stamp(n, steps) == self._stamps[n] for n in own)):
            self._refresh(steps)
        stand_ins = []
        for place in places:
            masked, key = self.masked(self._first[place.name], steps), self._keys[place.name]
            value = self._values.get(key) if key else None
            stand_ins.append(masked if value is None else straight_through(masked, value))
        return stand_ins

    def masked(self, name: str, steps: int) -> Tensor:
        weight: Tensor = self._places[name].parameter
        for mask, use in self._masks[name]:
            if steps >= mask.offset:
                weight = weight * mask.factor(use, weight)
        return weight

    def write_masks(self, steps: int) -> None:
        with torch.no_grad():
            for name in (name for name, masks in self._masks.items() if masks):
                self._places[name].parameter.copy_(self.masked(name, steps))

    def unfinished(self, steps: int) -> bool:
        """Whether training has yet to see the weights that would be shipped."""
        stages = (self._stage(name, steps) for name in self._groups)
        on_the_way = any(stage is None or stage.bits or stage.float_share for stage in stages)
        return on_the_way or steps < self._techniques.pruned_from

    def _key_of(self, place: Place, shipped: set[Key]) -> Key | None:
        """Where the file has a tied matrix twice, the embedding and the output each get theirs."""
        is_output, name = not isinstance(place.module, nn.Embedding), self._first[place.name]
        keys = [(name, True), (name, False)] if is_output else [(name, False)]
        return next((key for key in keys if key in shipped), None)

    def _stamp(self, name: str, steps: int) -> object:
        masks = [(steps >= mask.offset, fingerprint(mask.stored)) for mask, _ in self._masks[name]]
        return fingerprint(self._places[name].parameter), masks

    def _refresh(self, steps: int) -> None:
        stamps = {name: self._stamp(name, steps) for name in self._masks}
        changed = {name for name, stamp in stamps.items() if self._stamps.get(name) != stamp}
        if not changed and steps == self._steps:
            return
        for names in self._changed.values():
            names |= changed
        # Tensors made under inference_mode could not serve a later backward pass.
        with torch.inference_mode(False), torch.no_grad():
            masked = {name: self.masked(name, steps).detach() for name in self._masks}
            self._values = self._quantized(masked, steps)
        self._stamps, self._steps = stamps, steps

    def _quantized(self, masked: dict[str, Tensor], steps: int) -> dict[Key, Tensor]:
        stages = {key: self._stage(key[0], steps) for key in self._keys.values() if key}
        shipped: dict[Key, Tensor] = {}
        if any(stage and not stage.bits for stage in stages.values()):
            weights = {name: masked[first] for name, first in self._first.items()}
            shipment = self._shipment if steps >= self._techniques.pruned_from else self._early
            shipped = shipment.decoded(weights, self._changed.get(shipment, ()))
            self._changed[shipment] = set()
        values = {}
        for key, stage in stages.items():
            weight = masked[key[0]]
            if stage is None:
                continue
            value = (
                self._on_the_way(key[0], weight, stage.bits, steps)
                if stage.bits
                else shipped.get(key, weight)
            )
            share = stage.float_share
            values[key] = share * weight + (1 - share) * value if share else value
        return values

    def _stage(self, name: str, steps: int) -> Stage | None:
        """No bits stand for the file's own type."""
        settings = self._techniques.weights
        if settings is None or name not in self._groups:
            return Stage(0, 0)
        group = self._groups[name][1]
        stage = stage_at(steps, settings, group)
        return stage._replace(bits=0) if stage and stage.bits == group.target_bits else stage

    def _on_the_way(self, name: str, weight: Tensor, bits: int, steps: int) -> Tensor:
        """DeepSpeed's own grid, since no file has these bits."""
        assert self._techniques.weights is not None
        if bits > MOST_BITS:
            return weight
        axis, seed = output_axis(self._groups[name][0]), steps << 32 | zlib.crc32(name.encode())
        scheme = _grid(self._techniques.weights, bits)
        moved: Tensor = fake_quantize_array(weight.movedim(axis, 0).cpu(), scheme, seed=seed)
        moved = moved.movedim(0, axis).to(weight.device)
        return moved * (weight != 0) if self._masks[name] else moved

    def _check_scales(self, name: str) -> None:
        settings, size = self._techniques.weights, self._places[name].parameter.numel()
        if settings and not settings.in_forward and size % settings.scales:
            raise BadValueError(
                f"quantize_groups is {settings.scales}, which does not divide the {size} weights "
                f"of {quoted(name)}."
            )


def _grid(settings: WeightQuantization, bits: int) -> Uniform:
    if bits <= 2:
        return Uniform(bits, grid="ternary" if bits == 2 else "full", groups=settings.scales)
    grid: Grid = "full" if settings.symmetric else "asymmetric"
    if settings.stochastic:
        return Uniform(bits, grid=grid, groups=settings.scales, rounding="stochastic")
    return Uniform(bits, grid=grid, groups=settings.scales)
