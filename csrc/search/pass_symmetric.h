/* A pass for y = scale * level: it rounds a batch's weights to trial grids, and finds what their
 * error would be at any scale. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/batch.h"
#include "search/batch_load.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

/* Of levels q, in the part's units. At another scale, the error grows by qq * the difference^2. */
typedef struct {
    vf qq;       /* the sum of w*q*q */
    vf scale;    /* by least squares */
    vf residual; /* the error at that scale, less a constant */
} level_fit;

/* On a ruler of 256 marks, no two midpoints of the IQ4 table share a cell of 16. So adding a cell's
 * own correction leaves the code in the top four bits. It errs only within 0.04 steps of a
 * midpoint, where either neighbour will do for judging a scale. */
#define IQ4_MARKS_PER_LEVEL 1.1035f
enum { IQ4_MARK_OF_ZERO = 142 };

INLINE vwb iq4_levels_at(vw first, vw second) {
    static const int8_t corrections[16] = {1,   0,  -7, -13, -16, -16, -15, -13,
                                           -10, -6, -3, -1,  -1,  -2,  -6,  -14};
    const vw zero = vw_splat_i16(IQ4_MARK_OF_ZERO);
    const vwb marks = vw_pack_u8(vw_add_i16(first, zero), vw_add_i16(second, zero));
    const vwb corrected = vw_add_u8(marks, vw_lookup_u8(corrections, vw_high_nibbles(marks)));
    return vw_lookup_u8(iq4_levels, vw_high_nibbles(corrected));
}

typedef struct {
    vi qq, qu;
} level_sums;

INLINE void sum_levels(const short_part parts[], int count, const searched_format *format,
                       const vf peak_levels[], level_sums sums[], int span, bool iq4) {
    const float per_level = (iq4 ? IQ4_MARKS_PER_LEVEL : 1) * SHORT_ONE / SYMMETRIC_REACH;
    const vw lowest = vw_splat_i16((int)format->lowest),
             highest = vw_splat_i16((int)format->highest);
    for (int p = 0; p < count; p++) {
        const vi *positions = parts[p].positions, *w = parts[p].w, *wu = parts[p].wu;
        const vw inverse = vw_repeat(as_shorts(vf_scale(peak_levels[p], per_level)));
        vw qq = vw_splat(0), qu = vw_splat(0);
        UNROLL
        for (int i = 0; i < span / 2; i += 2 * WIDE) {
            vw q[2] = {vw_scale_i16(vw_load(positions + i), inverse),
                       vw_scale_i16(vw_load(positions + i + WIDE), inverse)};
            if (iq4) {
                const vwb levels = iq4_levels_at(q[0], q[1]);
                q[0] = vw_first_i8(levels), q[1] = vw_second_i8(levels);
            }
            UNROLL
            for (int k = 0; k < 2; k++) {
                if (!iq4) q[k] = vw_min_i16(vw_max_i16(q[k], lowest), highest);
                qq = vw_add_dot_i16(qq, vw_mul_i16(q[k], q[k]), vw_load(w + i + k * WIDE));
                qu = vw_add_dot_i16(qu, q[k], vw_load(wu + i + k * WIDE));
            }
            vw_settle(&qq), vw_settle(&qu);
        }
        sums[p] = (level_sums){vw_total(qq), vw_total(qu)};
    }
}

/* The lopsided runs again, in floats. Their error is summed from each weight's own, because it is
 * too small a part of the sum of w*u*u to survive a subtraction. For the same reason a block's
 * scale is judged as it will be stored. */
static void refit_lopsided_levels(const short_part *part, const searched_format *format,
                                  vf peak_level, level_fit *fit) {
    vf q[RUNS][RUN / LANES], qq[RUNS], qu[RUNS], errors[RUNS];
    for (int run = 0; run < RUNS; run++) {
        qq[run] = qu[run] = errors[run] = vf_zero();
        if (!(part->lopsided_runs >> run & 1)) continue;
        for (int i = 0; i < format->span; i += LANES) {
            const vf u = float_u(part, run, i);
            const vf level = q[run][i / LANES] =
                nearest_level(format, vf_scale(u, lane_of(peak_level, run)));
            const vf wq = vf_mul(float_w(part, run, i), level);
            qq[run] = vf_mul_add(wq, level, qq[run]), qu[run] = vf_mul_add(wq, u, qu[run]);
        }
    }
    fit->qq = vf_select(part->lopsided, vf_add_each(qq), fit->qq);
    vf scale = vf_ratio(vf_add_each(qu), fit->qq);
    if (!has_multipliers(format))
        scale = vf_mul(storable(vf_mul(scale, part->unit), F16_MAX), part->per_unit);
    for (int run = 0; run < RUNS; run++) {
        if (!(part->lopsided_runs >> run & 1)) continue;
        for (int i = 0; i < format->span; i += LANES) {
            const vf miss =
                vf_sub(vf_scale(q[run][i / LANES], lane_of(scale, run)), float_u(part, run, i));
            errors[run] = vf_mul_add(vf_square(miss), float_w(part, run, i), errors[run]);
        }
    }
    fit->scale = vf_select(part->lopsided, scale, fit->scale);
    fit->residual = vf_select(part->lopsided, vf_add_each(errors), fit->residual);
}

/* Each trial grid has u = 1 at its `peak_levels`, which are within 1024 of zero. */
static void symmetric_passes(const short_part parts[], int count, const searched_format *format,
                             const vf peak_levels[], level_fit fits[]) {
    level_sums sums[BATCH_PARTS];
    if (format->iq4) sum_levels(parts, count, format, peak_levels, sums, RUN, true);
    else if (format->span == RUN) sum_levels(parts, count, format, peak_levels, sums, RUN, false);
    else sum_levels(parts, count, format, peak_levels, sums, HALF, false);
    const float full_weight = format->iq4 ? 1 << IQ4_WEIGHT_SHIFT : 1;
    unsigned lopsided = 0;
    for (int p = 0; p < count; p++) {
        const vf qq = vf_scale(vf_from_int(sums[p].qq), full_weight), qu = vf_from_int(sums[p].qu);
        const vf scale = vf_div(qu, vf_max(qq, vf_splat(1)));
        fits[p] = (level_fit){qq, scale, vf_negate(vf_mul(scale, qu))};
        lopsided |= parts[p].lopsided_runs;
    }
    for (int p = 0; lopsided && p < count; p++)
        if (parts[p].lopsided_runs)
            refit_lopsided_levels(&parts[p], format, peak_levels[p], &fits[p]);
}
