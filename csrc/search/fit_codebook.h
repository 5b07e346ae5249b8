/* The fit for formats that store groups of 8 or 4 weights as an entry of a codebook.
 *
 * At each trial scale it takes the exactly nearest entries, so few trials are needed: some to
 * find each sub-block's scale, then some on the multipliers that can be stored. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <string.h>

#include "ggmlq.h"
#include "search/fit_super_scale.h"
#include "search/fit_trials.h"
#include "search/fit_weights.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "search/round_entries.h"
#include "tile.h"
#include "vec/vec.h"

static vf guess_scale(const lane_tile *tile, int part, int span, const ggmlq_tuning *tuning) {
    vf energy = vf_zero(), weight = vf_zero(), peak = vf_zero();
    for (int i = part * span; i < (part + 1) * span; i++) {
        energy = vf_mul_add(tile->w[i], vf_square(tile->x[i]), energy);
        weight = vf_add(weight, tile->w[i]);
        peak = vf_max(vf_abs(tile->x[i]), peak);
    }
    return vf_add(vf_scale(vf_sqrt(vf_div(energy, weight)), tuning->scale_per_rms),
                  vf_scale(peak, tuning->scale_per_peak));
}

/* The shift barely moves the best scale, unless one weight dominates; and it doubles the work. */
static void try_scales(const lane_tile *tile, const searched_format *format, const vf scales[],
                       bool with_shifts, scale_fit fits[]) {
    const int parts = parts_of(format->span), per_part = GROUPS / parts;
    group_choice groups[GROUPS];
    if (with_shifts) pass_with_shifts(tile, format, scales, groups);
    else codebook_pass(tile, format, scales, is_shifted(format) ? -SHIFTED_CENTRE : 0, groups);
    for (int part = 0; part < parts; part++) {
        const moments m = sum_moments(groups + part * per_part, per_part);
        consider(&fits[part], (moments){m.qq, vf_max(m.qx, vf_zero())}); /* no scale is negative */
    }
}

/* Equal magnitudes fit entry 0, which repeats the smallest level, at a scale beyond the trials. */
static moments unless_flat(const lane_tile *tile, int part, const searched_format *format,
                           moments fit) {
    const vf *x = tile->x + part * format->span, *w = tile->w + part * format->span;
    vf lo, hi;
    part_range(x, format->span, &lo, &hi);
    const vi flat = vf_less(hi, vf_scale(lo, 1.25f));
    if (is_shifted(format) || !vi_any(flat)) return fit;
    moments ones = {vf_zero(), vf_zero()};
    for (int i = 0; i < format->span; i++)
        ones = (moments){vf_add(ones.qq, w[i]), vf_mul_add(w[i], x[i], ones.qx)};
    return select_moments(flat, with_levels_times(ones, format->book->levels[0]), fit);
}

static void fit_codebook_scales(const lane_tile *tile, const searched_format *format,
                                const encode_options *options, moments best[MOST_PARTS]) {
    const ggmlq_trial_plan *plan = plan_of(options);
    const int parts = parts_of(format->span);
    const bool anchored =
        is_shifted(format) && vi_any(vi_or(tile->dominated[0], tile->dominated[parts - 1]));
    vf guesses[MOST_PARTS], scales[MOST_PARTS];
    scale_fit fits[MOST_PARTS] = {no_fit(), no_fit()};
    for (int part = 0; part < parts; part++)
        guesses[part] = guess_scale(tile, part, format->span, options->tuning);
    for (int k = 0; k < plan->scales.count + plan->refits; k++) {
        for (int part = 0; part < parts; part++)
            scales[part] = k < plan->scales.count
                               ? vf_scale(guesses[part], trial_value(plan->scales, k))
                               : best_scale(fits[part].best);
        try_scales(tile, format, scales, anchored, fits);
    }
    if (anchored) { /* the heaviest weight on the smallest level, which is 1 */
        for (int part = 0; part < parts; part++)
            scales[part] = vf_abs(heaviest_weight(tile, part, format->span));
        try_scales(tile, format, scales, true, fits);
    }
    for (int part = 0; part < parts; part++)
        best[part] = unless_flat(tile, part, format, fits[part].best);
}

/* The multipliers are judged on their entries, so those come with the scales, in `best`. */
static bool fit_codebook(const float *x, const encode_options *options,
                         const searched_format *format, tile_scales *result,
                         group_choice best[GROUPS]) {
    const ggmlq_trial_plan *plan = plan_of(options);
    const int parts = parts_of(format->span), per_part = GROUPS / parts;
    const ladder ladder = format->multipliers;
    const int top_level = is_shifted(format)
                              ? SHIFTED_CENTRE
                              : format->book->levels[format->book->digit_bits == 4 ? 7 : 2];
    const float limit =
        format->largest_d * format->multipliers.highest * format->unit * (float)top_level;
    lane_tile tile;
    vi signs[GROUPS];
    moments fits[MOST_PARTS], per_d[MOST_PARTS];
    vf multipliers[MOST_PARTS] = {vf_zero(), vf_zero()},
       least[MOST_PARTS] = {vf_splat(FLT_MAX), vf_splat(FLT_MAX)};
    group_choice groups[GROUPS];
    memset(best, 0, GROUPS * sizeof *best);
    if (!load_lanes(&tile, x, options, format->span, limit)) return false;
    if (!is_shifted(format)) take_signs(&tile, format->signs, signs);
    fit_codebook_scales(&tile, format, options, fits);
    for (int part = 0; part < parts; part++)
        per_d[part] = with_levels_times(fits[part], format->unit);
    const vf d = vf_min(choose_super_scale(per_d, parts, ladder, plan->top_multipliers),
                        vf_splat(format->largest_d));
    for (int k = 0; k < plan->rungs; k++) {
        vf rungs[MOST_PARTS], scales[MOST_PARTS];
        for (int part = 0; part < parts; part++) {
            rungs[part] = kth_rung(ladder, vf_ratio(best_scale(per_d[part]), d), k);
            scales[part] = vf_scale(vf_mul(d, rungs[part]), format->unit);
        }
        pass_with_shifts(&tile, format, scales, groups);
        for (int part = 0, g = 0; part < parts; part++, g += per_part) {
            const vf loss = loss_at(sum_moments(groups + g, per_part), scales[part]);
            const vi better = vf_less(loss, least[part]);
            adopt_groups(better, best + g, groups + g, per_part);
            multipliers[part] = vf_select(better, rungs[part], multipliers[part]);
            least[part] = vf_min(loss, least[part]);
        }
    }
    for (int part = 0; part < parts; part++)
        per_d[part] =
            with_levels_times(sum_moments(best + part * per_part, per_part), format->unit);
    result->d = vf_max(refit_super_scale(per_d, multipliers, parts, format->largest_d), vf_zero());
    for (int part = 0; part < parts; part++) {
        const vf scale = vf_scale(vf_mul(result->d, multipliers[part]), format->unit);
        result->grids[part] = (grid){scale, vf_zero()};
        multipliers[part] = vf_scale(multipliers[part], 0.5f); /* stored as (multiplier - 1) / 2 */
    }
    store_parts(result->c, multipliers, parts);
    if (format->signs == SHIFT_PER_RUN)
        result->grids[0].offset = vf_flip(result->grids[0].scale, vi_shl(best[0].flags, 31));
    if (!is_shifted(format))
        for (int g = 0; g < GROUPS; g++) best[g].flags = signs[g];
    return true;
}
