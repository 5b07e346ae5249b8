/* Filling a batch. Each weight's error counts by
 *   w = importance * (1 + emphasis * x^2 / mean x^2 of the sub-block).
 * Large weights matter more to a model than RMSE says, so emphasis trades one for the other. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "extremes.h"
#include "ggmlq.h"
#include "search/batch.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

#define NEARLY_ONE (1 - 0x1p-12f) /* keeps a short from overflowing */

/* A sub-block is lopsided if its w, each counted up to NOTABLE_WEIGHT, fall short of
 * FEWEST_NOTABLE times that. */
enum { NOTABLE_WEIGHT = 512, FEWEST_NOTABLE = 4 };

/* Reduces each run's sub-block with `op`, into the run's lane. */
#define DEFINE_PART_REDUCTION(name, type, load, op)                                                \
    INLINE type name(const float *part, int span) {                                                \
        type runs[RUNS];                                                                           \
        UNROLL                                                                                     \
        for (int run = 0; run < RUNS; run++, part += RUN) {                                        \
            runs[run] = op(load(part), load(part + LANES));                                        \
            if (span == RUN)                                                                       \
                runs[run] = op(runs[run], op(load(part + HALF), load(part + HALF + LANES)));       \
        }                                                                                          \
        return op##_each(runs);                                                                    \
    }
DEFINE_PART_REDUCTION(part_minima, vf, vf_load, vf_min)
DEFINE_PART_REDUCTION(part_maxima, vf, vf_load, vf_max)
DEFINE_PART_REDUCTION(signed_maxima, vi, vi_load, vi_max)
DEFINE_PART_REDUCTION(unsigned_maxima, vi, vi_load, vi_max_unsigned)

/* 1 / v, or 0 for what no fp16 scale reaches, whose reciprocal might overflow. */
INLINE vf reciprocal_if_storable(vf v) {
    return vf_keep(vf_less(vf_splat(0x1p-40f), vf_abs(v)), vf_div(vf_splat(1), v));
}

static void find_one_sided_range(short_part *part, int span) {
    part->lo = part_minima(part->x, span), part->hi = part_maxima(part->x, span);
}

/* Chooses the part's units, and returns its peaks, which are NaN if any weight is. */
INLINE vf frame_part(short_part *part, const searched_format *format, int span, bool affine) {
    const outermost outer = {vf_from_bits(signed_maxima(part->x, span)),
                             vf_from_bits(unsigned_maxima(part->x, span))};
    const vf peak = larger_in_magnitude(outer);
    vf reach = peak;
    part->origin = vf_zero();
    if (affine) {
        part->lo = outer.negative, part->hi = outer.positive;
        if (!vi_all(vi_and(vf_less(part->lo, vf_zero()), vf_less(vf_zero(), part->hi))))
            find_one_sided_range(part, span);
        /* Formats with multipliers store no positive offset. */
        const vf lo = has_multipliers(format) ? vf_min(part->lo, vf_zero()) : part->lo;
        reach = vf_scale(vf_sub(part->hi, lo), 0.5f);
        part->origin = vf_add(lo, reach);
    }
    part->unit = vf_scale(reach, 1 / NEARLY_ONE);
    part->per_unit = reciprocal_if_storable(part->unit);
    return peak;
}

/* Half of each run, as (x - origin) * factor. */
SPECIALISED void shorten_half(vi pairs[LANES], const float *half, const float *origins,
                              const float *factors) {
    vi square[RUNS];
    UNROLL
    for (int run = 0; run < RUNS; run++, half += RUN) {
        vf a = vf_load(half), b = vf_load(half + LANES);
        if (origins) a = vf_sub(a, vf_splat(origins[run])), b = vf_sub(b, vf_splat(origins[run]));
        square[run] =
            vi_pack_i16(vf_round(vf_scale(a, factors[run])), vf_round(vf_scale(b, factors[run])));
    }
    vi_transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++) pairs[i] = square[i];
}

static void shorten(vi *pairs, const float *part, const vf *origin, const vf *factor, int span) {
    const float *origins = (const float *)origin, *factors = (const float *)factor;
    for (int i = 0; i < span; i += HALF) {
        if (origins) shorten_half(pairs + i / 2, part + i, origins, factors);
        else shorten_half(pairs + i / 2, part + i, NULL, factors);
    }
}

/* From u in `wu`, puts (x / peak)^2 in `positions`. Returns the share of the emphasised weight of
 * the peak that a weight of zero has. */
INLINE vf square_part(const short_part *part, vf per_peak, float emphasis, int span, bool affine) {
    const vw slope = vw_repeat(as_shorts(vf_mul(part->unit, per_peak))),
             intercept = vw_repeat(as_shorts(vf_mul(part->origin, per_peak)));
    const vi *wu = part->wu;
    vi *squares = part->positions;
    vw sum = vw_splat(0);
    UNROLL
    for (int i = 0; i < span / 2; i += WIDE) {
        const vw u = vw_load(wu + i),
                 x = affine ? vw_add_i16(vw_scale_i16(u, slope), intercept) : u;
        const vw square = vw_scale_i16(x, x);
        vw_store(squares + i, square);
        sum = vw_add_dot_i16(sum, square, vw_splat_i16(1));
    }
    const vf energy = vf_from_int(vi_max(vw_total(sum), vi_splat(SHORT_ONE)));
    return vf_div(energy, vf_add(energy, vf_splat(emphasis * (float)(span * SHORT_ONE))));
}

/* From the squares, u, and any importance, to the shorts as the passes take them. */
SPECIALISED void weigh_shorts(short_part *part, vf share, int span, bool affine, bool iq4,
                              bool has_importance) {
    vi *positions = part->positions, *w = part->w, *wu = part->wu;
    const vi *importance = part->short_importance;
    const vi least = as_shorts(vf_scale(share, INT16_MAX));
    const vw ones = vw_splat_i16(1), base = vw_repeat(least),
             growth = vw_repeat(vi_sub_i16(vi_splat_i16(INT16_MAX), least));
    vw weight = vw_splat(0), wu_sum = vw_splat(0), notable = vw_splat(0);
    UNROLL
    for (int i = 0; i < span / 2; i += WIDE) {
        const vw u = vw_load(wu + i);
        vw full = vw_add_i16(vw_scale_i16(vw_load(positions + i), growth), base);
        if (has_importance) {
            const vw given = vw_load(importance + i);
            notable = vw_add_i16(notable, vw_min_i16(given, vw_splat_i16(NOTABLE_WEIGHT)));
            full = vw_max_i16(vw_scale_i16(full, given), ones);
        }
        if (iq4)
            full = vw_max_i16(vw_scale_u16(full, vw_splat_i16(2 * SHORT_ONE >> IQ4_WEIGHT_SHIFT)),
                              ones);
        vw_store(w + i, full);
        if (iq4) full = vw_shl(full, IQ4_WEIGHT_SHIFT);
        const vw product = vw_scale_i16(full, u);
        const vw position = vw_scale_i16(u, vw_splat_i16(affine ? AFFINE_REACH : SYMMETRIC_REACH));
        vw_store(wu + i, product);
        vw_store(positions + i,
                 affine ? vw_add_i16(position, vw_splat_i16(-AFFINE_CENTRE)) : position);
        if (affine) {
            weight = vw_add_dot_i16(weight, full, ones);
            wu_sum = vw_add_dot_i16(wu_sum, product, ones);
        }
    }
    part->weight_unit = vf_div(part->weight_unit, share);
    if (affine) {
        part->weight = vf_from_int(vw_total(weight));
        part->per_weight = vf_div(vf_splat(1), part->weight);
        part->mean = vf_mul(vf_from_int(vw_total(wu_sum)), part->per_weight);
    }
    part->lopsided = vi_splat(0);
    if (has_importance)
        part->lopsided = vi_less(vw_total(vw_add_dot_i16(vw_splat(0), notable, ones)),
                                 vi_splat(FEWEST_NOTABLE * NOTABLE_WEIGHT));
    part->lopsided_runs = vi_mask_bits(part->lopsided);
}

/* Weights i to i + 7 of one run's sub-block. */
INLINE vf float_u(const short_part *part, int run, int i) {
    const vf from_origin =
        vf_sub(vf_load(part->x + run * RUN + i), vf_splat(lane_of(part->origin, run)));
    return vf_scale(from_origin, lane_of(part->per_unit, run));
}

INLINE vf float_w(const short_part *part, int run, int i) {
    return vf_load(part->float_w + run * RUN + i);
}

static void weigh_floats(short_part *part, vf peak, vf share, int span, bool affine) {
    const vf per_peak = reciprocal_if_storable(peak),
             factor = vf_div(vf_splat(INT16_MAX), vf_mul(part->weight_unit, share));
    vf weights[RUNS], products[RUNS];
    for (int run = 0; run < RUNS; run++) {
        weights[run] = products[run] = vf_zero();
        if (!(part->lopsided_runs >> run & 1)) continue;
        const float base = lane_of(share, run);
        for (int i = 0, at = run * RUN; i < span; i += LANES, at += LANES) {
            const vf square = vf_square(vf_scale(vf_load(part->x + at), lane_of(per_peak, run)));
            const vf w = vf_mul(vf_mul_add(square, vf_splat(1 - base), vf_splat(base)),
                                vf_scale(vf_load(part->importance + at), lane_of(factor, run)));
            vf_store(part->float_w + at, w);
            weights[run] = vf_add(weights[run], w);
            products[run] = vf_mul_add(w, float_u(part, run, i), products[run]);
        }
    }
    if (!affine) return;
    part->weight = vf_select(part->lopsided, vf_add_each(weights), part->weight);
    part->per_weight = vf_div(vf_splat(1), part->weight);
    part->mean =
        vf_select(part->lopsided, vf_mul(vf_add_each(products), part->per_weight), part->mean);
}

SPECIALISED bool load_parts(tile_batch *batch, const ggmlq_tuning *tuning, float limit, int span,
                            bool affine, bool iq4) {
    short_part *parts = batch->parts;
    const int count = batch->count;
    const bool has_importance = parts[0].importance != NULL;
    const float emphasis = has_importance ? tuning->emphasis_with_importance : tuning->emphasis;
    vf peaks[BATCH_PARTS], factors[BATCH_PARTS], per_peaks[BATCH_PARTS], shares[BATCH_PARTS];
    for (int p = 0; p < count; p++) {
        peaks[p] = vf_abs(frame_part(&parts[p], batch->format, span, affine));
        if (!vf_all_below(peaks[p], limit)) return false;
        factors[p] = vf_scale(parts[p].per_unit, SHORT_ONE);
        per_peaks[p] =
            affine ? vf_scale(reciprocal_if_storable(peaks[p]), NEARLY_ONE * NEARLY_ONE * SHORT_ONE)
                   : vf_zero();
    }
    for (int p = 0; p < count; p++)
        shorten(parts[p].wu, parts[p].x, affine ? &parts[p].origin : NULL, &factors[p], span);
    for (int p = 0; p < count; p++)
        shares[p] = square_part(&parts[p], per_peaks[p], emphasis, span, affine);
    if (!has_importance) {
        for (int p = 0; p < count; p++)
            weigh_shorts(&parts[p], shares[p], span, affine, iq4, false);
        return true;
    }
    for (int p = 0; p < count; p++) {
        weigh_shorts(&parts[p], shares[p], span, affine, iq4, true);
        if (parts[p].lopsided_runs) weigh_floats(&parts[p], peaks[p], shares[p], span, affine);
    }
    return true;
}

/* Tiles that are to be fitted together. Either all have importance or none. */
typedef struct {
    int count;
    const float *x[BATCH], *importance[BATCH];
    short_importance *kept[BATCH]; /* from row to row; or NULL */
} tile_list;

/* Points each part at its importance, as shorts. `spare` is for the tiles that keep none. */
SPECIALISED void shorten_importance(tile_batch *batch, const tile_list *tiles,
                                    short_importance spare[], int span) {
    vf factors[BATCH_PARTS];
    vi *unfilled[BATCH_PARTS];
    for (int t = 0, p = 0; t < tiles->count; t++) {
        short_importance *tile = tiles->kept[t] ? tiles->kept[t] : &spare[t];
        const bool is_filled = tiles->kept[t] && tile->is_filled;
        for (int k = 0; k < parts_of(span); k++, p++) {
            short_part *part = &batch->parts[p];
            vi *shorts = tile->shorts + k * span / 2;
            unfilled[p] = is_filled ? NULL : shorts;
            if (!is_filled) {
                tile->largest[k] = part_maxima(part->importance, span);
                factors[p] = vf_div(vf_splat(INT16_MAX), tile->largest[k]);
            }
            part->short_importance = shorts, part->weight_unit = tile->largest[k];
        }
        tile->is_filled = true;
    }
    for (int p = 0; p < batch->count; p++)
        if (unfilled[p]) shorten(unfilled[p], batch->parts[p].importance, NULL, &factors[p], span);
}

/* False if some weight is NaN or at least `limit` in magnitude. */
static bool load_batch(tile_batch *batch, const tile_list *tiles, const searched_format *format,
                       const ggmlq_tuning *tuning, float limit) {
    const int span = format->span;
    batch->format = format;
    batch->tiles = tiles->count, batch->parts_per_tile = parts_of(span), batch->count = 0;
    for (int t = 0; t < tiles->count; t++) {
        for (int at = 0; at < RUN; at += span) {
            short_part *part = &batch->parts[batch->count++];
            part->x = tiles->x[t] + at;
            part->importance = tiles->importance[t] ? tiles->importance[t] + at : NULL;
            part->positions = batch->shorts[t][0] + at / 2;
            part->w = batch->shorts[t][1] + at / 2;
            part->wu = batch->shorts[t][2] + at / 2;
            part->float_w = batch->float_w[t] + at;
            part->short_importance = NULL, part->weight_unit = vf_splat(1);
        }
    }
    short_importance spare[BATCH];
    if (tiles->importance[0] && span == RUN) shorten_importance(batch, tiles, spare, RUN);
    else if (tiles->importance[0]) shorten_importance(batch, tiles, spare, HALF);
    if (format->kind == AFFINE)
        return span == RUN ? load_parts(batch, tuning, limit, RUN, true, false)
                           : load_parts(batch, tuning, limit, HALF, true, false);
    if (format->iq4) return load_parts(batch, tuning, limit, RUN, false, true);
    return span == RUN ? load_parts(batch, tuning, limit, RUN, false, false)
                       : load_parts(batch, tuning, limit, HALF, false, false);
}
