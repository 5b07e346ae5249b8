import pytest

import ggmlq
from testkit.checkpoints import checkpoint
from testkit.support import float_tensors


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def llama(folder):
    checkpoint(folder)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def convert(out):
    """Gives the tensors of the file that a conversion wrote."""

    def run(source, target="f32", **options):
        ggmlq.quantize_file(source, out, target, threads=1, **options, force=True)
        return float_tensors(out)

    return run


@pytest.fixture
def refused(tmp_path):
    """Checks that a conversion is refused in these words, and that it writes nothing."""

    def run(words, source, target="q8_0", **options):
        before = set(tmp_path.iterdir())
        with pytest.raises(ggmlq.GgmlqError, match=words):
            ggmlq.quantize_file(source, tmp_path / "refused.gguf", target, **options)
        assert set(tmp_path.iterdir()) == before

    return run
