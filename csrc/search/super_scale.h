/* Formats whose weights are y = (d * multiplier) * level, with one fp16 d for the tile and a small
 * integer multiplier per sub-block. */

/* For fixed levels q, the sums of w*q*q and w*q*x give the error at any scale. */
typedef struct {
    vf qq, qx;
} moments;

/* The multipliers are lowest, lowest + step, ... highest. */
typedef struct {
    float lowest, highest, step;
} ladder;

INLINE moments select_moments(vi mask, moments a, moments b) {
    return (moments){vf_select(mask, a.qq, b.qq), vf_select(mask, a.qx, b.qx)};
}

INLINE moments with_levels_times(moments m, float factor) {
    return (moments){vf_scale(m.qq, factor * factor), vf_scale(m.qx, factor)};
}

INLINE vf best_scale(moments m) { return vf_ratio(m.qx, m.qq); }

/* The best levels so far, and the error that they remove at their best scale. */
typedef struct {
    moments best;
    vf gain;
} scale_fit;

INLINE scale_fit no_fit(void) { return (scale_fit){{vf_zero(), vf_zero()}, vf_zero()}; }

INLINE void consider(scale_fit *fit, moments m) {
    const vf gain = vf_mul(m.qx, best_scale(m));
    fit->best = select_moments(vf_less(fit->gain, gain), m, fit->best);
    fit->gain = vf_max(gain, fit->gain);
}

/* The error less the sum of w*x*x, which no choice changes. */
INLINE vf loss_at(moments m, vf scale) {
    return vf_mul(scale, vf_sub(vf_mul(scale, m.qq), vf_add(m.qx, m.qx)));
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

/* Gives the largest sub-scale each trial multiplier in turn, and keeps the d with which all the
 * sub-scales round best. */
static vf choose_super_scale(const moments fits[], int parts, ladder ladder,
                             trials top_multipliers) {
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
