"""The checkpoint's first layers in transformers.

Nothing of ggmlq's conversion enters here: transformers gets config.json and the tensors as they are
stored, so a mistake in a family's table cannot cancel itself. Only its own classes are ever run.
"""

import copy
import gc
import json
import os
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ..checkpoints.parts.sentence_transformers import module_settings, modules_of
from ..checkpoints.unpack import unpacked
from ..checkpoints.weights import read_weights, weights_name_in
from ..kernels.array_checks import Floats
from ..kernels.pieces import Piece, pieces
from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Tensors
from ..qtype import QType
from ..runtimes.architecture import SCORES
from ..runtimes.layer_rules import picked_runs
from .llama_cpp import Input, Output
from .original import Original
from .pairing import NUMBERED_EXPERT, layer_in
from .probe import Cut

# The weights come decoded, and the others could name code on the Hub.
_IGNORED_KEYS = re.compile(r"quantization(_config)?|auto_map|custom_pipelines|.*_implementation.*")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_BY_EXPERT = re.compile(
    r"\.experts\.[^0-9]|moe\.(in|out)put_linear|router|\.gate\.|expert_bias|e_score"
)
# The length of these lists may equal the number of layers. The last holds layers' numbers.
_NOT_BY_LAYER = re.compile(r"^architectures$|token|^moe_layers$")
_MOST_IN_MEMORY = 1 << 29  # weights; more are mapped from the scratch folder


def read_config(transformers: Any, values: Any, scratch: str) -> Any:
    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: cleaned(v) for k, v in value.items() if not _IGNORED_KEYS.fullmatch(k)}

    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        values = values.get("text_config") or values
    if (model_type := values.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it has no model of the type {model_type}")
    path = os.path.join(scratch, "config.json")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(cleaned(dict(values)), file)
    return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)


def as_torch(tensors: Tensors, scratch: str) -> dict[str, Any]:
    in_memory = sum(tensor.size for tensor in tensors.values()) <= _MOST_IN_MEMORY
    return {name: _floats(tensor, scratch, in_memory) for name, tensor in tensors.items()}


def _floats(tensor: LazyTensor, scratch: str, in_memory: bool) -> Any:
    if tensor.qtype is QType.I64:  # such as a hash's constants, which float32 would round
        numbers = tensor.read(Piece(0, tensor.size)).view(np.int64)
        return import_module("torch").tensor(numbers.reshape(tensor.shape))
    values: Floats = np.empty(tensor.size if in_memory else 0, np.float32)
    if tensor.size and not in_memory:
        path = os.path.join(scratch, f"weights-{len(os.listdir(scratch))}")
        with open(path, "wb") as file:  # a full disk fails a write, but crashes a mapping
            file.writelines(tensor.read_floats(piece).data for piece in pieces(tensor.shape))
        values = np.memmap(path, np.float32, "c")
    else:
        for piece in pieces(tensor.shape):
            values[piece.start :][: piece.size] = tensor.read_floats(piece)
    return import_module("torch").from_numpy(values.reshape(tensor.shape))


class Oracle:
    def __init__(
        self, transformers: Any, original: Original, file: LazyModel, scratch: str, threads: int
    ) -> None:
        """Read the config. This and the methods raise whatever transformers does."""
        self._transformers, self._torch = transformers, import_module("torch")
        self._folder, self._file, self._scratch = original.folder, file, scratch
        self._stored, self._threads = original.stored(), threads
        whole = read_config(transformers, original.config.values, scratch)
        self._class_name = next(iter(whole.architectures or ()), "")
        self.config = getattr(whole, "text_config", None) or whole
        self.has_decoder = self.config.is_encoder_decoder and any(
            name.removeprefix("model.").startswith("decoder.") for name in self._stored
        )
        self.output = self._choose_output()
        self._model: Any = None
        self._head: Any = None  # the output matrix, if the model's class has none

    def close(self) -> None:
        """Let go of the weights, since Windows removes no file that is mapped."""
        self._model = self._head = None
        gc.collect()

    def _choose_output(self) -> Output:
        if modules_of(self._folder, "Pooling"):
            return "embedding"
        has_scores = any(tensor.name == SCORES for tensor in self._file.tensors)
        if has_scores or self._class_name.endswith("ForSequenceClassification"):
            return "scores"
        is_encoder = type(self.config) in self._transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder |= self._class_name.endswith("Model") and "LMHead" not in self._class_name
        return "logits" if self.has_decoder or not is_encoder else "states"

    @property
    def layer_kinds(self) -> list[object]:
        """What the config says of each layer, in any list that has an entry for each."""
        count, lists = self.config.num_hidden_layers, self._per_layer_lists()
        return [[values[layer] for values in lists.values()] for layer in range(count)]

    def _per_layer_lists(self) -> dict[str, Sequence[object]]:
        count, settings = self.config.num_hidden_layers, vars(self.config).items()
        lists = {k: v for k, v in settings if isinstance(v, (list, tuple)) and len(v) == count}
        return {k: v for k, v in lists.items() if not _NOT_BY_LAYER.search(k)}

    def load(self, cut: Cut) -> None:
        config, tensors = self._cut_config(cut), self._cut_tensors(cut)
        state = as_torch(tensors, self._scratch)
        for name in [name for name in state if name.endswith("_proj_blocks")]:  # gpt-oss's MXFP4
            state[name.removesuffix("_blocks")] = state.pop(name).transpose(1, 2)
        if not any(name.startswith(("lm_head.", "embed_out.")) for name in state):
            config.tie_word_embeddings = True  # which a multimodal config may say only outside
        self._model, problems = self._model_class().from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=self._torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if missing := sorted(n for n in problems["missing_keys"] if "pooler" not in n):
            raise ValueError(f"it finds no {missing[0]} in the checkpoint")
        self._head = state.get("lm_head.weight", self._model.get_input_embeddings().weight)

    def _model_class(self) -> Any:
        transformers, kind = self._transformers, type(self.config)
        mappings = [transformers.MODEL_MAPPING]
        if self.has_decoder and self.output == "logits":
            mappings.append(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
        elif kind.model_type in ("t5", "mt5", "umt5"):
            mappings.append(transformers.MODEL_FOR_TEXT_ENCODING_MAPPING)
        elif self.output == "scores" and self._class_name.endswith("ForSequenceClassification"):
            mappings.append(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
        elif self.output in ("logits", "scores"):
            mappings.append(transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        found = [mapping[kind] for mapping in mappings if kind in mapping]
        if not found:
            raise ValueError(f"it has no class for {kind.model_type} alone")
        return found[-1]

    def _cut_config(self, cut: Cut) -> Any:
        config, count = copy.deepcopy(self.config), self.config.num_hidden_layers
        if cut.layers < count:
            vars(config).update({k: v[: cut.layers] for k, v in self._per_layer_lists().items()})
            if config.num_hidden_layers != cut.layers:  # unless it follows from such a list
                config.num_hidden_layers = cut.layers
            if shared := getattr(config, "num_kv_shared_layers", 0):
                config.num_kv_shared_layers = max(cut.layers - (count - shared), 0)
        if decoder_layers := getattr(config, "num_decoder_layers", 0):
            config.num_decoder_layers = min(decoder_layers, cut.layers)
        if cut.tokens:
            for key in ("vocab_size", "vocab_size_per_layer_input"):
                if getattr(config, key, None):
                    setattr(config, key, cut.tokens)
            if (getattr(config, "pad_token_id", None) or 0) >= cut.tokens:
                config.pad_token_id = 0
        if cut.experts and config.model_type == "llama4_text":  # llama.cpp goes by their number
            config.use_qk_norm ^= config.num_local_experts == 128
        for key in _EXPERT_COUNTS if cut.experts else ():
            if getattr(config, key, None):
                setattr(config, key, cut.experts)
        return config

    def _cut_tensors(self, cut: Cut) -> Tensors:
        count, experts = self.config.num_hidden_layers, self._file.count_setting("expert_count")
        kept = {}
        for name, tensor in self._stored.items():
            layer, expert = layer_in(name), NUMBERED_EXPERT.search(name)
            if layer is not None and layer >= cut.layers:
                continue
            if cut.experts and expert and int(expert[1]) >= cut.experts:
                continue
            if cut.experts and _BY_EXPERT.search(name) and tensor.shape[:1] == (experts,):
                tensor = views.sliced(tensor, 0, cut.experts)
            if cut.tokens and layer is None and tensor.shape[:1] == (self.config.vocab_size,):
                tensor = views.sliced(tensor, 0, cut.tokens)
            # Gemma's inputs for all layers lie side by side.
            is_embedding = name.endswith("embed_tokens_per_layer.weight")
            if is_embedding or name.endswith("per_layer_model_projection.weight"):
                tensor = picked_runs(tensor, count, range(cut.layers), columns=is_embedding)
            kept[name] = tensor
        return kept

    def run(self, given: Input) -> Floats:
        """Return what llama.cpp should give: a row for each token, or one if they are pooled."""
        torch, before = self._torch, self._torch.get_num_threads()
        arguments = {"input_ids": torch.tensor([given.tokens]), "use_cache": False}
        if given.decoder_tokens:
            arguments["decoder_input_ids"] = torch.tensor([given.decoder_tokens])
        torch.set_num_threads(self._threads)
        try:
            with torch.no_grad():
                values: Floats = self._outputs(self._model(**arguments)).numpy()
        finally:
            torch.set_num_threads(before)
        return np.atleast_2d(values)

    def _outputs(self, result: Any) -> Any:
        if self.output == "scores":
            return self._scores(result.logits[0])
        if "logits" in result:
            return result.logits[0]
        states = result.last_hidden_state[0]
        if self.output == "logits":
            return states @ self._head.T
        return self._embedding(states) if self.output == "embedding" else states

    def _scores(self, logits: Any) -> Any:
        """Return the scores in the order of the file's labels, and a decoder's as their softmax."""
        labels = self._file.setting(f"{self._file.architecture}.classifier.output_labels", [])
        if logits.ndim == 2:  # a language model, which answers with a token
            stated = module_settings(self._folder, "LogitScore")
            tokens = self._file.setting("tokenizer.ggml.tokens")
            answers = [tokens.index(label) for label in labels if label in tokens]
            if stated:
                answers = [stated.get(f"{answer}_token_id") for answer in ("true", "false")]
            logits = logits[-1, [answer for answer in answers if answer is not None]]
        elif sorted(labels) == sorted(self.config.id2label.values()) and len(set(labels)) > 1:
            numbers = {label: number for number, label in self.config.id2label.items()}
            logits = logits[[numbers[label] for label in labels]]
        if type(self.config) in self._transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return logits
        return self._torch.nn.functional.pad(logits, (0, int(len(logits) == 1))).softmax(0)

    def _embedding(self, states: Any) -> Any:
        """Apply sentence-transformers' modules, but for normalising, which is the caller's."""
        [pooling, *_] = (m.settings(self._folder) for m in modules_of(self._folder, "Pooling"))
        modes = {"cls": states[0], "lasttoken": states[-1], "max": states.amax(0)}
        flagged = [key for key, value in pooling.values.items() if value is True]
        stated = " ".join(pooling.strings("pooling_mode", flagged))
        vector = next((modes[mode] for mode in modes if mode in stated), states.mean(0))
        for module in modules_of(self._folder, "Dense"):
            settings = module.settings(self._folder)
            weights = read_weights(self._folder, weights_name_in(self._folder, module.path))
            dense = as_torch(
                {t.name: t for t in unpacked(weights.entries, settings)}, self._scratch
            )
            activation = settings.typed("activation_function", str, "Tanh").rpartition(".")[2]
            vector = dense["linear.weight"] @ vector + dense.get("linear.bias", 0)
            vector = vector.tanh() if activation == "Tanh" else vector
        return vector

    def imitate_llama_cpp(self) -> list[str]:
        """Take on the habits of llama.cpp's that no file can change, and describe each."""
        functional, habits = self._torch.nn.functional, {}

        def coarse_gelu(x: Any) -> Any:
            return functional.gelu(x.half().float(), approximate="tanh").half().float()

        for module in self._model.modules():
            kind = type(module).__name__
            if "GELU" in kind.upper():
                module.forward = coarse_gelu
                habits["looks GELU up in a table of float16"] = True
            elif kind == "ReLU" and self.config.model_type == "opt":
                module.forward = lambda x: coarse_gelu(64 * x) / 64
                habits["has only a sharpened GELU for OPT's ReLU"] = True
            elif hasattr(module, "variance_epsilon") and self._file.architecture == "qwen2vl":
                module.variance_epsilon = 0.0
                habits["ignores the epsilon of this model's norms"] = True
            elif hasattr(module, "inv_freq") and getattr(module, "rope_type", "") == "yarn":
                config = copy.deepcopy(module.config)
                if config.rope_parameters.pop("truncate", True) is False:
                    module.inv_freq = type(module)(config).inv_freq
                    habits["rounds the ends of YaRN's ramp"] = True
        return list(habits)
