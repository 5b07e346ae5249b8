/* Q4_K and Q5_K: fp16 d and dmin, 12 bytes of 6-bit c and m, Q5_K's plane of fifth bits, then 4-bit
 * planes. y = (d * c) * code - dmin * m. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "formats/bits.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

static const coding q4_k_coding = {.span = 32, .code_bits = 4, .has_offset = true};
static const coding q5_k_coding = {.span = 32, .code_bits = 5, .has_offset = true};

/* The first four c, and m, are the low 6 bits of a byte. The last four have their top 2 bits above
 * those, and their low 4 bits in the last four bytes. */
INLINE uint64_t six_bit_multipliers(uint32_t firsts, uint32_t nibbles) {
    return (firsts & 0x3F3F3F3F) | (uint64_t)((nibbles & 0x0F0F0F0F) | (firsts >> 2 & 0x30303030))
                                       << 32;
}

INLINE void unpack_affine_tile(const uint8_t *block, int code_bits, unpacked_tile *tile) {
    const uint64_t c = six_bit_multipliers(load_u32(block + 4), load_u32(block + 12));
    const uint64_t m = six_bit_multipliers(load_u32(block + 8), load_u32(block + 12) >> 4);
    scale_multipliers(tile->scales, load_f16(block), &c, 8);
    scale_multipliers(tile->offsets, -load_f16(block + 2), &m, 8);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = code_bits == 4 ? load_plane(block + 16, 4, run)
                                          : vb_or(load_plane(block + 48, 4, run),
                                                  vb_shl(load_plane(block + 16, 1, run), 4));
}

INLINE void pack_affine_tile(const tile_scales *scales, const tile_codes *codes, int code_bits,
                             uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    store_f16(out + 2, vf_first(scales->minimum));
    UNROLL
    for (int j = 0; j < 4; j++) {
        out[4 + j] = (uint8_t)(scales->c[j] | scales->c[j + 4] >> 4 << 6);
        out[8 + j] = (uint8_t)(scales->m[j] | scales->m[j + 4] >> 4 << 6);
        out[12 + j] = (uint8_t)((scales->c[j + 4] & 15) | scales->m[j + 4] << 4);
    }
    if (code_bits == 5) store_planes(out + 16, 1, codes->runs, 4);
    store_planes(out + (code_bits == 5 ? 48 : 16), 4, codes->runs, 0);
}

static void unpack_q4_k(const uint8_t *block, unpacked_tile *tile) {
    unpack_affine_tile(block, 4, tile);
}
static void unpack_q5_k(const uint8_t *block, unpacked_tile *tile) {
    unpack_affine_tile(block, 5, tile);
}

static void pack_q4_k(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_affine_tile(scales, codes, 4, out);
}

DEFINE_SEARCH(q4_k, .kind = AFFINE, .span = 32, .highest = 15,
              .multipliers = {.lowest = 0, .highest = 63, .step = 1})

static void pack_q5_k(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_affine_tile(scales, codes, 5, out);
}

DEFINE_SEARCH(q5_k, .kind = AFFINE, .span = 32, .highest = 31,
              .multipliers = {.lowest = 0, .highest = 63, .step = 1})
