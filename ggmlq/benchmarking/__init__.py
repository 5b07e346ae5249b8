"""`bench`: timing the kernels beside their peers. The project's benchmarks build on it."""
