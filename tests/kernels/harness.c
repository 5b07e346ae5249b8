/* Runs the kernels without Python, so that they can be sanitized, cross-compiled and emulated.
 *
 * It prints the back ends' names on one line. Then it reads calls from stdin, makes each on every
 * back end with misaligned buffers of exactly the right size, and writes the results to stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggmlq.h"

enum {
    CONVERT,
    COMPARE,
    HISTOGRAM,
    ADD_PRODUCT,
    ROW_ENERGIES,
    TRANSPOSE,
    FEEDBACK,
    MEASURE,
    LINEAR,
    ATTEND
};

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

/* The floats are the importance, and then the correlations. `b` is the rest of the inputs. */
static ggmlq_status feed_back(const ggmlq_backend *backend, call c, ggmlq_blocks source,
                              const void *b, const float *floats, void *out, size_t *culprit) {
    struct {
        uint32_t rank, grouped;
        float damping, floor, least_gain;
    } given;
    memcpy(&given, b, sizeof given);
    const size_t columns = c.floats / (given.rank + 1);
    const ggmlq_inputs inputs = {floats,           floats + columns,  columns,
                                 given.rank,       given.damping,     given.floor,
                                 given.least_gain, (int)given.grouped};
    const ggmlq_feedback_bytes sizes = ggmlq_feedback_size(backend, columns, given.rank);
    uint8_t *plan = allocate(sizes.plan, c.misalignment);
    uint8_t *preparing = allocate(sizes.scratch_to_prepare, c.misalignment);
    uint8_t *converting = allocate(sizes.scratch_to_convert, c.misalignment);
    ggmlq_prepare_feedback(backend, &inputs, plan, preparing);
    free(preparing - c.misalignment);
    const ggmlq_status status = ggmlq_convert_with_feedback(
        backend, source, (int)c.b_type, out, c.out_bytes, plan, converting, (int)c.effort, culprit);
    free(plan - c.misalignment), free(converting - c.misalignment);
    return status;
}

/* Each row of `a` is a cell of two heads' keys, which are the values too. `b` is the mask. */
static ggmlq_status attend(const ggmlq_backend *backend, call c, const void *a, const void *b,
                           const float *queries, float *out) {
    const size_t width = c.a_bytes / c.rows / 4;
    const ggmlq_cache cache = {a, width, 2 * width};
    const ggmlq_attention attention = {queries,          width, cache, cache, b, c.rows,
                                       c.floats / width, 2,     0.5f,  out};
    float *scratch = malloc(sizeof(float) * ggmlq_attention_scratch(&attention));
    const ggmlq_status status = ggmlq_attend(backend, &attention, scratch);
    free(scratch);
    return status;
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
    } else if (c.operation == FEEDBACK) {
        if (feed_back(backend, c, first, b, floats, out, &culprit)) refusal = culprit + 1;
    } else if (c.operation == MEASURE) { /* the blocks, and then the outcome */
        ggmlq_outcome outcome;
        const size_t bytes = c.out_bytes - sizeof outcome;
        if (ggmlq_convert_and_measure(backend, first, second.type, out, bytes, importance,
                                      search.effort, &outcome, &culprit))
            refusal = culprit + 1;
        memcpy((uint8_t *)out + bytes, &outcome, sizeof outcome);
    } else if (c.operation == COMPARE) {
        refusal = ggmlq_compare(backend, first, second, importance, &difference);
        memcpy(out, &difference, sizeof difference);
    } else if (c.operation == HISTOGRAM) {
        refusal = ggmlq_histogram(backend, first, counts);
        memcpy(out, counts, sizeof counts);
    } else if (c.operation == ADD_PRODUCT) {
        memcpy(out, floats, c.out_bytes);
        ggmlq_add_product(backend, out, a, b, c.rows, c.a_bytes / 4 / c.rows, c.floats / c.rows);
    } else if (c.operation == LINEAR) {
        const size_t tokens = c.out_bytes / 4 / c.rows;
        const ggmlq_batch batch = {floats, out, tokens, c.floats / tokens, c.rows};
        uint8_t *scratch = allocate(ggmlq_linear_scratch(backend, tokens), 1);
        float *steps = calloc(c.rows * ((batch.columns - 1) / GGMLQ_LINEAR_PANEL + 1), 4);
        refusal = ggmlq_apply_linear(backend, first, steps, &batch, scratch);
        free(scratch - 1), free(steps);
    } else if (c.operation == ATTEND) {
        refusal = attend(backend, c, a, b, floats, out);
    } else if (c.operation == TRANSPOSE) {
        const size_t item = c.a_type == 0 ? 4 : 2, stride = c.a_bytes / c.rows;
        ggmlq_transpose(backend, a, stride, out, c.rows * item, c.rows, stride / item, item);
    } else {
        refusal = ggmlq_row_energies(backend, first, floats, c.floats, out);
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
