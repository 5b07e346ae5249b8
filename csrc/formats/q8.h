/* Signed bytes times a scale.
 *   Q8_0: fp16 d, 32 codes
 *   Q8_1: fp16 d, fp16 d * sum of the codes, 32 codes
 *   Q8_K: float32 d, 256 codes, an int16 sum of each 16 */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "extremes.h"
#include "formats/bits.h"
#include "formats/formula.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

static const coding q8_0_coding = {.span = 32, .code_bits = 8};
static const coding q8_1_coding = {.span = 32, .code_bits = 8};
static const coding q8_k_coding = {.span = 32, .code_bits = 8};

INLINE void unpack_byte_blocks(const uint8_t *blocks, int header, unpacked_tile *tile) {
    unpack_block_scales(blocks, RUN, header + RUN, 0, tile->scales);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = vb_load(blocks + run * (header + RUN) + header);
}

static void unpack_q8_0(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_byte_blocks(blocks, 2, tile);
}
static void unpack_q8_1(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_byte_blocks(blocks, 4, tile);
}

static void unpack_q8_k(const uint8_t *block, unpacked_tile *tile) {
    vf_store(tile->scales, vf_splat(float_from_bits(load_u32(block))));
    memcpy(tile->codes, block + 4, TILE);
}

INLINE vf byte_block_scales(float_source x) {
    const vf largest = x.type == f32_id ? largest_magnitudes(x.data, RUN)
                                        : vf_abs(larger_in_magnitude(outermost_weights(x)));
    return vf_div(largest, vf_splat(127));
}

INLINE bool scan_byte_blocks(float_source x, int code_bits, rounding_rule *rule) {
    const vf d = byte_block_scales(x), factor = finite_reciprocal(d);
    (void)code_bits;
    vf_store(rule->factor, factor);
    vf_store(rule->shift, vf_add(factor, factor));
    vf_store_f16(rule->d, d);
    return vf_all_below(d, F16_OVERFLOW);
}

/* Ties round away from zero. That is quickest from twice the value, if twice the factor is finite.
 */
INLINE vb round_byte_block(float_source tile, const rounding_rule *rule, int run) {
    const float_source x = advanced(tile, run * RUN);
    if (load_u32(&rule->shift[run]) == INFINITY_BITS)
        return round_run_away(x, vf_splat(rule->factor[run]));
    vw doubled[PER_RUN];
    UNROLL
    for (int i = 0; i < PER_RUN; i++)
        doubled[i] =
            vwf_truncate(vwf_mul(load_wide(x, i * WIDE_LANES), vwf_splat(rule->shift[run])));
    return vb_narrow_wide_halved(doubled, doubled + PER_RUN / 2);
}

INLINE code_pair round_byte_blocks(float_source x, int code_bits, const rounding_rule *rule,
                                   int run) {
    (void)code_bits;
    return (code_pair){round_byte_block(x, rule, run), round_byte_block(x, rule, run + 1)};
}

INLINE void store_byte_blocks(code_pair codes, int code_bits, const rounding_rule *rule, int run,
                              uint8_t *out) {
    (void)code_bits;
    store_u16(out, rule->d[run]), vb_store(out + 2, codes.first);
    store_u16(out + 34, rule->d[run + 1]), vb_store(out + 36, codes.second);
}

DEFINE_FORMULA(q8_0, byte_blocks, 8, 34)

static bool encode_q8_0(const float *x, const encode_options *options, uint8_t *out) {
    (void)options;
    return formula_q8_0(from_f32(x), 1, out, false) == 1;
}

static bool encode_q8_1(const float *x, const encode_options *options, uint8_t *out) {
    const vf d = byte_block_scales(from_f32(x));
    float factors[RUNS];
    int32_t sums[RUNS];
    (void)options;
    if (!vf_all_below(d, F16_OVERFLOW)) return false;
    vf_store(factors, finite_reciprocal(d));
    for (int run = 0; run < RUNS; run++) {
        const vb codes = round_run_away(from_f32(x + run * RUN), vf_splat(factors[run]));
        vb_store(out + run * 36 + 4, codes);
        sums[run] = (int32_t)vb_sum(vb_add(codes, vb_splat(128))) - 128 * RUN;
    }
    const vf scaled_sums = vf_mul(vf_from_int(vi_load(sums)), d);
    store_block_scale_pairs(out, 36, d, scaled_sums);
    return vf_all_below(scaled_sums, F16_OVERFLOW);
}

static bool encode_q8_k(const float *x, const encode_options *options, uint8_t *out) {
    float peaks[RUNS];
    (void)options;
    vf_store(peaks, signed_peaks(from_f32(x)));
    const float largest = vf_first(largest_magnitude(peaks, RUNS));
    if (!(largest <= FLT_MAX)) return false;
    const float inverse = largest > 0 ? -127 / first_with_magnitude(from_f32(peaks), largest) : 0;
    const float d = largest > 0 ? 1 / inverse : 0;
    if (!(fabsf(d) * 127 <= FLT_MAX)) return false;
    const vf factor = vf_splat(fabsf(inverse) <= FLT_MAX ? inverse : 0);
    vi sums[2 * RUNS];
    store_u32(out, float_bits(d));
    for (int run = 0; run < RUNS; run++) {
        vi q[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            q[i] = round_to_even(vf_mul(vf_load(x + run * RUN + i * LANES), factor));
        vb_store(out + 4 + run * RUN, vb_narrow(q[0], q[1], q[2], q[3]));
        sums[2 * run] = vi_add(q[0], q[1]), sums[2 * run + 1] = vi_add(q[2], q[3]);
    }
    for (int k = 0; k < 2; k++)
        vi_store_u16(out + 260 + 16 * k, vi_and(vi_add_each(sums + k * LANES), vi_splat(0xFFFF)));
    return true;
}
