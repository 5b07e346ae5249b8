/* Rounding each weight to the nearest level of its sub-block's grid. */
#pragma once

#include "search/format.h"
#include "search/lanes.h"
#include "tile.h"
#include "vec/vec.h"

INLINE vi iq4_code(vf t) {
    vi code = vi_splat(0);
    UNROLL
    for (int k = 0; k < 15; k++)
        code =
            vi_sub(code, vf_less(vf_splat(0.5f * (float)(iq4_levels[k] + iq4_levels[k + 1])), t));
    return code;
}

/* The code of the level nearest to t. */
INLINE vi nearest_code(const searched_format *format, vf t) {
    if (format->iq4) return iq4_code(t);
    const vf lowest = vf_splat(format->lowest);
    const vf level = vf_nearest(t, lowest, vf_splat(format->highest));
    return vf_truncate(format->kind == AFFINE ? level : vf_sub(level, lowest));
}

INLINE void round_to_levels(const lane_tile *tile, const searched_format *format,
                            const tile_scales *scales, tile_codes *codes) {
    vi lanes[RUN];
    for (int part = 0; part < parts_of(format->span); part++) {
        const grid grid = scales->grids[part];
        const vf inverse = vf_ratio(vf_splat(1), grid.scale);
        const vf origin = vf_mul(vf_sub(tile->origins[part], grid.offset), inverse);
        for (int i = part * format->span; i < (part + 1) * format->span; i++) {
            const vf t = vf_mul(tile->x[i], inverse);
            lanes[i] = nearest_code(format, format->kind == AFFINE ? vf_add(t, origin) : t);
        }
    }
    transpose_out(codes->runs, lanes);
}
