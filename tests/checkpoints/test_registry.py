"""Families are loaded on demand, by what their files name."""

from ggmlq.checkpoints.registry import (
    all_families,
    by_model_type,
    legacy_dialects,
    with_architecture,
    with_model_type,
)
from testkit.runnable import write_decoder
from testkit.support import run_python


def test_each_family_is_found_without_loading_the_others():
    for family in all_families():
        if family.loader:
            assert family.loader.dialect in legacy_dialects()
        else:
            assert family in with_architecture(family.architecture), "state its architecture"
    for name, family in by_model_type().items():
        assert with_model_type(name) is family


def test_a_small_job_loads_little(tmp_path):
    write_decoder(tmp_path / "in.gguf")
    code = "ggmlq.quantize_file(*sys.argv[1:], 'q8_0'); print(*sys.modules)"
    loaded = run_python(code, tmp_path / "in.gguf", tmp_path / "out.gguf").stdout.split()
    assert "ggmlq.checkpoints.families.llama" in loaded
    unneeded = "families.gemma families.whisper sources.checkpoint planning.size.fitting"
    assert not {f"ggmlq.{name}" for name in unneeded.split()} & set(loaded)
