/* What the fits of evenly rounded formats work on: up to eight tiles, in 16-bit integers.
 *
 * Trials only have to be ranked, so they run on shorts, twice as many at a time as floats, and
 * their sums are exact. Lane j holds a sub-block of run j, two weights to a vector.
 *
 * Between its passes a fit mostly waits, on divisions and on sums across lanes. So each step is
 * taken for the whole batch before the next, and lane t holds what belongs to all of tile t. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/fit_trials.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

enum {
    BATCH = LANES,
    BATCH_PARTS = BATCH * MOST_PARTS,
    HALF = RUN / 2,
    ALL_RUNS = (1 << RUNS) - 1, /* as bits */
    SHORT_ONE = 1 << 15,
    /* Positions are coarse, so that the inverse of a grid's step can be a fine integer. */
    SYMMETRIC_REACH = 1 << 11, /* u = 1 lies so far from position 0 */
    AFFINE_REACH = 1 << 10,    /* ... or from AFFINE_CENTRE, for those positions are unsigned */
    AFFINE_CENTRE = 1 << 15,
    IQ4_WEIGHT_SHIFT = 3 /* its levels' squares leave 12 bits for w in a 32-bit sum */
};

/* A tile's importance, over each sub-block's largest. All the rows of a matrix can share it. */
typedef struct {
    _Alignas(CACHE_LINE) vi shorts[RUN / 2];
    vf largest[MOST_PARTS];
    bool is_filled;
} short_importance;

/* One sub-block in each lane, in units of its own: x = origin + unit * u, where u is within -1..1,
 * and is 1 at a symmetric sub-block's peak. A fit minimises the sum of w * (error of u)^2. */
typedef struct {
    const float *x, *importance; /* of run 0's sub-block */
    vi *positions, *w, *wu;      /* span / 2 of each */
    const vi *short_importance;  /* likewise */
    vf origin, unit, per_unit;
    vf weight_unit;        /* what a w of 1 stands for */
    vf weight, per_weight; /* affine: the sum of w, */
    vf mean;               /* the weighted mean of u, */
    vf lo, hi;             /* and the extremes of x */
    /* Where a few weights have all the importance, shorts cannot weigh the rest. */
    vi lopsided;
    unsigned lopsided_runs; /* the same, as bits */
    float *float_w;         /* for those runs, laid out like x */
} short_part;

typedef struct {
    const searched_format *format;
    int tiles, parts_per_tile, count;
    short_part parts[BATCH_PARTS]; /* `count` of them, tile by tile */
    _Alignas(CACHE_LINE) vi shorts[BATCH][3][RUN / 2];
    float float_w[BATCH][TILE];
} tile_batch;

/* A value for each tile, as lanes and as numbers. */
typedef union {
    vf lanes;
    float of[BATCH];
} by_tile;

INLINE int tile_of(const tile_batch *batch, int part) {
    return part >> (batch->parts_per_tile - 1);
}

/* Lane t of the result is `op` over all the sub-blocks of tile t, or 0 beyond the last tile. */
#define DEFINE_TILE_REDUCTION(name, op)                                                            \
    static vf name(const tile_batch *batch, const vf by_part[]) {                                  \
        vf tiles[BATCH];                                                                           \
        UNROLL                                                                                     \
        for (int t = 0; t < BATCH; t++) {                                                          \
            if (t >= batch->tiles) tiles[t] = vf_zero();                                           \
            else if (batch->parts_per_tile == 1) tiles[t] = by_part[t];                            \
            else tiles[t] = op(by_part[2 * t], by_part[2 * t + 1]);                                \
        }                                                                                          \
        return op##_each(tiles);                                                                   \
    }
DEFINE_TILE_REDUCTION(tile_sums, vf_add)
DEFINE_TILE_REDUCTION(tile_minima, vf_min)
DEFINE_TILE_REDUCTION(tile_maxima, vf_max)

INLINE vi as_shorts(vf v) { return vi_twice_i16(vf_round(v)); }

INLINE float lane_of(vf v, int lane) {
    float lanes[LANES];
    vf_store(lanes, v);
    return lanes[lane];
}

/* In sub-block order. */
INLINE void store_multipliers(int32_t out[TILE / HALF], const vf by_part[], int parts) {
    const vi first = vf_truncate(by_part[0]);
    if (parts == 1) {
        vi_store(out, first);
        return;
    }
    /* Three rounds of taking the evens and the odds, within halves, come back to the start. */
    const vi second = vf_truncate(by_part[1]);
    const vi evens = vi_evens(first, second), odds = vi_odds(first, second);
    const vi front = vi_evens(evens, odds), back = vi_odds(evens, odds);
    vi_store(out, vi_low_halves(front, back));
    vi_store(out + LANES, vi_high_halves(front, back));
}

/* The k-th closest multiplier to `ideal`, from k = 0, on a ladder of all the integers. */
INLINE vf kth_integer(ladder rungs, vf ideal, int k) {
    if (k == 0) return vf_nearest(ideal, vf_splat(rungs.lowest), vf_splat(rungs.highest));
    return kth_rung((ladder){rungs.lowest, rungs.highest, 1}, ideal, k);
}
