/* Rounding each weight to the nearest level of its sub-block's grid. */
#pragma once

#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

/* A straight line through the table finds two neighbours, one of which is the nearest. */
INLINE vi iq4_code(vf t) {
    static const uint8_t raised[17] = {0,   23,  44,  62,  78,  92,  105, 117,
                                       128, 140, 152, 165, 180, 196, 216, 240}; /* by 127 */
    const vf line = vf_mul_add(t, vf_splat(1 / 14.5f), vf_splat(114.25f / 14.5f));
    const vi lower = vf_truncate(vf_clamp(line, vf_zero(), vf_splat(14)));
    const vi sum = vi_add(vi_lookup(raised, lower), vi_lookup(raised + 1, lower));
    return vi_sub(lower, vf_less(vf_from_int(vi_sub(sum, vi_splat(2 * 127))), vf_add(t, t)));
}

/* The code of the level nearest to t. */
INLINE vi nearest_code(const searched_format *format, vf t) {
    if (format->iq4) return iq4_code(t);
    const vi level = vf_round(vf_clamp(t, vf_splat(format->lowest), vf_splat(format->highest)));
    return format->kind == AFFINE ? level : vi_sub(level, vi_splat((int32_t)format->lowest));
}

INLINE vf level_of(const searched_format *format, vi code) {
    if (!format->iq4) return vf_add(vf_from_int(code), vf_splat(format->lowest));
    const vi byte = vi_lookup((const uint8_t *)iq4_levels, code), sign = vi_splat(128);
    return vf_from_int(vi_sub(vi_xor(byte, sign), sign));
}

INLINE vf nearest_level(const searched_format *format, vf t) {
    return format->iq4 ? level_of(format, iq4_code(t))
                       : vf_nearest(t, vf_splat(format->lowest), vf_splat(format->highest));
}

/* A tile's grids, by half of a run. */
typedef struct {
    float inverses[2][RUNS], offsets[2][RUNS];
} inverse_grids;

INLINE void invert_grids(const searched_format *format, const tile_scales *scales,
                         inverse_grids *inverted) {
    for (int half = 0; half < 2; half++) {
        const grid grid = scales->grids[format->span == RUN ? 0 : half];
        vf_store(inverted->inverses[half], vf_ratio(vf_splat(1), grid.scale));
        vf_store(inverted->offsets[half], grid.offset);
    }
}

INLINE void round_runs(const float *x, const searched_format *format, const inverse_grids *grids,
                       tile_codes *codes, bool affine, bool iq4) {
    const vf lowest = vf_splat(format->lowest), highest = vf_splat(format->highest);
    const vb bias = vb_splat(iq4 ? 0 : (int)-format->lowest);
    for (int run = 0; run < RUNS; run++) {
        vi q[RUN / LANES];
        UNROLL
        for (int i = 0; i < RUN / LANES; i++, x += LANES) {
            vf t = vf_load(x);
            if (affine) t = vf_sub(t, vf_splat(grids->offsets[i / 2][run]));
            t = vf_scale(t, grids->inverses[i / 2][run]);
            q[i] = iq4 ? iq4_code(t) : vf_round(vf_clamp(t, lowest, highest));
        }
        codes->runs[run] = vb_add(vb_narrow(q[0], q[1], q[2], q[3]), bias);
    }
}

static void round_to_levels(const float *x, const searched_format *format,
                            const inverse_grids *grids, tile_codes *codes) {
    if (format->iq4) round_runs(x, format, grids, codes, false, true);
    else if (format->kind == AFFINE) round_runs(x, format, grids, codes, true, false);
    else round_runs(x, format, grids, codes, false, false);
}
