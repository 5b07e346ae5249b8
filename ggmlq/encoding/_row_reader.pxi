# Reading, merging, encoding and measuring many rows in one call, in steps that stay in the cache.

from libc.stdint cimport int64_t
from libc.string cimport memset

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define read_at(file, out, count, offset) ((Py_ssize_t)-1)
    #else
    #include <unistd.h>
    #define read_at(file, out, count, offset) pread(file, out, count, (off_t)(offset))
    #endif
    """
    Py_ssize_t read_at(int file, void *out, size_t count, int64_t offset)

cdef enum:
    F32 = 0


cdef void add_outcome(ggmlq_outcome *total, const ggmlq_outcome *part) noexcept nogil:
    total.difference.signal += part.difference.signal
    total.difference.noise += part.difference.noise
    total.difference.not_finite += part.difference.not_finite
    total.difference.largest_error = max(total.difference.largest_error,
                                         part.difference.largest_error)
    for code in range(GGMLQ_BINS):
        total.counts[code] += part.counts[code]


cdef class RowReader:
    """The rows of a file that `numbers` lists, plus `left` times `right` if those are given.

    Its methods give None or False for any trouble, which the caller finds again with plain reads.
    """

    cdef const ggmlq_backend *kernels
    cdef int file, type
    cdef int64_t offset
    cdef size_t row_bytes, columns, step, rows
    cdef const int64_t[::1] numbers
    cdef const float[:, ::1] left, right
    cdef bint has_product
    cdef uint8_t *stored
    cdef float *floats

    def __cinit__(self, Backend backend not None, int file, int64_t offset, int type,
                  size_t row_bytes, size_t columns, size_t step,
                  const int64_t[::1] numbers not None, const float[:, ::1] left=None,
                  const float[:, ::1] right=None):
        self.kernels, self.file, self.offset, self.type = backend.kernels, file, offset, type
        self.row_bytes, self.columns, self.step = row_bytes, columns, step
        self.numbers, self.rows = numbers, numbers.shape[0]
        self.left, self.right, self.has_product = left, right, left is not None
        if min(row_bytes, columns, step, self.rows) == 0 or (left is None) != (right is None):
            check(GGMLQ_BAD_ARGUMENT)
        if self.has_product:
            if (<size_t>left.shape[0] != self.rows or left.shape[1] != right.shape[0]
                    or <size_t>right.shape[1] != columns):
                check(GGMLQ_BAD_ARGUMENT)
        self.stored = <uint8_t *>allocate(step * row_bytes)
        self.floats = <float *>allocate(step * columns * sizeof(float))

    def __dealloc__(self):
        free(self.stored)
        free(self.floats)

    cdef bint read(self, size_t first, size_t count) noexcept nogil:
        cdef size_t row = 0, run, size
        while row < count:
            run = 1
            while row + run < count and (self.numbers[first + row + run]
                                         == self.numbers[first + row + run - 1] + 1):
                run += 1
            size = run * self.row_bytes
            if read_at(self.file, self.stored + row * self.row_bytes, size,
                       self.offset + self.numbers[first + row] * <int64_t>self.row_bytes
                       ) != <Py_ssize_t>size:
                return False
            row += run
        return True

    cdef bint fetch(self, size_t first, size_t count, bint as_floats,
                    ggmlq_blocks *blocks) noexcept nogil:
        cdef size_t culprit = 0, size = count * self.columns * sizeof(float)
        if not self.read(first, count):
            return False
        blocks[0] = ggmlq_blocks(self.type, self.stored, count * self.row_bytes)
        if not (as_floats or self.has_product):
            return True
        if ggmlq_convert(self.kernels, blocks[0], F32, self.floats, size, ggmlq_importance(NULL, 0),
                         ggmlq_search(1, NULL), False, &culprit) != GGMLQ_OK:
            return False
        if self.has_product:
            ggmlq_add_product(self.kernels, self.floats, &self.left[first, 0], &self.right[0, 0],
                              count, self.left.shape[1], self.columns)
        blocks[0] = ggmlq_blocks(F32, self.floats, size)
        return True

    def row_energies(self, const float[::1] weights not None, float[::1] out not None):
        cdef size_t first = 0, count
        cdef ggmlq_blocks blocks
        if <size_t>out.shape[0] != self.rows or <size_t>weights.shape[0] != self.columns:
            check(GGMLQ_BAD_ARGUMENT)
        with nogil:
            while first < self.rows:
                count = min(self.step, self.rows - first)
                if not self.fetch(first, count, True, &blocks):
                    break
                ggmlq_row_energies(self.kernels, self.floats, &weights[0], count, self.columns,
                                   &out[first])
                first += count
        return first == self.rows

    def encode(self, uint8_t[::1] out not None, int type, const float[::1] importance, int effort,
               FeedbackPlan feedback):
        """Returns what `convert_and_measure` does."""
        cdef size_t first = 0, count, culprit = 0, out_row = <size_t>out.shape[0] // self.rows
        cdef ggmlq_importance weights = as_importance(importance)
        cdef ggmlq_blocks source, encoded
        cdef ggmlq_outcome total, part
        cdef ggmlq_status status
        cdef void *plan = NULL
        cdef void *scratch = NULL
        if feedback is not None:
            plan, scratch = feedback.plan, allocate(feedback.sizes.scratch_to_convert)
        with nogil:
            memset(&total, 0, sizeof(total))
            while first < self.rows:
                count = min(self.step, self.rows - first)
                if not self.fetch(first, count, False, &source):
                    break
                encoded = ggmlq_blocks(type, &out[first * out_row], count * out_row)
                if plan == NULL:
                    status = ggmlq_convert_and_measure(self.kernels, source, type,
                                                       <void *>encoded.data, encoded.bytes, weights,
                                                       effort, &part, &culprit)
                else:
                    status = ggmlq_convert_with_feedback(self.kernels, source, type,
                                                         <void *>encoded.data, encoded.bytes, plan,
                                                         scratch, effort, &culprit)
                if status != GGMLQ_OK:
                    break
                if plan != NULL:
                    ggmlq_compare(self.kernels, source, encoded, ggmlq_importance(NULL, 0),
                                  &part.difference)
                    ggmlq_histogram(self.kernels, encoded, part.counts)
                add_outcome(&total, &part)
                first += count
            free(scratch)
        if first < self.rows:
            return None
        return as_tuple(total.difference), [total.counts[i] for i in range(GGMLQ_BINS)]
