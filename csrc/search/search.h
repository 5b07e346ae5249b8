/* A search's steps, put together. A fit is false if a weight is not finite or too large. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/fit_affine.h"
#include "search/fit_affine_tile.h"
#include "search/fit_codebook.h"
#include "search/fit_symmetric.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/round_entries.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

/* Leaves the weights in `lanes`, ready for rounding. */
INLINE bool fit_levels(const float *x, const encode_options *options, const searched_format *format,
                       lane_tile *lanes, tile_scales *scales) {
    if (format->kind == AFFINE)
        return has_multipliers(format) ? fit_affine_tile(x, options, format, lanes, scales)
                                       : fit_affine_blocks(x, options, format, lanes, scales);
    return has_multipliers(format) ? fit_symmetric_tile(x, options, format, lanes, scales)
                                   : fit_symmetric_blocks(x, options, format, lanes, scales);
}

/* The fit alone, for those who round in their own way. */
static bool fit_scales(const float *x, const encode_options *options, const searched_format *format,
                       tile_scales *scales) {
    if (format->kind == CODEBOOK) {
        group_choice groups[GROUPS];
        return fit_codebook(x, options, format, scales, groups);
    }
    lane_tile lanes;
    return fit_levels(x, options, format, &lanes, scales);
}

INLINE bool search_tile(const float *x, const encode_options *options,
                        const searched_format *format, uint8_t *out) {
    tile_scales scales;
    tile_codes codes;
    if (format->kind == CODEBOOK) {
        group_choice groups[GROUPS];
        if (!fit_codebook(x, options, format, &scales, groups)) return false;
        store_entries(format->book, groups, &codes);
    } else {
        lane_tile lanes;
        if (!fit_levels(x, options, format, &lanes, &scales)) return false;
        round_to_levels(&lanes, format, &scales, &codes);
    }
    format->pack(&scales, &codes, out);
    return true;
}

/* Defines name_search, and encode_name for a format that is always searched. */
#define DEFINE_SEARCH(name, ...)                                                                   \
    static const searched_format name##_search = {.pack = pack_##name, __VA_ARGS__};               \
    static bool encode_##name(const float *x, const encode_options *options, uint8_t *out) {       \
        return search_tile(x, options, &name##_search, out);                                       \
    }
