"""Benchmarks, and the real models and peers that the tests share with them."""
