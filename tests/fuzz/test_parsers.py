"""The quick, seeded form of the fuzzers: valid inputs with a few edits each."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .targets import PARSERS, Workbench

NUMBERS = [0, 1, 2, 8, 9, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
INSERTIONS = st.one_of(
    st.binary(max_size=3),
    st.sampled_from([n.to_bytes(4 if n < 2**32 else 8, "little") for n in NUMBERS]),
    st.sampled_from([b"-1", b"1e999", b"null", b"[", b"{", b'"', b"\\", b"99999999999", b"\n"]),
)
# Most of a parser's decisions lie near the start.
EDITS = st.tuples(st.integers(0, 200) | st.integers(0, 4000), INSERTIONS, st.booleans())


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("parser", PARSERS)
def test_seeds_are_valid(bench, parser):
    assert all(bench.run(parser, seed) for seed in bench.seeds(parser))


@pytest.mark.parametrize("parser", PARSERS)
@settings(max_examples=80)
@given(choice=st.integers(0, 11), edits=st.lists(EDITS, min_size=1, max_size=3))
def test_any_input_gives_a_result_or_a_ggmlq_error(bench, parser, choice, edits):
    seeds = bench.seeds(parser)
    data = bytearray(seeds[choice % len(seeds)])
    for position, insertion, overwrite in edits:
        at = position % len(data)
        data[at : at + len(insertion) * overwrite] = insertion
    tracemalloc.start()
    try:
        bench.run(parser, data)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
