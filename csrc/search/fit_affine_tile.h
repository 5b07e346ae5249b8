/* The affine fit's second stage: the sub-blocks' grids become integers c and m, times the
 * tile's fp16 d and dmin. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "ggmlq.h"
#include "search/batch.h"
#include "search/fit_affine.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/pass_affine.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    by_tile d, dmin, per_d, per_dmin;
} super_grids;

typedef struct {
    const tile_batch *batch;
    coded_part parts[BATCH_PARTS];
    vf scales[BATCH_PARTS]; /* the best with no positive offset */
    vf c[BATCH_PARTS], m[BATCH_PARTS];
} affine_tiles;

INLINE super_grids super_grids_of(vf d, vf dmin) {
    return (super_grids){{d}, {dmin}, {vf_ratio(vf_splat(1), d)}, {vf_ratio(vf_splat(1), dmin)}};
}

INLINE grid multiplied(const super_grids *super, int tile, vf c, vf m) {
    return (grid){vf_scale(c, super->d.of[tile]), vf_negate(vf_scale(m, super->dmin.of[tile]))};
}

/* The m, not yet rounded, that makes up for c. */
INLINE vf ideal_m(coded_part part, const super_grids *super, int tile, vf c) {
    return vf_scale(vf_negate(offset_for_scale(part, vf_scale(c, super->d.of[tile]))),
                    super->per_dmin.of[tile]);
}

/* Chooses between the two closest c, each with its closest m, as if the codes would stay the same.
 * Returns each tile's loss. */
static vf round_multipliers(affine_tiles *tiles, const super_grids *super) {
    const tile_batch *batch = tiles->batch;
    const vf top = vf_splat(batch->format->multipliers.highest), one = vf_splat(1);
    vf losses[BATCH_PARTS];
    for (int p = 0, count = batch->count; p < count; p++) {
        const coded_part part = tiles->parts[p];
        const int t = tile_of(batch, p);
        const vf ideal = vf_scale(tiles->scales[p], super->per_d.of[t]);
        vf c[2], m[2], loss[2];
        c[0] = vf_nearest(vf_sub(ideal, vf_splat(0.5f)), vf_zero(), vf_sub(top, one));
        c[1] = vf_add(c[0], one);
        UNROLL
        for (int k = 0; k < 2; k++) {
            m[k] = vf_nearest(ideal_m(part, super, t, c[k]), vf_zero(), top);
            loss[k] = grid_loss(part, multiplied(super, t, c[k], m[k]));
        }
        const vi upper = vf_less(loss[1], loss[0]);
        tiles->c[p] = vf_select(upper, c[1], c[0]), tiles->m[p] = vf_select(upper, m[1], m[0]);
        losses[p] = vf_min(loss[1], loss[0]);
    }
    return tile_sums(batch, losses);
}

/* Tries each margin on d, then on dmin. */
static super_grids choose_super_grids(affine_tiles *tiles, vf top_scale, vf top_depth,
                                      ggmlq_trials margins) {
    const float top = tiles->batch->format->multipliers.highest;
    const float limit = largest_super_scale(tiles->batch->format);
    vf d = storable_super_scale(vf_scale(top_scale, 1 / (top - margins.first)), limit);
    vf dmin = storable_super_scale(vf_scale(top_depth, 1 / (top - margins.first)), limit);
    vf least = vf_splat(FLT_MAX);
    for (int axis = 0; axis < 2 && margins.count > 1; axis++) {
        for (int k = axis; k < margins.count; k++) {
            const vf trial = storable_super_scale(
                vf_scale(axis ? top_depth : top_scale, 1 / (top - trial_value(margins, k))), limit);
            const super_grids super = super_grids_of(axis ? d : trial, axis ? trial : dmin);
            const vf loss = round_multipliers(tiles, &super);
            const vi better = vf_less(loss, least);
            d = vf_select(better, super.d.lanes, d),
            dmin = vf_select(better, super.dmin.lanes, dmin);
            least = vf_min(loss, least);
        }
    }
    return super_grids_of(d, dmin);
}

/* Tries nearby pairs of multipliers on the weights. */
static void try_neighbours(affine_tiles *tiles, const super_grids *super, int neighbours) {
    /* Which closest c, and which closest m to make up for it. */
    static const uint8_t ranks[GGMLQ_MOST_NEIGHBOURS][2] = {{0, 0}, {1, 0}, {0, 1}, {2, 0}, {1, 1},
                                                            {3, 0}, {2, 1}, {0, 2}, {4, 0}, {1, 2}};
    const tile_batch *batch = tiles->batch;
    const ladder ladder = batch->format->multipliers;
    code_fit fits[BATCH_PARTS], best[BATCH_PARTS];
    vf c[BATCH_PARTS], m[BATCH_PARTS];
    grid grids[BATCH_PARTS];
    short_grid trials[BATCH_PARTS];
    for (int k = 0; k < neighbours; k++) {
        for (int p = 0; p < batch->count; p++) {
            const int t = tile_of(batch, p);
            c[p] = kth_integer(ladder, vf_scale(tiles->scales[p], super->per_d.of[t]), ranks[k][0]);
            m[p] = kth_integer(ladder, ideal_m(tiles->parts[p], super, t, c[p]), ranks[k][1]);
            grids[p] = grid_in_own_units(&batch->parts[p], multiplied(super, t, c[p], m[p]));
        }
        for (int p = 0; p < batch->count; p++) trials[p] = shortened(grids[p]);
        affine_passes(batch, trials, true, fits);
        for (int p = 0; p < batch->count; p++) {
            code_fit fit = fits[p];
            fit.residual =
                vf_add(fit.residual, grid_loss(in_own_units(&batch->parts[p], fit), grids[p]));
            if (k == 0) {
                best[p] = fit, tiles->c[p] = c[p], tiles->m[p] = m[p];
                continue;
            }
            const vi better = vf_less(fit.residual, best[p].residual);
            keep_better_codes(&best[p], fit, better);
            tiles->c[p] = vf_select(better, c[p], tiles->c[p]);
            tiles->m[p] = vf_select(better, m[p], tiles->m[p]);
        }
    }
    for (int p = 0; p < batch->count; p++)
        tiles->parts[p] = in_weights_units(&batch->parts[p], best[p]);
}

/* Least squares for d and dmin together, kept only if it survives rounding to fp16. Changing them
 * by a and b changes the error by dd*a*a - 2*dm*a*b + mm*b*b - 2*(d_pull*a + m_pull*b). */
static void refit_super_grids(const affine_tiles *tiles, super_grids *super) {
    const tile_batch *batch = tiles->batch;
    vf terms[5][BATCH_PARTS];
    for (int p = 0; p < batch->count; p++) {
        const coded_part part = tiles->parts[p];
        const vf c = tiles->c[p], m = tiles->m[p], level = vf_mul(c, part.code_mean);
        const grid grid = multiplied(super, tile_of(batch, p), c, m);
        const vf bias = vf_sub(grid.offset, offset_for_scale(part, grid.scale));
        const vf weighted_level = vf_mul(part.weight, level), weighted_m = vf_mul(part.weight, m),
                 spread_c = vf_mul(part.spread, c);
        terms[0][p] = vf_mul_add(spread_c, c, vf_mul(weighted_level, level));
        terms[1][p] = vf_mul(weighted_level, m);
        terms[2][p] = vf_mul(weighted_m, m);
        terms[3][p] =
            vf_sub(vf_mul(spread_c, vf_sub(part.scale, grid.scale)), vf_mul(weighted_level, bias));
        terms[4][p] = vf_mul(weighted_m, bias);
    }
    /* One heavy weight would leave the equations singular, but for the damping. */
    const vf dd = vf_scale(tile_sums(batch, terms[0]), 1 + 0x1p-20f),
             dm = tile_sums(batch, terms[1]), mm = tile_sums(batch, terms[2]),
             d_pull = tile_sums(batch, terms[3]), m_pull = tile_sums(batch, terms[4]);
    const float limit = largest_super_scale(batch->format);
    const vf coupling = vf_ratio(dm, mm);
    vf a = vf_ratio(vf_mul_add(coupling, m_pull, d_pull), vf_sub(dd, vf_mul(coupling, dm)));
    const vf d = storable(vf_max(vf_add(super->d.lanes, a), vf_zero()), limit);
    a = vf_sub(d, super->d.lanes);
    vf b = vf_ratio(vf_mul_add(a, dm, m_pull), mm);
    const vf dmin = storable(vf_max(vf_add(super->dmin.lanes, b), vf_zero()), limit);
    b = vf_sub(dmin, super->dmin.lanes);
    const vf from_a = vf_mul(a, vf_sub(vf_mul(dd, a), vf_scale(vf_mul_add(dm, b, d_pull), 2))),
             from_b = vf_mul(b, vf_sub(vf_mul(mm, b), vf_scale(m_pull, 2)));
    const vi better = vf_less(vf_add(from_a, from_b), vf_zero());
    super->d.lanes = vf_select(better, d, super->d.lanes);
    super->dmin.lanes = vf_select(better, dmin, super->dmin.lanes);
}

static void fit_affine_tiles(const tile_batch *batch, const ggmlq_trial_plan *plan,
                             tile_scales results[]) {
    affine_tiles tiles;
    code_fit fits[BATCH_PARTS];
    vf depths[BATCH_PARTS];
    tiles.batch = batch;
    fit_sub_grids(batch, plan, fits);
    for (int p = 0; p < batch->count; p++) {
        tiles.parts[p] = in_weights_units(&batch->parts[p], fits[p]);
        const grid grid = best_grid(tiles.parts[p], vf_zero());
        tiles.scales[p] = vf_max(grid.scale, vf_zero());
        depths[p] = vf_max(vf_negate(grid.offset), vf_zero());
    }
    super_grids super = choose_super_grids(&tiles, tile_maxima(batch, tiles.scales),
                                           tile_maxima(batch, depths), plan->top_margins);
    if (plan->neighbours) try_neighbours(&tiles, &super, plan->neighbours);
    else round_multipliers(&tiles, &super);
    refit_super_grids(&tiles, &super);
    for (int t = 0, parts = batch->parts_per_tile; t < batch->tiles; t++) {
        const vf *c = tiles.c + t * parts, *m = tiles.m + t * parts;
        results[t].d = vf_splat(super.d.of[t]), results[t].minimum = vf_splat(super.dmin.of[t]);
        for (int part = 0; part < parts; part++)
            results[t].grids[part] = multiplied(&super, t, c[part], m[part]);
        store_multipliers(results[t].c, c, parts);
        store_multipliers(results[t].m, m, parts);
    }
}
