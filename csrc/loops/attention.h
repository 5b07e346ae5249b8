/* One token's attention over a cache of F16 keys and values.
 *
 * The cache is read once, in order and eight cells at a time, for all the heads that share it. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "tile.h"
#include "vec/vec.h"

enum { CELLS = GGMLQ_ATTENTION_STEP };

#define LEAST_EXPONENT (-60.0f) /* of two; a smaller weight is dropped */

/* Two to the power of x, which is at most 0, within 2e-7 of itself. A NaN stays one. */
INLINE vf power_of_two(vf x) {
    static const float terms[] = {1.3390863e-3f, 9.6760319e-3f, 5.5503571e-2f,
                                  2.4022107e-1f, 6.9314719e-1f, 1.0000001f};
    const vf least = vf_splat(LEAST_EXPONENT);
    const vi whole = vf_round(vf_max(x, least));
    const vf rest = vf_sub(vf_max(least, x), vf_from_int(whole));
    vf power = vf_splat(terms[0]);
    UNROLL
    for (int i = 1; i < 6; i++) power = vf_mul_add(power, rest, vf_splat(terms[i]));
    power = vf_mul(power, vf_from_bits(vi_shl(vi_add(whole, vi_splat(127)), 23)));
    return vf_select(vf_less(x, least), vf_zero(), power);
}

INLINE bool all_hidden(const uint16_t *mask) {
    return vi_all(vf_equal(vf_load_f16(mask), vf_splat(-INFINITY)));
}

/* One head's part of eight cells, as floats, with the cells' vectors side by side. The same part
 * of the next eight is fetched meanwhile. */
INLINE void widen_cells(float *out, ggmlq_cache cache, size_t cell, size_t head) {
    for (size_t i = 0; i < CELLS; i++) {
        const uint16_t *halves = cache.halves + (cell + i) * cache.cell_step + head * cache.width;
        for (size_t k = 0; k < cache.width; k += CACHE_LINE / sizeof *halves)
            vec_prefetch((const void *)((uintptr_t)(halves + k) + 4 * CELLS * cache.cell_step));
        for (size_t k = 0; k < cache.width; k += LANES)
            vf_store(out + k * CELLS + i * LANES, vf_load_f16(halves + k));
    }
}

INLINE vf dot_with_cells(const float *query, const float *keys, size_t width) {
    vf sums[CELLS];
    UNROLL
    for (int i = 0; i < CELLS; i++) sums[i] = vf_mul(vf_load(query), vf_load(keys + i * LANES));
    for (size_t k = LANES; k < width; k += LANES) {
        const vf part = vf_load(query + k);
        UNROLL
        for (size_t i = 0; i < CELLS; i++)
            sums[i] = vf_mul_add(part, vf_load(keys + k * CELLS + i * LANES), sums[i]);
    }
    return vf_add_each(sums);
}

INLINE void add_cells(float *output, const float *weights, const float *values, size_t width) {
    vf each[CELLS];
    UNROLL
    for (int i = 0; i < CELLS; i++) each[i] = vf_splat(weights[i]);
    for (size_t k = 0; k < width; k += LANES, values += CELLS * LANES) {
        vf sum = vf_mul(each[0], vf_load(values));
        UNROLL
        for (int i = 1; i < CELLS; i++) sum = vf_mul_add(each[i], vf_load(values + i * LANES), sum);
        vf_store(output + k, vf_add(vf_load(output + k), sum));
    }
}

/* Turns a head's scores, which are exponents of two, into weights that add up to 1. */
static void softmax(float *scores, size_t count) {
    vf most = vf_splat(-INFINITY), total = vf_zero();
    for (size_t i = 0; i < count; i += LANES) most = vf_max(vf_load(scores + i), most);
    most = vf_max_across(most);
    for (size_t i = 0; i < count; i += LANES) {
        const vf weights = power_of_two(vf_sub(vf_load(scores + i), most));
        vf_store(scores + i, weights);
        total = vf_add(total, weights);
    }
    const vf factor = vf_div(vf_splat(1), vf_add_across(total));
    for (size_t i = 0; i < count; i += LANES)
        vf_store(scores + i, vf_mul(vf_load(scores + i), factor));
}

static void attend(const ggmlq_attention *a, float *scratch) {
    const size_t group = a->heads / a->cached_heads;
    size_t first = 0, end = a->cells;
    while (first < end && all_hidden(a->mask + end - CELLS)) end -= CELLS;
    while (first < end && all_hidden(a->mask + first)) first += CELLS;
    memset(a->outputs, 0, a->heads * a->values.width * sizeof(float));
    if (first == end) return;

    const size_t count = end - first;
    float *scores = scratch, *widened = scratch + a->heads * count;
    for (size_t cell = first; cell < end; cell += CELLS) {
        const vf bias = vf_load_f16(a->mask + cell);
        for (size_t shared = 0, head = 0; shared < a->cached_heads; shared++) {
            widen_cells(widened, a->keys, cell, shared);
            for (; head < (shared + 1) * group; head++) {
                const vf dots =
                    dot_with_cells(a->queries + head * a->query_step, widened, a->keys.width);
                const vf natural = vf_mul_add(dots, vf_splat(a->scale), bias);
                vf_store(scores + head * count + cell - first, vf_scale(natural, 1.44269504f));
            }
        }
    }
    for (size_t head = 0; head < a->heads; head++) softmax(scores + head * count, count);
    for (size_t cell = first; cell < end; cell += CELLS) {
        for (size_t shared = 0, head = 0; shared < a->cached_heads; shared++) {
            widen_cells(widened, a->values, cell, shared);
            for (; head < (shared + 1) * group; head++)
                add_cells(a->outputs + head * a->values.width, scores + head * count + cell - first,
                          widened, a->values.width);
        }
    }
}
