/* The fit for y = scale * level, with evenly spaced levels or those of the IQ4 table.
 *
 * Each trial sends a sub-block's peak to some level, rounds the other weights, and is judged at
 * its least-squares scale. Where there are multipliers, scale = d * multiplier. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "ggmlq.h"
#include "search/batch.h"
#include "search/batch_load.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/pass_symmetric.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

/* Where the peak goes at this scale, in the part's units. */
INLINE vf peak_level_at(vf scale) {
    return vf_clamp(vf_ratio(vf_splat(1), scale), vf_splat(-1024), vf_splat(1024));
}

INLINE void keep_better_levels(level_fit *best, level_fit rival, vi better) {
    best->qq = vf_select(better, rival.qq, best->qq);
    best->scale = vf_select(better, rival.scale, best->scale);
    best->residual = vf_select(better, rival.residual, best->residual);
}

static void try_peak_levels(const tile_batch *batch, const vf peak_levels[], level_fit best[]) {
    level_fit fits[BATCH_PARTS];
    symmetric_passes(batch->parts, batch->count, batch->format, peak_levels, fits);
    for (int p = 0; p < batch->count; p++)
        keep_better_levels(&best[p], fits[p], vf_less(fits[p].residual, best[p].residual));
}

/* The u of each lopsided run's heaviest weight. */
static vf heaviest_weights(const short_part *part, int span) {
    float x[RUNS] = {0};
    for (int run = 0; run < RUNS; run++) {
        if (!(part->lopsided_runs >> run & 1)) continue;
        int heaviest = run * RUN;
        for (int at = run * RUN; at < run * RUN + span; at++)
            if (part->float_w[at] > part->float_w[heaviest]) heaviest = at;
        x[run] = part->x[heaviest];
    }
    return vf_mul(vf_load(x), part->per_unit);
}

/* In a lopsided sub-block the best scale puts the heaviest weight exactly on a level, and may lie
 * far from the usual trials. Models with huge activations in a few columns have such sub-blocks. */
static void try_anchors(const short_part *part, const searched_format *format, level_fit *best) {
    static const float stretches[] = {0.7f, 1.3f, -0.7f, -1.3f};
    const vf anchor = heaviest_weights(part, format->span);
    const vf finest = vf_splat(-1.5f * format->lowest); /* a finer grid would erase the others */
    for (int k = 0; k < (int)(sizeof stretches / sizeof *stretches); k++) {
        const vf t = vf_scale(anchor, format->lowest * stretches[k]);
        const vf peak_level =
            vf_clamp(vf_ratio(nearest_level(format, t), anchor), vf_negate(finest), finest);
        level_fit fit;
        symmetric_passes(part, 1, format, &peak_level, &fit);
        keep_better_levels(best, fit,
                           vi_and(part->lopsided, vf_less(fit.residual, best->residual)));
    }
}

static void fit_sub_scales(const tile_batch *batch, const ggmlq_trial_plan *plan,
                           level_fit best[]) {
    vf peak_levels[BATCH_PARTS];
    for (int p = 0; p < batch->count; p++)
        best[p] = (level_fit){vf_zero(), vf_zero(), vf_splat(FLT_MAX)};
    for (int k = 0; k < plan->peaks.count + plan->opposite_peaks.count; k++) {
        const float level = k < plan->peaks.count
                                ? trial_value(plan->peaks, k)
                                : trial_value(plan->opposite_peaks, k - plan->peaks.count);
        for (int p = 0; p < batch->count; p++) peak_levels[p] = vf_splat(level);
        try_peak_levels(batch, peak_levels, best);
    }
    for (int p = 0; p < batch->count; p++)
        if (batch->parts[p].lopsided_runs) try_anchors(&batch->parts[p], batch->format, &best[p]);
    for (int k = 0; k < plan->refits; k++) {
        for (int p = 0; p < batch->count; p++) peak_levels[p] = peak_level_at(best[p].scale);
        try_peak_levels(batch, peak_levels, best);
    }
}

/* Sub-blocks' fits, in the weights' own units. */
typedef struct {
    vf scales[BATCH_PARTS], qq[BATCH_PARTS];
} sub_scales;

INLINE void in_true_units(const tile_batch *batch, const level_fit fits[], sub_scales *result) {
    for (int p = 0; p < batch->count; p++) {
        result->scales[p] = vf_mul(fits[p].scale, batch->parts[p].unit);
        result->qq[p] = vf_mul(fits[p].qq, batch->parts[p].weight_unit);
    }
}

/* Gives each tile's largest sub-scale each trial multiplier in turn, and keeps the d with which all
 * its sub-scales round best. */
static vf choose_super_scales(const tile_batch *batch, const sub_scales *fits, ggmlq_trials tops) {
    const vf lo = tile_minima(batch, fits->scales), hi = tile_maxima(batch, fits->scales);
    const vf top = vf_select(vf_less(vf_abs(hi), vf_abs(lo)), lo, hi);
    vf best = vf_zero(), least = vf_splat(FLT_MAX);
    for (int k = 0; k < tops.count; k++) {
        const by_tile d = {storable_super_scale(vf_scale(top, 1 / trial_value(tops, k)), F16_MAX)};
        if (tops.count == 1) return d.lanes;
        const by_tile inverse = {vf_ratio(vf_splat(1), d.lanes)};
        vf losses[BATCH_PARTS];
        for (int p = 0; p < batch->count; p++) {
            const int t = tile_of(batch, p);
            const vf c = kth_integer(batch->format->multipliers,
                                     vf_scale(fits->scales[p], inverse.of[t]), 0);
            losses[p] =
                vf_mul(vf_square(vf_sub(vf_scale(c, d.of[t]), fits->scales[p])), fits->qq[p]);
        }
        const vf loss = tile_sums(batch, losses);
        best = vf_select(vf_less(loss, least), d.lanes, best);
        least = vf_min(loss, least);
    }
    return best;
}

/* Tries the multipliers closest to the ideal ones on the weights. */
static void try_rungs(const tile_batch *batch, int rungs, by_tile d, const vf ideals[],
                      vf multipliers[], level_fit best[]) {
    const ladder ladder = batch->format->multipliers;
    vf trials[BATCH_PARTS], scales[BATCH_PARTS], peak_levels[BATCH_PARTS];
    level_fit fits[BATCH_PARTS];
    for (int k = 0; k < rungs; k++) {
        for (int p = 0; p < batch->count; p++) {
            trials[p] = kth_integer(ladder, ideals[p], k);
            scales[p] =
                vf_mul(vf_scale(trials[p], d.of[tile_of(batch, p)]), batch->parts[p].per_unit);
            peak_levels[p] = peak_level_at(scales[p]);
        }
        symmetric_passes(batch->parts, batch->count, batch->format, peak_levels, fits);
        for (int p = 0; p < batch->count; p++) {
            level_fit fit = fits[p];
            fit.residual =
                vf_mul_add(vf_square(vf_sub(scales[p], fit.scale)), fit.qq, fit.residual);
            const vi better = k ? vf_less(fit.residual, best[p].residual) : vi_splat(-1);
            keep_better_levels(&best[p], fit, better);
            multipliers[p] = vf_select(better, trials[p], multipliers[p]);
        }
    }
}

/* The least-squares d for fixed levels and multipliers. */
static vf refit_super_scales(const tile_batch *batch, const sub_scales *fits,
                             const vf multipliers[]) {
    vf squares[BATCH_PARTS], products[BATCH_PARTS];
    for (int p = 0; p < batch->count; p++) {
        const vf weighted = vf_mul(multipliers[p], fits->qq[p]);
        squares[p] = vf_mul(weighted, multipliers[p]),
        products[p] = vf_mul(weighted, fits->scales[p]);
    }
    return storable(vf_ratio(tile_sums(batch, products), tile_sums(batch, squares)), F16_MAX);
}

static void fit_symmetric_tiles(const tile_batch *batch, const ggmlq_trial_plan *plan,
                                level_fit fits[], tile_scales results[]) {
    sub_scales subs;
    vf ideals[BATCH_PARTS], multipliers[BATCH_PARTS];
    in_true_units(batch, fits, &subs);
    by_tile d = {choose_super_scales(batch, &subs, plan->top_multipliers)};
    const by_tile inverse = {vf_ratio(vf_splat(1), d.lanes)};
    for (int p = 0; p < batch->count; p++) {
        ideals[p] = vf_scale(subs.scales[p], inverse.of[tile_of(batch, p)]);
        multipliers[p] = kth_integer(batch->format->multipliers, ideals[p], 0);
    }
    if (plan->rungs) {
        try_rungs(batch, plan->rungs, d, ideals, multipliers, fits);
        in_true_units(batch, fits, &subs);
    }
    d.lanes = vf_add(refit_super_scales(batch, &subs, multipliers), vf_zero());
    for (int t = 0; t < batch->tiles; t++) {
        const vf *c = multipliers + t * batch->parts_per_tile;
        results[t].d = vf_splat(d.of[t]);
        for (int part = 0; part < batch->parts_per_tile; part++)
            results[t].grids[part] = (grid){vf_scale(c[part], d.of[t]), vf_zero()};
        store_multipliers(results[t].c, c, batch->parts_per_tile);
    }
}

static void fit_symmetric(const tile_batch *batch, const ggmlq_trial_plan *plan,
                          tile_scales results[]) {
    level_fit fits[BATCH_PARTS];
    fit_sub_scales(batch, plan, fits);
    if (has_multipliers(batch->format)) {
        fit_symmetric_tiles(batch, plan, fits, results);
        return;
    }
    for (int t = 0; t < batch->tiles; t++) {
        const vf scale = vf_mul(fits[t].scale, batch->parts[t].unit);
        results[t].d = vf_add(storable(scale, F16_MAX), vf_zero());
        results[t].grids[0] = (grid){results[t].d, vf_zero()};
    }
}
