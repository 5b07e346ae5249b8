/* F32, F16 and BF16. NaN and infinity pass through; a finite value must stay finite. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "extremes.h"
#include "formats/bits.h"
#include "tile.h"
#include "vec/vec.h"

INLINE void widen_tile(float_source x, uint8_t *out, bool streaming) {
    UNROLL
    for (int i = 0; i < TILE; i += LANES) store_weights(out + i * 4, load_weights(x, i), streaming);
}

static bool encode_f32(const float *x, const encode_options *options, uint8_t *out) {
    (void)options;
    memcpy(out, x, TILE * sizeof *x);
    return true;
}

/* For the rare tile with a magnitude that overflows 16 bits, or is not finite to begin with. */
static bool mend_special_values(const float *x, uint32_t overflow_bits, bool keep_payload,
                                uint8_t *out) {
    for (int i = 0; i < TILE; i++) {
        const uint32_t bits = float_bits(x[i]), magnitude = bits & INT32_MAX;
        if (magnitude >= overflow_bits && magnitude < INFINITY_BITS) return false;
        if (magnitude > INFINITY_BITS)
            store_u16(out + 2 * i,
                      keep_payload ? bits >> 16 | 0x40 : (bits >> 16 & 0x8000) | 0x7E00);
    }
    return true;
}

static bool encode_f16(const float *x, const encode_options *options, uint8_t *out) {
    (void)options;
    for (int i = 0; i < TILE; i += LANES) vf_store_f16(out + 2 * i, vf_load(x + i));
    return vf_all_below(vf_from_bits(largest_magnitude_bits(x, TILE)), F16_OVERFLOW) ||
           mend_special_values(x, float_bits(F16_OVERFLOW), false, out);
}

static bool encode_bf16(const float *x, const encode_options *options, uint8_t *out) {
    const uint32_t overflow_bits = 0x7F7F8000;
    (void)options;
    for (int i = 0; i < TILE; i += LANES) {
        const vi bits = vi_load(x + i), odd = vi_and(vi_shr(bits, 16), vi_splat(1));
        vi_store_u16(out + 2 * i, vi_shr(vi_add(bits, vi_add(odd, vi_splat(0x7FFF))), 16));
    }
    return vf_all_below(vf_from_bits(largest_magnitude_bits(x, TILE)),
                        float_from_bits(overflow_bits)) ||
           mend_special_values(x, overflow_bits, true, out);
}
