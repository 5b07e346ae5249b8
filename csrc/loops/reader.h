/* Reading weights and their importance, a tile at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "formats/table.h"
#include "ggmlq.h"
#include "tile.h"
#include "vec/vec.h"

enum { LARGEST_TILE_BYTES = TILE * 4 };

/* A vector's worth of alignment keeps stores within cache lines. */
typedef union {
    _Alignas(32) float weights[TILE];
    uint8_t bytes[LARGEST_TILE_BYTES];
} tile_buffer;

INLINE size_t bytes_for(const ggmlq_format *format, size_t weights) {
    return weights / format->block_size * format->block_bytes;
}

/* Walks a weight_run tile by tile. */
typedef struct {
    const codec *codec;
    const uint8_t *next, *end;
    size_t tile_bytes;
    tile_buffer padded, decoded;
} tile_reader;

INLINE void start_reading(tile_reader *reader, weight_run run) {
    reader->codec = &codecs[run.format->id];
    reader->next = run.data;
    reader->end = run.count ? run.data + bytes_for(run.format, run.count) : run.data;
    reader->tile_bytes = bytes_for(run.format, TILE);
}

/* A last, partial tile is padded with zero bytes, which every format decodes as zeros. */
INLINE const uint8_t *next_blocks(tile_reader *reader) {
    enum { PREFETCH_DISTANCE = 3072 };
    const uint8_t *blocks = reader->next;
    const size_t left = (size_t)(reader->end - blocks);
    if (left < reader->tile_bytes) {
        memset(reader->padded.bytes, 0, reader->tile_bytes);
        return memcpy(reader->padded.bytes, blocks, left);
    }
    for (int i = 0; i < (int)reader->tile_bytes; i += CACHE_LINE)
        prefetch_beyond(blocks, PREFETCH_DISTANCE + i);
    reader->next += reader->tile_bytes;
    return blocks;
}

/* Uses `buffer` unless the weights can be read where they are. */
INLINE const float *next_weights_in(tile_reader *reader, tile_buffer *buffer) {
    const uint8_t *blocks = next_blocks(reader);
    if (reader->codec == &codecs[f32_id] && (uintptr_t)blocks % sizeof(float) == 0)
        return (const float *)(const void *)blocks;
    reader->codec->decode(blocks, buffer->bytes, false);
    return buffer->weights;
}

INLINE const float *next_weights(tile_reader *reader) {
    return next_weights_in(reader, &reader->decoded);
}

/* The importance of the tile that starts at weight `at`; a tile may span several rows. */
INLINE const float *tile_importance(ggmlq_importance importance, size_t at, tile_buffer *buffer) {
    if (!importance.values) return NULL;
    size_t column = at < importance.columns ? at : at % importance.columns;
    if (importance.columns - column >= TILE) return importance.values + column;
    for (size_t filled = 0, count; filled < TILE; filled += count, column = 0) {
        count = importance.columns - column < TILE - filled ? importance.columns - column
                                                            : TILE - filled;
        memcpy(buffer->weights + filled, importance.values + column, count * sizeof(float));
    }
    return buffer->weights;
}
