# Reading, merging, encoding and measuring many rows in one call, in steps that stay in the cache.

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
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

ctypedef struct Encoding:
    int type, effort
    size_t row_bytes
    ggmlq_importance importance
    void *plan  # for feedback, or NULL
    void *scratch


cdef void add_outcome(ggmlq_outcome *total, const ggmlq_outcome *part) noexcept nogil:
    total.difference.signal += part.difference.signal
    total.difference.noise += part.difference.noise
    total.difference.not_finite += part.difference.not_finite
    total.difference.largest_error = max(total.difference.largest_error,
                                         part.difference.largest_error)
    for code in range(GGMLQ_BINS):
        total.counts[code] += part.counts[code]


cdef class Lent:
    """A contiguous array's memory. A typed view costs several times as much of the GIL."""

    cdef Py_buffer view

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Lent lent(array, int flags=PyBUF_SIMPLE):
    """None lends no bytes."""
    cdef Lent memory = Lent.__new__(Lent)
    if array is not None:
        PyObject_GetBuffer(array, &memory.view, flags)
    return memory


cdef bint holds(Lent memory, size_t count, size_t size) noexcept:
    return <size_t>memory.view.len == count * size


cdef Encoding plain_encoding(int type, int effort, size_t row_bytes, Lent importance) noexcept:
    cdef ggmlq_importance weights = ggmlq_importance(
        <const float *>importance.view.buf, <size_t>importance.view.len // sizeof(float))
    return Encoding(type, effort, row_bytes, weights, NULL, NULL)


cdef as_found(const ggmlq_outcome *total):
    return as_tuple(total.difference), [total.counts[i] for i in range(GGMLQ_BINS)]


cdef class RowReader:
    """A file's first rows, or those that `numbers` lists; plus `left` times `right`, if given.

    Its methods give None or False for any trouble, which the caller finds again with plain reads.
    """

    cdef const ggmlq_backend *kernels
    cdef int file, type
    cdef int64_t offset
    cdef size_t row_bytes, columns, step, rows, rank
    cdef Lent numbers, left, right
    cdef uint8_t *stored
    cdef float *floats

    def __cinit__(self, Backend backend not None, int file, int64_t offset, int type,
                  size_t row_bytes, size_t columns, size_t step, size_t rows, numbers=None,
                  left=None, right=None):
        self.kernels, self.file, self.offset, self.type = backend.kernels, file, offset, type
        self.row_bytes, self.columns, self.step, self.rows = row_bytes, columns, step, rows
        self.numbers, self.left, self.right = lent(numbers), lent(left), lent(right)
        if min(row_bytes, columns, step, rows) == 0:
            check(GGMLQ_BAD_ARGUMENT)
        self.rank = <size_t>self.right.view.len // (columns * sizeof(float))
        if not (holds(self.numbers, 0 if numbers is None else rows, sizeof(int64_t))
                and holds(self.left, rows * self.rank, sizeof(float))
                and holds(self.right, self.rank * columns, sizeof(float))):
            check(GGMLQ_BAD_ARGUMENT)

    cdef bint take_buffers(self) noexcept nogil:
        """Only for a call, so that readers can wait in numbers, and go without the GIL's time."""
        self.stored = <uint8_t *>malloc(self.step * self.row_bytes)
        self.floats = <float *>malloc(self.step * self.columns * sizeof(float))
        return self.stored != NULL and self.floats != NULL

    cdef void free_buffers(self) noexcept nogil:
        free(self.stored)
        free(self.floats)

    cdef int64_t number_of(self, size_t row) noexcept nogil:
        cdef const int64_t *numbers = <const int64_t *>self.numbers.view.buf
        return numbers[row] if numbers != NULL else <int64_t>row

    cdef bint read(self, size_t first, size_t count) noexcept nogil:
        cdef size_t row = 0, run, size
        cdef int64_t number
        while row < count:
            run, number = 1, self.number_of(first + row)
            while row + run < count and self.number_of(first + row + run) == number + <int64_t>run:
                run += 1
            size = run * self.row_bytes
            if read_at(self.file, self.stored + row * self.row_bytes, size,
                       self.offset + number * <int64_t>self.row_bytes) != <Py_ssize_t>size:
                return False
            row += run
        return True

    cdef bint fetch(self, size_t first, size_t count, bint as_floats,
                    ggmlq_blocks *blocks) noexcept nogil:
        cdef size_t culprit = 0, size = count * self.columns * sizeof(float)
        if not self.read(first, count):
            return False
        blocks[0] = ggmlq_blocks(self.type, self.stored, count * self.row_bytes)
        if not (as_floats or self.rank):
            return True
        if ggmlq_convert(self.kernels, blocks[0], F32, self.floats, size, ggmlq_importance(NULL, 0),
                         ggmlq_search(1, NULL), False, &culprit) != GGMLQ_OK:
            return False
        if self.rank:
            ggmlq_add_product(self.kernels, self.floats,
                              <const float *>self.left.view.buf + first * self.rank,
                              <const float *>self.right.view.buf, count, self.rank, self.columns)
        blocks[0] = ggmlq_blocks(F32, self.floats, size)
        return True

    def row_energies(self, weights_array, out_array):
        cdef size_t first = 0, count
        cdef ggmlq_blocks blocks
        cdef bint ready
        cdef Lent weights = lent(weights_array), out = lent(out_array, PyBUF_WRITABLE)
        if not (holds(out, self.rows, sizeof(float))
                and holds(weights, self.columns, sizeof(float))):
            check(GGMLQ_BAD_ARGUMENT)
        with nogil:
            ready = self.take_buffers()
            while ready and first < self.rows:
                count = min(self.step, self.rows - first)
                if not self.fetch(first, count, self.type not in (F32, F16, BF16), &blocks):
                    break
                if ggmlq_row_energies(self.kernels, blocks, <const float *>weights.view.buf,
                                      self.columns, <float *>out.view.buf + first) != GGMLQ_OK:
                    break
                first += count
            self.free_buffers()
        return first == self.rows

    cdef bint encode_rows(self, size_t first, size_t end, uint8_t *out, const Encoding *how,
                          ggmlq_outcome *total) noexcept nogil:
        cdef size_t count, culprit = 0
        cdef ggmlq_blocks source, encoded
        cdef ggmlq_outcome part
        cdef ggmlq_status status
        while first < end:
            count = min(self.step, end - first)
            if not self.fetch(first, count, False, &source):
                return False
            encoded = ggmlq_blocks(how.type, out, count * how.row_bytes)
            if how.plan == NULL:
                status = ggmlq_convert_and_measure(self.kernels, source, how.type, out,
                                                   encoded.bytes, how.importance, how.effort,
                                                   &part, &culprit)
            else:
                status = ggmlq_convert_with_feedback(self.kernels, source, how.type, out,
                                                     encoded.bytes, how.plan, how.scratch,
                                                     how.effort, &culprit)
            if status != GGMLQ_OK:
                return False
            if how.plan != NULL:
                ggmlq_compare(self.kernels, source, encoded, ggmlq_importance(NULL, 0),
                              &part.difference)
                ggmlq_histogram(self.kernels, encoded, part.counts)
            add_outcome(total, &part)
            first, out = first + count, out + encoded.bytes
        return True

    def encode(self, out_array, int type, importance_array, int effort, FeedbackPlan feedback):
        """Returns what `convert_and_measure` does."""
        cdef Lent out = lent(out_array, PyBUF_WRITABLE), importance = lent(importance_array)
        cdef size_t out_row = <size_t>out.view.len // self.rows
        cdef Encoding how = plain_encoding(type, effort, out_row, importance)
        cdef ggmlq_outcome total
        cdef bint done
        if feedback is not None:
            how.plan, how.scratch = feedback.plan, allocate(feedback.sizes.scratch_to_convert)
        with nogil:
            memset(&total, 0, sizeof(total))
            done = self.take_buffers() and self.encode_rows(0, self.rows, <uint8_t *>out.view.buf,
                                                            &how, &total)
            self.free_buffers()
            free(how.scratch)
        return as_found(&total) if done else None
