"""The parts of sentence-transformers' modules that change a model's tensors or its tokenizer."""

from dataclasses import replace

from ...files.folder import Folder
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import shown
from ..tokenizers.tokenizer_json import steps
from ..unpack.fp8 import as_tensors
from ..weights import read_weights, weights_name_in
from .sentence_transformers import dense_shape, modules_of


def with_sentence_modules(model: LazyModel, folder: Folder) -> LazyModel:
    """`embedding_keys` has already checked that llama.cpp has a place for each module."""
    if model.refusal or model.gguf_refusal or not modules_of(folder):
        return model
    return replace(
        model,
        tensors=model.tensors + _dense_tensors(folder),
        metadata=model.metadata | _lowercasing(model, folder),
    )


def _dense_tensors(folder: Folder) -> list[LazyTensor]:
    tensors = []
    for number, module in enumerate(modules_of(folder, "Dense"), 2):
        dense = module.settings(folder)
        weights = read_weights(folder, weights_name_in(folder, module.path))
        stored = sorted(as_tensors(weights.entries, dense), key=lambda tensor: tensor.name)
        expected: dict[str, tuple[int, ...]] = {"linear.weight": dense_shape(dense)}
        if dense.flag("bias", True):
            expected["linear.bias"] = dense_shape(dense)[:1]
        if (found := {tensor.name: tensor.shape for tensor in stored}) != expected:
            raise dense.error(
                f"it implies {shown(expected)}, but the module's weights are {shown(found)}. "
                "Download the model again"
            )
        for tensor in stored:
            name = tensor.name.replace("linear", f"dense_{number}")
            tensor = views.as_float32(tensor) if name.endswith("bias") else tensor
            tensors.append(replace(tensor, name=name))
    return tensors


def _lowercasing(model: LazyModel, folder: Folder) -> dict[str, Value]:
    settings = folder.settings("sentence_bert_config.json")
    if not settings.flag("do_lower_case"):
        return {}
    if model.setting("tokenizer.ggml.model") == "bert":
        return {"tokenizer.ggml.normalizer.lowercase": Value.of(Kind.BOOL, True)}
    normalizers = steps(folder.settings("tokenizer.json"), "normalizer")
    if any(step.get("type") == "Lowercase" for step in normalizers):
        return {}
    raise settings.error(
        "do_lower_case is true, but llama.cpp lowercases only for WordPiece. Set it to false, and "
        "lowercase your texts yourself"
    )
