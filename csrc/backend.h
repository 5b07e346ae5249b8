/* What dispatch.c needs from each instruction set's build of the kernels. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "ggmlq.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ggmlq needs a little-endian CPU"
#endif
#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error                                                                                             \
    "ggmlq needs float arithmetic without excess precision: on 32-bit x86, add -msse2 -mfpmath=sse"
#endif

#if (defined(__x86_64__) || defined(_M_X64)) && !defined(_M_ARM64EC)
#define GGMLQ_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define GGMLQ_ARM 1
#endif

typedef enum {
#define FLOAT(name, id, bytes) name##_id = id,
#define BLOCK(name, id, size, bytes) name##_id = id,
#include "formats.def"
} format_id;

/* Checked input: `count` weights of `format`. */
typedef struct {
    const ggmlq_format *format;
    const uint8_t *data;
    size_t count;
} weight_run;

struct ggmlq_backend {
    const char *name;
    ggmlq_status (*convert)(weight_run source, const ggmlq_format *target, uint8_t *out,
                            ggmlq_importance importance, ggmlq_search search, bool streaming,
                            size_t *culprit);
    ggmlq_status (*convert_and_measure)(weight_run source, const ggmlq_format *target, uint8_t *out,
                                        ggmlq_importance importance, ggmlq_search search,
                                        ggmlq_outcome *outcome, size_t *culprit);
    void (*compare)(weight_run a, weight_run b, ggmlq_importance importance,
                    ggmlq_difference *difference);
    void (*histogram)(weight_run source, uint64_t counts[GGMLQ_BINS]);
    void (*add_product)(float *matrix, const float *left, const float *right, size_t rows,
                        size_t rank, size_t columns);
    void (*row_energies)(weight_run matrix, const float *weights, size_t columns, float *energies);
    void (*transpose)(const uint8_t *matrix, size_t stride, uint8_t *out, size_t out_stride,
                      size_t rows, size_t columns, size_t item_bytes);
    ggmlq_feedback_bytes (*feedback_bytes)(size_t columns, size_t rank);
    void (*prepare_feedback)(const ggmlq_inputs *inputs, void *plan, void *scratch);
    /* GGMLQ_TOO_LARGE stands for any refused value. */
    ggmlq_status (*convert_with_feedback)(weight_run source, const ggmlq_format *target,
                                          uint8_t *out, const void *plan, void *scratch,
                                          ggmlq_search search);
    bool (*move_to_levels)(weight_run source, uint8_t *out, const ggmlq_uniform *uniform,
                           bool streaming);
    bool (*survey_part)(weight_run source, int grid, float threshold, ggmlq_survey *result);
    size_t (*linear_scratch)(size_t tokens);
    void (*apply_linear)(weight_run weights, float *steps, const ggmlq_batch *batch, void *scratch);
    void (*attend)(const ggmlq_attention *attention, float *scratch);
};

extern const ggmlq_backend ggmlq_portable, ggmlq_avx2, ggmlq_avx512, ggmlq_neon;
