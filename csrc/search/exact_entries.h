/* Finds the scales of weights that a codebook format can hold exactly, such as its own output.
 * Those that have since been rounded to bfloat16 are still close enough. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "search/codebook.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "search/round_entries.h"
#include "tile.h"
#include "vec/vec.h"

/* Squared errors, relative to a sub-block's energy. */
#define ON_GRID_ERROR 0x1p-14f
#define FLOAT_NOISE 0x1p-18f

/* The magnitudes that a weight can have, ascending, in units of its scale. */
INLINE float level_magnitude(const searched_format *format, int k) {
    static const float shifted[3] = {1, SHIFTED_CENTRE - 1, SHIFTED_CENTRE + 1};
    return is_shifted(format) ? shifted[k] : (float)format->book->levels[k];
}

/* Of more weights than there are magnitudes, two must share one. Other weights hardly ever pass. */
INLINE bool repeats_a_magnitude(const lane_tile *tile, int magnitudes) {
    vi repeated = vi_splat(0);
    UNROLL
    for (int i = 1; i <= magnitudes; i++) {
        UNROLL
        for (int j = 0; j < i; j++)
            repeated = vi_or(repeated, vf_equal(vf_abs(tile->x[i]), vf_abs(tile->x[j])));
    }
    return vi_all(repeated);
}

/* False if a sub-block's magnitudes spread further than the levels do, as any with a zero does. */
static bool find_peaks(const lane_tile *tile, const searched_format *format, vf peaks[]) {
    const float spread =
        1.02f * level_magnitude(format, level_count(format->book) - 1) / level_magnitude(format, 0);
    for (int part = 0; part < parts_of(format->span); part++) {
        vf lo = vf_splat(FLT_MAX), hi = vf_zero();
        for (int i = part * format->span; i < (part + 1) * format->span; i++)
            lo = vf_min(vf_abs(tile->x[i]), lo), hi = vf_max(vf_abs(tile->x[i]), hi);
        if (!vi_all(vf_less(hi, vf_scale(lo, spread)))) return false;
        peaks[part] = hi;
    }
    return true;
}

/* A sub-block's fit with its peak on some level. */
typedef struct {
    vf scale; /* d * multiplier */
    vf error;
} peak_fit;

static void fit_peaks_to(const lane_tile *tile, const searched_format *format, const vf peaks[],
                         float level, peak_fit fits[]) {
    const int parts = parts_of(format->span);
    vf scales[MOST_PARTS];
    group_choice groups[GROUPS];
    for (int part = 0; part < parts; part++) scales[part] = vf_div(peaks[part], vf_splat(level));
    pass_with_shifts(tile, format, scales, groups);
    for (int part = 0; part < parts; part++) {
        const moments m = part_moments(groups, part, parts);
        vf energy = vf_zero();
        for (int i = part * format->span; i < (part + 1) * format->span; i++)
            energy = vf_mul_add(tile->x[i], tile->x[i], energy);
        const vf kept = vf_div(vf_mul(m.qx, best_scale(m)), energy);
        fits[part].scale = vf_scale(best_scale(m), 1 / format->unit);
        fits[part].error = vf_max(vf_sub(vf_splat(1 - FLOAT_NOISE), kept), vf_zero());
    }
}

/* Gives each sub-block its best multiplier of d, and returns the largest error. */
static float match_multipliers(const searched_format *format, peak_fit fits[][MOST_PARTS], vf d,
                               vf multipliers[]) {
    vf worst = vf_zero();
    for (int part = 0; part < parts_of(format->span); part++) {
        vf least = vf_splat(FLT_MAX);
        multipliers[part] = vf_zero();
        for (int k = 0; k < level_count(format->book); k++) {
            const peak_fit fit = fits[k][part];
            const vf rung = nearest_rung(format->multipliers, vf_ratio(fit.scale, d));
            const vf miss = vf_sub(vf_ratio(vf_mul(d, rung), fit.scale), vf_splat(1));
            const vf error = vf_mul_add(miss, miss, fit.error);
            multipliers[part] = vf_select(vf_less(error, least), rung, multipliers[part]);
            least = vf_min(error, least);
        }
        worst = vf_max(least, worst);
    }
    return vf_first(vf_max_across(worst));
}

/* A sub-block may fit at several scales. The first one's, with each multiplier, give every d that
 * is possible. On success all the tile's w become 1, for importance has nothing left to choose. */
static bool find_exact_scales(lane_tile *tile, const searched_format *format, vf *d,
                              vf multipliers[]) {
    const int levels = level_count(format->book);
    const ladder ladder = format->multipliers;
    vf peaks[MOST_PARTS];
    if (!repeats_a_magnitude(tile, levels) || !find_peaks(tile, format, peaks)) return false;
    lane_tile plain = *tile;
    for (int i = 0; i < RUN; i++) plain.w[i] = vf_splat(1);
    share_weights(&plain, format->book);
    peak_fit fits[8][MOST_PARTS];
    for (int k = 0; k < levels; k++)
        fit_peaks_to(&plain, format, peaks, level_magnitude(format, k), fits[k]);
    float least = ON_GRID_ERROR;
    for (int k = 0; k < levels; k++) {
        if (vf_first(fits[k][0].error) >= ON_GRID_ERROR) continue;
        for (float rung = ladder.lowest; rung <= ladder.highest; rung += ladder.step) {
            const vf trial =
                storable(vf_splat(vf_first(fits[k][0].scale) / rung), format->largest_d);
            const float error = match_multipliers(format, fits, trial, multipliers);
            if (error < least) least = error, *d = trial;
        }
    }
    if (least == ON_GRID_ERROR) return false;
    match_multipliers(format, fits, *d, multipliers);
    *tile = plain;
    return true;
}
