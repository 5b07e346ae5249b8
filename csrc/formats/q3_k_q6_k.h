/* Sub-blocks of 16 with a signed multiplier c. y = (d * c) * (code - half the range).
 *   Q3_K: a plane of top bits, 2-bit planes, 12 bytes of 6-bit c + 32, fp16 d
 *   Q6_K: 128 bytes of nibbles, 2-bit planes of top bits, 16 bytes of c, fp16 d */
#pragma once

#include <stdint.h>
#include <string.h>

#include "formats/bits.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

static const coding q3_k_coding = {.span = 16, .code_bits = 3, .bias = 4};
static const coding q6_k_coding = {.span = 16, .code_bits = 6, .bias = 32};

static void unpack_q3_k(const uint8_t *block, unpacked_tile *tile) {
    const uint64_t low = load_u64(block + 96), top = load_u32(block + 104),
                   tops = top | top >> 2 << 32;
    const uint64_t nibbles = 15 * EACH_BYTE, fifth_and_sixth = 0x30 * EACH_BYTE;
    const vb raised = vb_from_words((low & nibbles) | (tops << 4 & fifth_and_sixth),
                                    (low >> 4 & nibbles) | (tops & fifth_and_sixth), 0, 0);
    const vb c = vb_sub(raised, vb_splat(32));
    scale_multipliers(tile->scales, load_f16(block + 108), &c, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] =
            vb_or(load_plane(block + 32, 2, run), vb_shl(load_plane(block, 1, run), 2));
}

static void pack_q3_k(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    uint8_t packed[12] = {0};
    store_planes(out, 1, codes->runs, 2);
    store_planes(out + 32, 2, codes->runs, 0);
    UNROLL
    for (int j = 0; j < 16; j++) {
        const int raised = scales->c[j] + 32;
        packed[j % 8] |= (uint8_t)((raised & 15) << j / 8 * 4);
        packed[8 + j % 4] |= (uint8_t)(raised >> 4 << j / 4 * 2);
    }
    memcpy(out + 96, packed, sizeof packed);
    store_f16(out + 108, vf_first(scales->d));
}

DEFINE_SEARCH(q3_k, .kind = SYMMETRIC, .span = 16, .lowest = -4, .highest = 3,
              .multipliers = {.lowest = -32, .highest = 31, .step = 1})

/* Q6_K pairs the nibbles of runs that are two apart. */
INLINE int q6_k_nibble_run(int run) { return (run & 4) | (run & 1) << 1 | (run >> 1 & 1); }

static void unpack_q6_k(const uint8_t *block, unpacked_tile *tile) {
    scale_multipliers(tile->scales, load_f16(block + 208), block + 192, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = vb_or(load_plane(block, 4, q6_k_nibble_run(run)),
                                 vb_shl(load_plane(block + 128, 2, run), 4));
}

static void pack_q6_k(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    vb paired[RUNS];
    UNROLL
    for (int run = 0; run < RUNS; run++) paired[q6_k_nibble_run(run)] = codes->runs[run];
    store_planes(out, 4, paired, 0);
    store_planes(out + 128, 2, codes->runs, 4);
    for (int j = 0; j < 16; j++) out[192 + j] = (uint8_t)scales->c[j];
    store_f16(out + 208, vf_first(scales->d));
}

DEFINE_SEARCH(q6_k, .kind = SYMMETRIC, .span = 16, .lowest = -32, .highest = 31,
              .multipliers = {.lowest = -128, .highest = 127, .step = 1})
