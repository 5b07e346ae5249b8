/* Feedback within a tile: with its scales fitted, each column is rounded in turn, and its error
 * moves the columns after it. Each lane holds a row, so a band of rows is rounded at once. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "ggmlq.h"
#include "loops/algebra.h"
#include "loops/feedback_plan.h"
#include "loops/product.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/round_entries.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

enum { BAND = GGMLQ_FEEDBACK_ROWS, BAND_VECTORS = BAND / LANES };

/* The codebook search takes four groups at a time, and here each is another eight rows. */
_Static_assert((int)BAND_VECTORS == (int)GROUPS, "a band's group must fill a lane_tile");

typedef struct {
    tile_scales scales[BAND];
    tile_codes codes[BAND];
    /* The rest has one value for each row. */
    float weights[TILE][BAND]; /* by column */
    float errors[TILE][BAND];  /* by position */
    float scale[TILE / 16][BAND], inverse[TILE / 16][BAND], offset[TILE / 16][BAND];
    vi level_codes[BAND_VECTORS][TILE];
} band_rounding;

static void turn_band(band_rounding *band, const float *weights, int span, size_t rows) {
    const int parts = parts_of(span);
    for (size_t row = 0; row < BAND; row++) {
        for (int part = 0; part < parts; part++) {
            const grid grid = band->scales[row < rows ? row : 0].grids[part];
            float scales[RUNS], inverses[RUNS], offsets[RUNS];
            vf_store(scales, grid.scale);
            vf_store(inverses, vf_ratio(vf_splat(1), grid.scale));
            vf_store(offsets, grid.offset);
            for (int run = 0; run < RUNS; run++) {
                band->scale[run * parts + part][row] = scales[run];
                band->inverse[run * parts + part][row] = inverses[run];
                band->offset[run * parts + part][row] = offsets[run];
            }
        }
    }
    transpose((const uint8_t *)weights, TILE * sizeof(float), (uint8_t *)band->weights,
              BAND * sizeof(float), BAND, TILE, sizeof(float));
}

/* GROUP positions from `first`, one after another. */
static void round_columns(band_rounding *band, const tile_plan *tile, const searched_format *format,
                          size_t first, float targets[GROUP][BAND]) {
    for (size_t i = 0; i < GROUP; i++) {
        const size_t position = first + i;
        const int column = tile->order[position], sub = column / format->span;
        const float *couplings = tile->couplings + position * TILE + first;
        for (size_t k = 0; k < first + 2 * GROUP; k += CACHE_LINE / sizeof(float)) /* the next */
            prefetch_beyond((const uint8_t *)(couplings - first + k), GROUP * TILE * sizeof(float));
        for (size_t row = 0; row < BAND; row += LANES) {
            const vf offset = vf_load(band->offset[sub] + row);
            vf target = vf_load(targets[i] + row);
            for (size_t k = 0; k < i; k++)
                target = vf_mul_add(vf_splat(couplings[k]), vf_load(band->errors[first + k] + row),
                                    target);
            const vi code = nearest_code(
                format, vf_mul(vf_sub(target, offset), vf_load(band->inverse[sub] + row)));
            const vf y =
                vf_mul_add(level_of(format, code), vf_load(band->scale[sub] + row), offset);
            band->level_codes[row / LANES][column] = code;
            vf_store(band->errors[position] + row, vf_sub(vf_load(band->weights[column] + row), y));
        }
    }
}

static void gather_level_codes(band_rounding *band) {
    for (int v = 0; v < BAND_VECTORS; v++) {
        for (int run = 0; run < RUNS; run++) {
            vb by_row[LANES];
            transpose_out(by_row, band->level_codes[v] + run * RUN);
            for (int lane = 0; lane < LANES; lane++)
                band->codes[v * LANES + lane].runs[run] = by_row[lane];
        }
    }
}

/* Weight i of a group, in units of its scale. */
INLINE vf entry_level(const searched_format *format, const group_choice *group, int i) {
    const int bits = format->book->digit_bits;
    const vi digit = vi_and(vi_shr(group->patterns, i * bits), vi_splat((1 << bits) - 1));
    const vf level = vf_from_int(vi_lookup(format->book->levels, digit));
    if (!is_shifted(format)) return vf_flip(level, vi_shl(vi_shr(group->flags, i), 31));
    const vf shift = vf_flip(vf_splat(1), vi_shl(group->flags, 31));
    return vf_add(vf_sub(level, vf_splat(SHIFTED_CENTRE)), shift);
}

/* The nearest entries for each row's group. IQ1_S keeps the shift that its run was fitted with. */
static void choose_groups(lane_tile *lanes, const searched_format *format, const vf scales[GROUPS],
                          const vf offsets[GROUPS], group_choice groups[GROUPS]) {
    searched_format by_group = *format;
    by_group.span = GROUP; /* each has its own scale */
    share_weights(lanes, format->book);
    if (format->signs == SHIFT_PER_GROUP) {
        pass_with_shifts(lanes, &by_group, scales, groups);
        return;
    }
    vi flags[GROUPS];
    if (format->signs == SHIFT_PER_RUN) {
        for (int i = 0; i < RUN; i++) lanes->x[i] = vf_sub(lanes->x[i], offsets[i / GROUP]);
        for (int g = 0; g < GROUPS; g++) flags[g] = vi_shr(vf_sign(offsets[g]), 31);
    } else {
        take_signs(lanes, format->signs, flags);
    }
    codebook_pass(lanes, &by_group, scales, is_shifted(format) ? -SHIFTED_CENTRE : 0, groups);
    for (int g = 0; g < GROUPS; g++) groups[g].flags = flags[g];
}

/* GROUP positions from `first`, which are consecutive columns, all at once. */
static void round_group(band_rounding *band, const tile_plan *tile, const searched_format *format,
                        size_t first, float targets[GROUP][BAND]) {
    const int column = tile->order[first], sub = column / format->span, group = column / GROUP;
    const int per_group = format->book->digit_bits / 2;
    lane_tile lanes;
    vf scales[BAND_VECTORS], offsets[BAND_VECTORS];
    group_choice groups[BAND_VECTORS];
    for (int v = 0; v < BAND_VECTORS; v++) {
        scales[v] = vf_load(band->scale[sub] + v * LANES);
        offsets[v] = vf_load(band->offset[sub] + v * LANES);
        for (int i = 0; i < GROUP; i++) {
            lanes.x[v * GROUP + i] = vf_load(targets[i] + v * LANES);
            lanes.w[v * GROUP + i] = vf_splat(tile->importance[column + i]);
        }
    }
    choose_groups(&lanes, format, scales, offsets, groups);
    for (int v = 0; v < BAND_VECTORS; v++) {
        for (int i = 0; i < GROUP; i++) {
            const vf y = vf_mul(entry_level(format, &groups[v], i), scales[v]);
            const vf x = vf_load(band->weights[column + i] + v * LANES);
            vf_store(band->errors[first + (size_t)i] + v * LANES, vf_sub(x, y));
        }
    }
    tile_codes found;
    store_entries(format->book, groups, &found);
    for (int row = 0; row < BAND; row++) {
        const int from = row % LANES * GROUPS + row / LANES;
        band->codes[row].flags[group] = found.flags[from];
        for (int k = 0; k < per_group; k++)
            band->codes[row].indices[group * per_group + k] = found.indices[from * per_group + k];
    }
}

/* From band->scales to band->codes. `weights` is BAND x TILE, and finite even beyond `rows`. */
static void round_band(band_rounding *band, const float *weights, size_t rows,
                       const tile_plan *tile, const searched_format *format) {
    turn_band(band, weights, format->span, rows);
    for (size_t first = 0; first < TILE; first += GROUP) {
        float targets[GROUP][BAND];
        for (size_t i = 0; i < GROUP; i++)
            memcpy(targets[i], band->weights[tile->order[first + i]], sizeof targets[i]);
        accumulate_product(row_major((float *)targets, BAND), tile->couplings + first * TILE, TILE,
                           row_major((float *)band->errors, BAND), GROUP, first, BAND);
        if (format->kind == CODEBOOK) round_group(band, tile, format, first, targets);
        else round_columns(band, tile, format, first, targets);
    }
    if (format->kind != CODEBOOK) gather_level_codes(band);
}
