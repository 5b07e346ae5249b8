/* The error and the histogram of blocks that were just encoded, from one unpacking. The sums are
 * the same, to the bit, as those of measure.h. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backend.h"
#include "extremes.h"
#include "ggmlq.h"
#include "loops/measure.h"
#include "loops/reader.h"
#include "tile.h"
#include "vec/vec.h"

/* The tile's codes are signed levels by now. */
INLINE error_sums errors_of(float_source x, const unpacked_tile *tile, int span, bool has_offset) {
    const uint8_t *levels = (const uint8_t *)tile->codes;
    error_sums sums = no_errors();
    for (int run = 0; run < RUNS; run++) {
        UNROLL
        for (int k = 0; k < RUN / LANES; k++) {
            const int at = run * RUN + k * LANES, part = span == RUN ? run : 2 * run + k / 2;
            vf y = vf_scale(vf_load_i8(levels + at), tile->scales[part]);
            if (has_offset) y = vf_add(y, vf_splat(tile->offsets[part]));
            add_errors(&sums, k % 2, load_weights(x, at), y, vf_splat(1));
        }
    }
    return sums;
}

INLINE bool add_unpacked_from(float_source x, const unpacked_tile *tile, const coding *coding,
                              ggmlq_difference *total) {
    if (coding->span == RUN)
        return add_tile(total, coding->has_offset ? errors_of(x, tile, RUN, true)
                                                  : errors_of(x, tile, RUN, false));
    return add_tile(total, coding->has_offset ? errors_of(x, tile, RUN / 2, true)
                                              : errors_of(x, tile, RUN / 2, false));
}

static bool add_unpacked(float_source x, const unpacked_tile *tile, const coding *coding,
                         ggmlq_difference *total) {
    if (x.type == f16_id)
        return add_unpacked_from((float_source){x.data, f16_id}, tile, coding, total);
    if (x.type == bf16_id)
        return add_unpacked_from((float_source){x.data, bf16_id}, tile, coding, total);
    return add_unpacked_from((float_source){x.data, f32_id}, tile, coding, total);
}

INLINE weight_run tile_at(weight_run run, size_t first) {
    return (weight_run){run.format, run.data + bytes_for(run.format, first),
                        run.count - first < TILE ? run.count - first : TILE};
}

/* At most a STRETCH. */
static void tally_stretch(weight_run source, weight_run encoded, ggmlq_outcome *outcome) {
    const ggmlq_importance none = {NULL, 0};
    const coding *coding = codecs[encoded.format->id].coding;
    if (!coding) {
        add_differences(source, encoded, none, &outcome->difference);
        return;
    }
    tile_reader originals, blocks;
    vb bins[STRETCH_RUNS];
    start_reading(&originals, source);
    start_reading(&blocks, encoded);
    for (size_t at = 0; at < source.count; at += TILE) {
        unpacked_tile tile;
        blocks.codec->unpack(next_blocks(&blocks), &tile);
        for (size_t run = 0; run < RUNS; run++)
            bins[at / RUN + run] = bins_of(tile.codes[run], coding->code_bits);
        codes_to_levels(&tile, *coding);
        const float_source x =
            source.format->block_size == 1
                ? (float_source){next_blocks(&originals), (format_id)source.format->id}
                : from_f32(next_weights(&originals));
        if (!add_unpacked(x, &tile, coding, &outcome->difference))
            add_differences(tile_at(source, at), tile_at(encoded, at), none, &outcome->difference);
    }
    count_bins(bins, source.count / RUN, outcome->counts);
}
