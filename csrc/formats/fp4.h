/* 4-bit floats (E2M1), held here doubled so that they are integers; the scales are halved to match.
 *   MXFP4: a power-of-two scale byte, 32 codes
 *   NVFP4: four E4M3 scale bytes, then four times 16 codes */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "extremes.h"
#include "formats/bits.h"
#include "tile.h"
#include "vec/vec.h"

static const int8_t fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const coding mxfp4_coding = {.span = 32, .code_bits = 4, .levels = fp4_levels};
static const coding nvfp4_coding = {.span = 16, .code_bits = 4, .levels = fp4_levels};

/* The nearest of the first `levels` levels, ties toward zero; code 8 is never written. */
INLINE vi fp4_code(vf x, float scale, int levels) {
    vi code = vi_splat(0);
    UNROLL
    for (int k = 1; k < levels; k++)
        code = vi_sub(code,
                      vf_less(vf_splat(0.5f * (float)(fp4_levels[k - 1] + fp4_levels[k]) * scale),
                              vf_abs(x)));
    return vi_or(code, vi_and(vi_less(vi_splat(0), code), vi_shr(vf_sign(x), 28)));
}

INLINE float mxfp4_scale(unsigned e) {
    return float_from_bits(e < 2 ? 0x00200000u << e : (e - 1) << 23);
}

static void unpack_mxfp4(const uint8_t *blocks, unpacked_tile *tile) {
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        tile->scales[run] = mxfp4_scale(blocks[run * 17]);
        tile->codes[run] = vb_load_nibbles(blocks + run * 17 + 1);
    }
}

/* ggml floors a float32 log2, which rounds up for the last few floats below a power of two. */
INLINE unsigned mxfp4_exponent(float largest) {
    int power = (int)(float_bits(largest) >> 23) - 127;
    const uint32_t floats_below_next = 0x800000 - (float_bits(largest) & 0x7FFFFF);
    if (floats_below_next <= 64) {
        const double gap = floats_below_next * 0x1p-24, log2_e = 1.4426950408889634;
        if ((float)(power + 1 - (gap + gap * gap / 2) * log2_e) == (float)(power + 1)) power++;
    }
    return power < -125 ? 0 : (unsigned)(power + 125);
}

INLINE vb mxfp4_codes(const float *x, float scale, int levels) {
    return vb_narrow(fp4_code(vf_load(x), scale, levels), fp4_code(vf_load(x + 8), scale, levels),
                     fp4_code(vf_load(x + 16), scale, levels),
                     fp4_code(vf_load(x + 24), scale, levels));
}

static bool encode_mxfp4(const float *x, const encode_options *options, uint8_t *out) {
    float largest[RUNS];
    (void)options;
    vf_store(largest, largest_magnitudes(x, RUN));
    for (int run = 0; run < RUNS; run++, x += RUN, out += 17) {
        if (!(largest[run] <= FLT_MAX)) return false;
        const unsigned e = mxfp4_exponent(largest[run]);
        out[0] = (uint8_t)e;
        /* With the largest scale, the top two levels would decode as infinity. */
        vb_store_nibbles(out + 1, e == 253 ? mxfp4_codes(x, mxfp4_scale(e), 6)
                                           : mxfp4_codes(x, mxfp4_scale(e), 8));
    }
    return true;
}

INLINE vf nvfp4_scales(vi bytes) {
    const vi low = vi_and(bytes, vi_splat(0x7F));
    const vf normal = vf_from_bits(vi_add(vi_shl(low, 20), vi_splat(119 << 23)));
    const vf scale =
        vf_select(vi_less(low, vi_splat(8)), vf_scale(vf_from_int(low), 0x1p-10f), normal);
    return vf_select(vi_equal(bytes, vi_splat(0x7F)), vf_zero(), scale);
}

static void unpack_nvfp4(const uint8_t *blocks, unpacked_tile *tile) {
    const uint64_t nibbles = 15 * EACH_BYTE;
    uint32_t scale_bytes[4];
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        const uint8_t *codes = blocks + run / 2 * 36 + 4 + run % 2 * 16;
        const uint64_t a = load_u64(codes), b = load_u64(codes + 8);
        tile->codes[run] =
            vb_from_words(a & nibbles, a >> 4 & nibbles, b & nibbles, b >> 4 & nibbles);
        scale_bytes[run / 2] = load_u32(blocks + run / 2 * 36);
    }
    UNROLL
    for (int k = 0; k < 2; k++)
        vf_store(
            tile->scales + k * LANES,
            nvfp4_scales(vi_and(vf_truncate(vf_load_i8(scale_bytes + 2 * k)), vi_splat(0xFF))));
}

static bool encode_nvfp4(const float *x, const encode_options *options, uint8_t *out) {
    const float limit = 14 * 224; /* half a step beyond the top level at the top scale */
    (void)options;
    for (int half = 0; half < 2; half++) {
        const vf largest = largest_magnitudes(x, 16), w = vf_div(largest, vf_splat(6));
        if (!vf_all_below(largest, limit)) return false;
        const vi subnormal =
            vi_min(vi_splat(7), vf_truncate(vf_mul_add(w, vf_splat(512), vf_splat(0.5f))));
        const vi normal =
            vi_sub(vi_shr(vi_add(vf_bits(w), vi_splat(1 << 19)), 20), vi_splat(120 << 3));
        const vi scale_bytes =
            vi_select(vf_less(w, vf_splat(0x1p-6f)), subnormal,
                      vi_select(vf_less(w, vf_splat(248)), normal, vi_splat(0x7E)));
        float scales[LANES];
        int32_t bytes[LANES];
        vf_store(scales, nvfp4_scales(scale_bytes));
        vi_store(bytes, scale_bytes);
        for (int first = 0; first < LANES; first += 4, out += 36) {
            vi pairs[4];
            UNROLL
            for (int k = 0; k < 4; k++, x += 16) {
                const float scale =
                    bytes[first + k] ? scales[first + k] : limit; /* so all codes are 0 */
                pairs[k] = vi_or(fp4_code(vf_load(x), scale, 8),
                                 vi_shl(fp4_code(vf_load(x + 8), scale, 8), 4));
                pairs[k] = vi_sub(pairs[k], vi_splat(128));
                out[k] = (uint8_t)bytes[first + k];
            }
            vb_store(out + 4,
                     vb_add(vb_narrow(pairs[0], pairs[1], pairs[2], pairs[3]), vb_splat(128)));
        }
    }
    return true;
}
