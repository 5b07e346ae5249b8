/* How a codebook's fit starts: it loads a tile into lanes, and weighs each weight's error by
 *   w = importance * (1 + emphasis * x^2 / mean x^2 of the sub-block).
 * Large weights matter more to a model than RMSE says, so emphasis trades one for the other. */
#pragma once

#include <stdbool.h>

#include "extremes.h"
#include "ggmlq.h"
#include "search/format.h"
#include "search/lanes.h"
#include "tile.h"
#include "vec/vec.h"

/* Returns where the sub-block is dominated. */
INLINE vi weigh_part(vf *x, vf *w, int span, float emphasis, bool has_importance) {
    vf energies[2] = {vf_zero(), vf_zero()}, heaviest = vf_zero(), total = vf_zero();
    for (int i = 0; i < span; i += 2) {
        UNROLL
        for (int k = 0; k < 2; k++) {
            /* No fp16 scale reaches these, and their reciprocals would overflow. */
            x[i + k] = vf_keep(vf_less(vf_splat(0x1p-40f), vf_abs(x[i + k])), x[i + k]);
            energies[k] = vf_mul_add(x[i + k], x[i + k], energies[k]);
        }
        if (has_importance) {
            heaviest = vf_max(vf_max(w[i], w[i + 1]), heaviest);
            total = vf_add(total, vf_add(w[i], w[i + 1]));
        }
    }
    const vf growth = vf_ratio(vf_splat(emphasis * (float)span), vf_add(energies[0], energies[1]));
    const vf lightest = vf_scale(heaviest, 0x1p-20f); /* less would vanish from float32 sums */
    for (int i = 0; i < span; i++) {
        const vf factor = vf_mul_add(vf_square(x[i]), growth, vf_splat(1));
        w[i] = has_importance ? vf_mul(factor, vf_max(w[i], lightest)) : factor;
    }
    return vf_less(vf_scale(total, 0.95f), heaviest);
}

/* False if some weight is NaN or at least `limit` in magnitude. */
static bool load_lanes(lane_tile *tile, const float *x, const encode_options *options, int span,
                       float limit) {
    const float *importance = options->importance;
    const ggmlq_tuning *tuning = options->tuning;
    if (!vf_all_below(vf_from_bits(largest_magnitude_bits(x, TILE)), limit)) return false;
    transpose_in(tile->x, x);
    if (importance) transpose_in(tile->w, importance);
    for (int part = 0; part < parts_of(span); part++) {
        vf *xs = tile->x + part * span, *ws = tile->w + part * span;
        tile->dominated[part] =
            importance ? weigh_part(xs, ws, span, tuning->emphasis_with_importance, true)
                       : weigh_part(xs, ws, span, tuning->emphasis, false);
    }
    return true;
}

/* In a dominated sub-block the best scale puts this weight exactly on a level, and may lie far
 * from the usual trials. Models with huge activations in a few columns have such sub-blocks. */
static vf heaviest_weight(const lane_tile *tile, int part, int span) {
    vf x = vf_zero(), heaviest = vf_zero();
    for (int i = part * span; i < (part + 1) * span; i++) {
        x = vf_select(vf_less(heaviest, tile->w[i]), tile->x[i], x);
        heaviest = vf_max(tile->w[i], heaviest);
    }
    return x;
}
