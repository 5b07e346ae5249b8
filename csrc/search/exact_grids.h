/* The grids on which one sub-block lies. There are several if it does not use all the levels. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "search/format.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

enum { MOST_GRIDS = 64, MOST_CHOICES = 128 };

/* Values of which one is to be stored. Missing it by e adds weight * e^2 to the error. */
typedef struct {
    int count;
    float values[MOST_CHOICES], weights[MOST_CHOICES];
} choices;

/* Further choices are dropped. The list is padded with zeros to whole vectors. */
INLINE void add_choice(choices *list, float value, float weight) {
    const int at = list->count;
    if (at == MOST_CHOICES) return;
    if (at % LANES == 0)
        vf_store(list->values + at, vf_zero()), vf_store(list->weights + at, vf_zero());
    list->values[at] = value, list->weights[at] = weight;
    list->count++;
}

typedef struct {
    choices scales; /* the coarsest first */
    float energy;   /* the sum of x^2 */
    float residual; /* the error on the best of them, such as from rounding to bfloat16 */
    /* Affine. The lowest weight is taken to have code 0. */
    bool constant;
    float mean, code_means[MOST_GRIDS], top_codes[MOST_GRIDS];
} sub_block_grids;

/* A squared error below this share of the energy is float32's own. */
#define FLOAT32_SHARE 0x1p-40f

INLINE float lesser(float a, float b) { return a < b ? a : b; }

/* The levels that the outermost weight may have, from the smallest in magnitude. */
static int list_outer_levels(const searched_format *format, float levels[MOST_GRIDS]) {
    int count = 0;
    for (int i = 0; format->iq4 && i < 8; i++)
        levels[count++] = iq4_levels[8 + i], levels[count++] = iq4_levels[7 - i];
    for (float level = 1; !format->iq4 && (level <= format->highest || -level >= format->lowest);
         level++) {
        if (level <= format->highest) levels[count++] = level;
        if (-level >= format->lowest) levels[count++] = -level;
    }
    for (int i = count; i % LANES; i++) levels[i] = levels[0];
    return count;
}

/* Each lane puts u = 1 at its own level. The errors are in units of u, and are left unfinished once
 * they all exceed `bound`. */
INLINE vf error_at_levels(const float *u, const searched_format *format, vf outer, float bound) {
    const vf squares = vf_square(outer), most = vf_scale(squares, bound);
    vf sum = vf_zero();
    for (int i = 0; i < format->span && !vi_all(vf_less(most, sum)); i += 4) {
        vf misses[4];
        UNROLL
        for (int k = 0; k < 4; k++) {
            const vf t = vf_scale(outer, u[i + k]);
            misses[k] = vf_square(vf_sub(t, nearest_level(format, t)));
        }
        sum = vf_add(sum, vf_add(vf_add(misses[0], misses[1]), vf_add(misses[2], misses[3])));
    }
    return vf_div(sum, squares);
}

/* Least squares for the same lanes. */
typedef struct {
    float stretches[LANES], spreads[LANES], code_means[LANES];
} level_lines;

static void fit_lines(const float *u, const searched_format *format, vf outer, bool has_offset,
                      level_lines *lines) {
    vf q_sum = vf_zero(), miss_sum = vf_zero(), qq = vf_zero(), q_miss = vf_zero();
    for (int i = 0; i < format->span; i++) {
        const vf t = vf_scale(outer, u[i]), q = nearest_level(format, t), miss = vf_sub(t, q);
        q_sum = vf_add(q_sum, q), miss_sum = vf_add(miss_sum, miss);
        qq = vf_mul_add(q, q, qq), q_miss = vf_mul_add(q, miss, q_miss);
    }
    const vf mean = vf_scale(q_sum, 1 / (float)format->span);
    if (has_offset) {
        qq = vf_sub(qq, vf_mul(mean, q_sum));
        q_miss = vf_sub(q_miss, vf_mul(mean, miss_sum));
    }
    vf_store(lines->stretches, vf_div(vf_add(vf_splat(1), vf_ratio(q_miss, qq)), outer));
    vf_store(lines->spreads, qq);
    vf_store(lines->code_means, mean);
}

/* Fills in all but the grids, and u = (x - origin) / reach. Returns the reach, or 0 for no scale.
 */
static float frame_sub_block(const float *x, const searched_format *format, float u[RUN],
                             sub_block_grids *grids) {
    vf lows = vf_load(x), highs = lows, sum = vf_zero(), energy = vf_zero();
    for (int i = 0; i < format->span; i += LANES) {
        const vf v = vf_load(x + i);
        lows = vf_min(v, lows), highs = vf_max(v, highs);
        sum = vf_add(sum, v), energy = vf_mul_add(v, v, energy);
    }
    const float lo = vf_first(vf_min_across(lows)), hi = vf_first(vf_max_across(highs));
    grids->energy = vf_first(vf_add_across(energy));
    grids->mean = vf_first(vf_add_across(sum)) / (float)format->span;
    grids->constant = hi - lo <= 0x1p-40f;
    float origin = 0, reach = hi < -lo ? lo : hi;
    if (format->kind == AFFINE) {
        /* With multipliers there is no positive offset, so a positive constant needs a scale. */
        origin = grids->constant && has_multipliers(format) && lo > 0 ? 0 : lo;
        reach = hi - origin;
    }
    if (fabsf(reach) <= 0x1p-40f) return 0;
    for (int i = 0; i < format->span; i += LANES)
        vf_store(u + i, vf_div(vf_sub(vf_load(x + i), vf_splat(origin)), vf_splat(reach)));
    return reach;
}

/* False if there is none. */
static bool find_grids(const float *x, const searched_format *format, const float levels[],
                       int level_count, sub_block_grids *grids) {
    float u[RUN], errors[MOST_GRIDS];
    choices *scales = &grids->scales;
    const float reach = frame_sub_block(x, format, u, grids);
    scales->count = 0;
    grids->residual = grids->code_means[0] = grids->top_codes[0] = 0;
    if (reach == 0) {
        add_choice(scales, 0, 0);
        return true;
    }
    /* In units of u. Rounding to bfloat16 leaves less than `roughest`. */
    const float noise = FLOAT32_SHARE * grids->energy / (reach * reach);
    const float roughest = 0x1p-16f * (float)format->span + 0x1p24f * noise;
    float least = FLT_MAX, bound = roughest;
    for (int first = (level_count - 1) / LANES * LANES; first >= 0; first -= LANES) {
        const vf error = error_at_levels(u, format, vf_load(levels + first), bound);
        vf_store(errors + first, error);
        if (vi_all(vf_less(vf_splat(bound), error))) continue;
        least = lesser(vf_first(vf_min_across(error)), least);
        bound = lesser(2 * least + noise, roughest);
    }
    if (least > roughest) return false;
    grids->residual = least * reach * reach;
    for (int first = 0; first < level_count; first += LANES) {
        if (vi_all(vf_less(vf_splat(bound), vf_load(errors + first)))) continue;
        level_lines lines;
        fit_lines(u, format, vf_load(levels + first), format->kind == AFFINE && !grids->constant,
                  &lines);
        for (int i = 0; i < LANES && first + i < level_count; i++) {
            if (errors[first + i] > bound) continue;
            grids->code_means[scales->count] = lines.code_means[i];
            grids->top_codes[scales->count] = levels[first + i];
            add_choice(scales, reach * lines.stretches[i], lines.spreads[i]);
        }
    }
    return true;
}
