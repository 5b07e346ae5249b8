/* Fake quantization on evenly spaced levels: survey a group of floats, then move each to a level.
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "ggmlq.h"
#include "loops/noise.h"
#include "tile.h"
#include "vec/vec.h"

#define UNIFORM_LIMIT 0x1p90f /* below it, no sum or product here overflows */

enum { SHORT_GROUP = 512, NEAREST_PREFETCH = 4096, FARTHEST_PREFETCH = 1 << 16 };

/* In this file `type` and `grid` are constants after inlining, so each pair has its own loops. */
INLINE size_t float_size(int type) { return type == f32_id ? 4 : 2; }

INLINE vf load_floats(int type, const uint8_t *p) {
    return type == f32_id ? vf_load(p) : type == f16_id ? vf_load_f16(p) : vf_load_bf16(p);
}

INLINE void store_floats(int type, uint8_t *p, vf y, bool streaming) {
    if (type == f32_id) {
        store_weights(p, y, streaming);
    } else if (type == f16_id) { /* an asymmetric grid may end half a step outside the range */
        vf_store_f16(p, vf_clamp(y, vf_splat(-65504), vf_splat(65504)));
    } else {
        const vi odd = vi_and(vi_shr(vf_bits(y), 16), vi_splat(1));
        vi_store_u16(p, vi_shr(vi_add(vf_bits(y), vi_add(odd, vi_splat(0x7FFF))), 16));
    }
}

/* Fewer than LANES values, and after them zeros or copies of the first. */
static vf load_few(int type, const uint8_t *p, size_t count, bool repeat) {
    const size_t size = float_size(type);
    uint8_t padded[LANES * sizeof(float)] = {0};
    for (size_t i = 0; i < (repeat ? LANES : count); i++)
        memcpy(padded + i * size, p + (i < count ? i : 0) * size, size);
    return load_floats(type, padded);
}

/* Only the fields that the grid needs are filled. `peak` is in bits, where a NaN is largest. */
typedef struct {
    vi peak, count;
    vf low, high, sum;
} lane_survey;

INLINE bool goes_by_mean(int grid) { return grid == GGMLQ_TERNARY || grid == GGMLQ_BINARY; }

/* Returns the magnitudes above the threshold, for the caller to add. */
INLINE vf observe(int grid, lane_survey *seen, vf x, const vf *threshold) {
    if (threshold) {
        const vi above = vf_less(*threshold, vf_abs(x));
        seen->count = vi_sub(seen->count, above);
        return vf_keep(above, vf_abs(x));
    }
    seen->peak = vi_max(seen->peak, vf_bits(vf_abs(x)));
    if (grid == GGMLQ_ASYMMETRIC)
        seen->low = vf_min(seen->low, x), seen->high = vf_max(seen->high, x);
    return vf_abs(x);
}

INLINE lane_survey survey_run(int type, int grid, const uint8_t *x, size_t count,
                              const vf *threshold) {
    const size_t size = float_size(type);
    lane_survey seen = {vi_splat(0), vi_splat(0), vf_splat(INFINITY), vf_splat(-INFINITY),
                        vf_zero()};
    size_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
        vf terms[4];
        UNROLL
        for (size_t i = 0; i < 4; i++) {
            const uint8_t *p = x + (at + i * LANES) * size;
            if (i % 2 == 0) prefetch_beyond(p, NEAREST_PREFETCH);
            terms[i] = observe(grid, &seen, load_floats(type, p), threshold);
        }
        if (goes_by_mean(grid))
            seen.sum =
                vf_add(seen.sum, vf_add(vf_add(terms[0], terms[1]), vf_add(terms[2], terms[3])));
    }
    for (; at < count; at += LANES) {
        const vf values = count - at >= LANES
                              ? load_floats(type, x + at * size)
                              : load_few(type, x + at * size, count - at, !goes_by_mean(grid));
        const vf term = observe(grid, &seen, values, threshold);
        if (goes_by_mean(grid)) seen.sum = vf_add(seen.sum, term);
    }
    return seen;
}

/* Up to LANES groups. Lane i of the result is group i's. */
SPECIALISED lane_survey survey_groups(int type, int grid, const uint8_t *x, size_t group,
                                      size_t groups, const float *thresholds) {
    vi peak[LANES], count[LANES];
    vf low[LANES], high[LANES], sum[LANES];
    lane_survey seen = {0};
    for (size_t i = 0; i < LANES; i++) {
        const vf threshold = vf_splat(thresholds ? thresholds[i] : 0);
        if (i < groups)
            seen = survey_run(type, grid, x + i * group * float_size(type), group,
                              thresholds ? &threshold : NULL);
        peak[i] = seen.peak, count[i] = seen.count;
        low[i] = seen.low, high[i] = seen.high, sum[i] = seen.sum;
    }
    return (lane_survey){vi_max_each(peak), vi_add_each(count), vf_min_each(low), vf_max_each(high),
                         vf_add_each(sum)};
}

/* The levels of LANES groups. A step of 0 leaves a group as it is: it is constant, or tiny. */
typedef struct {
    float step[LANES];   /* symmetric: the peak; ternary and binary: the one magnitude */
    float factor[LANES]; /* symmetric: from a value to its level's number */
    float origin[LANES]; /* asymmetric: level 0; ternary: the threshold */
} lane_levels;

INLINE vf round_any(vf v) {
    const vf magic = vf_splat(0x1p23f), rounded = vf_sub(vf_add(vf_abs(v), magic), magic);
    return vf_select(vf_less(vf_abs(v), magic), vf_flip(rounded, vf_sign(v)), v);
}

SPECIALISED void levels_for_range(int grid, int bits, vf low, vf high, lane_levels *levels) {
    const float half = (float)(1 << (bits - 1));
    vf step = high, factor = vf_zero(), origin = vf_zero();
    if (grid == GGMLQ_SYMMETRIC) {
        factor = vf_scale(vf_div(vf_splat(1), high), half - 1);
        step = vf_keep(vf_less(factor, vf_splat(INFINITY)), high);
    } else if (grid == GGMLQ_FULL) {
        step = vf_scale(high, 1 / half);
    } else {
        step = vf_scale(vf_sub(high, low), 0.5f / half);
        origin = vf_mul_add(round_any(vf_ratio(low, step)), step, vf_zero());
    }
    vf_store(levels->step, step), vf_store(levels->factor, factor);
    vf_store(levels->origin, origin);
}

/* False if a value is not finite, or too large. */
SPECIALISED bool find_levels(int type, int grid, int bits, const uint8_t *x, size_t group,
                             size_t groups, lane_levels *levels) {
    const lane_survey seen = survey_groups(type, grid, x, group, groups, NULL);
    const vf peak = vf_from_bits(seen.peak);
    if (!vf_all_below(peak, UNIFORM_LIMIT)) return false;
    if (!goes_by_mean(grid)) {
        levels_for_range(grid, bits, seen.low, grid == GGMLQ_ASYMMETRIC ? seen.high : peak, levels);
        return true;
    }
    vf mean = vf_div(seen.sum, vf_splat((float)group));
    vf_store(levels->origin, vf_scale(mean, grid == GGMLQ_TERNARY ? 0.7f : 0));
    if (grid == GGMLQ_TERNARY) {
        const lane_survey above = survey_groups(type, grid, x, group, groups, levels->origin);
        mean = vf_ratio(above.sum, vf_from_int(above.count));
    }
    vf_store(levels->step, mean);
    return true;
}

typedef struct {
    vf step, factor, origin, lowest, highest;
} group_levels;

INLINE vf level_number(vf v, const group_levels *levels, int rounding, const float *noise) {
    const vf lowest = levels->lowest, highest = levels->highest;
    if (rounding == GGMLQ_TIES_AWAY) {
        const vf almost_half = vf_flip(vf_splat(0x1.fffffep-2f), vf_sign(v));
        return vf_from_int(vf_truncate(vf_add(vf_clamp(v, lowest, highest), almost_half)));
    }
    return vf_nearest(rounding == GGMLQ_STOCHASTIC ? vf_add(v, vf_load(noise)) : v, lowest,
                      highest);
}

/* A zero comes out positive, since the sign of a rounded one differs between back ends. */
INLINE vf on_level(int grid, vf x, const group_levels *levels, int rounding, const float *noise) {
    if (goes_by_mean(grid))
        return vf_keep(vf_less(levels->origin, vf_abs(x)), vf_flip(levels->step, vf_sign(x)));
    if (grid == GGMLQ_SYMMETRIC) {
        const vf q = level_number(vf_mul(x, levels->factor), levels, rounding, noise);
        return vf_add(vf_div(vf_mul(q, levels->step), levels->highest), vf_zero());
    }
    const vf v = vf_div(grid == GGMLQ_FULL ? x : vf_sub(x, levels->origin), levels->step);
    return vf_mul_add(level_number(v, levels, rounding, noise), levels->step, levels->origin);
}

typedef struct {
    const uint8_t *x;
    uint8_t *out;
    int ahead; /* how far to prefetch, in bytes */
    bool streaming;
} uniform_ends;

SPECIALISED void move_run(int type, int grid, int rounding, uniform_ends ends, size_t first,
                          size_t count, const group_levels *levels, const float *noise) {
    const size_t size = float_size(type);
    const uint8_t *x = ends.x + first * size;
    uint8_t *out = ends.out + first * size;
    size_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        prefetch_beyond(x + at * size, ends.ahead);
        const vf y = on_level(grid, load_floats(type, x + at * size), levels, rounding, noise + at);
        store_floats(type, out + at * size, y, ends.streaming);
    }
    if (at == count) return;
    uint8_t last[LANES * sizeof(float)];
    const vf values = load_few(type, x + at * size, count - at, true);
    store_floats(type, last, on_level(grid, values, levels, rounding, noise + at), false);
    memcpy(out + at * size, last, (count - at) * size);
}

INLINE void move_group(int type, int grid, const ggmlq_uniform *uniform, uniform_ends ends,
                       size_t first, const group_levels *levels, noise_source *source) {
    const size_t stop = first + uniform->group;
    for (size_t at = first, count; at < stop; at += count) {
        count = stop - at < NOISE_VALUES ? stop - at : NOISE_VALUES;
        if (goes_by_mean(grid) || uniform->rounding == GGMLQ_TIES_TO_EVEN) {
            move_run(type, grid, GGMLQ_TIES_TO_EVEN, ends, at, count, levels, source->values);
        } else if (uniform->rounding == GGMLQ_TIES_AWAY) {
            move_run(type, grid, GGMLQ_TIES_AWAY, ends, at, count, levels, source->values);
        } else {
            const float *noise = noise_at(source, uniform->first + at, count);
            move_run(type, grid, GGMLQ_STOCHASTIC, ends, at, count, levels, noise);
        }
    }
}

SPECIALISED bool move_all(int type, int grid, weight_run source, uint8_t *out,
                          const ggmlq_uniform *settings, bool streaming) {
    const ggmlq_uniform uniform = *settings; /* a copy, which no store can change */
    const size_t size = float_size(type), group = uniform.group;
    const size_t batch = group <= SHORT_GROUP ? LANES : 1, span = batch * group * size;
    const float half = (float)(1 << (uniform.bits - 1));
    const float highest = grid == GGMLQ_ASYMMETRIC ? 2 * half - 1 : half - 1;
    const float lowest = grid == GGMLQ_ASYMMETRIC ? 0 : grid == GGMLQ_FULL ? -half : -highest;
    /* While one batch is written, the next is fetched. */
    const int ahead = NEAREST_PREFETCH + (span <= FARTHEST_PREFETCH ? (int)span : 0);
    const uniform_ends ends = {source.data, out, ahead,
                               streaming && (uintptr_t)out % 16 == 0 && group % LANES == 0};
    noise_source noise;
    start_noise(&noise, uniform.seed);
    for (size_t at = 0; at < source.count; at += batch * group) {
        const size_t groups =
            source.count - at >= batch * group ? batch : (source.count - at) / group;
        lane_levels found = {{uniform.high}, {0}, {uniform.low}};
        if (!uniform.surveyed) {
            if (!find_levels(type, grid, uniform.bits, ends.x + at * size, group, groups, &found))
                return false;
        } else if (!goes_by_mean(grid)) {
            levels_for_range(grid, uniform.bits, vf_splat(uniform.low), vf_splat(uniform.high),
                             &found);
        }
        for (size_t i = 0, first = at; i < groups; i++, first += group) {
            const group_levels levels = {vf_splat(found.step[i]), vf_splat(found.factor[i]),
                                         vf_splat(found.origin[i]), vf_splat(lowest),
                                         vf_splat(highest)};
            if (found.step[i] == 0) memcpy(out + first * size, ends.x + first * size, group * size);
            else move_group(type, grid, &uniform, ends, first, &levels, &noise);
        }
    }
    if (ends.streaming) vec_end_streaming();
    return true;
}

INLINE bool move_floats(int type, weight_run source, uint8_t *out, const ggmlq_uniform *uniform,
                        bool streaming) {
    switch (uniform->grid) {
    case GGMLQ_SYMMETRIC: return move_all(type, GGMLQ_SYMMETRIC, source, out, uniform, streaming);
    case GGMLQ_FULL: return move_all(type, GGMLQ_FULL, source, out, uniform, streaming);
    case GGMLQ_ASYMMETRIC: return move_all(type, GGMLQ_ASYMMETRIC, source, out, uniform, streaming);
    case GGMLQ_TERNARY: return move_all(type, GGMLQ_TERNARY, source, out, uniform, streaming);
    default: return move_all(type, GGMLQ_BINARY, source, out, uniform, streaming);
    }
}

static bool move_to_levels(weight_run source, uint8_t *out, const ggmlq_uniform *uniform,
                           bool streaming) {
    switch (source.format->id) {
    case f32_id: return move_floats(f32_id, source, out, uniform, streaming);
    case f16_id: return move_floats(f16_id, source, out, uniform, false);
    default: return move_floats(bf16_id, source, out, uniform, false);
    }
}

INLINE lane_survey survey_floats(int type, weight_run source, int grid, const float *thresholds) {
    if (thresholds)
        return survey_groups(type, GGMLQ_TERNARY, source.data, source.count, 1, thresholds);
    if (goes_by_mean(grid))
        return survey_groups(type, GGMLQ_BINARY, source.data, source.count, 1, NULL);
    if (grid == GGMLQ_ASYMMETRIC)
        return survey_groups(type, GGMLQ_ASYMMETRIC, source.data, source.count, 1, NULL);
    return survey_groups(type, GGMLQ_FULL, source.data, source.count, 1, NULL);
}

static bool survey_part(weight_run source, int grid, float threshold, ggmlq_survey *result) {
    const float given[LANES] = {threshold}, *thresholds = threshold >= 0 ? given : NULL;
    const int type = source.format->id;
    const lane_survey seen = type == f32_id   ? survey_floats(f32_id, source, grid, thresholds)
                             : type == f16_id ? survey_floats(f16_id, source, grid, thresholds)
                                              : survey_floats(bf16_id, source, grid, thresholds);
    const vf peak = vf_from_bits(seen.peak);
    *result =
        (ggmlq_survey){vf_first(seen.low), vf_first(grid == GGMLQ_ASYMMETRIC ? seen.high : peak),
                       vf_first(seen.sum), vf_first(vf_from_int(seen.count))};
    return vf_all_below(peak, UNIFORM_LIMIT);
}
