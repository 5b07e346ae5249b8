/* The affine fit's second stage: the sub-blocks' grids become integers c and m, times the
 * tile's fp16 d and dmin. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "ggmlq.h"
#include "search/fit_affine.h"
#include "search/fit_trials.h"
#include "search/fit_weights.h"
#include "search/format.h"
#include "search/lanes.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    vf d, dmin;
} super_grid;

typedef struct {
    vf c, m;
} grid_multipliers;

typedef struct {
    const searched_format *format;
    int count;
    float limit; /* of d and dmin: GPU kernels form their products with c and m in fp16 */
    centred_part parts[MOST_PARTS];
    code_moments fits[MOST_PARTS];
    vf scales[MOST_PARTS];
    grid_multipliers multipliers[MOST_PARTS];
} affine_tile;

INLINE grid multiplied(super_grid super, grid_multipliers by) {
    return (grid){vf_mul(super.d, by.c), vf_negate(vf_mul(super.dmin, by.m))};
}

INLINE grid_multipliers select_multipliers(vi mask, grid_multipliers a, grid_multipliers b) {
    return (grid_multipliers){vf_select(mask, a.c, b.c), vf_select(mask, a.m, b.m)};
}

/* The c_rank-th closest c to the fit, with the m_rank-th closest m that makes up for it. */
INLINE grid_multipliers nearby_multipliers(const affine_tile *tile, int part, super_grid super,
                                           super_grid inverse, int c_rank, int m_rank) {
    const ladder ladder = {0, tile->format->multipliers.highest, 1};
    const vf ideal_c = vf_mul(tile->scales[part], inverse.d);
    const vf c = c_rank ? kth_rung(ladder, ideal_c, c_rank) : nearest_rung(ladder, ideal_c);
    const vf offset = offset_for_scale(&tile->parts[part], tile->fits[part], vf_mul(super.d, c));
    const vf ideal_m = vf_mul(vf_negate(offset), inverse.dmin);
    return (grid_multipliers){c, m_rank ? kth_rung(ladder, ideal_m, m_rank)
                                        : nearest_rung(ladder, ideal_m)};
}

INLINE super_grid inverse_of(super_grid super) {
    return (super_grid){vf_ratio(vf_splat(1), super.d), vf_ratio(vf_splat(1), super.dmin)};
}

INLINE vf rounding_loss(const affine_tile *tile, super_grid super) {
    const super_grid inverse = inverse_of(super);
    vf loss = vf_zero();
    for (int part = 0; part < tile->count; part++) {
        vf least = vf_splat(FLT_MAX);
        UNROLL
        for (int rank = 0; rank < 2; rank++) {
            const grid grid =
                multiplied(super, nearby_multipliers(tile, part, super, inverse, rank, 0));
            least = vf_min(grid_loss(&tile->parts[part], tile->fits[part], grid), least);
        }
        loss = vf_add(loss, least);
    }
    return vf_add_across(loss);
}

/* Tries each margin on d, then on dmin. */
static super_grid choose_super_grid(const affine_tile *tile, vf top_scale, vf top_depth,
                                    ggmlq_trials margins) {
    super_grid best = {vf_zero(), vf_zero()};
    vf least = vf_splat(FLT_MAX);
    for (int axis = 0; axis < 2; axis++) {
        const vf settled_d = best.d;
        for (int k = axis; k < margins.count; k++) {
            const float first = 1 / (tile->format->multipliers.highest - margins.first);
            const float trial = 1 / (tile->format->multipliers.highest - trial_value(margins, k));
            const super_grid super = {
                axis ? settled_d : storable_super_scale(vf_scale(top_scale, trial), tile->limit),
                storable_super_scale(vf_scale(top_depth, axis ? trial : first), tile->limit)};
            if (margins.count == 1) return super;
            const vf loss = rounding_loss(tile, super);
            const vi better = vf_less(loss, least);
            best = (super_grid){vf_select(better, super.d, best.d),
                                vf_select(better, super.dmin, best.dmin)};
            least = vf_min(loss, least);
        }
    }
    return best;
}

/* With no neighbours to try on the weights, the two closest are judged on the fit's codes. */
static void choose_multipliers(affine_tile *tile, int part, super_grid super, int neighbours) {
    static const uint8_t ranks[GGMLQ_MOST_NEIGHBOURS][2] = {{0, 0}, {1, 0}, {0, 1}, {2, 0}, {1, 1},
                                                            {3, 0}, {2, 1}, {0, 2}, {4, 0}, {1, 2}};
    const super_grid inverse = inverse_of(super);
    code_moments best = tile->fits[part];
    grid_multipliers chosen = {vf_zero(), vf_zero()};
    vf least = vf_splat(FLT_MAX);
    for (int k = 0; k < (neighbours ? neighbours : 2); k++) {
        const grid_multipliers by =
            nearby_multipliers(tile, part, super, inverse, ranks[k][0], ranks[k][1]);
        const grid grid = multiplied(super, by);
        const code_moments m =
            neighbours ? pass_on_grid(&tile->parts[part], tile->format, grid) : tile->fits[part];
        const vf loss = grid_loss(&tile->parts[part], m, grid);
        const vi better = vf_less(loss, least);
        best = select_code_moments(better, m, best);
        chosen = select_multipliers(better, by, chosen);
        least = vf_min(loss, least);
    }
    tile->fits[part] = best;
    tile->multipliers[part] = chosen;
}

INLINE vf tile_loss(const affine_tile *tile, super_grid super) {
    vf loss = vf_zero();
    for (int part = 0; part < tile->count; part++)
        loss = vf_add(loss, grid_loss(&tile->parts[part], tile->fits[part],
                                      multiplied(super, tile->multipliers[part])));
    return vf_add_across(loss);
}

/* Least squares for d and dmin together, kept only if it survives rounding to fp16. */
static super_grid refit_super_grid(const affine_tile *tile, super_grid super) {
    vf dd = vf_zero(), dm = vf_zero(), mm = vf_zero(), dx = vf_zero(), mx = vf_zero();
    for (int k = 0; k < tile->count; k++) {
        const centred_part *part = &tile->parts[k];
        const vf c = tile->multipliers[k].c, m = tile->multipliers[k].m,
                 level = vf_mul(c, tile->fits[k].mean);
        const vf weighted_level = vf_mul(part->weight, level), weighted_m = vf_mul(part->weight, m);
        dd = vf_add(dd,
                    vf_mul_add(vf_square(c), tile->fits[k].spread, vf_mul(weighted_level, level)));
        dx = vf_add(dx, vf_mul_add(c, tile->fits[k].qx, vf_mul(weighted_level, part->mean)));
        dm = vf_mul_add(weighted_level, m, dm);
        mm = vf_mul_add(weighted_m, m, mm);
        mx = vf_mul_add(weighted_m, part->mean, mx);
    }
    dd = vf_add_across(dd), dm = vf_add_across(dm), mm = vf_add_across(mm);
    dx = vf_add_across(dx), mx = vf_add_across(mx);
    const vf coupling = vf_ratio(dm, mm);
    const vf d = vf_ratio(vf_sub(dx, vf_mul(coupling, mx)), vf_sub(dd, vf_mul(coupling, dm)));
    super_grid refit = {storable(vf_max(d, vf_zero()), tile->limit), vf_zero()};
    refit.dmin =
        storable(vf_max(vf_ratio(vf_sub(vf_mul(refit.d, dm), mx), mm), vf_zero()), tile->limit);
    return vi_any(vf_less(tile_loss(tile, refit), tile_loss(tile, super))) ? refit : super;
}

static bool fit_affine_tile(const float *x, const encode_options *options,
                            const searched_format *format, lane_tile *lanes, tile_scales *result) {
    const ggmlq_trial_plan *plan = plan_of(options);
    affine_tile tile;
    vf top_scale = vf_zero(), top_depth = vf_zero(), c[MOST_PARTS], m[MOST_PARTS];
    tile.format = format;
    tile.count = parts_of(format->span);
    tile.limit = (float)(4 * (int)(F16_MAX / format->multipliers.highest / 4)); /* exact in fp16 */
    if (!load_lanes(lanes, x, options, format->span, F16_OVERFLOW)) return false;
    for (int part = 0; part < tile.count; part++) {
        tile.parts[part] = centre_part(lanes, part, format->span);
        tile.fits[part] = fit_affine(&tile.parts[part], format, plan);
        const grid fit = best_grid(&tile.parts[part], format, tile.fits[part]);
        tile.scales[part] = fit.scale;
        top_scale = vf_max(fit.scale, top_scale);
        top_depth = vf_max(vf_negate(fit.offset), top_depth);
    }
    super_grid super = choose_super_grid(&tile, vf_max_across(top_scale), vf_max_across(top_depth),
                                         plan->top_margins);
    for (int part = 0; part < tile.count; part++)
        choose_multipliers(&tile, part, super, plan->neighbours);
    super = refit_super_grid(&tile, super);
    for (int part = 0; part < tile.count; part++) {
        result->grids[part] = multiplied(super, tile.multipliers[part]);
        c[part] = tile.multipliers[part].c, m[part] = tile.multipliers[part].m;
    }
    result->d = super.d, result->minimum = super.dmin;
    store_parts(result->c, c, tile.count);
    store_parts(result->m, m, tile.count);
    return true;
}
