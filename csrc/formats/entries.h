/* What the codebook formats' layouts share. In all of them, an unpacked code is the weight's digit,
 * plus 8 if its sign or shift bit is set. */
#pragma once

#include <stdint.h>

#include "formats/bits.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    uint16_t patterns[TILE / 4];
    uint8_t flags[TILE / GROUP];
} codebook_entries;

INLINE void unpack_entries(const codebook_entries *entries, int digit_bits, unpacked_tile *tile) {
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        const vb digits = digit_bits == 2
                              ? spread_two_bit_fields(entries->patterns + run / 2 * 8, run % 2)
                              : spread_nibbles(entries->patterns + run * 8);
        tile->codes[run] = vb_or(
            digits, vb_and(vb_from_bits(load_u32(entries->flags + run * GROUPS)), vb_splat(8)));
    }
}

INLINE float odd_multiple(float step, unsigned scale) { return step * (float)(int)(2 * scale + 1); }

/* Each byte holds 7 signs, and gets the eighth that makes their number even. */
INLINE uint32_t with_parity(uint32_t bytes) {
    uint32_t parity = bytes ^ bytes << 4;
    parity ^= parity << 2 & 0xC0C0C0C0;
    return bytes | ((parity ^ parity << 1) & 0x80808080);
}

/* The XXS formats' word: four 7-bit sign fields, then the scale. */
INLINE void unpack_sign_word(uint32_t word, float step, int run, codebook_entries *entries,
                             unpacked_tile *tile) {
    const uint32_t bytes =
        (word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) | (word << 3 & 0x7F000000);
    store_u32(entries->flags + run * GROUPS, with_parity(bytes));
    tile->scales[run] = odd_multiple(step, word >> 28);
}

INLINE uint32_t sign_word(const tile_scales *scales, const tile_codes *codes, int run) {
    uint32_t word = (uint32_t)scales->c[run] << 28;
    for (int l = 0; l < GROUPS; l++)
        word |= (uint32_t)(codes->flags[run * GROUPS + l] & 0x7F) << 7 * l;
    return word;
}

INLINE void unpack_scale_nibbles(const uint8_t *nibbles, int count, float step,
                                 unpacked_tile *tile) {
    UNROLL
    for (int j = 0; j < count; j++) tile->scales[j] = odd_multiple(step, get_field(nibbles, 4, j));
}
