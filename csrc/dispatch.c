/* CPU detection, argument checks and the floating-point mode: all that surrounds a kernel. */
#include "backend.h"

#if defined(GGMLQ_X86)
#include <xmmintrin.h>
#if defined(_MSC_VER)
#include <intrin.h>
#else
#include <cpuid.h>
#endif

static void cpuid(unsigned leaf, unsigned registers[4]) {
#if defined(_MSC_VER)
    __cpuidex((int *)registers, (int)leaf, 0);
#else
    __cpuid_count(leaf, 0, registers[0], registers[1], registers[2], registers[3]);
#endif
}

/* A bit for each kind of register that the system saves. */
static unsigned saved_registers(void) {
#if defined(_MSC_VER)
    return (unsigned)_xgetbv(0);
#else
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static const ggmlq_backend *const backends[] = {&ggmlq_avx512, &ggmlq_avx2, &ggmlq_portable};

/* VBMI also rules out the early CPUs that lower their clock for 512-bit work. */
static size_t first_that_runs(void) {
    enum { AVX512, AVX2, PORTABLE };
    const unsigned osxsave_avx_f16c = 7u << 27, avx2 = 1u << 5, ymm = 0x06, zmm = 0xE0;
    const unsigned avx512_f_dq_bw_vl = 3u << 16 | 3u << 30, vbmi_vnni = 1u << 1 | 1u << 11;
    unsigned registers[4];
    cpuid(0, registers);
    if (registers[0] < 7) return PORTABLE;
    cpuid(1, registers);
    if (!has_all(registers[2], osxsave_avx_f16c)) return PORTABLE;
    cpuid(7, registers);
    if (!has_all(registers[1], avx2) || !has_all(saved_registers(), ymm)) return PORTABLE;
    const bool wide = has_all(registers[1], avx512_f_dq_bw_vl) && has_all(registers[2], vbmi_vnni);
    return wide && has_all(saved_registers(), zmm) ? AVX512 : AVX2;
}
#elif defined(GGMLQ_ARM)
static const ggmlq_backend *const backends[] = {&ggmlq_neon, &ggmlq_portable};
static size_t first_that_runs(void) { return 0; }
#else
static const ggmlq_backend *const backends[] = {&ggmlq_portable};
static size_t first_that_runs(void) { return 0; }
#endif

/* Other libraries in the process change the rounding mode and turn on flush-to-zero. Restoring
 * the mode also hides our exception flags, which NumPy would report as its own. */
#if defined(GGMLQ_X86)
typedef unsigned float_mode;

static float_mode enter_ieee_mode(void) {
    const float_mode saved = _mm_getcsr();
    _mm_setcsr(0x1F80);
    return saved;
}

static void restore_mode(float_mode saved) { _mm_setcsr(saved); }
#else
#include <fenv.h>
typedef fenv_t float_mode;

static float_mode enter_ieee_mode(void) {
    float_mode saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

static void restore_mode(float_mode saved) { fesetenv(&saved); }
#endif

static const ggmlq_format formats[] = {
#define FLOAT(name, id, bytes) {#name, id, 1, bytes},
#define BLOCK(name, id, size, bytes) {#name, id, size, bytes},
#include "formats.def"
};

const ggmlq_backend *ggmlq_backend_at(size_t index) {
    const size_t first = first_that_runs();
    return index < sizeof backends / sizeof *backends - first ? backends[first + index] : NULL;
}

const char *ggmlq_backend_name(const ggmlq_backend *backend) { return backend->name; }

const ggmlq_format *ggmlq_format_at(size_t index) {
    return index < sizeof formats / sizeof *formats ? &formats[index] : NULL;
}

/* The result's format is NULL if the type is unknown or a block is cut short. */
static weight_run checked(ggmlq_blocks blocks) {
    const ggmlq_format *format;
    for (size_t i = 0; (format = ggmlq_format_at(i)) != NULL; i++)
        if (format->id == blocks.type && blocks.bytes % format->block_bytes == 0)
            return (weight_run){format, blocks.data,
                                blocks.bytes / format->block_bytes * format->block_size};
    return (weight_run){NULL, NULL, 0};
}

static bool can_pair(weight_run a, weight_run b, ggmlq_importance importance) {
    return a.format && b.format && a.count == b.count && (!importance.values || importance.columns);
}

/* Fills in the format's own tuning. False if the kernels could not follow the search. */
static bool complete_search(ggmlq_search *search, int type) {
    if (search->effort < 0 || search->effort >= GGMLQ_EFFORTS) return false;
    if (!search->tuning) search->tuning = ggmlq_tuning_of(type);
    if (!search->tuning) return true;
    const ggmlq_trial_plan *plan = &search->tuning->efforts[search->effort];
    if (!plan->peaks.count && !plan->widths.count && !plan->scales.count) return false;
    return plan->neighbours <= GGMLQ_MOST_NEIGHBOURS && plan->refits <= GGMLQ_MOST_REFITS &&
           plan->scales.count <= GGMLQ_MOST_SCALES && plan->wider_scales.count <= GGMLQ_MOST_SCALES;
}

ggmlq_status ggmlq_convert(const ggmlq_backend *backend, ggmlq_blocks source, int type, void *out,
                           size_t out_bytes, ggmlq_importance importance, ggmlq_search search,
                           int streaming, size_t *culprit) {
    const weight_run from = checked(source), to = checked((ggmlq_blocks){type, out, out_bytes});
    if (!can_pair(from, to, importance) || !complete_search(&search, type))
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    const ggmlq_status status =
        backend->convert(from, to.format, out, importance, search, streaming != 0, culprit);
    restore_mode(mode);
    return status;
}

ggmlq_status ggmlq_convert_and_measure(const ggmlq_backend *backend, ggmlq_blocks source, int type,
                                       void *out, size_t out_bytes, ggmlq_importance importance,
                                       int effort, ggmlq_outcome *outcome, size_t *culprit) {
    const weight_run from = checked(source), to = checked((ggmlq_blocks){type, out, out_bytes});
    ggmlq_search search = {effort, NULL};
    if (!can_pair(from, to, importance) || !complete_search(&search, type))
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    const ggmlq_status status =
        backend->convert_and_measure(from, to.format, out, importance, search, outcome, culprit);
    restore_mode(mode);
    return status;
}

ggmlq_status ggmlq_compare(const ggmlq_backend *backend, ggmlq_blocks a, ggmlq_blocks b,
                           ggmlq_importance importance, ggmlq_difference *difference) {
    const weight_run first = checked(a), second = checked(b);
    if (!can_pair(first, second, importance)) return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    backend->compare(first, second, importance, difference);
    restore_mode(mode);
    return GGMLQ_OK;
}

ggmlq_status ggmlq_histogram(const ggmlq_backend *backend, ggmlq_blocks source,
                             uint64_t counts[GGMLQ_BINS]) {
    const weight_run run = checked(source);
    if (!run.format || run.format->block_size == 1) return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    backend->histogram(run, counts);
    restore_mode(mode);
    return GGMLQ_OK;
}

ggmlq_feedback_bytes ggmlq_feedback_size(const ggmlq_backend *backend, size_t columns,
                                         size_t rank) {
    return backend->feedback_bytes(columns, rank);
}

void ggmlq_prepare_feedback(const ggmlq_backend *backend, const ggmlq_inputs *inputs, void *plan,
                            void *scratch) {
    const float_mode mode = enter_ieee_mode();
    backend->prepare_feedback(inputs, plan, scratch);
    restore_mode(mode);
}

ggmlq_status ggmlq_convert_with_feedback(const ggmlq_backend *backend, ggmlq_blocks source,
                                         int type, void *out, size_t out_bytes, const void *plan,
                                         void *scratch, int effort, size_t *culprit) {
    const weight_run from = checked(source), to = checked((ggmlq_blocks){type, out, out_bytes});
    const ggmlq_importance none = {NULL, 0};
    ggmlq_search search = {effort, NULL};
    if (!can_pair(from, to, none) || !complete_search(&search, type) || !search.tuning)
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    const ggmlq_status status =
        backend->convert_with_feedback(from, to.format, out, plan, scratch, search);
    restore_mode(mode);
    if (status != GGMLQ_TOO_LARGE) return status;
    /* Feedback takes the weights out of order. A plain search finds the first that is refused,
     * and only the best effort searches in every format. */
    return ggmlq_convert(backend, source, type, out, out_bytes, none,
                         (ggmlq_search){GGMLQ_BEST, NULL}, 0, culprit);
}

void ggmlq_add_product(const ggmlq_backend *backend, float *matrix, const float *left,
                       const float *right, size_t rows, size_t rank, size_t columns) {
    const float_mode mode = enter_ieee_mode();
    backend->add_product(matrix, left, right, rows, rank, columns);
    restore_mode(mode);
}

static bool has_floats(weight_run run) { return run.format && run.format->block_size == 1; }

ggmlq_status ggmlq_row_energies(const ggmlq_backend *backend, ggmlq_blocks matrix,
                                const float *weights, size_t columns, float *energies) {
    const weight_run run = checked(matrix);
    if (!has_floats(run) || columns == 0 || run.count % columns) return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    backend->row_energies(run, weights, columns, energies);
    restore_mode(mode);
    return GGMLQ_OK;
}

void ggmlq_transpose(const ggmlq_backend *backend, const void *matrix, size_t stride, void *out,
                     size_t out_stride, size_t rows, size_t columns, size_t item_bytes) {
    backend->transpose(matrix, stride, out, out_stride, rows, columns, item_bytes);
}

ggmlq_status ggmlq_move_to_levels(const ggmlq_backend *backend, ggmlq_blocks source, void *out,
                                  const ggmlq_uniform *uniform, int streaming) {
    const weight_run run = checked(source);
    if (!has_floats(run) || uniform->group == 0 || run.count % uniform->group ||
        uniform->bits < 1 || uniform->bits > 16 ||
        (uniform->surveyed && run.count != uniform->group))
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    const bool done = backend->move_to_levels(run, out, uniform, streaming != 0);
    restore_mode(mode);
    return done ? GGMLQ_OK : GGMLQ_TOO_LARGE;
}

ggmlq_status ggmlq_survey_part(const ggmlq_backend *backend, ggmlq_blocks source, int grid,
                               float threshold, ggmlq_survey *result) {
    const weight_run run = checked(source);
    if (!has_floats(run)) return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    const bool done = backend->survey_part(run, grid, threshold, result);
    restore_mode(mode);
    return done ? GGMLQ_OK : GGMLQ_TOO_LARGE;
}

size_t ggmlq_linear_scratch(const ggmlq_backend *backend, size_t tokens) {
    return backend->linear_scratch(tokens);
}

ggmlq_status ggmlq_apply_linear(const ggmlq_backend *backend, ggmlq_blocks weights, float *steps,
                                const ggmlq_batch *batch, void *scratch) {
    const weight_run run = checked(weights);
    if (!has_floats(run) || batch->columns == 0 || batch->columns % GGMLQ_LINEAR_COLUMNS ||
        run.count % batch->columns || run.count / batch->columns > batch->output_step)
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    backend->apply_linear(run, steps, batch, scratch);
    restore_mode(mode);
    return GGMLQ_OK;
}

size_t ggmlq_attention_scratch(const ggmlq_attention *a) {
    return a->heads * a->cells + GGMLQ_ATTENTION_STEP * (a->keys.width + a->values.width);
}

ggmlq_status ggmlq_attend(const ggmlq_backend *backend, const ggmlq_attention *a, float *scratch) {
    if (!a->keys.width || !a->cached_heads || a->heads % a->cached_heads ||
        (a->cells | a->keys.width | a->values.width) % GGMLQ_ATTENTION_STEP)
        return GGMLQ_BAD_ARGUMENT;
    const float_mode mode = enter_ieee_mode();
    backend->attend(a, scratch);
    restore_mode(mode);
    return GGMLQ_OK;
}
