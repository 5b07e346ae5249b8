/* The fit for y = scale * level, with evenly spaced levels or those of the IQ4 table.
 *
 * Each trial sends a sub-block's peak to some level, rounds the other weights, and is judged at
 * its least-squares scale. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "ggmlq.h"
#include "search/fit_super_scale.h"
#include "search/fit_trials.h"
#include "search/fit_weights.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "tile.h"
#include "vec/vec.h"

static const ggmlq_trials as_it_is = {.count = 1, .first = 1};

/* By a polynomial through the table's midpoints. It errs only within 0.03 steps of one, where
 * either neighbour will do for judging a scale. */
INLINE vf iq4_level(vf t) {
    static const uint8_t raised[16] = {0,   23,  44,  62,  78,  92,  105, 117,
                                       128, 140, 152, 165, 180, 196, 216, 240};
    t = vf_clamp(t, vf_splat(-127), vf_splat(113));
    const vf square = vf_square(t);
    const vf odd = vf_mul_add(vf_mul_add(square, vf_splat(8.468e-11f), vf_splat(-2.755e-6f)),
                              square, vf_splat(0.08521f));
    const vf even = vf_mul_add(square, vf_splat(-4.4e-6f), vf_splat(8.387f));
    return vf_from_int(
        vi_sub(vi_lookup(raised, vf_truncate(vf_mul_add(odd, t, even))), vi_splat(127)));
}

INLINE moments gather_moments(const vf *x, const vf *w, const searched_format *format, vf inverse,
                              bool iq4) {
    const vf lowest = vf_splat(format->lowest), highest = vf_splat(format->highest);
    moments sums[2] = {{vf_zero(), vf_zero()}, {vf_zero(), vf_zero()}}; /* two, to hide latency */
    for (int i = 0; i < format->span; i += 2) {
        UNROLL
        for (int k = 0; k < 2; k++) {
            const vf t = vf_mul(x[i + k], inverse);
            const vf q = iq4 ? iq4_level(t) : vf_nearest(t, lowest, highest),
                     wq = vf_mul(w[i + k], q);
            sums[k].qq = vf_mul_add(wq, q, sums[k].qq);
            sums[k].qx = vf_mul_add(wq, x[i + k], sums[k].qx);
        }
    }
    return (moments){vf_add(sums[0].qq, sums[1].qq), vf_add(sums[0].qx, sums[1].qx)};
}

INLINE moments symmetric_pass(const lane_tile *tile, int part, const searched_format *format,
                              vf inverse) {
    const vf *x = tile->x + part * format->span, *w = tile->w + part * format->span;
    return format->iq4 ? gather_moments(x, w, format, inverse, true)
                       : gather_moments(x, w, format, inverse, false);
}

/* A few trials' passes run before any is judged, so that their divisions overlap. */
static void try_inverses(const lane_tile *tile, int part, const searched_format *format, vf unit,
                         ggmlq_trials factors, scale_fit *fit) {
    for (int first = 0; first < factors.count; first += TRIALS_AT_ONCE) {
        const int count =
            factors.count - first < TRIALS_AT_ONCE ? factors.count - first : TRIALS_AT_ONCE;
        moments results[TRIALS_AT_ONCE];
        for (int k = 0; k < count; k++)
            results[k] =
                symmetric_pass(tile, part, format, vf_scale(unit, trial_value(factors, first + k)));
        for (int k = 0; k < count; k++) consider(fit, results[k]);
    }
}

static void try_anchors(const lane_tile *tile, int part, const searched_format *format, vf per_peak,
                        scale_fit *fit) {
    static const float stretches[] = {0.7f, 1.3f, -0.7f, -1.3f};
    const vf anchor = heaviest_weight(tile, part, format->span),
             usual = vf_scale(per_peak, format->lowest);
    const vf finest =
        vf_scale(vf_abs(usual), 1.5f); /* a finer grid would erase the other weights */
    scale_fit anchored = *fit;
    for (int k = 0; k < 4; k++) {
        const vf t = vf_scale(vf_mul(anchor, usual), stretches[k]);
        const vf level = format->iq4
                             ? iq4_level(t)
                             : vf_nearest(t, vf_splat(format->lowest), vf_splat(format->highest));
        const vf inverse = vf_clamp(vf_ratio(level, anchor), vf_negate(finest), finest);
        try_inverses(tile, part, format, inverse, as_it_is, &anchored);
    }
    fit->best = select_moments(tile->dominated[part], anchored.best, fit->best);
    fit->gain = vf_select(tile->dominated[part], anchored.gain, fit->gain);
}

static moments fit_sub_block(const lane_tile *tile, int part, const searched_format *format,
                             const ggmlq_trial_plan *plan) {
    vf lo, hi;
    part_range(tile->x + part * format->span, format->span, &lo, &hi);
    const vf per_peak = vf_ratio(vf_splat(1), vf_select(vf_less(hi, vf_negate(lo)), lo, hi));
    scale_fit fit = no_fit();
    try_inverses(tile, part, format, per_peak, plan->peaks, &fit);
    try_inverses(tile, part, format, per_peak, plan->opposite_peaks, &fit);
    if (vi_any(tile->dominated[part])) try_anchors(tile, part, format, per_peak, &fit);
    for (int k = 0; k < plan->refits; k++)
        try_inverses(tile, part, format, vf_ratio(fit.best.qq, fit.best.qx), as_it_is, &fit);
    return fit.best;
}

/* Eight blocks of 32, each with an fp16 scale. */
static bool fit_symmetric_blocks(const float *x, const encode_options *options,
                                 const searched_format *format, lane_tile *tile,
                                 tile_scales *result) {
    if (!load_lanes(tile, x, options, RUN, F16_OVERFLOW * -format->lowest)) return false;
    result->d = storable(best_scale(fit_sub_block(tile, 0, format, plan_of(options))), F16_MAX);
    result->grids[0] = (grid){result->d, vf_zero()};
    return true;
}

/* One block of 256, with a multiplier per sub-block. */
static bool fit_symmetric_tile(const float *x, const encode_options *options,
                               const searched_format *format, lane_tile *tile,
                               tile_scales *result) {
    const ggmlq_trial_plan *plan = plan_of(options);
    const int parts = parts_of(format->span);
    const float limit = F16_MAX * format->lowest * format->multipliers.lowest;
    moments fits[MOST_PARTS];
    vf multipliers[MOST_PARTS];
    if (!load_lanes(tile, x, options, format->span, limit)) return false;
    for (int part = 0; part < parts; part++) fits[part] = fit_sub_block(tile, part, format, plan);
    vf d = choose_super_scale(fits, parts, format->multipliers, plan->top_multipliers);
    for (int part = 0; part < parts; part++) {
        const vf ideal = vf_ratio(best_scale(fits[part]), d);
        vf least = vf_splat(FLT_MAX);
        multipliers[part] = nearest_rung(format->multipliers, ideal);
        for (int k = 0; k < plan->rungs; k++) {
            const vf multiplier = kth_rung(format->multipliers, ideal, k),
                     scale = vf_mul(d, multiplier);
            const moments m = symmetric_pass(tile, part, format, vf_ratio(vf_splat(1), scale));
            const vf loss = loss_at(m, scale);
            const vi better = vf_less(loss, least);
            fits[part] = select_moments(better, m, fits[part]);
            multipliers[part] = vf_select(better, multiplier, multipliers[part]);
            least = vf_min(loss, least);
        }
    }
    if (plan->rungs) d = refit_super_scale(fits, multipliers, parts, F16_MAX);
    for (int part = 0; part < parts; part++)
        result->grids[part] = (grid){vf_mul(d, multipliers[part]), vf_zero()};
    result->d = vf_add(d, vf_zero());
    store_parts(result->c, multipliers, parts);
    return true;
}
