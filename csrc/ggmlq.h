/* The kernels' whole interface. Every function is single-threaded and re-entrant, allocates
 * nothing, accepts unaligned blocks, and gives the same bits on every back end. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { GGMLQ_OK, GGMLQ_BAD_ARGUMENT, GGMLQ_NOT_FINITE, GGMLQ_TOO_LARGE } ggmlq_status;

/* GGMLQ_THOROUGH lies between the two before it. Only the K-quants have it, for error feedback. */
typedef enum { GGMLQ_FAST, GGMLQ_NORMAL, GGMLQ_BEST, GGMLQ_THOROUGH, GGMLQ_EFFORTS } ggmlq_effort;

enum { GGMLQ_BINS = 16 };

typedef struct ggmlq_backend ggmlq_backend;

typedef struct {
    const char *name;
    int id;
    size_t block_size, block_bytes;
} ggmlq_format;

/* Whole blocks of the format whose id is `type`. */
typedef struct {
    int type;
    const void *data;
    size_t bytes;
} ggmlq_blocks;

/* One value in (0, 1] per column, repeated for each row; `values` is NULL for none. */
typedef struct {
    const float *values;
    size_t columns;
} ggmlq_importance;

/* Evenly spaced trial values. */
typedef struct {
    int count;
    float first, step;
} ggmlq_trials;

enum { GGMLQ_MOST_NEIGHBOURS = 10, GGMLQ_MOST_SCALES = 32, GGMLQ_MOST_REFITS = 8 };

/* What a search tries at one effort. Fields that it does not use are zero. */
typedef struct {
    /* For each sub-block's own scale */
    ggmlq_trials peaks;          /* symmetric: where the peak goes, on the longer, negative side */
    ggmlq_trials opposite_peaks; /* symmetric: more of them, on the positive side */
    ggmlq_trials widths;         /* affine: steps of the grid that the range covers */
    ggmlq_trials shifts;         /* affine: of the grid from the middle of the range, in steps */
    ggmlq_trials scales;         /* codebook: factors on the first guess */
    ggmlq_trials wider_scales;   /* codebook: instead, where one weight dominates a sub-block */
    int refits;                  /* rounds of re-rounding at the best scale so far */
    /* For a tile's d and its sub-blocks' integer multipliers */
    ggmlq_trials top_multipliers; /* symmetric, codebook: the multiplier of the largest scale */
    ggmlq_trials wider_tops;      /* codebook: instead, where one weight dominates a sub-block */
    ggmlq_trials top_margins;     /* affine: by which the largest stay under their top integer */
    int rungs;                    /* symmetric, codebook: multipliers tried on the weights */
    int neighbours;               /* affine: pairs of multipliers tried on the weights */
} ggmlq_trial_plan;

/* A searched format's tuned constants. */
typedef struct {
    float emphasis, emphasis_with_importance; /* on large weights: see search/batch_load.h */
    float scale_per_rms, scale_per_peak;      /* codebook: the first guess at a scale */
    ggmlq_trial_plan efforts[GGMLQ_EFFORTS];
} ggmlq_tuning;

/* How hard to search. `tuning` is NULL for the format's own. */
typedef struct {
    int effort;
    const ggmlq_tuning *tuning;
} ggmlq_search;

typedef struct {
    double signal;        /* sum of importance * a^2 */
    double noise;         /* sum of importance * (a - b)^2 */
    double largest_error; /* of |a - b| */
    uint64_t not_finite;  /* pairs left out of the three, because a or b is NaN or infinite */
} ggmlq_difference;

/* What ggmlq_compare, with no importance, and ggmlq_histogram would say of a conversion. */
typedef struct {
    ggmlq_difference difference;
    uint64_t counts[GGMLQ_BINS]; /* zeros for a float format */
} ggmlq_outcome;

/* The back ends this CPU can run, fastest first; NULL past the last. */
const ggmlq_backend *ggmlq_backend_at(size_t index);
const char *ggmlq_backend_name(const ggmlq_backend *backend);

/* NULL past the last format. */
const ggmlq_format *ggmlq_format_at(size_t index);

/* NULL for a format that has no search. */
const ggmlq_tuning *ggmlq_tuning_of(int type);

/* Re-encodes `source` as `type`: quantizing, decoding and requantizing are all this call.
 * `streaming` says that the output will not stay in the cache. When a value is refused,
 * `*culprit` is its index. */
ggmlq_status ggmlq_convert(const ggmlq_backend *backend, ggmlq_blocks source, int type, void *out,
                           size_t out_bytes, ggmlq_importance importance, ggmlq_search search,
                           int streaming, size_t *culprit);

/* The same, measuring the result on the way. */
ggmlq_status ggmlq_convert_and_measure(const ggmlq_backend *backend, ggmlq_blocks source, int type,
                                       void *out, size_t out_bytes, ggmlq_importance importance,
                                       int effort, ggmlq_outcome *outcome, size_t *culprit);

ggmlq_status ggmlq_compare(const ggmlq_backend *backend, ggmlq_blocks a, ggmlq_blocks b,
                           ggmlq_importance importance, ggmlq_difference *difference);

/* Counts the stored codes, one per weight. Float formats have none. */
ggmlq_status ggmlq_histogram(const ggmlq_backend *backend, ggmlq_blocks source,
                             uint64_t counts[GGMLQ_BINS]);

/* Error feedback: rounding that lets later columns make up for the errors of earlier ones, so that
 * a row's product with its inputs changes less. The caller provides the memory, at any alignment.
 */

enum { GGMLQ_FEEDBACK_ROWS = 32 }; /* it is quickest on multiples of so many rows */

/* A matrix's inputs, whose second moments are taken to be D + U U^T, where
 *   U = sqrt(importance) * correlations
 *   D = max(importance - U's squared row norms, 0) + damping * importance + floor */
typedef struct {
    const float *importance;   /* one value in (0, 1] per column */
    const float *correlations; /* columns x rank, with rows of norm at most about 1 */
    size_t columns, rank;
    float damping, floor; /* positive, and together under 0.9 */
    float least_gain;     /* the factor by which feedback within a tile must cut its error */
    int grouped; /* the plan is for codebook formats, or else for the other searched ones */
} ggmlq_inputs;

typedef struct {
    size_t plan, scratch_to_prepare, scratch_to_convert;
} ggmlq_feedback_bytes;

ggmlq_feedback_bytes ggmlq_feedback_size(const ggmlq_backend *backend, size_t columns, size_t rank);

/* Fills `plan`, which must not move afterwards, and may serve many threads. The columns and the
 * rank are not 0. */
void ggmlq_prepare_feedback(const ggmlq_backend *backend, const ggmlq_inputs *inputs, void *plan,
                            void *scratch);

/* As ggmlq_convert, for whole rows and a searched `type`. */
ggmlq_status ggmlq_convert_with_feedback(const ggmlq_backend *backend, ggmlq_blocks source,
                                         int type, void *out, size_t out_bytes, const void *plan,
                                         void *scratch, int effort, size_t *culprit);

/* Two pieces of row-major float32 algebra, whose sums have one order everywhere, unlike BLAS's. */

/* matrix (rows x columns) += left (rows x rank) times right (rank x columns) */
void ggmlq_add_product(const ggmlq_backend *backend, float *matrix, const float *left,
                       const float *right, size_t rows, size_t rank, size_t columns);

/* energies[row] = the sum over columns of weights[column] * matrix[row][column]^2. The matrix may
 * also be F16 or BF16. */
ggmlq_status ggmlq_row_energies(const ggmlq_backend *backend, ggmlq_blocks matrix,
                                const float *weights, size_t columns, float *energies);

/* out[column][row] = matrix[row][column], for items of 2 or 4 bytes. Strides are in bytes. */
void ggmlq_transpose(const ggmlq_backend *backend, const void *matrix, size_t stride, void *out,
                     size_t out_stride, size_t rows, size_t columns, size_t item_bytes);

/* Fake quantization of F32, F16 or BF16 on evenly spaced levels. Both calls return GGMLQ_TOO_LARGE
 * for any value that is not below 2^90 in magnitude. */

enum { GGMLQ_SYMMETRIC, GGMLQ_FULL, GGMLQ_ASYMMETRIC, GGMLQ_TERNARY, GGMLQ_BINARY };
enum { GGMLQ_TIES_TO_EVEN, GGMLQ_TIES_AWAY, GGMLQ_STOCHASTIC };

typedef struct {
    int grid, bits, rounding;
    size_t group;         /* how many consecutive values share a scale */
    uint64_t seed, first; /* of the noise; `first` is the first value's index in its array */
    /* The source is one part of a longer group, which has this range; or, if it is ternary or
     * binary, this threshold and magnitude. */
    int surveyed;
    float low, high;
} ggmlq_uniform;

typedef struct {
    float low, high;  /* asymmetric: the range; otherwise `high` is the largest magnitude */
    float sum, count; /* ternary and binary: of the magnitudes */
} ggmlq_survey;

ggmlq_status ggmlq_move_to_levels(const ggmlq_backend *backend, ggmlq_blocks source, void *out,
                                  const ggmlq_uniform *uniform, int streaming);

/* With a threshold that is not negative, only the sum and count of the magnitudes above it. */
ggmlq_status ggmlq_survey_part(const ggmlq_backend *backend, ggmlq_blocks source, int grid,
                               float threshold, ggmlq_survey *result);

/* A linear layer of F32, F16 or BF16 weights, applied in 16-bit integers. The outputs' error is
 * about 0.05% of their size, or twice that where one input dwarfs the rest. Where an input or a
 * weight is not finite, they are NaN. */

enum {
    GGMLQ_LINEAR_COLUMNS = 32, /* divides the columns */
    GGMLQ_LINEAR_PANEL = 2048  /* columns that are scaled alike; a row's last panel may be short */
};

typedef struct {
    const float *inputs; /* tokens x columns */
    float *outputs;      /* for each token, one value for each row of weights */
    size_t tokens, columns;
    size_t output_step; /* from one token's outputs to the next's */
} ggmlq_batch;

/* The bytes of scratch memory, at any alignment. */
size_t ggmlq_linear_scratch(const ggmlq_backend *backend, size_t tokens);

/* `steps` has a value for each row of weights and each of its panels. They are zeros at first, and
 * save work in later calls with the same weights. */
ggmlq_status ggmlq_apply_linear(const ggmlq_backend *backend, ggmlq_blocks weights, float *steps,
                                const ggmlq_batch *batch, void *scratch);

/* One token's attention: for each head, softmax(scale * keys . query + mask) . values. Neighbouring
 * heads share a cached one. If the mask hides every cell, the outputs are zeros. */

enum { GGMLQ_ATTENTION_STEP = 8 }; /* divides the cells and both widths */

typedef struct {
    const uint16_t *halves; /* finite F16: cells x cached heads x width */
    size_t width, cell_step;
} ggmlq_cache;

typedef struct {
    const float *queries;
    size_t query_step; /* from one head's to the next's */
    ggmlq_cache keys, values;
    const uint16_t *mask; /* F16, for each cell */
    size_t cells, heads, cached_heads;
    float scale;
    float *outputs; /* heads x the values' width */
} ggmlq_attention;

/* The floats of scratch memory. */
size_t ggmlq_attention_scratch(const ggmlq_attention *attention);

ggmlq_status ggmlq_attend(const ggmlq_backend *backend, const ggmlq_attention *attention,
                          float *scratch);
