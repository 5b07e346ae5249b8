/* 4-bit codes into the uneven iq4_levels.
 *   IQ4_NL: Q4_0's layout. y = d * level
 *   IQ4_XS: fp16 d, the top 2 then the low 4 bits of eight c + 32, codes. y = (d * c) * level */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "formats/bits.h"
#include "formats/q4_0_q5_0.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

static const coding iq4_nl_coding = {.span = 32, .code_bits = 4, .levels = iq4_levels};
static const coding iq4_xs_coding = {.span = 32, .code_bits = 4, .levels = iq4_levels};

static void unpack_iq4_nl(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_symmetric(blocks, 4, tile);
}

static void pack_iq4_nl(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    pack_small_symmetric(scales, codes, 4, out);
}

DEFINE_SEARCH(iq4_nl, .kind = SYMMETRIC, .span = 32, .lowest = -127, .highest = 113, .iq4 = true)

static void unpack_iq4_xs(const uint8_t *block, unpacked_tile *tile) {
    const float d = load_f16(block);
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        tile->scales[run] =
            d *
            (float)((int)(get_field(block + 4, 4, run) | get_field(block + 2, 2, run) << 4) - 32);
        tile->codes[run] = vb_load_nibbles(block + 8 + 16 * run);
    }
}

static void pack_iq4_xs(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    int32_t raised[RUNS];
    store_f16(out, vf_first(scales->d));
    for (int run = 0; run < RUNS; run++) {
        raised[run] = scales->c[run] + 32;
        vb_store_nibbles(out + 8 + 16 * run, codes->runs[run]);
    }
    pack_fields(out + 2, 2, raised, RUNS, 4);
    pack_fields(out + 4, 4, raised, RUNS, 0);
}

DEFINE_SEARCH(iq4_xs, .kind = SYMMETRIC, .span = 32, .lowest = -127, .highest = 113, .iq4 = true,
              .multipliers = {.lowest = -32, .highest = 31, .step = 1})
