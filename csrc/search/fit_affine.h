/* The fit for y = scale * code + offset.
 *
 * Each trial lays a grid over a sub-block's range and rounds the weights to it. Three sums then
 * give the error of those codes at any scale and offset, so the best of both, and the best
 * rounding of both to a super-block's integers, need no further pass over the weights. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "ggmlq.h"
#include "search/fit_trials.h"
#include "search/fit_weights.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "tile.h"
#include "vec/vec.h"

/* A sub-block whose weighted mean has been subtracted, which keeps float32 sums precise. */
typedef struct {
    const vf *x, *w;
    vf mean, weight, per_weight, lo, hi;
} centred_part;

/* Of codes q: their weighted mean, and the sums of w*(q - mean)^2 and of w*q*x. */
typedef struct {
    vf mean, spread, qx;
} code_moments;

INLINE grid select_grid(vi mask, grid a, grid b) {
    return (grid){vf_select(mask, a.scale, b.scale), vf_select(mask, a.offset, b.offset)};
}

INLINE code_moments select_code_moments(vi mask, code_moments a, code_moments b) {
    return (code_moments){vf_select(mask, a.mean, b.mean), vf_select(mask, a.spread, b.spread),
                          vf_select(mask, a.qx, b.qx)};
}

static centred_part centre_part(lane_tile *tile, int part, int span) {
    vf *x = tile->x + part * span, *w = tile->w + part * span;
    vf lo, hi, weight = vf_zero(), sum = vf_zero();
    part_range(x, span, &lo, &hi);
    for (int i = 0; i < span; i++) {
        weight = vf_add(weight, w[i]);
        sum = vf_mul_add(w[i], vf_sub(x[i], lo), sum);
    }
    const vf per_weight = vf_ratio(vf_splat(1), weight), mean = vf_mul_add(sum, per_weight, lo);
    for (int i = 0; i < span; i++) x[i] = vf_sub(x[i], mean);
    tile->origins[part] = mean;
    return (centred_part){x, w, mean, weight, per_weight, lo, hi};
}

/* The codes are round(x * inverse + centre). They are summed less the code of the mean. */
INLINE code_moments affine_pass(const centred_part *part, const searched_format *format, vf inverse,
                                vf centre) {
    const vf top = vf_splat(format->highest), base = vf_nearest(centre, vf_zero(), top);
    const vf rest = vf_sub(centre, base), lowest = vf_negate(base), highest = vf_sub(top, base);
    vf sum = vf_zero(), qq = vf_zero(), qx = vf_zero();
    for (int i = 0; i < format->span; i += 2) {
        const vf x0 = part->x[i], q0 = vf_nearest(vf_mul_add(x0, inverse, rest), lowest, highest);
        const vf x1 = part->x[i + 1],
                 q1 = vf_nearest(vf_mul_add(x1, inverse, rest), lowest, highest);
        const vf wq0 = vf_mul(part->w[i], q0), wq1 = vf_mul(part->w[i + 1], q1);
        sum = vf_add(sum, vf_add(wq0, wq1));
        qq = vf_add(qq, vf_add(vf_mul(wq0, q0), vf_mul(wq1, q1)));
        qx = vf_add(qx, vf_add(vf_mul(wq0, x0), vf_mul(wq1, x1)));
    }
    const vf mean = vf_mul(sum, part->per_weight), spread = vf_sub(qq, vf_mul(sum, mean));
    const vi varied = vf_less(vf_scale(qq, 0x1p-18f), spread); /* more than rounding noise */
    return (code_moments){vf_add(base, mean), vf_keep(varied, spread), vf_keep(varied, qx)};
}

INLINE code_moments pass_on_grid(const centred_part *part, const searched_format *format,
                                 grid grid) {
    const vf inverse = vf_ratio(vf_splat(1), grid.scale);
    return affine_pass(part, format, inverse, vf_mul(vf_sub(part->mean, grid.offset), inverse));
}

/* The error less a constant. */
INLINE vf grid_loss(const centred_part *part, code_moments m, grid grid) {
    const vf bias = vf_sub(vf_mul_add(grid.scale, m.mean, grid.offset), part->mean);
    return vf_mul_add(vf_square(bias), part->weight,
                      loss_at((moments){m.spread, m.qx}, grid.scale));
}

INLINE vf scale_for_offset(const centred_part *part, code_moments m, vf offset) {
    const vf pull = vf_mul(part->weight, m.mean);
    return vf_ratio(vf_mul_add(pull, vf_sub(part->mean, offset), m.qx),
                    vf_mul_add(pull, m.mean, m.spread));
}

INLINE vf offset_for_scale(const centred_part *part, code_moments m, vf scale) {
    return vf_sub(part->mean, vf_mul(scale, m.mean));
}

/* Least squares. Formats with multipliers store no positive offset. */
INLINE grid best_grid(const centred_part *part, const searched_format *format, code_moments m) {
    const vf scale = vf_max(vf_ratio(m.qx, m.spread), vf_zero());
    const grid free = {scale, offset_for_scale(part, m, scale)};
    const vi positive = vf_less(vf_zero(), free.offset);
    if (!has_multipliers(format) || !vi_any(positive)) return free;
    return select_grid(positive, (grid){scale_for_offset(part, m, vf_zero()), vf_zero()}, free);
}

typedef struct {
    code_moments best;
    vf loss;
} grid_fit;

INLINE void consider_codes(grid_fit *fit, const centred_part *part, const searched_format *format,
                           code_moments m) {
    const vf loss = grid_loss(part, m, best_grid(part, format, m));
    fit->best = select_code_moments(vf_less(loss, fit->loss), m, fit->best);
    fit->loss = vf_min(loss, fit->loss);
}

/* A few trials' passes run before any is judged, so that their divisions overlap. */
static code_moments fit_affine(const centred_part *part, const searched_format *format,
                               const ggmlq_trial_plan *plan) {
    const vf lo = !has_multipliers(format) ? part->lo : vf_min(part->lo, vf_zero());
    const vf per_range = vf_ratio(vf_splat(1), vf_sub(part->hi, lo));
    const vf from_middle = vf_sub(part->mean, vf_scale(vf_add(lo, part->hi), 0.5f));
    grid_fit fit = {{vf_zero(), vf_zero(), vf_zero()}, vf_splat(FLT_MAX)};
    code_moments results[TRIALS_AT_ONCE];
    int waiting = 0;
    for (int k = 0; k < plan->widths.count; k++) {
        const vf inverse = vf_scale(per_range, trial_value(plan->widths, k));
        for (int j = 0; j < plan->shifts.count; j++) {
            const vf middle = vf_splat(0.5f * format->highest + trial_value(plan->shifts, j));
            results[waiting++] =
                affine_pass(part, format, inverse, vf_mul_add(from_middle, inverse, middle));
        }
        if (k + 1 < plan->widths.count && waiting + plan->shifts.count <= TRIALS_AT_ONCE) continue;
        for (int j = 0; j < waiting; j++) consider_codes(&fit, part, format, results[j]);
        waiting = 0;
    }
    for (int k = 0; k < plan->refits; k++)
        consider_codes(&fit, part, format,
                       pass_on_grid(part, format, best_grid(part, format, fit.best)));
    return fit.best;
}

/* Eight blocks of 32, each with an fp16 scale and offset. */
static bool fit_affine_blocks(const float *x, const encode_options *options,
                              const searched_format *format, lane_tile *tile, tile_scales *result) {
    const float widest = F16_OVERFLOW * format->highest;
    if (!load_lanes(tile, x, options, RUN, 2 * widest)) return false;
    const centred_part part = centre_part(tile, 0, RUN);
    if (!vf_all_below(part.lo, F16_OVERFLOW) || !vf_all_below(vf_sub(part.hi, part.lo), widest))
        return false;
    const code_moments m = fit_affine(&part, format, plan_of(options));
    result->minimum = storable(best_grid(&part, format, m).offset, F16_MAX);
    result->d = storable(scale_for_offset(&part, m, result->minimum), F16_MAX);
    result->grids[0] = (grid){result->d, result->minimum};
    return true;
}
