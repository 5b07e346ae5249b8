/* The loop that takes any format to any other, through a tile of float32. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "extremes.h"
#include "formats/formula.h"
#include "formats/q4_0_q5_0.h"
#include "formats/q4_1_q5_1.h"
#include "formats/q8.h"
#include "formats/table.h"
#include "ggmlq.h"
#include "loops/reader.h"
#include "loops/tally.h"
#include "search/search.h"
#include "tile.h"

static void decode_all(weight_run source, uint8_t *out, bool streaming) {
    tile_reader reader;
    start_reading(&reader, source);
    for (size_t tiles = source.count / TILE; tiles > 0; tiles--, out += TILE * sizeof(float))
        reader.codec->decode(next_blocks(&reader), out, streaming);
    if (source.count % TILE)
        memcpy(out, next_weights(&reader), source.count % TILE * sizeof(float));
    if (streaming) vec_end_streaming();
}

/* An encoder says only that its tile failed: find the block by encoding each alone. */
static ggmlq_status find_culprit(const float *x, const encode_options *options,
                                 const ggmlq_format *target, size_t *index) {
    tile_buffer alone, discarded;
    const size_t size = target->block_size;
    size_t start = 0;
    for (; start + size < TILE; start += size) {
        memset(&alone, 0, sizeof alone);
        memcpy(alone.weights + start, x + start, size * sizeof(float));
        if (!codecs[target->id].encode(alone.weights, options, discarded.bytes)) break;
    }
    *index = start;
    for (size_t i = start; i < start + size; i++) {
        if ((float_bits(x[i]) & INFINITY_BITS) == INFINITY_BITS) {
            *index = i;
            return GGMLQ_NOT_FINITE;
        }
        if (fabsf(x[i]) > fabsf(x[*index])) *index = i;
    }
    return GGMLQ_TOO_LARGE;
}

INLINE bool uses_formula(int type, const encode_options *options) {
    const bool has_both = type == q4_0_id || type == q4_1_id || type == q5_0_id || type == q5_1_id;
    return type == q8_0_id || (has_both && !wants_search(options));
}

/* How many tiles a classic formula has encoded. The general loop takes over from there. */
static size_t try_formula(weight_run source, int type, uint8_t *out, bool streaming) {
    const float_source x = {source.data, (format_id)source.format->id};
    const size_t tiles = source.count / TILE;
    if (source.format->block_size > 1) return 0;
    switch (type) {
    case q4_0_id: return formula_q4_0(x, tiles, out, streaming);
    case q4_1_id: return formula_q4_1(x, tiles, out, streaming);
    case q5_0_id: return formula_q5_0(x, tiles, out, streaming);
    case q5_1_id: return formula_q5_1(x, tiles, out, streaming);
    default: return formula_q8_0(x, tiles, out, streaming);
    }
}

enum { KEPT_TILES = 64 };

/* A row's importance, with room to keep what the searches make of its first tiles. */
typedef struct {
    ggmlq_importance floats;
    size_t kept_tiles;
    short_importance kept[KEPT_TILES];
} row_importance;

static void start_rows(row_importance *importance, ggmlq_importance floats) {
    const size_t tiles = floats.values && floats.columns % TILE == 0 ? floats.columns / TILE : 0;
    importance->floats = floats;
    importance->kept_tiles = tiles < KEPT_TILES ? tiles : KEPT_TILES;
    for (size_t t = 0; t < importance->kept_tiles; t++) importance->kept[t].is_filled = false;
}

INLINE short_importance *kept_at(row_importance *importance, size_t column) {
    return column / TILE < importance->kept_tiles ? &importance->kept[column / TILE] : NULL;
}

/* Likewise for a search that takes tiles in batches. `first` is the source's place in its rows. */
static size_t try_batches(weight_run source, size_t first, const ggmlq_format *target,
                          row_importance *importance, const encode_options *options, uint8_t *out) {
    const searched_format *format = codecs[target->id].search;
    const size_t tile_bytes = bytes_for(target, TILE), whole_tiles = source.count / TILE;
    const size_t columns = importance->floats.values ? importance->floats.columns : 0;
    if (!format || format->kind == CODEBOOK) return 0;
    tile_reader reader;
    tile_buffer decoded[BATCH], wrapped_importance[BATCH];
    tile_list tiles;
    start_reading(&reader, source);
    for (size_t done = 0; done < whole_tiles; done += BATCH) {
        tiles.count = whole_tiles - done < BATCH ? (int)(whole_tiles - done) : BATCH;
        for (int t = 0; t < tiles.count; t++, first += TILE) {
            if (columns && first >= columns) first %= columns; /* spares most tiles a division */
            tiles.x[t] = next_weights_in(&reader, &decoded[t]);
            tiles.importance[t] =
                tile_importance(importance->floats, first, &wrapped_importance[t]);
            tiles.kept[t] = kept_at(importance, first);
        }
        if (!search_tiles(&tiles, options, format, out + done * tile_bytes, tile_bytes))
            return done;
    }
    return whole_tiles;
}

static ggmlq_status encode_all(weight_run source, size_t first, const ggmlq_format *target,
                               uint8_t *out, row_importance *importance, ggmlq_search search,
                               bool streaming, size_t *culprit) {
    const size_t tile_bytes = bytes_for(target, TILE);
    tile_reader reader;
    tile_buffer wrapped_importance, last_blocks;
    start_reading(&reader, source);
    encode_options options = {importance->floats.values, search.effort, search.tuning};
    const size_t done = uses_formula(target->id, &options)
                            ? try_formula(source, target->id, out, streaming)
                            : try_batches(source, first, target, importance, &options, out);
    if (streaming) vec_end_streaming();
    if (done) reader.next += done * reader.tile_bytes;
    for (size_t at = done * TILE, written = done * tile_bytes; at < source.count;
         at += TILE, written += tile_bytes) {
        const bool whole = source.count - at >= TILE;
        const float *x = next_weights(&reader);
        options.importance = tile_importance(importance->floats, first + at, &wrapped_importance);
        if (!codecs[target->id].encode(x, &options, whole ? out + written : last_blocks.bytes)) {
            const ggmlq_status status = find_culprit(x, &options, target, culprit);
            *culprit += first + at;
            return status;
        }
        if (!whole) memcpy(out + written, last_blocks.bytes, bytes_for(target, source.count - at));
    }
    return GGMLQ_OK;
}

static ggmlq_status convert(weight_run source, const ggmlq_format *target, uint8_t *out,
                            ggmlq_importance importance, ggmlq_search search, bool streaming,
                            size_t *culprit) {
    row_importance rows;
    start_rows(&rows, importance);
    streaming = streaming && (uintptr_t)out % 16 == 0;
    if (target->id != f32_id)
        return encode_all(source, 0, target, out, &rows, search, streaming, culprit);
    decode_all(source, out, streaming);
    return GGMLQ_OK;
}

/* A stretch at a time, so that it is measured while it is still in the first-level cache. */
static ggmlq_status convert_and_measure(weight_run source, const ggmlq_format *target, uint8_t *out,
                                        ggmlq_importance importance, ggmlq_search search,
                                        ggmlq_outcome *outcome, size_t *culprit) {
    row_importance rows;
    start_rows(&rows, importance);
    memset(outcome, 0, sizeof *outcome);
    for (size_t first = 0; first < source.count; first += STRETCH) {
        const size_t count = source.count - first < STRETCH ? source.count - first : STRETCH;
        const weight_run stretch = {source.format, source.data + bytes_for(source.format, first),
                                    count};
        uint8_t *blocks = out + bytes_for(target, first);
        const ggmlq_status status =
            encode_all(stretch, first, target, blocks, &rows, search, false, culprit);
        if (status != GGMLQ_OK) return status;
        tally_stretch(stretch, (weight_run){target, blocks, count}, outcome);
    }
    return GGMLQ_OK;
}
