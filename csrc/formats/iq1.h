/* Groups of 8 from an 11-bit codebook of -1, 0 and 1, shifted by 1/8 up or down.
 *   IQ1_S: fp16 d, 32 low index bytes, a word per run of top index bits, 3-bit scale and shift
 *   IQ1_M: 32 low index bytes, 32 nibbles of top index bits and shift, four words of four 3-bit
 *          scales and a nibble of d */
#pragma once

#include <stdint.h>

#include "formats/bits.h"
#include "formats/codebook_tables.h"
#include "formats/codebooks.h"
#include "formats/entries.h"
#include "search/format.h"
#include "search/nearest_entry.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

DEFINE_CODEBOOK(iq1, 2, 0, 8, 16)

static const int8_t iq1_levels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
static const coding iq1_s_coding = {.span = 32, .code_bits = 4, .levels = iq1_levels};
static const coding iq1_m_coding = {.span = 16, .code_bits = 4, .levels = iq1_levels};

/* GPU kernels form 1.125 * d * 15 in fp16. */
#define IQ1_LARGEST_D 3880.0f

static void unpack_iq1_s(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.125f;
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        const unsigned word = load_u16(block + 34 + 2 * run);
        tile->scales[run] = odd_multiple(step, word >> 12 & 7);
        store_u32(entries.flags + run * GROUPS, 0u - (word >> 15));
        UNROLL
        for (int l = 0; l < GROUPS; l++)
            entries.patterns[run * GROUPS + l] =
                iq1_patterns[block[2 + run * GROUPS + l] | (word >> 3 * l & 7) << 8];
    }
    unpack_entries(&entries, 2, tile);
}

static void pack_iq1_s(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    pack_fields(out + 2, 8, codes->indices, 32, 0);
    for (int run = 0; run < RUNS; run++) {
        int32_t word = scales->c[run] << 12 | codes->flags[run * GROUPS] << 15;
        for (int l = 0; l < GROUPS; l++) word |= codes->indices[run * GROUPS + l] >> 8 << 3 * l;
        store_u16(out + 34 + 2 * run, (uint32_t)word);
    }
}

DEFINE_SEARCH(iq1_s, .kind = CODEBOOK, .span = 32, .book = &iq1_book, .signs = SHIFT_PER_RUN,
              .unit = 0.125f, .largest_d = IQ1_LARGEST_D,
              .multipliers = {.lowest = 1, .highest = 15, .step = 2})

static void unpack_iq1_m(const uint8_t *block, unpacked_tile *tile) {
    const uint64_t words = load_u64(block + 48);
    const uint16_t d = (uint16_t)((words >> 12 & 0xF) | (words >> 24 & 0xF0) |
                                  (words >> 36 & 0xF00) | (words >> 48 & 0xF000));
    const float step = load_f16(&d) * 0.125f;
    codebook_entries entries;
    UNROLL
    for (int j = 0; j < 16; j++) {
        tile->scales[j] = odd_multiple(step, words >> (j / 4 * 16 + j % 4 * 3) & 7);
        UNROLL
        for (int g = 2 * j; g < 2 * j + 2; g++) {
            const unsigned nibble = get_field(block + 32, 4, g);
            entries.patterns[g] = iq1_patterns[block[g] | (nibble & 7) << 8];
            entries.flags[g] = (uint8_t)(0u - (nibble >> 3));
        }
    }
    unpack_entries(&entries, 2, tile);
}

static void pack_iq1_m(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    int32_t nibbles[32];
    uint16_t d;
    uint64_t words = 0;
    for (int g = 0; g < 32; g++) nibbles[g] = codes->indices[g] >> 8 | codes->flags[g] << 3;
    pack_fields(out, 8, codes->indices, 32, 0);
    pack_fields(out + 32, 4, nibbles, 32, 0);
    store_f16(&d, vf_first(scales->d));
    for (int j = 0; j < 16; j++) words |= (uint64_t)scales->c[j] << (j / 4 * 16 + j % 4 * 3);
    for (int n = 0; n < 4; n++) words |= (uint64_t)(d >> 4 * n & 15) << (16 * n + 12);
    store_u64(out + 48, words);
}

DEFINE_SEARCH(iq1_m, .kind = CODEBOOK, .span = 16, .book = &iq1_book, .signs = SHIFT_PER_GROUP,
              .unit = 0.125f, .largest_d = IQ1_LARGEST_D,
              .multipliers = {.lowest = 1, .highest = 15, .step = 2})
