# A running model's linear layers, applied in 16-bit integers, and its attention.

from libc.stdint cimport uint16_t

cdef extern from "ggmlq.h" nogil:
    enum: GGMLQ_LINEAR_COLUMNS, GGMLQ_LINEAR_PANEL, GGMLQ_ATTENTION_STEP
    ctypedef struct ggmlq_batch:
        const float *inputs
        float *outputs
        size_t tokens, columns, output_step

    size_t ggmlq_linear_scratch(const ggmlq_backend *, size_t)
    ggmlq_status ggmlq_apply_linear(const ggmlq_backend *, ggmlq_blocks, float *,
                                    const ggmlq_batch *, void *)

    ctypedef struct ggmlq_cache:
        const uint16_t *halves
        size_t width, cell_step

    ctypedef struct ggmlq_attention:
        const float *queries
        size_t query_step
        ggmlq_cache keys, values
        const uint16_t *mask
        size_t cells, heads, cached_heads
        float scale
        float *outputs

    size_t ggmlq_attention_scratch(const ggmlq_attention *)
    ggmlq_status ggmlq_attend(const ggmlq_backend *, const ggmlq_attention *, float *)


LINEAR_COLUMNS, LINEAR_PANEL = GGMLQ_LINEAR_COLUMNS, GGMLQ_LINEAR_PANEL
ATTENTION_STEP = GGMLQ_ATTENTION_STEP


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


def attend(Backend backend not None, const float[:, :, :, :] queries not None,
           const uint16_t[:, :, :, :] keys not None, const uint16_t[:, :, :, :] values not None,
           const uint16_t[:, :, :] mask not None, float scale, float[:, :, :, :] outputs not None):
    """Queries and outputs are (sequences, tokens, heads, width), the F16 keys and values
    (sequences, cells, cached heads, width), and the F16 mask (sequences, tokens, cells)."""
    cdef Py_ssize_t sequences = queries.shape[0], tokens = queries.shape[1], sequence, token
    heads, cells, cached_heads = queries.shape[2], keys.shape[1], keys.shape[2]
    key_width, value_width = queries.shape[3], outputs.shape[3]
    if (
        (keys.shape[0], keys.shape[3]) != (sequences, key_width)
        or tuple(values.shape)[:4] != (sequences, cells, cached_heads, value_width)
        or tuple(mask.shape)[:3] != (sequences, tokens, cells)
        or tuple(outputs.shape)[:3] != (sequences, tokens, heads)
        or (queries.strides[3], keys.strides[3], values.strides[3]) != (4, 2, 2)
        or (mask.strides[2], outputs.strides[3]) != (2, 4)
        or (heads > 1 and outputs.strides[2] != 4 * value_width)
        or (cached_heads > 1 and keys.strides[2] != 2 * key_width)
        or (cached_heads > 1 and values.strides[2] != 2 * value_width)
        or min(queries.strides[2], keys.strides[1], values.strides[1]) < 0
    ):
        check(GGMLQ_BAD_ARGUMENT)
    cdef ggmlq_attention one = ggmlq_attention(
        NULL, queries.strides[2] // 4, ggmlq_cache(NULL, key_width, keys.strides[1] // 2),
        ggmlq_cache(NULL, value_width, values.strides[1] // 2), NULL, cells, heads, cached_heads,
        scale, NULL)
    cdef float *scratch = <float *>allocate(4 * ggmlq_attention_scratch(&one))
    cdef ggmlq_status status = GGMLQ_OK
    with nogil:
        for sequence in range(sequences):
            one.keys.halves = &keys[sequence, 0, 0, 0]
            one.values.halves = &values[sequence, 0, 0, 0]
            for token in range(tokens):
                one.queries, one.mask = &queries[sequence, token, 0, 0], &mask[sequence, token, 0]
                one.outputs = &outputs[sequence, token, 0, 0]
                status = ggmlq_attend(backend.kernels, &one, scratch)
        free(scratch)
    check(status)
