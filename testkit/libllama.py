"""Running files in the newer llama.cpp of llama-cpp-python, to compare them with each other."""

from functools import partial

import numpy as np

from ggmlq.measuring.child import run_in_child
from ggmlq.verification.llama_cpp import Input, compute, tokenize


def outputs(paths, tokens, output="logits", decoder_tokens=()):
    """Each file's, from one child process."""
    runs = {str(path): [Input(list(tokens), list(decoder_tokens))] for path in paths}
    return run_in_child(partial(compute, runs, "a file", output, 1), "a file")


def token_ids(path, text):
    """With the special tokens that the file asks for."""
    return run_in_child(partial(tokenize, str(path), str(path), [text]), str(path)).framed


def relative_error(actual, expected):
    """The RMS difference, over the spread of what was expected."""
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std())
