/* What all fits share: trial values, and the scales that can be stored. */
#pragma once

#include "ggmlq.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

INLINE float trial_value(ggmlq_trials trials, int k) {
    return trials.first + trials.step * (float)k;
}

INLINE const ggmlq_trial_plan *plan_of(const encode_options *options) {
    return &options->tuning->efforts[options->effort];
}

/* The nearest finite fp16. */
INLINE vf storable(vf v, float limit) {
    return vf_round_to_f16(vf_clamp(v, vf_splat(-limit), vf_splat(limit)));
}

/* Likewise, but below 2^-19 rounding away from zero: there fp16 is so coarse that rounding a
 * super-block's scale down would clip its largest sub-block. */
INLINE vf storable_super_scale(vf v, float limit) {
    const vi coarse = vi_and(vf_less(vf_zero(), vf_abs(v)), vf_less(vf_abs(v), vf_splat(0x1p-19f)));
    return storable(vf_add(v, vf_keep(coarse, vf_flip(vf_splat(0x1.02p-25f), vf_sign(v)))), limit);
}

/* GPU kernels form an affine format's products of d and c, and of dmin and m, in fp16. */
INLINE float largest_super_scale(const searched_format *format) {
    if (format->kind != AFFINE || !has_multipliers(format)) return F16_MAX;
    return (float)(4 * (int)(F16_MAX / format->multipliers.highest / 4)); /* exact in fp16 */
}

INLINE vf nearest_rung(ladder ladder, vf multiplier) {
    const vf rung =
        vf_nearest(vf_scale(vf_sub(multiplier, vf_splat(ladder.lowest)), 1 / ladder.step),
                   vf_zero(), vf_splat((ladder.highest - ladder.lowest) / ladder.step));
    return vf_mul_add(rung, vf_splat(ladder.step), vf_splat(ladder.lowest));
}

/* The k-th closest rung to `ideal`, from k = 0. */
INLINE vf kth_rung(ladder ladder, vf ideal, int k) {
    const vf nearest = nearest_rung(ladder, ideal);
    const vf away = vf_splat(ladder.step * (float)(k % 2 ? (k + 1) / 2 : -k / 2));
    const vf signed_away = vf_select(vf_less(ideal, nearest), vf_negate(away), away);
    return vf_clamp(vf_add(nearest, signed_away), vf_splat(ladder.lowest),
                    vf_splat(ladder.highest));
}
