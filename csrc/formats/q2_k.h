/* Q2_K: 16 bytes of 4-bit c and m, 2-bit planes, fp16 d and dmin. y = (d * c) * code - dmin * m. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "formats/bits.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"
#include "vec/vec.h"

static const coding q2_k_coding = {.span = 16, .code_bits = 2, .has_offset = true};

static void unpack_q2_k(const uint8_t *block, unpacked_tile *tile) {
    const vb c_then_m = vb_load_nibbles(block);
    scale_multipliers(tile->scales, load_f16(block + 80), &c_then_m, 16);
    scale_multipliers(tile->offsets, -load_f16(block + 82), (const uint8_t *)&c_then_m + 16, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++) tile->codes[run] = load_plane(block + 16, 2, run);
}

static void pack_q2_k(const tile_scales *scales, const tile_codes *codes, uint8_t *out) {
    for (int j = 0; j < 16; j++) out[j] = (uint8_t)(scales->c[j] | scales->m[j] << 4);
    store_planes(out + 16, 2, codes->runs, 0);
    store_f16(out + 80, vf_first(scales->d));
    store_f16(out + 82, vf_first(scales->minimum));
}

DEFINE_SEARCH(q2_k, .kind = AFFINE, .span = 16, .highest = 3,
              .multipliers = {.lowest = 0, .highest = 15, .step = 1})
