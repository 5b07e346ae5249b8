# A linear layer, applied in 16-bit integers.

cdef extern from "ggmlq.h" nogil:
    enum: GGMLQ_LINEAR_COLUMNS, GGMLQ_LINEAR_PANEL
    ctypedef struct ggmlq_batch:
        const float *inputs
        float *outputs
        size_t tokens, columns, output_step

    size_t ggmlq_linear_scratch(const ggmlq_backend *, size_t)
    ggmlq_status ggmlq_apply_linear(const ggmlq_backend *, ggmlq_blocks, float *,
                                    const ggmlq_batch *, void *)


LINEAR_COLUMNS, LINEAR_PANEL = GGMLQ_LINEAR_COLUMNS, GGMLQ_LINEAR_PANEL


def apply_linear(Backend backend not None, const uint8_t[:, ::1] weights not None, int type,
                 float[:, ::1] steps not None, const float[:, ::1] inputs not None,
                 float[:, :] outputs not None):
    """outputs = inputs @ weights.T, where `outputs` may be some columns of a wider array."""
    cdef size_t tokens = inputs.shape[0], columns = inputs.shape[1], rows = weights.shape[0]
    row_bytes = columns * (4 if type == 0 else 2)
    if (outputs.shape[0], outputs.shape[1], weights.shape[1]) != (tokens, rows, row_bytes):
        check(GGMLQ_BAD_ARGUMENT)
    if (steps.shape[0], steps.shape[1]) != (rows, (columns + LINEAR_PANEL - 1) // LINEAR_PANEL):
        check(GGMLQ_BAD_ARGUMENT)
    if (rows > 1 and outputs.strides[1] != 4) or outputs.strides[0] < 0 or outputs.strides[0] % 4:
        check(GGMLQ_BAD_ARGUMENT)
    cdef ggmlq_blocks blocks = ggmlq_blocks(type, &weights[0, 0], rows * weights.shape[1])
    cdef ggmlq_batch batch = ggmlq_batch(&inputs[0, 0], &outputs[0, 0], tokens, columns,
                                         outputs.strides[0] // 4)
    cdef void *scratch = allocate(ggmlq_linear_scratch(backend.kernels, tokens))
    with nogil:
        status = ggmlq_apply_linear(backend.kernels, blocks, &steps[0, 0], &batch, scratch)
        free(scratch)
    check(status)
