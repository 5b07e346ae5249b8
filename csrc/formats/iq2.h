/* Groups of 8 magnitudes from a codebook, with signs. Each block starts with an fp16 d.
 *   IQ2_XXS: per run, 4 index bytes and a word of four 7-bit signs and the scale
 *   IQ2_XS:  32 words of a 9-bit index and 7 signs, 16 scale nibbles
 *   IQ2_S:   32 low index bytes, 32 sign bytes, 32 pairs of top index bits, 16 scale nibbles */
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

DEFINE_CODEBOOK(iq2_xxs, 2, 8, 25, 43)
DEFINE_CODEBOOK(iq2_xs, 2, 8, 25, 43)
DEFINE_CODEBOOK(iq2_s, 2, 8, 25, 43)

static const int8_t iq2_levels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
static const coding iq2_xxs_coding = {.span = 32, .code_bits = 4, .levels = iq2_levels};
static const coding iq2_xs_coding = {.span = 16, .code_bits = 4, .levels = iq2_levels};
static const coding iq2_s_coding = {.span = 16, .code_bits = 4, .levels = iq2_levels};

static void unpack_iq2_xxs(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.125f;
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        const uint8_t *record = block + 2 + 8 * run;
        UNROLL
        for (int l = 0; l < GROUPS; l++)
            entries.patterns[run * GROUPS + l] = iq2_xxs_patterns[record[l]];
        unpack_sign_word(load_u32(record + 4), step, run, &entries, tile);
    }
    unpack_entries(&entries, 2, tile);
}

static void pack_iq2_xxs(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    for (int run = 0; run < RUNS; run++) {
        pack_fields(out + 2 + 8 * run, 8, codes->indices + run * GROUPS, GROUPS, 0);
        store_u32(out + 6 + 8 * run, sign_word(scales, codes, run));
    }
}

DEFINE_SEARCH(iq2_xxs, .kind = CODEBOOK, .span = 32, .book = &iq2_xxs_book, .signs = EVEN_SIGNS,
              .unit = 0.125f, .largest_d = F16_MAX,
              .multipliers = {.lowest = 1, .highest = 31, .step = 2})

static void unpack_iq2_xs(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        uint32_t signs = 0;
        UNROLL
        for (int l = 0; l < GROUPS; l++) {
            const uint32_t word = load_u16(block + 2 + 2 * (run * GROUPS + l));
            entries.patterns[run * GROUPS + l] = iq2_xs_patterns[word & 511];
            signs |= word >> 9 << 8 * l;
        }
        store_u32(entries.flags + run * GROUPS, with_parity(signs));
    }
    unpack_scale_nibbles(block + 66, 16, load_f16(block) * 0.125f, tile);
    unpack_entries(&entries, 2, tile);
}

static void pack_iq2_xs(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    for (int g = 0; g < 32; g++)
        store_u16(out + 2 + 2 * g, (uint32_t)(codes->indices[g] | codes->flags[g] << 9));
    pack_fields(out + 66, 4, scales->c, 16, 0);
}

DEFINE_SEARCH(iq2_xs, .kind = CODEBOOK, .span = 16, .book = &iq2_xs_book, .signs = EVEN_SIGNS,
              .unit = 0.125f, .largest_d = F16_MAX,
              .multipliers = {.lowest = 1, .highest = 31, .step = 2})

static void unpack_iq2_s(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    UNROLL
    for (int g = 0; g < 32; g++)
        entries.patterns[g] = iq2_s_patterns[block[2 + g] | get_field(block + 66, 2, g) << 8];
    memcpy(entries.flags, block + 34, sizeof entries.flags);
    unpack_scale_nibbles(block + 74, 16, load_f16(block) * 0.125f, tile);
    unpack_entries(&entries, 2, tile);
}

static void pack_iq2_s(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    store_f16(out, vf_first(scales->d));
    pack_fields(out + 2, 8, codes->indices, 32, 0);
    pack_fields(out + 34, 8, codes->flags, 32, 0);
    pack_fields(out + 66, 2, codes->indices, 32, 8);
    pack_fields(out + 74, 4, scales->c, 16, 0);
}

DEFINE_SEARCH(iq2_s, .kind = CODEBOOK, .span = 16, .book = &iq2_s_book, .signs = ALL_SIGNS,
              .unit = 0.125f, .largest_d = F16_MAX,
              .multipliers = {.lowest = 1, .highest = 31, .step = 2})
