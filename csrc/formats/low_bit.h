/* Two or three levels times an fp16 d.
 *   Q1_0:  d, 128 sign bits
 *   Q2_0:  d, 64 consecutive 2-bit codes
 *   TQ2_0: 256 codes in 2-bit planes, d
 *   TQ1_0: 48 bytes of five base-3 digits, 4 bytes of four, d */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "extremes.h"
#include "formats/bits.h"
#include "tile.h"
#include "vec/vec.h"

static const int8_t sign_levels[16] = {-1, 1};
static const coding q1_0_coding = {.span = 32, .code_bits = 1, .levels = sign_levels};
static const coding q2_0_coding = {.span = 32, .code_bits = 2, .bias = 1};
static const coding tq1_0_coding = {.span = 32, .code_bits = 2, .bias = 1};
static const coding tq2_0_coding = {.span = 32, .code_bits = 2, .bias = 1};

static void unpack_q1_0(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_block_scales(blocks, 128, 18, 0, tile->scales);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] =
            vb_and(vb_from_bits(load_u32(blocks + run / 4 * 18 + 2 + run % 4 * 4)), vb_splat(1));
}

/* ggml adds the magnitudes one at a time. A vector sum is within 2^-16 of that, which almost
 * always settles the fp16 result. */
INLINE float mean_magnitude_of_128(const float *x) {
    static const float bounds[LANES] = {0x1.fffep-8f, 0x1.0001p-7f};
    vf sums[2] = {vf_zero(), vf_zero()};
    uint16_t halves[LANES];
    UNROLL
    for (int i = 0; i < 16; i++) sums[i % 2] = vf_add(sums[i % 2], vf_abs(vf_load(x + i * LANES)));
    const vf total = vf_add_across(vf_add(sums[0], sums[1]));
    vf_store_f16(halves, vf_mul(total, vf_load(bounds)));
    if (halves[0] == halves[1]) return vf_first(total) / 128;
    float sum = 0;
    for (int i = 0; i < 128; i++) sum += fabsf(x[i]);
    return sum / 128;
}

static bool encode_q1_0(const float *x, const encode_options *options, uint8_t *out) {
    (void)options;
    for (int block = 0; block < 2; block++, out += 18) {
        const float d = mean_magnitude_of_128(x);
        if (!(d < F16_OVERFLOW)) return false;
        store_f16(out, d);
        UNROLL
        for (int i = 0; i < 16; i++, x += LANES)
            out[2 + i] = (uint8_t)~vi_mask_bits(vf_less(vf_load(x), vf_zero()));
    }
    return true;
}

static void unpack_q2_0(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_block_scales(blocks, 64, 18, 0, tile->scales);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = spread_two_bit_fields(blocks + run / 2 * 18 + 2, run % 2);
}

static bool encode_q2_0(const float *x, const encode_options *options, uint8_t *out) {
    float scales[LANES], factors[LANES];
    int32_t tiny[LANES];
    vi largest[LANES], packed[RUNS];
    uint8_t bytes[64];
    (void)options;
    UNROLL
    for (int block = 0; block < 4; block++)
        largest[block] = largest[block + 4] = largest_magnitude_bits(x + block * 64, 64);
    const vf d = vf_from_bits(vi_max_each(largest)), r = finite_reciprocal(d);
    if (!vf_all_below(d, F16_OVERFLOW)) return false;
    vf_store(scales, d), vf_store(factors, r), vi_store(tiny, too_small_to_invert(d, r));
    for (int run = 0; run < RUNS; run++) {
        vb_store(bytes, vb_add(round_run_away(from_f32(x + run * RUN), vf_splat(factors[run / 2])),
                               vb_splat(1 + tiny[run / 2])));
        const vi fours = vi_load(bytes), twos = vi_or(fours, vi_shr(fours, 6));
        packed[run] = vi_sub(vi_and(vi_or(twos, vi_shr(twos, 12)), vi_splat(0xFF)), vi_splat(128));
    }
    UNROLL
    for (int k = 0; k < 2; k++) {
        const vi *four = packed + 4 * k;
        vb_store(bytes + k * RUN,
                 vb_add(vb_narrow(four[0], four[1], four[2], four[3]), vb_splat(128)));
    }
    UNROLL
    for (int block = 0; block < 4; block++) {
        store_f16(out + block * 18, scales[block]);
        memcpy(out + block * 18 + 2, bytes + block * 16, 16);
    }
    return true;
}

INLINE bool round_to_trits(const float *x, vb codes[RUNS], uint8_t *d_out) {
    const vf d = largest_magnitude(x, TILE), r = finite_reciprocal(d);
    if (!vf_all_below(d, F16_OVERFLOW)) return false;
    store_f16(d_out, vf_first(d));
    for (int run = 0; run < RUNS; run++)
        codes[run] = vb_add(round_run_away(from_f32(x + run * RUN), r), vb_splat(1));
    return true;
}

static void unpack_tq2_0(const uint8_t *block, unpacked_tile *tile) {
    vf_store(tile->scales, vf_splat(load_f16(block + 64)));
    UNROLL
    for (int run = 0; run < RUNS; run++) tile->codes[run] = load_plane(block, 2, run);
}

static bool encode_tq2_0(const float *x, const encode_options *options, uint8_t *out) {
    vb codes[RUNS];
    (void)options;
    if (!round_to_trits(x, codes, out + 64)) return false;
    store_planes(out, 2, codes, 0);
    return true;
}

/* A TQ1_0 byte is a base-3 fraction of 256, so tripling it brings the next digit to the top. */
INLINE vb tripled(vb v) { return vb_add(v, vb_add(v, v)); }
INLINE vb at_least(vb v, int bound) {
    return vb_equal(vb_min(v, vb_splat(bound)), vb_splat(bound));
}
INLINE vb top_trit(vb v) { return vb_sub(vb_sub(vb_splat(0), at_least(v, 86)), at_least(v, 171)); }

static void unpack_tq1_0(const uint8_t *block, unpacked_tile *tile) {
    uint8_t *codes = (uint8_t *)tile->codes, trits[RUN];
    vb first = vb_load(block),
       rest = vb_load(block + 20); /* whose last 20 lanes are bytes 32..51 */
    vf_store(tile->scales, vf_splat(load_f16(block + 52)));
    UNROLL
    for (int digit = 0; digit < 5; digit++, first = tripled(first), rest = tripled(rest)) {
        tile->codes[digit] = top_trit(first);
        vb_store(trits, top_trit(rest));
        memcpy(codes + 160 + 16 * digit, trits + 12, 16);
        if (digit < 4) memcpy(codes + 240 + 4 * digit, trits + 28, 4);
    }
}

/* ceil(256 v / 243) is v + ceil(13 v / 243): one more for each thirteenth that v exceeds. */
INLINE vb trits_to_bytes(const uint8_t *trits, int stride, int digits) {
    vb v = vb_splat(0);
    UNROLL
    for (int digit = 0; digit < 5; digit++)
        v = digit < digits ? vb_add(tripled(v), vb_load(trits + digit * stride)) : tripled(v);
    vb bytes = v;
    UNROLL
    for (int k = 0; k < 13; k++) bytes = vb_sub(bytes, at_least(v, 243 * k / 13 + 1));
    return bytes;
}

static bool encode_tq1_0(const float *x, const encode_options *options, uint8_t *out) {
    vb codes[RUNS + 1];
    uint8_t bytes[RUN];
    const uint8_t *trits = (const uint8_t *)codes;
    (void)options;
    if (!round_to_trits(x, codes, out + 52)) return false;
    codes[RUNS] = vb_splat(0); /* the last loads reach past the tile */
    vb_store(out, trits_to_bytes(trits, 32, 5));
    vb_store(bytes, trits_to_bytes(trits + 160, 16, 5));
    memcpy(out + 32, bytes, 16);
    vb_store(bytes, trits_to_bytes(trits + 240, 4, 4));
    memcpy(out + 48, bytes, 4);
    return true;
}
