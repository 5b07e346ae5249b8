"""Helpers, model builders and oracles for both the tests and the benchmarks. It imports neither."""
