"""The estimate of llama.cpp's memory beside its own figures, for models of published sizes."""

from contextlib import closing

import pytest

from ggmlq.quantizing.projector import projector_path
from ggmlq.runtimes.cache import Cache
from ggmlq.runtimes.memory import memory_of_file, projector_memory
from ggmlq.source import SourceSpec
from testkit import full_size

pytestmark = pytest.mark.peer
CONTEXTS = (4096, 32768)
SEEING = [name for name, (_, sizes) in full_size.MODELS.items() if "text_config" in sizes]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    sources = {name: full_size.checkpoint(folder / name, name) for name in full_size.MODELS}
    return {n: str(full_size.write_headers(x, f"{x}.gguf", "q4_k_m")) for n, x in sources.items()}


@pytest.fixture(scope="module")
def in_library(files):
    cases = [(name, context) for name in files for context in CONTEXTS]
    figures = full_size.in_library(dict.fromkeys(files.values(), CONTEXTS))
    return dict(zip(cases, figures, strict=True))


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("name", full_size.MODELS)
def test_it_is_within_5_percent_and_never_under(files, in_library, name, context):
    weights, *in_programs = full_size.in_programs(files[name], context)
    with closing(SourceSpec(files[name]).open()) as model:
        if model.architecture == "gemma4":  # unless it maps the file, it loads the embedding twice
            weights -= next(t.nbytes for t in model.tensors if t.name == "token_embd.weight")
        estimate, cache = memory_of_file(model, context), Cache.of(model).size(context)
    builds = in_programs, in_library[name, context]
    assert [theirs for theirs, _ in builds] == pytest.approx([cache] * 2, abs=1 << 15)
    assert 1 <= estimate / (weights + max(map(sum, builds))) <= 1.05


@pytest.mark.parametrize("name", SEEING)
def test_a_projectors_buffers(files, name):
    path = projector_path(files[name])
    with closing(SourceSpec(path).open()) as projector:
        inputs = 1 + sum(projector.setting("clip.vision.is_deepstack_layers", []))
        width = inputs * projector.count_setting("vision.projection_dim")
        weights, estimate = projector.files.nbytes, projector_memory(projector, 0)
    theirs = full_size.projector_buffers(path, width)
    assert -(1 << 15) <= estimate - theirs <= 0.05 * weights
