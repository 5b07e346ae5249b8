/* A tile turned on its side: lane j holds run j, so a sum over a sub-block is a sum of vectors
 * and its order is the same on every back end. With sub-blocks of 16, a lane holds two `parts`. */
#pragma once

#include <stdint.h>

#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    vf x[RUN];
    vf w[RUN];                /* every search minimises the sum of w * (y - x)^2 */
    vi shares[RUN / 2];       /* of each entry's w, as shorts: a lane holds two entries */
    vi dominated[MOST_PARTS]; /* where one weight has most of a sub-block's importance */
} lane_tile;

INLINE void transpose_in(vf lanes[RUN], const float *values) {
    for (int i = 0; i < RUN; i += LANES) {
        vi square[LANES];
        UNROLL
        for (int run = 0; run < RUNS; run++) square[run] = vi_load(values + run * RUN + i);
        vi_transpose(square);
        UNROLL
        for (int k = 0; k < LANES; k++) lanes[i + k] = vf_from_bits(square[k]);
    }
}

/* Each code is in 0..255. */
INLINE void transpose_out(vb codes[RUNS], const vi lanes[RUN]) {
    vi square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        const vi *four = lanes + 4 * i;
        square[i] = vi_or(vi_or(four[0], vi_shl(four[1], 8)),
                          vi_or(vi_shl(four[2], 16), vi_shl(four[3], 24)));
    }
    vi_transpose(square);
    UNROLL
    for (int run = 0; run < RUNS; run++) vi_store(&codes[run], square[run]);
}

/* In sub-block order. */
INLINE void store_parts(int32_t *out, const vf values[], int parts) {
    for (int part = 0; part < parts; part++) {
        int32_t lanes[LANES];
        vi_store(lanes, vf_truncate(values[part]));
        UNROLL
        for (int j = 0; j < LANES; j++) out[j * parts + part] = lanes[j];
    }
}

INLINE void part_range(const vf *x, int span, vf *lo, vf *hi) {
    vf low = x[0], high = x[0];
    for (int i = 0; i < span; i += 2)
        low = vf_min(vf_min(x[i], x[i + 1]), low), high = vf_max(vf_max(x[i], x[i + 1]), high);
    *lo = low, *hi = high;
}
