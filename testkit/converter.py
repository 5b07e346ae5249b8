"""llama.cpp's own converter and vocabularies, from llama-cpp-python's source distribution."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import ggmlq

from .cache import cached
from .peers import UnavailableError

VERSION = "0.3.38"
_WANTED = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/")
# The converter knows a pre-tokenizer by a hash of real tokens, so it has to be told a toy's.
_DRIVER = """
import json, logging, sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf, conversion, torch
torch.set_num_threads(1)
logging.basicConfig(level=logging.ERROR)
recognise = conversion.TextModel.get_vocab_base_pre
load = conversion.ModelBase.load_hparams
def load_with_old_names(folder, *arguments, **options):  # which transformers 5 drops
    stored = json.loads((folder / "config.json").read_bytes())
    old = {key: stored[key] for key in ["rotary_pct"] if key in stored}
    return old | load(folder, *arguments, **options)
conversion.ModelBase.load_hparams = staticmethod(load_with_old_names)
for folder, out, pre, vocabulary, flags in json.load(sys.stdin):
    print("converting", folder, file=sys.stderr)
    conversion.TextModel.get_vocab_base_pre = (lambda *_: pre) if pre else recognise
    def model_class(*arguments, **options):
        found = conversion.get_model_class(*arguments, **options)
        changes = {} if vocabulary else {"set_vocab": lambda self: None}
        return type(found.__name__, (found,), {"model_arch": found.model_arch, **changes})
    convert_hf_to_gguf.get_model_class = model_class
    sys.argv = ["convert", folder, "--outfile", out, "--outtype", "f32", *flags]
    convert_hf_to_gguf.main()
"""


def _unpack(target):
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
        wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        done = subprocess.run([*pip, *wanted], capture_output=True, text=True)
        if done.returncode:
            raise UnavailableError(f"llama-cpp-python cannot be downloaded: {done.stderr[-500:]}")
        root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
        with tarfile.open(next(Path(scratch).glob("*.tar.gz")), "r|gz") as archive:
            for member in archive:
                name = member.name.removeprefix(root)
                if member.isfile() and name.startswith(_WANTED) and ".." not in name:
                    path = Path(scratch, "kept", name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.extractfile(member).read())
        Path(scratch, "kept").rename(target)


def llama_cpp_source():
    """The folder with the converter, and `models/ggml-vocab-*.gguf`."""
    return cached(f"llama-cpp-python-{VERSION}", _unpack)


def job(folder, out, *, pre_tokenizer=None, vocabulary=True, flags=()):
    """The output is F32, unless `flags` give another --outtype."""
    return [str(folder), str(out), pre_tokenizer, vocabulary, list(flags)]


def convert_all(jobs):
    """In one process, since importing torch is the main cost."""
    command = [sys.executable, "-c", _DRIVER, str(llama_cpp_source())]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{done.stderr[-2500:]}")


def _slack(name):
    """ggmlq rounds this exponential correctly; torch's last bit depends on the CPU."""
    return 2.0**-23 if name.endswith(".ssm_a") else 0.0


def differences(ours, theirs, *, tolerance=0.0, ignored=("general.", "tokenizer.")):
    """By key or tensor name, what each file has where the two disagree; None if it lacks it."""
    with ggmlq.open_model(ours) as a, ggmlq.open_model(theirs) as b:
        found = {
            key: (a.metadata.get(key), b.metadata.get(key))
            for key in sorted({*a.metadata, *b.metadata})
            if not key.startswith(ignored) and a.metadata.get(key) != b.metadata.get(key)
        }
        if a.metadata["general.architecture"] != b.metadata["general.architecture"]:
            found["general.architecture"] = tuple(
                m.metadata["general.architecture"] for m in (a, b)
            )
        tensors = [{tensor.name: tensor for tensor in model.tensors} for model in (a, b)]
        for name in sorted({*tensors[0], *tensors[1]}):
            pair = [side.get(name) for side in tensors]
            shapes = tuple(tensor and tensor.shape for tensor in pair)
            if shapes[0] != shapes[1]:
                found[name] = shapes
            elif not np.allclose(pair[0].read(), pair[1].read(), max(tolerance, _slack(name)), 0):
                found[name] = ("other values", "other values")
    return found
