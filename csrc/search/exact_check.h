/* Whether weights may already lie on a grid that the format has. On a grid, two weights of a
 * sub-block are equal or a step apart. Ordinary weights soon show a pair that is neither. */
#pragma once

#include <stdbool.h>

#include "search/batch.h"
#include "search/format.h"
#include "vec/vec.h"

/* In positions, and less what rounding to bfloat16 can take from it. */
INLINE int least_step(const searched_format *format) {
    const float narrowest_iq4_gap = 11;
    const float steps = format->kind == AFFINE ? format->highest
                        : format->iq4          ? -format->lowest / narrowest_iq4_gap
                                               : -format->lowest;
    return (int)(0.7f * (format->kind == AFFINE ? 2 * AFFINE_REACH : SYMMETRIC_REACH) / steps);
}

enum { LEAST_UNEQUAL = 2 }; /* float32's noise may part equal weights by one position */

/* The lanes in which some a[i] is too close to b[i + distance]. */
INLINE vi too_close(const vi *a, const vi *b, int distance, int step, int pairs) {
    vi least = vi_splat(-1);
    UNROLL
    for (int i = 0; i < pairs; i++) {
        const vi gap = vi_abs_i16(vi_sub_i16(a[i], b[(i + distance) & (pairs - 1)]));
        least = vi_min_u16(vi_sub_i16(gap, vi_splat_i16(LEAST_UNEQUAL)), least);
    }
    const vi shortfall = vi_excess_u16(vi_splat_i16(step - LEAST_UNEQUAL), least);
    return vi_less(vi_splat(0), shortfall);
}

INLINE bool is_settled(const searched_format *format, vi cleared) {
    return has_multipliers(format) ? vi_any(cleared) : vi_all(cleared);
}

/* Compares every pair, if need be. Evenly spaced levels are the same on both sides of zero, so
 * there it compares magnitudes. */
INLINE unsigned suspects_among(const short_part *part, const searched_format *format, vi cleared,
                               int step, int pairs) {
    const bool mirrored = format->kind == SYMMETRIC && !format->iq4;
    vi a[RUN / 2], swapped[RUN / 2];
    for (int i = 0; i < pairs; i++) {
        a[i] = mirrored ? vi_abs_i16(part->positions[i]) : part->positions[i];
        swapped[i] = vi_or(vi_shl(a[i], 16), vi_shr(a[i], 16));
    }
    for (int k = 1; k <= pairs + 1; k++) {
        cleared = vi_or(cleared, too_close(a, k % 2 ? swapped : a, k / 2, step, pairs));
        if (is_settled(format, cleared)) return 0;
    }
    return ~vi_mask_bits(cleared) & ALL_RUNS;
}

INLINE unsigned suspects_in(const short_part parts[], const searched_format *format, int step,
                            int span) {
    const vi *positions = parts[0].positions;
    const vi cleared = too_close(positions, positions, 1, step, span / 2);
    unsigned suspects = is_settled(format, cleared) ? 0 : ALL_RUNS;
    for (int p = 0; suspects && p < parts_of(span); p++)
        suspects = suspects_among(&parts[p], format, cleared, step, span / 2);
    return suspects;
}

/* For each tile, a bit for each run that may be on a grid: all or none, if the tile is one block.
 */
static void find_suspects(const tile_batch *batch, unsigned suspects[]) {
    const int step = least_step(batch->format);
    for (int t = 0; t < batch->tiles; t++) {
        suspects[t] = batch->parts_per_tile == 1
                          ? suspects_in(batch->parts + t, batch->format, step, RUN)
                          : suspects_in(batch->parts + 2 * t, batch->format, step, HALF);
    }
}
