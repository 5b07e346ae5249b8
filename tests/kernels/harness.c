/* Runs the kernels without Python, so that they can be sanitized, cross-compiled and emulated.
 *
 * It prints the back ends' names on one line. Then it reads calls from stdin, makes each on every
 * back end with misaligned buffers of exactly the right size, and writes the results to stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggmlq.h"

enum { CONVERT, COMPARE, HISTOGRAM, ADD_PRODUCT, ROW_ENERGIES, TRANSPOSE };

typedef struct {
    uint32_t operation, a_type, b_type, effort, misalignment, a_bytes, b_bytes, floats, out_bytes,
        rows;
} call;

static uint8_t *allocate(size_t size, size_t misalignment) {
    uint8_t *memory = malloc(size + misalignment + (size + misalignment == 0));
    if (!memory) exit(2);
    return memory + misalignment;
}

static uint8_t *read_buffer(size_t size, size_t misalignment) {
    uint8_t *buffer = allocate(size, misalignment);
    if (fread(buffer, 1, size, stdin) != size) exit(3);
    return buffer;
}

static void make_call(const ggmlq_backend *backend, call c, const void *a, const void *b,
                      const float *floats) {
    const ggmlq_blocks first = {(int)c.a_type, a, c.a_bytes},
                       second = {(int)c.b_type, b, c.b_bytes};
    const ggmlq_importance importance = {c.floats ? floats : NULL, c.floats};
    const ggmlq_search search = {(int)c.effort, NULL};
    void *out = allocate(c.out_bytes, c.misalignment);
    size_t culprit = 0;
    ggmlq_difference difference;
    uint64_t counts[GGMLQ_BINS], refusal = 0;
    if (c.operation == CONVERT) {
        if (ggmlq_convert(backend, first, second.type, out, c.out_bytes, importance, search, 1,
                          &culprit))
            refusal = culprit + 1;
    } else if (c.operation == COMPARE) {
        refusal = ggmlq_compare(backend, first, second, importance, &difference);
        memcpy(out, &difference, sizeof difference);
    } else if (c.operation == HISTOGRAM) {
        refusal = ggmlq_histogram(backend, first, counts);
        memcpy(out, counts, sizeof counts);
    } else if (c.operation == ADD_PRODUCT) {
        memcpy(out, floats, c.out_bytes);
        ggmlq_add_product(backend, out, a, b, c.rows, c.a_bytes / 4 / c.rows, c.floats / c.rows);
    } else if (c.operation == TRANSPOSE) {
        const size_t item = c.a_type == 0 ? 4 : 2, stride = c.a_bytes / c.rows;
        ggmlq_transpose(backend, a, stride, out, c.rows * item, c.rows, stride / item, item);
    } else {
        ggmlq_row_energies(backend, a, floats, c.rows, c.floats, out);
    }
    fwrite(&refusal, sizeof refusal, 1, stdout);
    if (!refusal) fwrite(out, 1, c.out_bytes, stdout);
    free((uint8_t *)out - c.misalignment);
}

int main(void) {
    for (size_t i = 0; ggmlq_backend_at(i); i++)
        printf("%s ", ggmlq_backend_name(ggmlq_backend_at(i)));
    printf("\n");
    for (call c; fread(&c, sizeof c, 1, stdin) == 1;) {
        uint8_t *a = read_buffer(c.a_bytes, c.misalignment),
                *b = read_buffer(c.b_bytes, c.misalignment);
        void *floats = read_buffer(c.floats * sizeof(float), 0);
        for (size_t i = 0; ggmlq_backend_at(i); i++)
            make_call(ggmlq_backend_at(i), c, a, b, floats);
        free(a - c.misalignment), free(b - c.misalignment), free(floats);
    }
    return 0;
}
