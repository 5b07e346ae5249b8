/* Formats whose weights are y = (d * multiplier) * level, with one fp16 d for the tile and a small
 * integer multiplier per sub-block. */
#pragma once

#include <float.h>

#include "ggmlq.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/moments.h"
#include "tile.h"
#include "vec/vec.h"

/* Gives the largest sub-scale each trial multiplier in turn, and keeps the d with which all the
 * sub-scales round best. */
static vf choose_super_scale(const moments fits[], int parts, ladder ladder,
                             ggmlq_trials top_multipliers) {
    vf scales[MOST_PARTS], lo = vf_zero(), hi = vf_zero();
    for (int part = 0; part < parts; part++) {
        scales[part] = best_scale(fits[part]);
        lo = vf_min(scales[part], lo), hi = vf_max(scales[part], hi);
    }
    lo = vf_min_across(lo), hi = vf_max_across(hi);
    const vf top = vf_select(vf_less(hi, vf_abs(lo)), lo, hi);
    vf best_d = vf_zero(), least = vf_splat(FLT_MAX);
    for (int k = 0; k < top_multipliers.count; k++) {
        const vf d =
            storable_super_scale(vf_scale(top, 1 / trial_value(top_multipliers, k)), F16_MAX);
        const vf inverse = vf_ratio(vf_splat(1), d);
        vf loss = vf_zero();
        for (int part = 0; part < parts; part++) {
            const vf miss = vf_sub(vf_mul(d, nearest_rung(ladder, vf_mul(scales[part], inverse))),
                                   scales[part]);
            loss = vf_mul_add(vf_square(miss), fits[part].qq, loss);
        }
        loss = vf_add_across(loss);
        best_d = vf_select(vf_less(loss, least), d, best_d);
        least = vf_min(loss, least);
    }
    return best_d;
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
