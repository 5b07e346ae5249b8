/* A codebook format's weights are y = (d * multiplier) * level, with one fp16 d for the tile and a
 * small integer multiplier per sub-block. This chooses them from the sums of trials. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "ggmlq.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/moments.h"
#include "tile.h"
#include "vec/vec.h"

/* At d * multiplier = s, a trial leaves qq * (s - scale)^2 - gain, and an error that is fixed. */
typedef struct {
    vf qq, scale, gain;
} scale_trial;

/* One part's. Beyond the plan's there may be one more, for flat weights or for the heaviest. */
typedef struct {
    scale_trial all[GGMLQ_MOST_SCALES + GGMLQ_MOST_REFITS + 1], best;
    int count;
} scale_trials;

INLINE void clear_trials(scale_trials *trials) {
    trials->count = 0;
    trials->best = (scale_trial){vf_zero(), vf_zero(), vf_zero()};
}

INLINE void add_trial(scale_trials *trials, moments m) {
    const vf scale = vf_max(best_scale(m), vf_zero()); /* no scale is negative */
    const scale_trial trial = {m.qq, scale, vf_mul(m.qx, scale)}, best = trials->best;
    const vi better = vf_less(best.gain, trial.gain);
    trials->all[trials->count++] = trial;
    trials->best =
        (scale_trial){vf_select(better, trial.qq, best.qq),
                      vf_select(better, trial.scale, best.scale), vf_max(trial.gain, best.gain)};
}

/* How much worse than the part's best a trial is, once its multiplier is rounded. */
INLINE vf rounding_loss(const scale_trials *trials, scale_trial trial, ladder ladder, vf d,
                        vf inverse) {
    const vf miss =
        vf_sub(vf_mul(d, nearest_rung(ladder, vf_mul(trial.scale, inverse))), trial.scale);
    return vf_mul_add(vf_square(miss), trial.qq, vf_sub(trials->best.gain, trial.gain));
}

/* Gives the largest sub-scale each trial multiplier in turn, and keeps the d with which the
 * sub-scales round best. Unless `thorough`, it looks only at each one's best trial. */
static vf choose_super_scale(const scale_trials trials[], int parts, ladder ladder,
                             ggmlq_trials top_multipliers, bool thorough) {
    const vf top = vf_max_across(vf_max(trials[0].best.scale, trials[parts - 1].best.scale));
    vf best_d = vf_zero(), least = vf_splat(FLT_MAX);
    for (int k = 0; k < top_multipliers.count; k++) {
        const vf d =
            storable_super_scale(vf_scale(top, 1 / trial_value(top_multipliers, k)), F16_MAX);
        const vf inverse = vf_ratio(vf_splat(1), d);
        vf total = vf_zero();
        for (const scale_trials *part = trials; part < trials + parts; part++) {
            vf loss = rounding_loss(part, part->best, ladder, d, inverse);
            for (int t = 0; thorough && t < part->count; t++)
                loss = vf_min(rounding_loss(part, part->all[t], ladder, d, inverse), loss);
            total = vf_add(total, loss);
        }
        total = vf_add_across(total);
        best_d = vf_select(vf_less(total, least), d, best_d);
        least = vf_min(total, least);
    }
    return best_d;
}

/* The unrounded multiplier of the trial that is best once it is rounded. */
static vf ideal_multiplier(const scale_trials *trials, ladder ladder, vf d) {
    const vf inverse = vf_ratio(vf_splat(1), d);
    vf scale = vf_zero(), least = vf_splat(FLT_MAX);
    for (int t = 0; t < trials->count; t++) {
        const vf loss = rounding_loss(trials, trials->all[t], ladder, d, inverse);
        scale = vf_select(vf_less(loss, least), trials->all[t].scale, scale);
        least = vf_min(loss, least);
    }
    return vf_mul(scale, inverse);
}

/* The least-squares d for fixed levels and multipliers. */
INLINE vf refit_super_scale(const moments fits[], const vf multipliers[], int parts, float limit) {
    moments total = {vf_zero(), vf_zero()};
    for (int part = 0; part < parts; part++) {
        total.qq = vf_mul_add(vf_square(multipliers[part]), fits[part].qq, total.qq);
        total.qx = vf_mul_add(multipliers[part], fits[part].qx, total.qx);
    }
    return storable(best_scale((moments){vf_add_across(total.qq), vf_add_across(total.qx)}), limit);
}
