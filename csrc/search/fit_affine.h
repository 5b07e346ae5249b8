/* The fit for y = scale * code + offset. Each trial lays a grid over a sub-block's range, rounds
 * the weights to it, and is judged at its least-squares scale and offset. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "ggmlq.h"
#include "search/batch.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/pass_affine.h"
#include "tile.h"
#include "vec/vec.h"

/* A sub-block with its codes fixed. Its error on any grid follows from these. */
typedef struct {
    vf weight, mean; /* the sum of w, and the weighted mean of the weights */
    vf code_mean, spread, scale;
} coded_part;

INLINE coded_part in_own_units(const short_part *part, code_fit fit) {
    return (coded_part){part->weight, part->mean, fit.mean, fit.spread, fit.scale};
}

INLINE coded_part in_weights_units(const short_part *part, code_fit fit) {
    return (coded_part){vf_mul(part->weight, part->weight_unit),
                        vf_mul_add(part->mean, part->unit, part->origin), fit.mean,
                        vf_mul(fit.spread, part->weight_unit), vf_mul(fit.scale, part->unit)};
}

INLINE grid grid_in_own_units(const short_part *part, grid given) {
    return (grid){vf_mul(given.scale, part->per_unit),
                  vf_mul(vf_sub(given.offset, part->origin), part->per_unit)};
}

INLINE vf offset_for_scale(coded_part part, vf scale) {
    return vf_sub(part.mean, vf_mul(scale, part.code_mean));
}

INLINE vf scale_for_offset(coded_part part, vf offset) {
    const vf pull = vf_mul(part.weight, part.code_mean);
    return vf_ratio(vf_mul_add(pull, vf_sub(part.mean, offset), vf_mul(part.scale, part.spread)),
                    vf_mul_add(pull, part.code_mean, part.spread));
}

/* By how much the error on this grid exceeds the least. */
INLINE vf grid_loss(coded_part part, grid grid) {
    const vf bias = vf_sub(grid.offset, offset_for_scale(part, grid.scale));
    return vf_mul_add(vf_square(bias), part.weight,
                      vf_mul(vf_square(vf_sub(grid.scale, part.scale)), part.spread));
}

/* Least squares, with an offset of at most `ceiling`. */
INLINE grid best_grid(coded_part part, vf ceiling) {
    const grid free = {part.scale, offset_for_scale(part, part.scale)};
    const vi above = vf_less(ceiling, free.offset);
    if (!vi_any(above)) return free;
    return (grid){vf_select(above, scale_for_offset(part, ceiling), free.scale),
                  vf_min(ceiling, free.offset)};
}

/* In the part's units. Formats with multipliers store no positive offset. */
INLINE vf highest_offset(const short_part *part, const searched_format *format) {
    return has_multipliers(format) ? vf_negate(vf_mul(part->origin, part->per_unit))
                                   : vf_splat(FLT_MAX);
}

/* For a block of its own. The scale makes up for the rounding of the offset. */
INLINE grid storable_grid(coded_part part) {
    const vf offset = storable(offset_for_scale(part, part.scale), F16_MAX);
    return (grid){storable(scale_for_offset(part, offset), F16_MAX), offset};
}

INLINE void keep_better_codes(code_fit *best, code_fit rival, vi better) {
    best->mean = vf_select(better, rival.mean, best->mean);
    best->spread = vf_select(better, rival.spread, best->spread);
    best->scale = vf_select(better, rival.scale, best->scale);
    best->residual = vf_select(better, rival.residual, best->residual);
}

static void try_grids(const tile_batch *batch, const short_grid grids[], bool clamps,
                      const vf ceilings[], code_fit best[]) {
    code_fit fits[BATCH_PARTS];
    affine_passes(batch, grids, clamps, fits);
    for (int p = 0, count = batch->count; p < count; p++) {
        const short_part *part = &batch->parts[p];
        code_fit fit = fits[p];
        const coded_part coded = in_own_units(part, fit);
        const vi above = vf_less(ceilings[p], offset_for_scale(coded, fit.scale));
        if (vi_any(above)) {
            const grid lowered = {scale_for_offset(coded, ceilings[p]), ceilings[p]};
            fit.residual = vf_add(fit.residual, vf_keep(above, grid_loss(coded, lowered)));
        }
        if (part->lopsided_runs && !has_multipliers(batch->format)) {
            const grid stored = grid_in_own_units(part, storable_grid(in_weights_units(part, fit)));
            fit.residual = vf_add(fit.residual, vf_keep(part->lopsided, grid_loss(coded, stored)));
        }
        keep_better_codes(&best[p], fit, vf_less(fit.residual, best[p].residual));
    }
}

static void fit_sub_grids(const tile_batch *batch, const ggmlq_trial_plan *plan, code_fit best[]) {
    short_grid grids[BATCH_PARTS];
    vf ceilings[BATCH_PARTS];
    for (int p = 0; p < batch->count; p++) {
        best[p] = (code_fit){vf_zero(), vf_zero(), vf_zero(), vf_splat(FLT_MAX)};
        ceilings[p] = highest_offset(&batch->parts[p], batch->format);
    }
    for (int k = 0; k < plan->widths.count; k++) {
        const float step = 2 / trial_value(plan->widths, k);
        for (int j = 0; j < plan->shifts.count; j++) {
            const float middle = 0.5f * batch->format->highest + trial_value(plan->shifts, j);
            const short_grid trial = shortened((grid){vf_splat(step), vf_splat(-middle * step)});
            for (int p = 0; p < batch->count; p++) grids[p] = trial;
            try_grids(batch, grids, may_overshoot(trial, batch->format), ceilings, best);
        }
    }
    for (int k = 0; k < plan->refits; k++) {
        for (int p = 0; p < batch->count; p++)
            grids[p] = shortened(best_grid(in_own_units(&batch->parts[p], best[p]), ceilings[p]));
        try_grids(batch, grids, true, ceilings, best);
    }
}

/* Blocks of 32, each with an fp16 scale and offset. */
static void fit_affine_blocks(const tile_batch *batch, const ggmlq_trial_plan *plan,
                              tile_scales results[]) {
    code_fit fits[BATCH_PARTS];
    fit_sub_grids(batch, plan, fits);
    for (int t = 0; t < batch->tiles; t++) {
        const grid grid = storable_grid(in_weights_units(&batch->parts[t], fits[t]));
        results[t].d = grid.scale, results[t].minimum = grid.offset, results[t].grids[0] = grid;
    }
}
