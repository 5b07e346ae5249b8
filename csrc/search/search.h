/* A search's steps, put together. A fit is false if a weight is not finite or too large. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/fit_codebook.h"
#include "search/fit_levels.h"
#include "search/format.h"
#include "search/round_entries.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

/* The fit alone, for those who round in their own way. */
static bool fit_scales(const float *x, const encode_options *options, const searched_format *format,
                       tile_scales *scales) {
    if (format->kind == CODEBOOK) {
        group_choice groups[GROUPS];
        return fit_codebook(x, options, format, scales, groups);
    }
    return fit_levels(&(tile_list){1, {x}, {options->importance}, {NULL}}, options, format, scales);
}

INLINE void round_to_nearest(const float *x, const searched_format *format,
                             const tile_scales *scales, tile_codes *codes) {
    inverse_grids inverted;
    invert_grids(format, scales, &inverted);
    round_to_levels(x, format, &inverted, codes);
}

/* For a format with no codebook. Each tile's blocks take `tile_bytes`. */
static bool search_tiles(const tile_list *tiles, const encode_options *options,
                         const searched_format *format, uint8_t *out, size_t tile_bytes) {
    tile_scales scales[BATCH];
    inverse_grids inverted[BATCH];
    tile_codes codes[BATCH];
    if (!fit_levels(tiles, options, format, scales)) return false;
    for (int t = 0; t < tiles->count; t++) invert_grids(format, &scales[t], &inverted[t]);
    for (int t = 0; t < tiles->count; t++)
        round_to_levels(tiles->x[t], format, &inverted[t], &codes[t]);
    for (int t = 0; t < tiles->count; t++)
        format->pack(&scales[t], &codes[t], out + (size_t)t * tile_bytes);
    return true;
}

INLINE bool search_tile(const float *x, const encode_options *options,
                        const searched_format *format, uint8_t *out) {
    if (format->kind != CODEBOOK)
        return search_tiles(&(tile_list){1, {x}, {options->importance}, {NULL}}, options, format,
                            out, 0);
    tile_scales scales;
    tile_codes codes;
    group_choice groups[GROUPS];
    if (!fit_codebook(x, options, format, &scales, groups)) return false;
    store_entries(format->book, groups, &codes);
    format->pack(&scales, &codes, out);
    return true;
}

/* Defines name_search, and encode_name for a format that is always searched. */
#define DEFINE_SEARCH(name, ...)                                                                   \
    static const searched_format name##_search = {.pack = pack_##name, __VA_ARGS__};               \
    static bool encode_##name(const float *x, const encode_options *options, uint8_t *out) {       \
        return search_tile(x, options, &name##_search, out);                                       \
    }
