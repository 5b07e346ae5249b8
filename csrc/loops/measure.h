/* Error sums and histograms, for reports and for planning. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "extremes.h"
#include "ggmlq.h"
#include "loops/reader.h"
#include "tile.h"
#include "vec/vec.h"

/* Weights whose squares are NaN, overflow or underflow in float32 take this path. */
static void compare_exactly(const float *a, const float *b, const float *importance,
                            ggmlq_difference *total) {
    for (int i = 0; i < TILE; i++) {
        const double x = (double)a[i], error = fabs(x - (double)b[i]),
                     weight = importance ? (double)importance[i] : 1;
        if (!(error <= DBL_MAX)) {
            total->not_finite++;
            continue;
        }
        total->signal += weight * x * x;
        total->noise += weight * error * error;
        if (error > total->largest_error) total->largest_error = error;
    }
}

/* Of one tile. Even and odd vectors are summed apart, to hide latency. */
typedef struct {
    vf signals[2], noises[2], largest;
} error_sums;

INLINE error_sums no_errors(void) {
    return (error_sums){{vf_zero(), vf_zero()}, {vf_zero(), vf_zero()}, vf_zero()};
}

INLINE void add_errors(error_sums *sums, int parity, vf x, vf y, vf weight) {
    const vf error = vf_sub(x, y);
    sums->signals[parity] = vf_mul_add(vf_square(x), weight, sums->signals[parity]);
    sums->noises[parity] = vf_mul_add(vf_square(error), weight, sums->noises[parity]);
    sums->largest = vf_max(vf_abs(error), sums->largest);
}

/* False, adding nothing, if float32 could not hold the sums. */
INLINE bool add_tile(ggmlq_difference *total, error_sums sums) {
    const float signal = vf_first(vf_add_across(vf_add(sums.signals[0], sums.signals[1])));
    const float noise = vf_first(vf_add_across(vf_add(sums.noises[0], sums.noises[1])));
    if (!(signal > 1e-25f && signal + noise <= FLT_MAX)) return false;
    const double largest_error = (double)vf_first(vf_max_across(sums.largest));
    total->signal += (double)signal;
    total->noise += (double)noise;
    if (largest_error > total->largest_error) total->largest_error = largest_error;
    return true;
}

INLINE void compare_tile(const float *a, const float *b, const float *importance,
                         ggmlq_difference *total) {
    error_sums sums = no_errors();
    for (int i = 0; i < TILE; i += 2 * LANES) {
        UNROLL
        for (int k = 0; k < 2; k++) {
            const int at = i + k * LANES;
            const vf weight = importance ? vf_load(importance + at) : vf_splat(1);
            add_errors(&sums, k, vf_load(a + at), vf_load(b + at), weight);
        }
    }
    if (add_tile(total, sums)) return;
    const vi largest = vi_max(largest_magnitude_bits(a, TILE), largest_magnitude_bits(b, TILE));
    if (!vi_all(vi_equal(largest, vi_splat(0)))) compare_exactly(a, b, importance, total);
}

static void add_differences(weight_run a, weight_run b, ggmlq_importance importance,
                            ggmlq_difference *difference) {
    const bool same = a.data == b.data && a.format == b.format;
    tile_reader first, second;
    tile_buffer wrapped_importance;
    start_reading(&first, a);
    start_reading(&second, b);
    for (size_t at = 0; at < a.count; at += TILE) {
        const float *x = next_weights(&first), *y = same ? x : next_weights(&second);
        const float *weights = tile_importance(importance, at, &wrapped_importance);
        if (weights) compare_tile(x, y, weights, difference);
        else compare_tile(x, y, NULL, difference);
    }
}

static void compare(weight_run a, weight_run b, ggmlq_importance importance,
                    ggmlq_difference *difference) {
    *difference = (ggmlq_difference){0, 0, 0, 0};
    add_differences(a, b, importance, difference);
}

/* Codes of up to 4 bits are their own bin, and wider ones give their top 4 bits. Signed bytes
 * are divided toward zero, as ggml's histograms were. */
INLINE vb bins_of(vb codes, int code_bits) {
    if (code_bits <= 4) return codes;
    if (code_bits < 8) return vb_shr(codes, code_bits - 4);
    const vb negative = vb_equal(vb_shr(codes, 7), vb_splat(1));
    return vb_shr(vb_add(vb_add(codes, vb_splat(128)), vb_and(negative, vb_splat(15))), 4);
}

enum { STRETCH_RUNS = 16 * RUNS, STRETCH = STRETCH_RUNS * RUN }; /* a byte counts to 255 */

/* Two bins share a byte for a few runs, a nibble each, so one look-up serves both. */
static void count_bins(const vb bins[], size_t runs, uint64_t counts[GGMLQ_BINS]) {
    enum { PAIRS_AT_ONCE = 4, MOST_IN_A_NIBBLE = 15 };
    static const uint8_t window[2 * GGMLQ_BINS] = {[GGMLQ_BINS] = 0x01, 0x10};
    for (int bin = 0; bin < GGMLQ_BINS; bin += 2 * PAIRS_AT_ONCE) {
        vb evens[PAIRS_AT_ONCE], odds[PAIRS_AT_ONCE], pairs[PAIRS_AT_ONCE];
        UNROLL
        for (int k = 0; k < PAIRS_AT_ONCE; k++) evens[k] = odds[k] = vb_splat(0);
        for (size_t run = 0; run < runs;) {
            const size_t end = runs - run < MOST_IN_A_NIBBLE ? runs : run + MOST_IN_A_NIBBLE;
            UNROLL
            for (int k = 0; k < PAIRS_AT_ONCE; k++) pairs[k] = vb_splat(0);
            for (; run < end; run++) {
                UNROLL
                for (int k = 0; k < PAIRS_AT_ONCE; k++)
                    pairs[k] =
                        vb_add(pairs[k], vb_lookup(window + GGMLQ_BINS - bin - 2 * k, bins[run]));
            }
            UNROLL
            for (int k = 0; k < PAIRS_AT_ONCE; k++) {
                evens[k] = vb_add(evens[k], vb_and(pairs[k], vb_splat(15)));
                odds[k] = vb_add(odds[k], vb_shr(pairs[k], 4));
            }
        }
        UNROLL
        for (int k = 0; k < PAIRS_AT_ONCE; k++) {
            counts[bin + 2 * k] += vb_sum(evens[k]);
            counts[bin + 2 * k + 1] += vb_sum(odds[k]);
        }
    }
}

static void histogram(weight_run source, uint64_t counts[GGMLQ_BINS]) {
    tile_reader reader;
    start_reading(&reader, source);
    memset(counts, 0, GGMLQ_BINS * sizeof *counts);
    for (size_t left = source.count / RUN, runs; left > 0; left -= runs) {
        vb bins[STRETCH_RUNS];
        runs = left < STRETCH_RUNS ? left : STRETCH_RUNS;
        for (size_t at = 0; at < runs; at += RUNS) {
            unpacked_tile tile;
            reader.codec->unpack(next_blocks(&reader), &tile);
            for (size_t run = 0; run < RUNS; run++)
                bins[at + run] = bins_of(tile.codes[run], reader.codec->coding->code_bits);
        }
        count_bins(bins, runs, counts);
    }
}
