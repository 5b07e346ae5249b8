# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""The C kernels: buffers in, the GIL released, a status turned into an exception."""

from libc.stdint cimport uint8_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cdef enum:
    F32 = 0
    F16 = 1
    BF16 = 30

cdef extern from "ggmlq.h" nogil:
    ctypedef enum ggmlq_status:
        GGMLQ_OK, GGMLQ_BAD_ARGUMENT, GGMLQ_NOT_FINITE, GGMLQ_TOO_LARGE
    enum: GGMLQ_BINS, GGMLQ_FEEDBACK_ROWS
    ctypedef struct ggmlq_backend:
        pass
    ctypedef struct ggmlq_format:
        const char *name
        int id
        size_t block_size, block_bytes
    ctypedef struct ggmlq_blocks:
        int type
        const void *data
        size_t bytes
    ctypedef struct ggmlq_importance:
        const float *values
        size_t columns
    ctypedef struct ggmlq_trials:
        int count
        float first, step
    ctypedef struct ggmlq_trial_plan:
        ggmlq_trials peaks, opposite_peaks, widths, shifts, scales, wider_scales
        ggmlq_trials top_multipliers, wider_tops, top_margins
        int refits, rungs, neighbours
    ctypedef struct ggmlq_tuning:
        float emphasis, emphasis_with_importance, scale_per_rms, scale_per_peak
        ggmlq_trial_plan efforts[4]
    ctypedef struct ggmlq_search:
        int effort
        const ggmlq_tuning *tuning
    ctypedef struct ggmlq_difference:
        double signal, noise, largest_error
        uint64_t not_finite
    ctypedef struct ggmlq_outcome:
        ggmlq_difference difference
        uint64_t counts[GGMLQ_BINS]
    ctypedef struct ggmlq_inputs:
        const float *importance
        const float *correlations
        size_t columns, rank
        float damping, floor, least_gain
        int grouped
    ctypedef struct ggmlq_feedback_bytes:
        size_t plan, scratch_to_prepare, scratch_to_convert

    const ggmlq_backend *ggmlq_backend_at(size_t)
    const char *ggmlq_backend_name(const ggmlq_backend *)
    const ggmlq_format *ggmlq_format_at(size_t)
    const ggmlq_tuning *ggmlq_tuning_of(int)
    ggmlq_status ggmlq_convert(const ggmlq_backend *, ggmlq_blocks, int, void *, size_t,
                               ggmlq_importance, ggmlq_search, int, size_t *)
    ggmlq_status ggmlq_convert_and_measure(const ggmlq_backend *, ggmlq_blocks, int, void *, size_t,
                                           ggmlq_importance, int, ggmlq_outcome *, size_t *)
    ggmlq_status ggmlq_compare(const ggmlq_backend *, ggmlq_blocks, ggmlq_blocks, ggmlq_importance,
                               ggmlq_difference *)
    ggmlq_status ggmlq_histogram(const ggmlq_backend *, ggmlq_blocks, uint64_t *)
    ggmlq_feedback_bytes ggmlq_feedback_size(const ggmlq_backend *, size_t, size_t)
    void ggmlq_prepare_feedback(const ggmlq_backend *, const ggmlq_inputs *, void *, void *)
    ggmlq_status ggmlq_convert_with_feedback(const ggmlq_backend *, ggmlq_blocks, int, void *,
                                             size_t, const void *, void *, int, size_t *)
    void ggmlq_add_product(const ggmlq_backend *, float *, const float *, const float *, size_t,
                           size_t, size_t)
    ggmlq_status ggmlq_row_energies(const ggmlq_backend *, ggmlq_blocks, const float *, size_t,
                                    float *)
    void ggmlq_transpose(const ggmlq_backend *, const void *, size_t, void *, size_t, size_t, size_t,
                         size_t)


FEEDBACK_ROWS = GGMLQ_FEEDBACK_ROWS


class RefusedValue(Exception):
    """Its one argument is the index of a weight that is not finite, or too large."""


def formats():
    cdef const ggmlq_format *row
    rows = []
    while (row := ggmlq_format_at(len(rows))) != NULL:
        rows.append((row.name.decode(), row.id, row.block_size, row.block_bytes))
    return rows


def tuning(int type):
    """A searched format's tuned constants, as nested dictionaries."""
    cdef const ggmlq_tuning *found = ggmlq_tuning_of(type)
    if found == NULL:
        raise ValueError("this format has no search")
    cdef ggmlq_tuning copy = found[0]
    return copy


def backends():
    cdef const ggmlq_backend *backend
    found = []
    while (backend := ggmlq_backend_at(len(found))) != NULL:
        wrapper = <Backend>Backend.__new__(Backend)
        wrapper.kernels = backend
        wrapper.name = ggmlq_backend_name(backend).decode()
        found.append(wrapper)
    return found


def skip_strings(const uint8_t[::1] data not None, size_t at, size_t count, size_t width):
    """Step over strings with `width`-byte lengths, while `data` holds those. A vocabulary is long.

    Returns the position reached, which may be beyond the data, and how many strings are left.
    """
    cdef size_t size = data.shape[0]
    cdef uint64_t length = 0
    if width > sizeof(length):
        check(GGMLQ_BAD_ARGUMENT)
    while count and at <= size and width <= size - at:
        memcpy(&length, &data[at], width)
        count -= 1
        if length > size:
            return at + width + <object>length, count
        at += width + <size_t>length
    return at, count


cdef ggmlq_blocks as_blocks(const uint8_t[::1] data, int type) noexcept:
    return ggmlq_blocks(type, &data[0], <size_t>data.shape[0])


cdef ggmlq_importance as_importance(const float[::1] values) noexcept:
    if values is None:
        return ggmlq_importance(NULL, 0)
    return ggmlq_importance(&values[0], <size_t>values.shape[0])


cdef tuple as_tuple(ggmlq_difference sums):
    return sums.signal, sums.noise, sums.largest_error, sums.not_finite


cdef check(ggmlq_status status, size_t culprit=0):
    if status == GGMLQ_BAD_ARGUMENT:
        raise ValueError("the buffers do not fit their types")
    if status != GGMLQ_OK:
        raise RefusedValue(culprit)


cdef class Backend:
    cdef const ggmlq_backend *kernels
    cdef readonly str name

    def __init__(self):
        raise TypeError("use backends()")

    def convert(self, const uint8_t[::1] source not None, int source_type,
                uint8_t[::1] out not None, int out_type, const float[::1] importance=None,
                int effort=1, bint streaming=False, dict tuning=None):
        """`tuning` replaces the format's own, so that other constants can be tried."""
        cdef ggmlq_search search = ggmlq_search(effort, NULL)
        cdef ggmlq_tuning replacement
        if tuning is not None:
            replacement = <object>tuning
            search.tuning = &replacement
        cdef ggmlq_blocks blocks = as_blocks(source, source_type)
        cdef ggmlq_importance weights = as_importance(importance)
        cdef size_t culprit = 0
        with nogil:
            status = ggmlq_convert(self.kernels, blocks, out_type, &out[0], <size_t>out.shape[0],
                                   weights, search, streaming, &culprit)
        check(status, culprit)

    def convert_and_measure(self, const uint8_t[::1] source not None, int source_type,
                            uint8_t[::1] out not None, int out_type,
                            const float[::1] importance=None, int effort=1):
        """Returns what `compare`, with no importance, and `histogram` would."""
        cdef ggmlq_blocks blocks = as_blocks(source, source_type)
        cdef ggmlq_importance weights = as_importance(importance)
        cdef ggmlq_outcome outcome
        cdef size_t culprit = 0
        with nogil:
            status = ggmlq_convert_and_measure(self.kernels, blocks, out_type, &out[0],
                                               <size_t>out.shape[0], weights, effort, &outcome,
                                               &culprit)
        check(status, culprit)
        return as_tuple(outcome.difference), [outcome.counts[i] for i in range(GGMLQ_BINS)]

    def compare(self, const uint8_t[::1] a not None, int a_type, const uint8_t[::1] b not None,
                int b_type, const float[::1] importance=None):
        cdef ggmlq_blocks first = as_blocks(a, a_type), second = as_blocks(b, b_type)
        cdef ggmlq_importance weights = as_importance(importance)
        cdef ggmlq_difference result
        with nogil:
            status = ggmlq_compare(self.kernels, first, second, weights, &result)
        check(status)
        return as_tuple(result)

    def histogram(self, const uint8_t[::1] data not None, int type):
        cdef ggmlq_blocks blocks = as_blocks(data, type)
        cdef uint64_t counts[GGMLQ_BINS]
        with nogil:
            status = ggmlq_histogram(self.kernels, blocks, counts)
        check(status)
        return [counts[i] for i in range(GGMLQ_BINS)]

    def add_product(self, float[:, ::1] matrix not None, const float[:, ::1] left not None,
                    const float[:, ::1] right not None):
        cdef size_t rows = left.shape[0], rank = left.shape[1], columns = right.shape[1]
        if (matrix.shape[0], right.shape[0], matrix.shape[1]) != (rows, rank, columns):
            check(GGMLQ_BAD_ARGUMENT)
        with nogil:
            ggmlq_add_product(self.kernels, &matrix[0, 0], &left[0, 0], &right[0, 0], rows, rank,
                              columns)

    def row_energies(self, const float[:, ::1] matrix not None, const float[::1] weights not None,
                     float[::1] out not None):
        cdef size_t rows = matrix.shape[0], columns = matrix.shape[1]
        if (out.shape[0], weights.shape[0]) != (rows, columns):
            check(GGMLQ_BAD_ARGUMENT)
        if columns == 0:
            out[:] = 0
            return
        cdef ggmlq_blocks blocks = ggmlq_blocks(F32, &matrix[0, 0], rows * columns * sizeof(float))
        cdef ggmlq_status status
        with nogil:
            status = ggmlq_row_energies(self.kernels, blocks, &weights[0], columns, &out[0])
        check(status)

    def transpose(self, const uint8_t[:, :] matrix not None, uint8_t[:, :] out not None,
                  size_t item_bytes):
        """Both are rows of bytes, which may lie any distance apart."""
        cdef size_t rows = matrix.shape[0], columns = out.shape[0]
        sizes = (matrix.shape[1], out.shape[1]) == (columns * item_bytes, rows * item_bytes)
        dense = matrix.strides[1] == out.strides[1] == 1 and min(matrix.strides[0], out.strides[0]) >= 0
        if not (item_bytes in (2, 4) and sizes and dense):
            check(GGMLQ_BAD_ARGUMENT)
        with nogil:
            ggmlq_transpose(self.kernels, &matrix[0, 0], <size_t>matrix.strides[0], &out[0, 0],
                            <size_t>out.strides[0], rows, columns, item_bytes)


cdef void *allocate(size_t size) except NULL:
    cdef void *memory = malloc(size)
    if memory == NULL:
        raise MemoryError(f"a kernel needs {size} bytes to work in")
    return memory


cdef class FeedbackPlan:
    """What error feedback knows of one input. It holds pointers, so it owns its memory."""

    cdef const ggmlq_backend *kernels
    cdef void *plan
    cdef ggmlq_feedback_bytes sizes

    def __cinit__(self, Backend backend not None, const float[::1] importance not None,
                  const float[:, ::1] correlations not None, float damping, float floor,
                  float least_gain, bint grouped):
        cdef size_t columns = correlations.shape[0], rank = correlations.shape[1]
        if columns == 0 or rank == 0 or <size_t>importance.shape[0] != columns:
            check(GGMLQ_BAD_ARGUMENT)
        cdef ggmlq_inputs inputs = ggmlq_inputs(&importance[0], &correlations[0, 0], columns, rank,
                                                damping, floor, least_gain, grouped)
        self.kernels = backend.kernels
        self.sizes = ggmlq_feedback_size(self.kernels, columns, rank)
        self.plan = allocate(self.sizes.plan)
        cdef void *scratch = allocate(self.sizes.scratch_to_prepare)
        with nogil:
            ggmlq_prepare_feedback(self.kernels, &inputs, self.plan, scratch)
            free(scratch)

    def __dealloc__(self):
        free(self.plan)

    def convert(self, const uint8_t[::1] source not None, int source_type,
                uint8_t[::1] out not None, int out_type, int effort=1):
        cdef ggmlq_blocks blocks = as_blocks(source, source_type)
        cdef size_t culprit = 0
        cdef void *scratch = allocate(self.sizes.scratch_to_convert)
        with nogil:
            status = ggmlq_convert_with_feedback(self.kernels, blocks, out_type, &out[0],
                                                 <size_t>out.shape[0], self.plan, scratch, effort,
                                                 &culprit)
            free(scratch)
        check(status, culprit)


include "_linear.pxi"
include "_row_reader.pxi"
include "_uniform.pxi"
