"""The newer llama.cpp that llama-cpp-python holds, in a child process, since it may abort."""

import ctypes
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    path: object
    tokens: list | None = None  # to run; by default those of `text`
    text: str = ""  # to tokenize, with the special tokens that the file asks for
    output: str = "logits"  # or "embeddings" (pooled as the file says), or "tokens" alone
    context: int = 0  # at least the tokens' number; longrope picks its factors by this
    decoder_tokens: list | None = None  # then `tokens` go to the encoder, as for T5


class Reply(NamedTuple):
    tokens: list
    values: np.ndarray | None  # a row for each token, or one pooled vector


def run_all(requests):
    """One process serves them all. Attention and its cache are in float32."""
    from .peers import UnavailableError

    if importlib.util.find_spec("llama_cpp") is None:
        raise UnavailableError("llama-cpp-python is not installed")
    plain = [request._replace(path=str(request.path))._asdict() for request in requests]
    command = [sys.executable, "-P", __file__]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(command, input=pickle.dumps(plain), capture_output=True, env=quiet)
    if done.returncode:
        raise RuntimeError(f"libllama failed:\n{done.stderr.decode(errors='replace')[-2500:]}")
    return [Reply(*reply) for reply in pickle.loads(done.stdout)]


def logits(path, tokens, **options):
    return run_all([Request(path, list(tokens), **options)])[0].values


def token_ids(path, text):
    return run_all([Request(path, text=text, output="tokens")])[0].tokens


def relative_error(actual, expected):
    """The RMS difference, over the spread of what was expected."""
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std())


def _tokenize(llama, vocabulary, text):
    data = text.encode()
    ids = (llama.llama_token * (4 * len(data) + 8))()
    return ids[: llama.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]


def _feed(llama, context, tokens, call):
    batch = llama.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for place, token in enumerate(tokens):
        batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
        batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
    if status := call(context, batch):
        sys.exit(f"running the model gave status {status}")
    llama.llama_batch_free(batch)


def _copied(pointer, *shape):
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float)), shape).copy()


def _evaluate(llama, model, request, tokens):
    options = llama.llama_context_default_params()
    options.n_batch = options.n_ubatch = max(len(tokens), len(request.decoder_tokens or ()), 32)
    options.n_ctx = max(request.context, options.n_batch)
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = options.flash_attn_type = 0
    options.embeddings = request.output == "embeddings"
    context = llama.llama_init_from_model(model, options)
    if not context:
        sys.exit(f"no context for {request.path}")
    encodes = llama.llama_model_has_encoder(model)
    _feed(llama, context, tokens, llama.llama_encode if encodes else llama.llama_decode)
    if request.decoder_tokens:
        tokens = request.decoder_tokens
        _feed(llama, context, tokens, llama.llama_decode)
    pooling, width = llama.llama_pooling_type(context), llama.llama_model_n_embd_out(model)
    if request.output == "logits":
        count = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        values = _copied(llama.llama_get_logits(context), len(tokens), count)
    elif pooling == llama.LLAMA_POOLING_TYPE_NONE:
        values = _copied(llama.llama_get_embeddings(context), len(tokens), width)
    else:
        ranks = pooling == llama.LLAMA_POOLING_TYPE_RANK
        size = llama.llama_model_n_cls_out(model) if ranks else width
        values = _copied(llama.llama_get_embeddings_seq(context, 0), size)
    llama.llama_free(context)
    return values


def _serve(llama, request):
    options = llama.llama_model_default_params()
    options.n_gpu_layers, options.vocab_only = 0, request.output == "tokens"
    # The kernels for Intel's AMX crash under some compilers.
    options.use_extra_bufts = b"AMX_INT8 = 1" not in llama.llama_print_system_info()
    model = llama.llama_model_load_from_file(request.path.encode(), options)
    if not model:
        sys.exit(f"{Path(request.path)} does not load")
    tokens = request.tokens or _tokenize(llama, llama.llama_model_get_vocab(model), request.text)
    values = None if options.vocab_only else _evaluate(llama, model, request, tokens)
    llama.llama_model_free(model)
    return tokens, values


if __name__ == "__main__":
    import llama_cpp

    llama_cpp.llama_backend_init()
    asked = [Request(**fields) for fields in pickle.load(sys.stdin.buffer)]
    pickle.dump([_serve(llama_cpp, request) for request in asked], sys.stdout.buffer)
