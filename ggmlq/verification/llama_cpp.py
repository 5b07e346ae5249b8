"""What verifying asks of llama.cpp. These functions run in a child process, since it may abort.

Unlike `measuring/`, this runs for exactness and not for speed: on the CPU, with attention in
float32, and on files that have no tokenizer.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from ..kernels.array_checks import Floats
from ..measuring.library import Library

Output = Literal["logits", "states", "embedding", "scores"]  # states are one vector for each token

_BATCH = 512  # tokens; a longer text also passes through the cache, or a recurrent layer's state


class Input(NamedTuple):
    tokens: list[int]
    decoder_tokens: list[int]  # for a model with an encoder, which then gets `tokens`


class Tokenization(NamedTuple):
    plain: list[list[int]]  # of each text, with nothing added
    framed: list[int]  # of the first text, with the tokens that the file adds around one
    stops: set[int]


@contextmanager
def _loaded(path: str, name: str, **settings: object) -> Iterator[tuple[Library, Any]]:
    library = Library(name)
    parameters = library.llama.llama_model_default_params()
    for key, value in {"n_gpu_layers": 0, "use_extra_bufts": False, **settings}.items():
        setattr(parameters, key, value)
    model = library.llama.llama_model_load_from_file(os.fsencode(path), parameters)
    if not model:
        raise library.error("load")
    yield library, model
    library.llama.llama_model_free(model)


def check_loading(path: str, name: str) -> None:
    """Have llama.cpp check the whole file's keys, names and shapes, without reading its weights."""
    with _loaded(path, name, no_alloc=True, load_mode=0):  # which maps nothing
        pass


def tokenize(path: str, name: str, texts: Sequence[str]) -> Tokenization:
    with _loaded(path, name, vocab_only=True) as (library, model):
        llama = library.llama
        vocabulary = llama.llama_model_get_vocab(model)

        def ids(text: str, framed: bool) -> list[int]:
            data = text.encode()
            room = (llama.llama_token * (4 * len(data) + 16))()
            count = llama.llama_tokenize(vocabulary, data, len(data), room, len(room), framed, True)
            return list(room[:count])

        numbers = range(llama.llama_vocab_n_tokens(vocabulary))
        stops = {number for number in numbers if llama.llama_vocab_is_eog(vocabulary, number)}
        return Tokenization([ids(text, False) for text in texts], ids(texts[0], True), stops)


def compute(
    runs: Mapping[str, Sequence[Input]], name: str, output: Output, threads: int
) -> list[Floats]:
    """Run each path's file on its inputs, and return a row for each token or pooled text."""
    results = []
    for path, inputs in runs.items():
        with _loaded(path, name) as (library, model):
            results += [_run(library, model, each, output, threads) for each in inputs]
    return results


def _run(library: Library, model: Any, given: Input, output: Output, threads: int) -> Floats:
    llama, (tokens, decoder_tokens) = library.llama, given
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = max(len(tokens), 64)
    if output == "logits" and not decoder_tokens:
        parameters.n_ubatch = min(parameters.n_batch, _BATCH)
    parameters.n_threads = parameters.n_threads_batch = threads
    parameters.type_k = parameters.type_v = 0  # float32
    parameters.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    parameters.op_offload = False
    parameters.embeddings = output != "logits"
    if output == "states":
        parameters.pooling_type = llama.LLAMA_POOLING_TYPE_NONE
    elif output == "scores":  # as llama-server's --reranking does
        parameters.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
    context = llama.llama_init_from_model(model, parameters)
    if not context:
        raise library.error("run")

    def feed(function: Any, numbers: list[int]) -> None:
        batch = llama.llama_batch_init(len(numbers), 0, 1)
        batch.n_tokens = len(numbers)
        for place, number in enumerate(numbers):
            batch.token[place], batch.pos[place], batch.logits[place] = number, place, True
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        if function(context, batch):
            raise library.error("run")
        llama.llama_synchronize(context)
        llama.llama_batch_free(batch)

    feed(llama.llama_encode if llama.llama_model_has_encoder(model) else llama.llama_decode, tokens)
    if decoder_tokens:
        feed(llama.llama_decode, decoder_tokens)
    rows, width = len(decoder_tokens or tokens), llama.llama_model_n_embd_out(model)
    if output == "logits":
        address = llama.llama_get_logits(context)
        width = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    elif llama.llama_pooling_type(context) == llama.LLAMA_POOLING_TYPE_NONE:
        address = llama.llama_get_embeddings(context)
    else:
        address, rows = llama.llama_get_embeddings_seq(context, 0), 1
        width = llama.llama_model_n_cls_out(model) if output == "scores" else width
    values: Floats = np.ctypeslib.as_array(address, (rows, width)).copy()
    llama.llama_free(context)
    return values
