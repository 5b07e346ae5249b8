/* The fit for weights that already lie on grids, because they were decoded from blocks or trained
 * for quantization. It needs no importance: the error that is left is that of fp16 scales. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "search/batch.h"
#include "search/exact_grids.h"
#include "search/exact_unit.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

/* A loss that is not worth cutting: well under fp16's rounding, or under the weights' own. */
INLINE float negligible_loss(float energy, float residual) {
    return 0x1p-28f * energy + residual / 4;
}

INLINE float storable_value(float value) { return vf_first(storable(vf_splat(value), F16_MAX)); }

/* Of a block's grids, the one that fp16 holds best. An affine one may start at any code. */
static void choose_block_grid(const sub_block_grids *grids, const searched_format *format,
                              float *scale, float *offset) {
    const choices *scales = &grids->scales;
    const bool affine = format->kind == AFFINE;
    float least = FLT_MAX;
    for (int k = 0; k < scales->count; k++) {
        const int i = ends_first(k, scales->count);
        const float d = storable_value(scales->values[i]), miss = d - scales->values[i];
        const float scale_loss = miss * miss * scales->weights[i];
        const float last_code = affine && d != 0 ? format->highest - grids->top_codes[i] : 0;
        for (float code = 0; code <= last_code && scale_loss < least; code++) {
            const float ideal = affine ? grids->mean - d * (grids->code_means[i] + code) : 0;
            const float stored = storable_value(ideal);
            const float loss = scale_loss + (stored - ideal) * (stored - ideal) * RUN;
            if (loss < least) least = loss, *scale = d + 0, *offset = stored + 0;
            if (least <= FLOAT32_SHARE * grids->energy) return;
        }
    }
}

/* Returns the runs that it could fit. */
static unsigned fit_exact_blocks(const float *x, const searched_format *format, unsigned suspects,
                                 tile_scales *result) {
    float levels[MOST_GRIDS], scales[RUNS] = {0}, offsets[RUNS] = {0};
    const int level_count = list_outer_levels(format, levels);
    unsigned fitted = 0;
    for (int run = 0; run < RUNS; run++) {
        sub_block_grids grids;
        if (!(suspects >> run & 1) ||
            !find_grids(x + run * RUN, format, levels, level_count, &grids))
            continue;
        choose_block_grid(&grids, format, &scales[run], &offsets[run]);
        fitted |= 1u << run;
    }
    result->d = vf_load(scales), result->minimum = vf_load(offsets);
    result->grids[0] = (grid){result->d, result->minimum};
    return fitted;
}

/* What dmin * m may be for one sub-block, each with the c that goes with it. */
typedef struct {
    choices depths;
    uint8_t c[MOST_CHOICES];
} depth_choices;

INLINE void add_depth(depth_choices *list, float depth, float c, int span) {
    if (list->depths.count < MOST_CHOICES) list->c[list->depths.count] = (uint8_t)c;
    add_choice(&list->depths, depth, (float)span);
}

/* Returns the loss from rounding the scale. */
static float list_depths(const sub_block_grids *grids, const searched_format *format, float d,
                         depth_choices *list) {
    const choices *scales = &grids->scales;
    multiples rounded;
    const float least = round_choices(scales, format->multipliers, d, &rounded).loss;
    const float bound = 2 * least + negligible_loss(grids->energy, grids->residual);
    list->depths.count = 0;
    /* A constant may be code 1 of any scale. */
    for (float c = 0; grids->constant && c <= format->multipliers.highest; c++)
        add_depth(list, d * c - grids->mean, c, format->span);
    for (int k = 0; k < scales->count && grids->top_codes[0] != 0; k++) {
        const int i = ends_first(k, scales->count);
        const float c = rounded.multipliers[i];
        if (rounded.losses[i] > bound) continue;
        for (float code = 0; code <= format->highest - grids->top_codes[i]; code++)
            add_depth(list, d * c * (grids->code_means[i] + code) - grids->mean, c, format->span);
    }
    return least;
}

/* Fills in the grids from what is stored. */
static void decode_multipliers(const searched_format *format, float d, float dmin,
                               tile_scales *result) {
    const int parts = parts_of(format->span);
    result->d = vf_splat(d + 0), result->minimum = vf_splat(dmin + 0);
    for (int part = 0; part < parts; part++) {
        float scales[RUNS], offsets[RUNS];
        for (int run = 0; run < RUNS; run++) {
            scales[run] = d * (float)result->c[run * parts + part];
            offsets[run] = -(dmin * (float)result->m[run * parts + part]);
        }
        result->grids[part] = (grid){vf_load(scales), vf_load(offsets)};
    }
}

/* Finds dmin, c and m to go with d. Returns the loss, or FLT_MAX if d alone loses over `most`. */
static float fit_exact_depths(const sub_block_grids grids[], unit_problem problem, float d,
                              float most, tile_scales *result) {
    const searched_format *format = problem.format;
    depth_choices lists[TILE / HALF];
    float loss = 0;
    for (int j = 0; j < problem.count; j++) {
        loss += list_depths(&grids[j], format, d, &lists[j]);
        if (loss > most) return FLT_MAX;
        problem.lists[j] = &lists[j].depths;
    }
    const float dmin = find_unit(&problem);
    for (int j = 0; j < problem.count; j++) {
        const multiple m = best_multiple(&lists[j].depths, format->multipliers, dmin);
        result->c[j] = lists[j].c[m.index], result->m[j] = (int32_t)m.multiplier;
        loss += m.loss;
    }
    decode_multipliers(format, d, dmin, result);
    return loss;
}

/* Where the sub-blocks' grids share no d, this is still a good fit. */
static bool fit_exact_tile(const float *x, const searched_format *format, tile_scales *result) {
    sub_block_grids grids[TILE / HALF];
    float levels[MOST_GRIDS];
    const int level_count = list_outer_levels(format, levels);
    unit_problem problem = {.format = format, .count = TILE / format->span};
    for (int j = 0; j < problem.count; j++) {
        if (!find_grids(x + j * format->span, format, levels, level_count, &grids[j])) return false;
        problem.lists[j] = &grids[j].scales;
        problem.good_enough += negligible_loss(grids[j].energy, grids[j].residual);
    }
    const float d = find_unit(&problem);
    if (format->kind == SYMMETRIC) {
        for (int j = 0; j < problem.count; j++) {
            result->c[j] =
                (int32_t)best_multiple(&grids[j].scales, format->multipliers, d).multiplier;
            result->m[j] = 0;
        }
        decode_multipliers(format, d, 0, result);
        return true;
    }
    /* A fraction of the true d may suit the scales, on grids too fine to reach the true offsets. */
    float least = fit_exact_depths(grids, problem, d, FLT_MAX, result);
    for (float factor = 2; factor <= 4 && least > 2 * problem.good_enough; factor++) {
        const float coarser = vf_first(storable(vf_splat(d * factor), largest_super_scale(format)));
        tile_scales rival;
        const float loss = fit_exact_depths(grids, problem, coarser, least, &rival);
        if (loss < least) least = loss, *result = rival;
    }
    return true;
}

/* Returns the runs, among the suspects, that it could fit. */
static unsigned fit_exact(const float *x, const searched_format *format, unsigned suspects,
                          tile_scales *result) {
    if (!has_multipliers(format)) return fit_exact_blocks(x, format, suspects, result);
    return fit_exact_tile(x, format, result) ? ALL_RUNS : 0;
}
