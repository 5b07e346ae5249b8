/* The fit of every format whose weights are rounded one by one. */
#pragma once

#include <stdbool.h>

#include "search/batch.h"
#include "search/batch_load.h"
#include "search/fit_affine.h"
#include "search/fit_affine_tile.h"
#include "search/fit_symmetric.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

/* False if a weight is not finite or too large. */
static bool load_within_reach(tile_batch *batch, const tile_list *tiles,
                              const searched_format *format, const ggmlq_tuning *tuning) {
    if (format->kind == SYMMETRIC) {
        const float largest_scale =
            has_multipliers(format) ? F16_MAX * -format->multipliers.lowest : F16_OVERFLOW;
        return load_batch(batch, tiles, format, tuning, largest_scale * -format->lowest);
    }
    if (has_multipliers(format)) return load_batch(batch, tiles, format, tuning, F16_OVERFLOW);
    const float widest = F16_OVERFLOW * format->highest;
    if (!load_batch(batch, tiles, format, tuning, 2 * widest)) return false;
    for (int p = 0; p < batch->count; p++) {
        const short_part *part = &batch->parts[p];
        if (!vf_all_below(part->lo, F16_OVERFLOW) ||
            !vf_all_below(vf_sub(part->hi, part->lo), widest))
            return false;
    }
    return true;
}

/* A tile's scales do not depend on the others in the list. The options' importance is not used. */
static bool fit_levels(const tile_list *tiles, const encode_options *options,
                       const searched_format *format, tile_scales scales[]) {
    tile_batch batch;
    if (!load_within_reach(&batch, tiles, format, options->tuning)) return false;
    if (format->kind == SYMMETRIC) fit_symmetric(&batch, plan_of(options), scales);
    else if (has_multipliers(format)) fit_affine_tiles(&batch, plan_of(options), scales);
    else fit_affine_blocks(&batch, plan_of(options), scales);
    return true;
}
