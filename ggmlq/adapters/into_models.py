"""Merging the adapters that `lora` names into a checkpoint, bare weights or a GGUF file."""

import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..checkpoints.backwards import (
    CheckpointOrigin,
    backward_mapper,
    mapping_behind,
    placement_of,
    unmapped,
)
from ..checkpoints.family import Family
from ..checkpoints.mapper import Mapper
from ..checkpoints.mapping import TensorMapping
from ..checkpoints.multimodal import text_names
from ..checkpoints.projectors.registry import encoder_name, encoders_of
from ..checkpoints.registry import family_of
from ..errors import BadValueError, GgmlqError, option, printable, quoted
from ..files.folder import Folder
from ..files.hub import HUB, is_folder, split_location
from ..files.input_file import InputFiles
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import Container, LazyModel
from ..model.naming import MERGED_NAMES, MERGED_SCALES, texts_in
from ..model.tensor import LazyTensor, Tensors
from ..qtype import QType
from ..remarks import collecting
from ..runtimes.architectures import architecture_of
from ..runtimes.joined import parts_of
from ..runtimes.weight_scales import with_scales_applied
from ..settings import Settings
from .experts import merge_with_experts
from .merging import NEVER_TRANSPOSED, BaseLayout, merge
from .reading import WEIGHTS_NAMES, Adapter, is_lone_file, read_adapter, read_lone_adapter

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


class AdapterMerger:
    """Merges adapters in the order given. It is the `Merger` that a conversion calls."""

    def __init__(self, given: Sequence[tuple[str, float]], files: InputFiles) -> None:
        self._given, self._files = given, files
        self._adapters: list[Adapter] = []

    def _read(self) -> list[Adapter]:
        if not self._adapters:
            self._adapters = [read_adapter(path, scale, self._files) for path, scale in self._given]
        return self._adapters

    def folders(self) -> list[Folder]:
        return [adapter.folder for adapter in self._read()]

    def into_mapped(
        self, tensors: Tensors, mapper: Mapper, family: Family
    ) -> tuple[Tensors, Settings]:
        config, layout = mapper.config, replace(_layout(mapper, family), resizable=True)
        for adapter in self._read():
            if family.table is not None:  # a user's mapping sees the names as they are
                adapter = adapter.for_family(family)
            changed = _merge(tensors, adapter, layout, family)
            if size := _new_vocabulary_size(tensors, changed, mapper.mapping, adapter):
                config = mapper.mapping.configured(config, vocab_size=size)
            tensors = tensors | changed
        return tensors, config

    def into_encoders(
        self, stored: list[LazyTensor], name_of: Callable[[str], str | None]
    ) -> tuple[list[LazyTensor], "AdapterMerger"]:
        """`name_of` gives the one name that a tensor has in any version, if it is an encoder's."""
        tensors = {name: replace(t, name=name) for t in stored if (name := name_of(t.name))}
        rest = AdapterMerger(self._given, self._files)
        for adapter in self._read():
            tensors |= merge(tensors, adapter.part(name_of), NEVER_TRANSPOSED)
            rest._adapters.append(adapter.part(lambda name: None if name_of(name) else name))
        merged = [replace(tensors.get(name_of(t.name) or "", t), name=t.name) for t in stored]
        return merged, rest

    def into_bare(self, tensors: Tensors, *, is_image_model: bool) -> Tensors:
        self._adapters = []
        for path, scale in self._given:
            if is_image_model and is_lone_file(path):
                adapter = read_lone_adapter(path, scale, self._files, tensors)
                layout = NEVER_TRANSPOSED
            else:
                adapter, layout = read_adapter(path, scale, self._files), BaseLayout()
            tensors = tensors | merge(tensors, adapter, layout)
            self._adapters.append(adapter)
        return tensors

    def into_gguf(self, model: LazyModel) -> LazyModel:
        """Run the family's mapping backwards, merge, and run it forwards for what has changed."""
        family, model = family_of(model), with_scales_applied(model, model.tensors)
        adapters = [adapter.for_family(family) for adapter in self._read()]
        mapping = mapping_behind(model) if model.container is Container.GGUF else None
        if mapping is None:
            raise BadValueError(
                f"{option('lora')} cannot tell which tensors of {printable(model.path)} an adapter "
                f"means: its architecture is {quoted(model.architecture or model.format)}. Start "
                "from the checkpoint that the adapter was trained on."
            )
        stored = {part.name: part for whole in model.tensors for part in parts_of(whole, model)}
        output = placement_of(_OUTPUT, mapping)  # an encoder has none
        tied = output is not None and _OUTPUT not in stored and _EMBEDDING in stored
        if tied:
            stored[_OUTPUT] = replace(stored[_EMBEDDING], name=_OUTPUT)
        mapper = backward_mapper(model, mapping, tied=tied)
        recovered = unmapped(list(stored.values()), mapper)
        sources = {name: replace(part.tensor, former_name=None) for name, part in recovered.items()}

        changed: Tensors = {}
        for adapter in adapters:
            changed |= _merge(sources | changed, adapter, _layout(mapper, family), family)
        sources |= changed

        for name, base in stored.items():
            placement = placement_of(name, mapping)
            if placement and not changed.keys().isdisjoint(placement.sources):
                merged = replace(mapper.build(placement, sources), name=name, shard=base.shard)
                if architecture_of(model).tag(base).native:  # its grid has added no error yet
                    stored[name] = replace(merged, least_type=QType.Q8_0)
                else:
                    stored[name] = replace(merged, decoded_from=base.qtype)
        if output and tied:
            untouched = changed.keys().isdisjoint([*output.sources, *mapper.ties().values()])
            if untouched or mapper.is_shared(output, sources):
                del stored[_OUTPUT]
        model = replace(model, tensors=list(stored.values()))
        family.check(model)
        return model

    def recorded_in(self, model: LazyModel) -> LazyModel:
        """Add the adapters' names and scales to those that an earlier conversion recorded."""
        if model.container is not Container.GGUF:
            return model
        names, scales = texts_in(model.metadata, MERGED_NAMES), model.setting(MERGED_SCALES)
        if not (isinstance(scales, list) and len(scales) == len(names)):
            names, scales = [], []
        names += [adapter.name for adapter in self._adapters]
        scales += [adapter.strength for adapter in self._adapters]
        record = {
            MERGED_NAMES: Value.array(Kind.STRING, names),
            MERGED_SCALES: Value.array(Kind.F32, scales),
        }
        return replace(model, metadata=model.metadata | record)


def adapter_beside(folder: Folder, given: Sequence[tuple[str, float]]) -> GgmlqError | None:
    """Return the refusal for a folder that holds an adapter which is not among those given.

    Merging it unasked, as transformers does, would apply it twice to weights that have it already.
    """
    places = [path if is_folder(path) else split_location(path)[0] for path, _ in given]
    names = " and ".join(name for name in WEIGHTS_NAMES if name in folder.names())
    if not names or os.path.realpath(folder.path) in map(os.path.realpath, places):
        return None
    where = printable(folder.path or os.curdir)
    to_merge, to_leave = f"Merge it with {option('lora', where)}", f"pass {option('lora', False)}"
    if given:  # leaving it out by that option would leave these out too
        to_merge += ", in addition to the others"
        to_leave = f"move {names} out of that folder"
        if folder.path.startswith(HUB):
            to_leave = f"download the model without {names}, and give that folder"
    return BadValueError(
        f"{where} holds an adapter beside the weights. {to_merge}; or, if the weights have it "
        f"already or it is not wanted, {to_leave}."
    )


def refuse_unmerged_parts(given: Sequence[tuple[str, float]], model: LazyModel) -> None:
    """Refuse to copy a vision tower or the like without the changes that an adapter has for it."""
    assert isinstance(model.files, InputFiles)
    origin = model.origin
    encoders = encoders_of(origin.config_file) if isinstance(origin, CheckpointOrigin) else ()
    for path, scale in given:
        with collecting():  # merging made these remarks
            adapter = read_adapter(path, scale, model.files)
            unmerged = adapter.modules.keys() - text_names(adapter.modules, path)
        if unmerged := {module for module in unmerged if not encoder_name(encoders, module)}:
            raise BadValueError(
                f"{printable(path)} also changes {quoted(min(unmerged))}, which ggmlq cannot "
                f"merge into {printable(model.path)}. Use PEFT's merge_and_unload first."
            )


def _merge(tensors: Tensors, adapter: Adapter, layout: BaseLayout, family: Family) -> Tensors:
    """Return the tensors that the adapter changes, whether it names a fused one or its parts."""
    cut: dict[str, Tensors] = {}
    for fused, parts in family.fused_modules.items():
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if module.endswith(fused) and tensor.shape and module not in adapter.modules:
                rows = tensor.shape[0] // len(parts)
                pieces = (
                    replace(views.sliced(tensor, n * rows, (n + 1) * rows), name=own)
                    for n, own in enumerate(name.replace(fused, part) for part in parts)
                )
                cut[name] = {piece.name: piece for piece in pieces}
    changed = merge_with_experts(dict(ChainMap(tensors, *cut.values())), adapter, layout)
    for name, unchanged in cut.items():
        if not changed.keys().isdisjoint(unchanged):
            joined = views.stacked([changed.pop(own, piece) for own, piece in unchanged.items()])
            changed[name] = replace(joined, name=name)
    return changed


def _layout(mapper: Mapper, family: Family) -> BaseLayout:
    return BaseLayout(
        mapper.mapping.optional_prefix,
        mapper.ties(),
        mapper.stored_transposed,
        experts_alternate=family.experts_alternate,
        experts_transposed=family.experts_transposed,
    )


def _new_vocabulary_size(
    tensors: Tensors, changed: Tensors, mapping: TensorMapping, adapter: Adapter
) -> int | None:
    """Return the new size, if any. Only the embedding and the output may change, and together."""
    resized = {name for name, tensor in changed.items() if tensor.shape != tensors[name].shape}
    if not resized:
        return None
    pairs = ({rule.sources[0], rule.tied_to} for rule in mapping.rules if rule.tied_to)
    sizes = {changed[name].shape[0] for name in resized}
    if resized not in pairs or len(sizes) > 1:
        first = changed[min(resized)]
        raise adapter.error(
            first,
            f"is saved with shape {first.shape}, and the model's is {tensors[first.name].shape}. "
            "An adapter for a larger vocabulary must save both the embedding and the output.",
        )
    return sizes.pop()
