/* Q4_0 and Q5_0: an fp16 d, then 32 codes. y = d * (code - half the range). */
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

static const coding q4_0_coding = {.span = 32, .code_bits = 4, .bias = 8};
static const coding q5_0_coding = {.span = 32, .code_bits = 5, .bias = 16};

INLINE void unpack_small_symmetric(const uint8_t *blocks, int code_bits, unpacked_tile *tile) {
    const int bytes = 2 + 4 * code_bits;
    unpack_block_scales(blocks, RUN, bytes, 0, tile->scales);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = load_small_codes(blocks + run * bytes + 2, code_bits);
}

INLINE void pack_small_symmetric(const tile_scales *scales, const tile_codes *codes, int code_bits,
                                 uint8_t *out) {
    const int bytes = 2 + 4 * code_bits;
    store_block_scales(out, bytes, scales->d);
    for (int run = 0; run < RUNS; run++)
        store_small_codes(out + run * bytes + 2, code_bits, codes->runs[run]);
}

INLINE bool scan_small_symmetric(float_source x, int code_bits, rounding_rule *rule) {
    const float half = (float)(1 << (code_bits - 1));
    const vf d = vf_scale(signed_peaks(x), -1 / half), r = finite_reciprocal(d);
    vf_store(rule->factor, r);
    vf_store(rule->shift, vf_select(too_small_to_invert(d, r), vf_zero(), vf_splat(half + 0.5f)));
    vf_store_f16(rule->d, d);
    return vf_all_below(d, F16_OVERFLOW);
}

INLINE code_pair round_small_symmetric(float_source x, int code_bits, const rounding_rule *rule,
                                       int run) {
    vw q[2 * PER_RUN];
    (void)code_bits;
    UNROLL
    for (int i = 0; i < 2 * PER_RUN; i++) {
        const vwf weights = load_wide(x, run * RUN + i * WIDE_LANES);
        const vwf scaled = vwf_mul(weights, vwf_splat(rule->factor[run + i / PER_RUN]));
        q[i] = vwf_truncate(vwf_add(scaled, vwf_splat(rule->shift[run + i / PER_RUN])));
    }
    return fronts_and_backs(q);
}

INLINE void store_small_symmetric(code_pair codes, int code_bits, const rounding_rule *rule,
                                  int run, uint8_t *out) {
    const int bytes = 2 + 4 * code_bits;
    const vb highest = vb_splat((1 << code_bits) - 1);
    store_u16(out, rule->d[run]), store_u16(out + bytes, rule->d[run + 1]);
    store_small_code_pair(out + 2, bytes, code_bits, vb_min(codes.first, highest),
                          vb_min(codes.second, highest));
}

DEFINE_FORMULA(q4_0, small_symmetric, 4, 18)
DEFINE_FORMULA(q5_0, small_symmetric, 5, 22)

static void unpack_q4_0(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_symmetric(blocks, 4, tile);
}
static void unpack_q5_0(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_symmetric(blocks, 5, tile);
}

static void pack_q4_0(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_small_symmetric(scales, codes, 4, out);
}

static const searched_format q4_0_search = {
    .kind = SYMMETRIC, .span = 32, .lowest = -8, .highest = 7, .pack = pack_q4_0};

static bool encode_q4_0(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_tile(x, options, &q4_0_search, out)
                                 : formula_q4_0(from_f32(x), 1, out, false) == 1;
}

static void pack_q5_0(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_small_symmetric(scales, codes, 5, out);
}

static const searched_format q5_0_search = {
    .kind = SYMMETRIC, .span = 32, .lowest = -16, .highest = 15, .pack = pack_q5_0};

static bool encode_q5_0(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_tile(x, options, &q5_0_search, out)
                                 : formula_q5_0(from_f32(x), 1, out, false) == 1;
}
