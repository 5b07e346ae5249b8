"""A model that is loaded in llama.cpp, which happens only in a child process."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import (
    BadValueError,
    RuntimeFailedError,
    printable,
)
from ..kernels.array_checks import Floats
from .chats import Chat, render
from .graph import Node, NodeWatcher
from .library import Library
from .memory import CHUNK as CHUNK
from .memory import Placement
from .own_kernels import OwnKernels, quicker_types

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class ModelFile:
    """A local GGUF file, and how to run it."""

    path: str
    name: str  # what the user called it: the file may be a temporary conversion
    threads: int
    has_scores: bool = False  # from a classifier's head, as a reranker's are
    placement: Placement = field(default_factory=Placement)
    scratch: str = ""  # a folder, for running in stages


def _repacks_safely(features: bytes) -> bool:
    """Say whether weights may be repacked. The kernels for AMX crash under some compilers."""
    return b"AMX_INT8 = 1" not in features


class LoadedModel:
    def __init__(
        self,
        file: ModelFile,
        *,
        chunk_size: int = CHUNK,
        repack: bool = True,
        own_kernels: bool = False,
    ) -> None:
        """Load the file. Call `prepare` before running it.

        `chunk_size` is the most tokens in one text, unless the model's context is shorter.
        `repack` makes quantized weights faster to run, and slower to load.
        `own_kernels` make a model faster to run on a CPU, and round unlike llama.cpp.
        """
        self.file = file
        self.watcher: NodeWatcher | None = None
        self._library = Library(file.name)
        self._llama = llama = self._library.llama
        self._failure: Exception | None = None
        self._layout_checked = False
        self._is_watched = False  # the node that was last asked about
        self._skipped: list[Node] = []
        # ctypes frees a callback that nothing refers to.
        self._node_callback = llama.ggml_backend_sched_eval_callback(self._visit)
        features = llama.llama_print_system_info()
        self._kernels: OwnKernels | None = None
        self._on_gpu = file.placement.gpu_layers > 0
        self._has_stages = bool(file.placement.cuts())
        if own_kernels and not self._on_gpu and (types := quicker_types(features)):
            self._kernels = OwnKernels(types, file.threads)
        parameters = llama.llama_model_default_params()
        # Repacked weights are copies, which cannot leave memory as mapped ones do.
        may_repack = file.placement.has_room_for_a_copy and _repacks_safely(features)
        parameters.use_extra_bufts = repack and may_repack
        parameters.n_gpu_layers = file.placement.gpu_layers
        self._no_devices = (ctypes.c_void_p * 1)()
        if not self._on_gpu:  # or large batches would still go there
            parameters.devices = ctypes.addressof(self._no_devices)
        self._model = llama.llama_model_load_from_file(os.fsencode(file.path), parameters)
        if not self._model:
            raise self._library.error("load")
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self._vocabulary)
        if not llama.llama_vocab_type(self._vocabulary):
            raise BadValueError(f"{printable(file.name)} has no tokenizer, so it cannot read text.")
        self.chunk_size: int = min(
            chunk_size, llama.llama_model_n_ctx_train(self._model) or chunk_size
        )
        self._has_encoder: bool = llama.llama_model_has_encoder(self._model)
        self.embeds = (
            file.has_scores
            or not llama.llama_model_has_decoder(self._model)
            or self._setting("attention.causal") == "false"
            or self._setting("pooling_type") not in ("", "0")
        )
        self.can_write = not self.embeds and not self._has_encoder
        self._context: Any = None
        self._pooled = False
        # An encoder must see a whole text at once.
        self._batch_size = CHUNK if self.can_write else max(CHUNK, self.chunk_size)
        self._batch = llama.llama_batch_init(self._batch_size, 0, 1)

    def _setting(self, key: str) -> str:
        def value(name: bytes) -> bytes:
            text = ctypes.create_string_buffer(256)
            self._llama.llama_model_meta_val_str(self._model, name, text, len(text))
            return text.value

        return value(value(b"general.architecture") + b"." + key.encode()).decode()

    def tokenize(self, text: str, *, ends: bool = False) -> Tokens:
        """Tokenize, reading control tokens by name. `ends` adds the opening and closing ones."""
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            tokens = np.empty(room, np.int32)
            address = tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
            count = self._llama.llama_tokenize(
                self._vocabulary, data, len(data), address, room, ends, True
            )
            if count >= 0:
                return tokens[:count].copy()
            room = -count

    def added_token(self, role: str) -> Tokens:
        """Return the model's "bos", "eos" or "sep" token if it adds that to a text, or none."""
        adds = getattr(self._llama, f"llama_vocab_get_add_{role}")(self._vocabulary)
        token = self._special_token(role)
        return np.array([token] if adds and token >= 0 else [], np.int32)

    def _special_token(self, role: str) -> int:
        return int(getattr(self._llama, f"llama_vocab_{role}")(self._vocabulary))

    @property
    def first_token(self) -> int | None:
        """The token that every text starts with, if the model has one."""
        return next(map(int, self.added_token("bos")), None)

    def opened(self, tokens: Tokens) -> Tokens:
        """Put the first token before a text, unless its chat template did."""
        first = self.added_token("bos")
        return tokens if np.array_equal(tokens[:1], first) else np.concatenate([first, tokens])

    def ends_text(self, token: int) -> bool:
        return bool(self._llama.llama_vocab_is_eog(self._vocabulary, token))

    def template(self, name: str = "") -> str:
        """Return the model's chat template, or one of its named ones; empty if it has none."""
        template = self._llama.llama_model_chat_template(self._model, name.encode() or None)
        return str((template or b"").decode(errors="replace"))

    def render(self, chat: Chat, *, add_generation_prompt: bool = False) -> str:
        names = {
            f"{role}_token": self._llama.llama_vocab_get_text(self._vocabulary, token)
            for role in ("bos", "eos")
            if (token := self._special_token(role)) >= 0
        }
        variables = {key: name.decode(errors="replace") for key, name in names.items()}
        template = (chat.tools and self.template("tool_use")) or self.template()
        return render(template, chat, add_generation_prompt=add_generation_prompt, **variables)

    @property
    def width(self) -> int:
        """The number of logits, of values in an embedding, or of a classifier's labels."""
        if self.file.has_scores:
            return int(self._llama.llama_model_n_cls_out(self._model))
        embedding: int = self._llama.llama_model_n_embd_out(self._model)
        return embedding if self.embeds else self.vocabulary_size

    def finite(self, outputs: Floats) -> Floats:
        """Refuse NaN and infinity, but for a logit of minus infinity, which rules a token out."""
        if not np.isfinite(outputs if self.embeds else outputs.max(axis=1)).all():
            raise RuntimeFailedError(
                f"{printable(self.file.name)} gives NaN or infinity when it runs. Its weights are "
                "damaged, or need BF16 rather than F16."
            )
        return outputs

    def prepare(self, *, sequences: int = 1, watched: bool = False, pooled: bool = False) -> None:
        """Make room for so many chunks at once. `pooled` gives one output for a whole text."""
        llama = self._llama
        if self._context:
            llama.llama_free(self._context)
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max = sequences * self.chunk_size, sequences
        parameters.n_batch = parameters.n_ubatch = self._batch_size
        parameters.n_threads = parameters.n_threads_batch = self.file.threads
        parameters.embeddings = self.embeds
        if self.embeds and not pooled:
            parameters.pooling_type = llama.LLAMA_POOLING_TYPE_NONE
        elif self.file.has_scores:
            parameters.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
        elif self.embeds and self._setting("pooling_type") not in ("2", "3"):  # first or last token
            parameters.pooling_type = llama.LLAMA_POOLING_TYPE_MEAN
        if sequences > 1 and not (self._on_gpu or self._kernels):
            # llama.cpp's takes nearly twice as long for one token of each of many sequences.
            parameters.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if watched or self._kernels or self._has_stages:
            parameters.cb_eval = self._node_callback
        self._pooled = pooled
        self._context = llama.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise self._library.error("run")

    def _visit(self, address: int, asking: bool, _: object) -> bool:
        if self._failure is not None:
            return False
        try:
            node = Node(address)
            if not self._layout_checked:
                node.check_layout()
                self._layout_checked = True
            if asking:
                return node.is_computed and self._stops_at(node)
            self._finish(node)
        except Exception as error:  # it cannot pass through C
            self._failure = error
        return self._failure is None and not (self.watcher and self.watcher.has_seen_enough)

    def _stops_at(self, node: Node) -> bool:
        if self.watcher and self.watcher.skips(node):
            node.is_computed = False
            self._skipped.append(node)
            return False
        self._is_watched = self.watcher is not None and self.watcher.wants(node)
        if self._kernels and self._kernels.can_compute(node):
            node.is_computed = False  # so llama.cpp computes only what comes before it
        return self._is_watched or not node.is_computed

    def _finish(self, node: Node) -> None:
        if self._kernels and not node.is_computed:
            node.is_computed = True  # the graph may run again
            self._kernels.compute(node)
        if self.watcher and self._is_watched:
            self.watcher.sees(node)

    def forget(self) -> None:
        """Clear the cache of the tokens that were run."""
        if memory := self._llama.llama_get_memory(self._context):
            self._llama.llama_memory_clear(memory, False)

    def can_save_cache(self, position: int) -> bool:
        """Say whether a loaded cache would go on alike. Past a sliding window, it reuses cells."""
        return not 0 < self._llama.llama_model_n_swa(self._model) <= position

    def save_cache(self, path: str) -> None:
        if not self._llama.llama_state_save_file(self._context, os.fsencode(path), None, 0):
            raise self._library.error("save the cache of")

    def load_cache(self, path: str) -> None:
        count = ctypes.byref(ctypes.c_size_t())
        if not self._llama.llama_state_load_file(self._context, os.fsencode(path), None, 0, count):
            raise self._library.error("load the cache of")

    def run(self, tokens: Tokens, first_output: int = 0, position: int = 0) -> Floats:
        """Return a text's logits or embeddings from one token on, valid until the next run.

        Tokens at a `position` other than 0 continue the text of the last run.
        """
        if position == 0:
            self.forget()
        if self._has_encoder and not self.embeds:
            # The decoder is to carry on from the part that only the encoder sees.
            split = first_output or len(tokens) // 2
            self._compute(self._llama.llama_encode, tokens[:split], range(split), [0] * split, 0)
            start = self._llama.llama_model_decoder_start_token(self._model)
            tokens = np.concatenate([np.array([max(start, 0)], np.int32), tokens[split:]])
            first_output = 1
        count = len(tokens)
        function = self._llama.llama_decode
        if self._has_encoder and self.embeds:
            function = self._llama.llama_encode
        positions = range(position, position + count)
        self._compute(function, tokens, positions, [0] * count, first_output)
        return self._outputs(count - first_output)

    def read(self, tokens: Tokens, after_batch: Callable[[int], None]) -> None:
        """Run a chunk for the watcher, in batches, so that its inputs need not all be held."""
        for start in range(0, len(tokens), self._batch_size):
            batch = tokens[start : start + self._batch_size]
            if start == 0:
                self.run(batch)
            else:
                positions = range(start, start + len(batch))
                self._compute(self._llama.llama_decode, batch, positions, [0] * len(batch), 0)
            after_batch(len(batch))

    def step(self, tokens: Tokens, position: int) -> Floats:
        """Run one more token of each sequence, and return the logits of what follows each."""
        count = len(tokens)
        self._compute(self._llama.llama_decode, tokens, [position] * count, range(count), 0)
        return self._outputs(count)

    def _compute(
        self,
        function: Any,
        tokens: Tokens,
        positions: Sequence[int],
        sequences: Sequence[int],
        first_output: int,
    ) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens.tolist()):
            batch.token[index], batch.pos[index] = token, positions[index]
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequences[index]
            batch.logits[index] = index >= first_output
        self._library.complaints.clear()
        if self.watcher:
            self.watcher.next_graph(positions.count(0))
        status = function(self._context, batch)
        self._llama.llama_synchronize(self._context)
        while self._skipped:
            self._skipped.pop().is_computed = True  # the graph may run again
        if self._failure is not None:
            raise self._failure
        if status:
            raise self._library.error("run")
        if self.watcher:
            self.watcher.end_graph()

    def _outputs(self, count: int) -> Floats:
        if not self.embeds:
            logits = self._llama.llama_get_logits(self._context)
            return np.ctypeslib.as_array(logits, (count, self.vocabulary_size))
        if self._pooled:
            pooled = self._llama.llama_get_embeddings_seq(self._context, 0)
            return np.ctypeslib.as_array(pooled, (1, self.width))
        width = self._llama.llama_model_n_embd_out(self._model)
        return np.ctypeslib.as_array(
            self._llama.llama_get_embeddings(self._context), (count, width)
        )
