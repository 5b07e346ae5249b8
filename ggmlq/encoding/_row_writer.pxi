# Encoding rows from file to file. Each part is written while it is in the cache.

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #define write_at(file, data, count, offset) ((Py_ssize_t)-1)
    #else
    #define write_at(file, data, count, offset) pwrite(file, data, count, (off_t)(offset))
    #endif
    """
    Py_ssize_t write_at(int file, const void *data, size_t count, int64_t offset)

cdef enum:
    BYTES_PER_WRITE = 1 << 20


cdef class RowWriter:
    """What `write_rows` needs to know. Each encoded row takes `row_bytes`."""

    cdef RowReader reader
    cdef Lent importance
    cdef Encoding how
    cdef int file
    cdef int64_t offset
    cdef ggmlq_outcome total
    cdef bint done

    def __cinit__(self, RowReader reader not None, int file, int64_t offset, size_t row_bytes,
                  int type, importance, int effort):
        if row_bytes == 0:
            check(GGMLQ_BAD_ARGUMENT)
        self.reader, self.file, self.offset = reader, file, offset
        self.importance = lent(importance)
        self.how = plain_encoding(type, effort, row_bytes, self.importance)

    cdef void run(self) noexcept nogil:
        cdef size_t row_bytes = self.how.row_bytes, step = self.reader.step, first = 0, end, size
        cdef size_t most = (BYTES_PER_WRITE // (step * row_bytes) + 1) * step
        cdef uint8_t *out = <uint8_t *>malloc(most * row_bytes)
        cdef int64_t offset = self.offset
        cdef bint sound = self.reader.take_buffers() and out != NULL
        memset(&self.total, 0, sizeof(self.total))
        while sound and first < self.reader.rows:
            end = min(first + most, self.reader.rows)
            size = (end - first) * row_bytes
            sound = (self.reader.encode_rows(first, end, out, &self.how, &self.total)
                     and write_at(self.file, out, size, offset) == <Py_ssize_t>size)
            first, offset = end, offset + <int64_t>size
        self.reader.free_buffers()
        free(out)
        self.done = sound


def write_rows(tuple writers not None):
    """Without the GIL throughout. Returns for each what `RowReader.encode` does."""
    cdef size_t n, count = len(writers)
    cdef void **each = <void **>allocate((count + 1) * sizeof(void *))
    cdef RowWriter writer
    try:
        for n in range(count):
            each[n] = <void *><RowWriter?>writers[n]
        with nogil:
            for n in range(count):
                (<RowWriter>each[n]).run()
    finally:
        free(each)
    return [as_found(&writer.total) if writer.done else None for writer in writers]
