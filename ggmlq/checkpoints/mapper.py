"""Running a mapping: which checkpoint tensors make each target, and how."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import BadValueError, option, printable, quoted, suggestion
from ..inputs import MAX_LAYERS
from ..model import views
from ..model.tensor import LazyTensor, Tensors
from ..qtype import INTEGERS
from ..remarks import warn
from ..settings import Settings
from .mapping import Captures, TensorMapping, TensorRule, captures_of


@dataclass(frozen=True)
class Placement:
    """A rule with its wildcards filled in."""

    rule: TensorRule
    captures: Captures

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(map(self.captures.fill, self.rule.sources))

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(map(self.captures.fill, self.rule.targets))


def _placements_of(name: str, rules: Iterable[TensorRule]) -> list[Placement]:
    return [
        Placement(rule, captures)
        for rule in rules
        for pattern in rule.sources
        if (captures := captures_of(pattern, name))
    ]


class Mapper:
    """A mapping together with the config that its formulas and flags refer to."""

    def __init__(self, mapping: TensorMapping, config: Settings, origin: str) -> None:
        self.mapping, self.config, self._origin = mapping, config, origin
        self._rules = [r for r in mapping.rules if r.when is None or config.flag(r.when)]

    def _error(self, name: str, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self._origin)}: tensor {quoted(name)} {problem}")

    def full_name(self, name: str) -> str | None:
        """Return the name that a rule knows, with the optional prefix if it takes that."""
        spellings = (name, self.mapping.optional_prefix + name)
        return next((each for each in spellings if _placements_of(each, self._rules)), None)

    def by_full_name(self, tensors: Iterable[LazyTensor]) -> Tensors:
        """Name the tensors as the model's class does. One that is tied gets both its names."""
        named: Tensors = {}
        for tensor in sorted(tensors, key=lambda tensor: tensor.name):
            name = self.full_name(tensor.name) or tensor.name
            if name in named:
                raise self._error(name, "is stored twice, with and without its prefix.")
            named[name] = replace(tensor, name=name)
        for name, twin in self.ties().items():
            for present, absent in ((twin, name), (name, twin)):
                if present in named and absent not in named:
                    named[absent] = replace(named[present], name=absent)
        return named

    def ties(self) -> dict[str, str]:
        """Return, for each tied output, the name of the embedding that it is tied to."""
        tied = self.config.flag("tie_word_embeddings")
        return {rule.sources[0]: rule.tied_to for rule in self._rules if tied and rule.tied_to}

    def stored_transposed(self, name: str) -> bool:
        return any(found.rule.transpose for found in _placements_of(name, self._rules))

    def place(self, tensors: Tensors) -> list[LazyTensor]:
        """Make all the converted tensors, and refuse a checkpoint that has too few or too many."""
        names = [name for name, tensor in tensors.items() if not self._is_idle_bias(name, tensor)]
        placements = list(dict.fromkeys(p for name in names for p in self.claims(name)))
        self._check_complete(placements, tensors)
        placed: Tensors = {}
        for placement in placements:
            if not placement.targets or self.is_shared(placement, tensors):
                continue
            tensor = self._shaped(self.build(placement, tensors), placement)
            for target in placement.targets:
                if target in placed:
                    rival = quoted(placed[target].checkpoint_names[0])
                    raise self._error(
                        placement.sources[0], f"and {rival} both become {quoted(target)}."
                    )
                placed[target] = replace(tensor, name=target)
        return list(placed.values())

    def _is_idle_bias(self, name: str, tensor: LazyTensor) -> bool:
        """AutoGPTQ saves a bias of zeros for each layer that has none."""
        is_bias = name.endswith(".bias") and len(tensor.shape) == 1
        is_spare = is_bias and not _placements_of(name, self._rules)
        return is_spare and not tensor.read_floats().any()

    def is_shared(self, placement: Placement, tensors: Tensors) -> bool:
        """Say whether the target is left out because it equals the tensor that it is tied to."""
        name = placement.sources[0]
        twin = self.ties().get(name)
        if twin is None or twin not in tensors:
            return False
        if views.same_values(tensors[name], tensors[twin]):
            return True
        warn(f"{quoted(name)} differs from {quoted(twin)}, so they are no longer tied.")
        return False

    def claims(self, name: str) -> list[Placement]:
        """Return the placements that use this checkpoint tensor, and refuse it if none does."""
        matches, title = _placements_of(name, self._rules), printable(self.mapping.origin)
        found = [p for p in matches if self._exists(p.rule, p.captures.layer)]
        if matches and not found:
            raise self._error(
                name, "does not belong in a layer of the kind that config.json gives."
            )
        if not found:
            if idle := _placements_of(name, self.mapping.rules):
                raise self._error(name, f"is there, but config.json lacks {idle[0].rule.when}.")
            near = suggestion(name, (p for rule in self._rules for p in rule.sources))
            raise self._error(name, f"matches no rule of {title}; see {option('mapping')}.{near}")
        if len(found) > 1 and not all(p.rule.rows or p.rule.steps for p in found):
            first, second = (quoted(placement.rule.sources[0]) for placement in found[:2])
            raise self._error(name, f"matches twice in {title}: {first} and {second}.")
        for placement in found:
            layers, layer = placement.rule.layers, placement.captures.layer
            if layers is not None and (layer or 0) >= self.config.count(layers):
                raise self._error(
                    name, f"is past the last layer: {layers} is {self.config.count(layers)}."
                )
        return found

    def _exists(self, rule: TensorRule, layer: int | None) -> bool:
        if rule.in_layers is None or rule.layers is None or layer is None:
            return True
        return layer >= self.config.count(rule.layers) or rule.in_layers(self.config, layer)

    def _check_complete(self, placements: Sequence[Placement], tensors: Tensors) -> None:
        filled = {(placement.rule, placement.captures.layer) for placement in placements}
        needed = list(placements)
        for rule in self._rules:
            layers: Sequence[int | None] = [None]
            if rule.layers is not None:
                count = self.config.count(rule.layers, most=MAX_LAYERS)
                layers = range(min(count, len(tensors) + 1))  # enough to find one that is missing
            if not rule.optional:
                unfilled = (layer for layer in layers if (rule, layer) not in filled)
                needed += [Placement(rule, Captures(n)) for n in unfilled if self._exists(rule, n)]
        missing = [(name, p) for p in needed for name in p.sources if name not in tensors]
        if missing:
            name, placement = missing[0]
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise self._error(
                name,
                f"is missing{more}, which leaves {quoted(placement.targets[0])} unfilled. "
                "Is the checkpoint complete, and config.json its own?",
            )

    def build(self, placement: Placement, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
        """Make one converted tensor from its sources."""
        rule, config = placement.rule, self.config
        parts = [tensors[name] for name in placement.sources]
        for part in parts:
            if part.qtype in INTEGERS and part.name.endswith(("weight", "bias")):
                raise self._error(part.name, "holds integers; start from float weights.")
            if rule.transpose and len(part.shape) != 2:
                raise self._error(part.name, f"has shape {part.shape}, and cannot be transposed.")
            if not part.size or (not part.shape and (rule.rows or rule.rotary or parts[1:])):
                raise self._error(part.name, f"has shape {part.shape}, and so no rows.")
        parts = [views.transposed(part) if rule.transpose else part for part in parts]
        for part in parts:
            if part.shape[1:] != parts[0].shape[1:]:
                raise self._error(part.name, f"has shape {part.shape}, unlike those it joins.")
        tensor = views.stacked(parts)
        if rule.rows:
            first = config.count(rule.rows[0], least=0)
            stop = config.count(rule.rows[1], least=0) if len(rule.rows) > 1 else tensor.shape[0]
            if not first < stop <= tensor.shape[0]:
                raise self._error(
                    tensor.name, f"has shape {tensor.shape}, and no rows from {first} to {stop}."
                )
            tensor = views.sliced(tensor, first, stop)
        if rule.rotary is not None:
            tensor = views.rotary_order(tensor, self._heads(rule.rotary, tensor))
        tensor = views.scaled(tensor, float(config.evaluate(rule.scale)))
        for step in rule.steps:
            tensor = step.apply(tensor, config)
        if rule.float32 or (len(tensor.shape) < 2 and tensor.qtype not in INTEGERS):
            tensor = views.as_float32(tensor)
        return replace(tensor, checkpoint_names=placement.sources)

    def unbuild(self, placement: Placement, tensor: LazyTensor) -> Tensors:
        """Undo `build`, for the built-in tables. Rows that were cut off become zeros."""
        rule, config, count = placement.rule, self.config, len(placement.sources)
        ranks = (2,) if rule.transpose or rule.rows else (1, 2, len(rule.shape or ()))
        if len(tensor.shape) not in ranks or not tensor.size or tensor.shape[0] % count:
            raise self._error(tensor.name, f"has the unexpected shape {tensor.shape}.")
        tensor = views.as_float32(tensor)
        for step in reversed(rule.steps):
            tensor = step.undo(tensor, config)
        tensor = views.scaled(tensor, float(1 / config.evaluate(rule.scale)))
        if rule.rotary is not None:
            tensor = views.rotary_order(tensor, self._heads(rule.rotary, tensor), undo=True)
        if rule.rows:
            zeros = views.zeros(tensor.name, (config.count(rule.rows[0]), *tensor.shape[1:]))
            tensor = views.stacked([zeros, tensor])
        rows, parts = tensor.shape[0] // count, {}
        for index, name in enumerate(placement.sources):
            part = views.sliced(tensor, index * rows, (index + 1) * rows)
            parts[name] = replace(views.transposed(part) if rule.transpose else part, name=name)
        return parts

    def _heads(self, formula: str | float, tensor: LazyTensor) -> int:
        heads = self.config.count(formula)
        if tensor.shape[0] % (2 * heads):
            raise self._error(
                tensor.name, f"has {tensor.shape[0]} rows, not {heads} heads of an even size."
            )
        return heads

    def _shaped(self, tensor: LazyTensor, placement: Placement) -> LazyTensor:
        """Check the shape that the rule expects. Only a vector may change, into a column."""
        formulas = placement.rule.shape
        if formulas is None:
            return tensor
        shape = tuple(map(self.config.count, formulas))
        is_column = math.prod(shape[1:]) == 1
        if tensor.shape != shape and not (is_column and tensor.shape == shape[:1]):
            raise self._error(
                tensor.name,
                f"gives shape {tensor.shape}, but config.json implies {shape}, from "
                f"{' by '.join(map(str, formulas))}. Use the checkpoint's own config.json.",
            )
        return replace(tensor, shape=shape)
