/* Q4_1 and Q5_1: fp16 d and m, then 32 codes. y = d * code + m. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "extremes.h"
#include "formats/bits.h"
#include "formats/formula.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

static const coding q4_1_coding = {.span = 32, .code_bits = 4, .has_offset = true};
static const coding q5_1_coding = {.span = 32, .code_bits = 5, .has_offset = true};

INLINE void unpack_small_affine(const uint8_t *blocks, int code_bits, unpacked_tile *tile) {
    const int bytes = 4 + 4 * code_bits;
    unpack_block_scales(blocks, RUN, bytes, 0, tile->scales);
    unpack_block_scales(blocks, RUN, bytes, 2, tile->offsets);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = load_small_codes(blocks + run * bytes + 4, code_bits);
}

INLINE void pack_small_affine(const tile_scales *scales, const tile_codes *codes, int code_bits,
                              uint8_t *out) {
    const int bytes = 4 + 4 * code_bits;
    store_block_scale_pairs(out, bytes, scales->d, scales->minimum);
    for (int run = 0; run < RUNS; run++)
        store_small_codes(out + run * bytes + 4, code_bits, codes->runs[run]);
}

INLINE bool scan_small_affine(float_source x, int code_bits, rounding_rule *rule) {
    vf lo, hi;
    run_ranges(x, &lo, &hi);
    const vf d = vf_div(vf_abs(vf_sub(hi, lo)), vf_splat((float)((1 << code_bits) - 1)));
    vf_store(rule->factor, finite_reciprocal(d));
    vf_store(rule->shift, lo);
    vf_store_f16(rule->d, d), vf_store_f16(rule->minimum, lo);
    return vf_all_below(vf_max(vf_abs(lo), d), F16_OVERFLOW);
}

INLINE code_pair round_small_affine(float_source x, int code_bits, const rounding_rule *rule,
                                    int run) {
    vw q[2 * PER_RUN];
    (void)code_bits;
    UNROLL
    for (int i = 0; i < 2 * PER_RUN; i++) {
        const vwf weights = load_wide(x, run * RUN + i * WIDE_LANES);
        const vwf above = vwf_sub(weights, vwf_splat(rule->shift[run + i / PER_RUN]));
        const vwf scaled = vwf_mul(above, vwf_splat(rule->factor[run + i / PER_RUN]));
        q[i] = vwf_truncate(vwf_add(scaled, vwf_splat(0.5f)));
    }
    return fronts_and_backs(q);
}

INLINE void store_small_affine(code_pair codes, int code_bits, const rounding_rule *rule, int run,
                               uint8_t *out) {
    const int bytes = 4 + 4 * code_bits;
    UNROLL
    for (int k = 0; k < 2; k++) {
        store_u16(out + k * bytes, rule->d[run + k]);
        store_u16(out + k * bytes + 2, rule->minimum[run + k]);
    }
    store_small_code_pair(out + 4, bytes, code_bits, codes.first, codes.second);
}

DEFINE_FORMULA(q4_1, small_affine, 4, 20)
DEFINE_FORMULA(q5_1, small_affine, 5, 24)

static void unpack_q4_1(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_affine(blocks, 4, tile);
}
static void unpack_q5_1(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_affine(blocks, 5, tile);
}

static void pack_q4_1(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_small_affine(scales, codes, 4, out);
}

static const searched_format q4_1_search = {
    .kind = AFFINE, .span = 32, .highest = 15, .pack = pack_q4_1};

static bool encode_q4_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_tile(x, options, &q4_1_search, out)
                                 : formula_q4_1(from_f32(x), 1, out, false) == 1;
}

static void pack_q5_1(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_small_affine(scales, codes, 5, out);
}

static const searched_format q5_1_search = {
    .kind = AFFINE, .span = 32, .highest = 31, .pack = pack_q5_1};

static bool encode_q5_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_tile(x, options, &q5_1_search, out)
                                 : formula_q5_1(from_f32(x), 1, out, false) == 1;
}
