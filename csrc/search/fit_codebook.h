/* The fit for formats that store groups of 8 or 4 weights as an entry of a codebook.
 *
 * At each trial scale it takes the nearest entries, so few trials are needed: some to find each
 * sub-block's scale, then one or two on the multipliers that can be stored. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "ggmlq.h"
#include "search/codebook.h"
#include "search/exact_entries.h"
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

/* Tries `scales` times `factor`. The shift barely moves the best scale, unless one weight
 * dominates; and it doubles the work. */
static void try_scales(const lane_tile *tile, const searched_format *format, const vf scales[],
                       float factor, bool with_shifts, scale_trials trials[]) {
    const int parts = parts_of(format->span);
    vf tried[MOST_PARTS];
    group_choice groups[GROUPS];
    for (int part = 0; part < parts; part++) tried[part] = vf_scale(scales[part], factor);
    if (with_shifts) pass_with_shifts(tile, format, tried, groups);
    else codebook_pass(tile, format, tried, is_shifted(format) ? -SHIFTED_CENTRE : 0, groups);
    for (int part = 0; part < parts; part++)
        add_trial(&trials[part],
                  with_levels_times(part_moments(groups, part, parts), format->unit));
}

/* Equal magnitudes fit entry 0, which repeats the smallest level, at a scale beyond the trials. */
static void try_flat(const lane_tile *tile, int part, const searched_format *format,
                     scale_trials *trials) {
    const vf *x = tile->x + part * format->span, *w = tile->w + part * format->span;
    vf lo, hi;
    part_range(x, format->span, &lo, &hi);
    const vi flat = vf_less(hi, vf_scale(lo, 1.25f));
    if (!vi_any(flat)) return;
    moments ones = {vf_zero(), vf_zero()};
    for (int i = 0; i < format->span; i++)
        ones = (moments){vf_add(ones.qq, w[i]), vf_mul_add(w[i], x[i], ones.qx)};
    ones = (moments){vf_keep(flat, ones.qq), vf_keep(flat, ones.qx)};
    add_trial(trials, with_levels_times(ones, format->unit * format->book->levels[0]));
}

static void run_scale_trials(const lane_tile *tile, const searched_format *format,
                             const encode_options *options, bool dominated, scale_trials trials[]) {
    const ggmlq_trial_plan *plan = plan_of(options);
    const int parts = parts_of(format->span);
    vf scales[MOST_PARTS];
    for (int part = 0; part < parts; part++) {
        clear_trials(&trials[part]);
        scales[part] = guess_scale(tile, part, format->span, options->tuning);
    }
    const ggmlq_trials factors = dominated ? plan->wider_scales : plan->scales;
    for (int k = 0; k < factors.count; k++)
        try_scales(tile, format, scales, trial_value(factors, k), dominated, trials);
    for (int k = 0; k < plan->refits; k++) {
        for (int part = 0; part < parts; part++) scales[part] = trials[part].best.scale;
        try_scales(tile, format, scales, format->unit, dominated, trials);
    }
    if (!is_shifted(format)) {
        for (int part = 0; part < parts; part++) try_flat(tile, part, format, &trials[part]);
    } else if (dominated) { /* the heaviest weight on the smallest level, which is 1 */
        for (int part = 0; part < parts; part++)
            scales[part] = vf_abs(heaviest_weight(tile, part, format->span));
        try_scales(tile, format, scales, 1, true, trials);
    }
}

/* Returns d. */
static vf search_scales(const lane_tile *tile, const searched_format *format,
                        const encode_options *options, vf ideals[]) {
    const ggmlq_trial_plan *plan = plan_of(options);
    const int parts = parts_of(format->span);
    const ladder ladder = format->multipliers;
    const bool dominated = vi_any(vi_or(tile->dominated[0], tile->dominated[parts - 1]));
    scale_trials trials[MOST_PARTS];
    run_scale_trials(tile, format, options, dominated, trials);
    const ggmlq_trials tops = dominated ? plan->wider_tops : plan->top_multipliers;
    const vf d = vf_min(choose_super_scale(trials, parts, ladder, tops, dominated),
                        vf_splat(format->largest_d));
    for (int part = 0; part < parts; part++)
        ideals[part] = ideal_multiplier(&trials[part], ladder, d);
    return d;
}

/* Takes the entries at the `count` multipliers closest to each of `multipliers`. The best entries
 * stay, each part's with the multiplier that suits them. */
static void try_multipliers(const lane_tile *tile, const searched_format *format, vf d, int count,
                            vf multipliers[], group_choice best[GROUPS]) {
    const int parts = parts_of(format->span), per_part = GROUPS / parts;
    const ladder ladder = format->multipliers;
    const vf step = vf_scale(d, format->unit);
    vf ideals[MOST_PARTS], scales[MOST_PARTS], least[MOST_PARTS];
    group_choice rivals[GROUPS];
    for (int part = 0; part < parts; part++) ideals[part] = multipliers[part];
    for (int k = 0; k == 0 || k < count; k++) { /* the first fills `best`, whatever the count */
        group_choice *groups = k ? rivals : best;
        for (int part = 0; part < parts; part++)
            scales[part] = vf_mul(step, kth_rung(ladder, ideals[part], k));
        pass_with_shifts(tile, format, scales, groups);
        for (int part = 0; part < parts; part++) {
            const moments m = part_moments(groups, part, parts);
            const vf rung = nearest_rung(ladder, vf_ratio(m.qx, vf_mul(m.qq, step)));
            const vf loss = loss_at(m, vf_mul(step, rung));
            const vi better = k ? vf_less(loss, least[part]) : vi_splat(-1);
            if (k) adopt_groups(better, best + part * per_part, rivals + part * per_part, per_part);
            multipliers[part] = vf_select(better, rung, multipliers[part]);
            least[part] = k ? vf_min(loss, least[part]) : loss;
        }
    }
}

/* Refits d to the entries and multipliers. */
static void store_codebook_scales(const searched_format *format, const group_choice groups[GROUPS],
                                  const vf multipliers[], tile_scales *result) {
    const int parts = parts_of(format->span);
    moments fits[MOST_PARTS];
    vf stored[MOST_PARTS];
    for (int part = 0; part < parts; part++)
        fits[part] = with_levels_times(part_moments(groups, part, parts), format->unit);
    result->d = vf_max(refit_super_scale(fits, multipliers, parts, format->largest_d), vf_zero());
    for (int part = 0; part < parts; part++) {
        const vf scale = vf_scale(vf_mul(result->d, multipliers[part]), format->unit);
        result->grids[part] = (grid){scale, vf_zero()};
        stored[part] = vf_scale(multipliers[part], 0.5f); /* truncated to (multiplier - 1) / 2 */
    }
    store_parts(result->c, stored, parts);
    if (format->signs == SHIFT_PER_RUN)
        result->grids[0].offset = vf_flip(result->grids[0].scale, vi_shl(groups[0].flags, 31));
}

/* The multipliers are judged on their entries, so those come with the scales, in `groups`. */
static bool fit_codebook(const float *x, const encode_options *options,
                         const searched_format *format, tile_scales *result,
                         group_choice groups[GROUPS]) {
    const int reach = is_shifted(format) ? SHIFTED_CENTRE : top_level(format->book);
    const float limit =
        format->largest_d * format->multipliers.highest * format->unit * (float)reach;
    lane_tile tile;
    vi signs[GROUPS];
    vf d = vf_zero(), multipliers[MOST_PARTS];
    if (!load_lanes(&tile, x, options, format->span, limit)) return false;
    if (!is_shifted(format)) take_signs(&tile, format->signs, signs);
    if (find_exact_scales(&tile, format, &d, multipliers)) {
        try_multipliers(&tile, format, d, 1, multipliers, groups);
    } else {
        share_weights(&tile, format->book);
        d = search_scales(&tile, format, options, multipliers);
        try_multipliers(&tile, format, d, plan_of(options)->rungs, multipliers, groups);
    }
    store_codebook_scales(format, groups, multipliers, result);
    if (!is_shifted(format))
        for (int g = 0; g < GROUPS; g++) groups[g].flags = signs[g];
    return true;
}
