/* Groups of 4 magnitudes from a codebook, with signs. Each block starts with an fp16 d.
 *   IQ3_XXS: 64 index bytes, a word per run of four 7-bit signs and the scale
 *   IQ3_S:   64 low index bytes, 64 top index bits, 32 sign bytes, 8 scale nibbles */
#pragma once

#include <stdint.h>
#include <string.h>

#include "formats/bits.h"
#include "formats/codebook_tables.h"
#include "formats/codebooks.h"
#include "formats/entries.h"
#include "search/format.h"
#include "search/nearest_entry.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

DEFINE_CODEBOOK(iq3_xxs, 4, 4, 12, 20, 28, 36, 44, 52, 62)
DEFINE_CODEBOOK(iq3_s, 4, 1, 3, 5, 7, 9, 11, 13, 15)

static const int8_t iq3_xxs_levels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_levels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};
static const coding iq3_xxs_coding = {.span = 32, .code_bits = 4, .levels = iq3_xxs_levels};
static const coding iq3_s_coding = {.span = 32, .code_bits = 4, .levels = iq3_s_levels};

static void unpack_iq3_xxs(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.25f;
    codebook_entries entries;
    UNROLL
    for (int f = 0; f < 64; f++) entries.patterns[f] = iq3_xxs_patterns[block[2 + f]];
    for (int run = 0; run < RUNS; run++)
        unpack_sign_word(load_u32(block + 66 + 4 * run), step, run, &entries, tile);
    unpack_entries(&entries, 4, tile);
}

static void pack_iq3_xxs(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    pack_fields(out + 2, 8, codes->indices, 64, 0);
    for (int run = 0; run < RUNS; run++)
        store_u32(out + 66 + 4 * run, sign_word(scales, codes, run));
}

DEFINE_SEARCH(iq3_xxs, .kind = CODEBOOK, .span = 32, .book = &iq3_xxs_book, .signs = EVEN_SIGNS,
              .unit = 0.25f, .largest_d = F16_MAX,
              .multipliers = {.lowest = 1, .highest = 31, .step = 2})

static void unpack_iq3_s(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        UNROLL
        for (int f = 0; f < 8; f++)
            entries.patterns[8 * run + f] =
                iq3_s_patterns[block[2 + 8 * run + f] | get_field(block + 66 + run, 1, f) << 8];
    }
    memcpy(entries.flags, block + 74, sizeof entries.flags);
    unpack_scale_nibbles(block + 106, 8, load_f16(block), tile);
    unpack_entries(&entries, 4, tile);
}

static void pack_iq3_s(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    pack_fields(out + 2, 8, codes->indices, 64, 0);
    pack_fields(out + 66, 1, codes->indices, 64, 8);
    pack_fields(out + 74, 8, codes->flags, 32, 0);
    pack_fields(out + 106, 4, scales->c, 8, 0);
}

DEFINE_SEARCH(iq3_s, .kind = CODEBOOK, .span = 32, .book = &iq3_s_book, .signs = ALL_SIGNS,
              .unit = 1, .largest_d = F16_MAX,
              .multipliers = {.lowest = 1, .highest = 31, .step = 2})
