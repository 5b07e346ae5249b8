/* A pass for y = scale * code + offset: it rounds a batch's weights to trial grids. Three sums then
 * give the error of those codes at any scale and offset. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/batch.h"
#include "search/batch_load.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

/* Of codes q, in the part's units. */
typedef struct {
    vf mean, spread; /* their weighted mean, and the sum of w*(q - mean)^2 */
    vf scale;        /* by least squares */
    vf residual;     /* the error at the best scale and offset, less a constant */
} code_fit;

/* The codes are (position - start) * inverse >> 16. */
typedef struct {
    vi start, inverse;
} short_grid;

/* From a grid in the part's units. */
INLINE short_grid shortened(grid grid) {
    const vf most = vf_splat(UINT16_MAX);
    const vf edge = vf_sub(grid.offset, vf_scale(grid.scale, 0.5f));
    const vf start = vf_mul_add(edge, vf_splat(AFFINE_REACH), vf_splat(AFFINE_CENTRE));
    const vf inverse = vf_ratio(vf_splat(0x1p16f / AFFINE_REACH), grid.scale);
    return (short_grid){as_shorts(vf_clamp(start, vf_zero(), most)),
                        as_shorts(vf_clamp(inverse, vf_zero(), most))};
}

/* Whether the last position lies beyond the highest code. On most planned grids it does not. */
INLINE bool may_overshoot(short_grid grid, const searched_format *format) {
    const vi last = vi_excess_u16(vi_splat_i16(AFFINE_REACH - AFFINE_CENTRE), grid.start);
    const vi code = vi_shr(vi_scale_u16(last, grid.inverse), 16);
    return vi_any(vi_less(vi_splat((int)format->highest), code));
}

typedef struct {
    vi q, qq, qu;
} code_sums;

INLINE void sum_codes(const tile_batch *batch, const short_grid grids[], code_sums sums[], int span,
                      bool nibbles, bool clamps) {
    const vw top = vw_splat_i16((int)batch->format->highest);
    for (int p = 0, count = batch->count; p < count; p++) {
        const short_part *part = &batch->parts[p];
        const vi *positions = part->positions, *w = part->w, *wu = part->wu;
        const vw start = vw_repeat(grids[p].start), inverse = vw_repeat(grids[p].inverse);
        vw sum = vw_splat(0), qq = vw_splat(0), qu = vw_splat(0);
        UNROLL
        for (int i = 0; i < span / 2; i += WIDE) {
            vw q = vw_scale_u16(vw_excess_u16(vw_load(positions + i), start), inverse);
            if (clamps) q = vw_min_u16(q, top);
            const vw square = nibbles ? vw_square_nibble_i16(q) : vw_mul_i16(q, q);
            sum = vw_add_dot_i16(sum, q, vw_load(w + i));
            qq = vw_add_dot_i16(qq, square, vw_load(w + i));
            qu = vw_add_dot_i16(qu, q, vw_load(wu + i));
            vw_settle(&sum), vw_settle(&qq), vw_settle(&qu);
        }
        sums[p] = (code_sums){vw_total(sum), vw_total(qq), vw_total(qu)};
    }
}

/* The lopsided runs again, in floats. Each sum is taken about the means, and the error from each
 * weight's own, because they are too small a part of the plain sums to survive a subtraction. */
static void refit_lopsided_codes(const short_part *part, const searched_format *format,
                                 short_grid grid, code_fit *fit) {
    const vf inverse = vf_scale(vf_from_int(vi_shr(grid.inverse, 16)), 0x1p-16f);
    const vf start = vf_sub(vf_from_int(vi_shr(grid.start, 16)), vf_splat(AFFINE_CENTRE));
    const vf slope = vf_scale(inverse, AFFINE_REACH),
             shift = vf_mul_add(start, inverse, vf_splat(0.5f));
    vf q[RUNS][RUN / LANES], u[RUNS][RUN / LANES];
    vf sums[RUNS], spreads[RUNS], products[RUNS], errors[RUNS];
    int runs[RUNS], count = 0;
    for (int run = 0; run < RUNS; run++) {
        sums[run] = spreads[run] = products[run] = errors[run] = vf_zero();
        if (part->lopsided_runs >> run & 1) runs[count++] = run;
    }
    for (int k = 0; k < count; k++) {
        for (int i = 0, run = runs[k]; i < format->span / LANES; i++) {
            const vf plain = float_u(part, run, i * LANES);
            const vf t =
                vf_sub(vf_scale(plain, lane_of(slope, run)), vf_splat(lane_of(shift, run)));
            q[k][i] = vf_nearest(t, vf_zero(), vf_splat(format->highest));
            u[k][i] = vf_sub(plain, vf_splat(lane_of(part->mean, run)));
            sums[run] = vf_mul_add(float_w(part, run, i * LANES), q[k][i], sums[run]);
        }
    }
    const vf mean = vf_mul(vf_add_each(sums), part->per_weight);
    for (int k = 0; k < count; k++) {
        for (int i = 0, run = runs[k]; i < format->span / LANES; i++) {
            q[k][i] = vf_sub(q[k][i], vf_splat(lane_of(mean, run)));
            const vf wq = vf_mul(float_w(part, run, i * LANES), q[k][i]);
            spreads[run] = vf_mul_add(wq, q[k][i], spreads[run]);
            products[run] = vf_mul_add(wq, u[k][i], products[run]);
        }
    }
    const vf spread = vf_add_each(spreads);
    const vi varied = vf_less(vf_scale(part->weight, 0x1p-32f), spread); /* beyond rounding noise */
    const vf scale = vf_keep(varied, vf_div(vf_add_each(products), spread));
    for (int k = 0; k < count; k++) {
        for (int i = 0, run = runs[k]; i < format->span / LANES; i++) {
            const vf miss = vf_sub(vf_scale(q[k][i], lane_of(scale, run)), u[k][i]);
            errors[run] = vf_mul_add(vf_square(miss), float_w(part, run, i * LANES), errors[run]);
        }
    }
    fit->mean = vf_select(part->lopsided, mean, fit->mean);
    fit->spread = vf_select(part->lopsided, vf_keep(varied, spread), fit->spread);
    fit->scale = vf_select(part->lopsided, scale, fit->scale);
    fit->residual = vf_select(part->lopsided, vf_add_each(errors), fit->residual);
}

static void affine_passes(const tile_batch *batch, const short_grid grids[], bool clamps,
                          code_fit fits[]) {
    const short_part *parts = batch->parts;
    code_sums sums[BATCH_PARTS];
    unsigned lopsided = 0;
    const bool nibbles = batch->format->highest <= 15;
    if (batch->format->span == HALF) sum_codes(batch, grids, sums, HALF, false, true);
    else if (nibbles && clamps) sum_codes(batch, grids, sums, RUN, true, true);
    else if (nibbles) sum_codes(batch, grids, sums, RUN, true, false);
    else if (clamps) sum_codes(batch, grids, sums, RUN, false, true);
    else sum_codes(batch, grids, sums, RUN, false, false);
    for (int p = 0, count = batch->count; p < count; p++) {
        const vf sum = vf_from_int(sums[p].q), qq = vf_from_int(sums[p].qq);
        const vf mean = vf_mul(sum, parts[p].per_weight), spread = vf_sub(qq, vf_mul(sum, mean));
        const vf qu = vf_sub(vf_from_int(sums[p].qu), vf_mul(sum, parts[p].mean));
        const vi varied = vf_less(vf_scale(qq, 0x1p-20f), spread); /* beyond rounding noise */
        const vf scale = vf_keep(varied, vf_div(qu, spread));
        fits[p] = (code_fit){mean, vf_keep(varied, spread), scale, vf_negate(vf_mul(scale, qu))};
        lopsided |= parts[p].lopsided_runs;
    }
    for (int p = 0; lopsided && p < batch->count; p++)
        if (parts[p].lopsided_runs)
            refit_lopsided_codes(&parts[p], batch->format, grids[p], &fits[p]);
}
