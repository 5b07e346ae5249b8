"""Asserting that a checkpoint's GGUF file is its model, with `ggmlq.verify_model`."""

import ggmlq


def assert_verified(folder, file, ceiling=1e-4, *, unchecked=(), **options):
    """Nothing differs or is skipped, and llama.cpp is within `ceiling` of transformers."""
    report = ggmlq.verify_model(folder, file, threads=1, **options)
    told = "\n".join(f"{f.outcome}: {f.subject}: {f.detail}" for f in report.findings)
    assert report.same and report.subjects("unchecked") == list(unchecked), told
    print(f"{folder.name}: {report.wiring_error:.1e}")
    assert report.wiring_error < ceiling, f"{report.wiring_error}\n{told}"
    return report


def assert_converts(folder, ceiling=1e-4, target="f32", *, tokens=None, **options):
    """Converts the checkpoint to `folder`/TARGET.gguf, and verifies that. Returns the report."""
    file = folder / f"{target}.gguf"
    ggmlq.quantize_file(folder, file, target, threads=1, force=True, **options)
    return assert_verified(folder, file, ceiling, tokens=tokens, **options)
