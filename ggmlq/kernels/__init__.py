"""The kernels, and the pieces and threads that they work on."""
