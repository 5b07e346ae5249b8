/* Encoding with error feedback. A band of rows goes through the plan's tiles together: each tile is
 * shifted to make up for the errors before it, and then searched. Rows do not affect each other. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "formats/table.h"
#include "ggmlq.h"
#include "loops/feedback_plan.h"
#include "loops/feedback_prepare.h"
#include "loops/feedback_round.h"
#include "loops/product.h"
#include "loops/reader.h"
#include "loops/short_product.h"
#include "search/format.h"
#include "search/search.h"
#include "tile.h"

typedef struct {
    float weights[BAND * TILE]; /* the tile in hand, and then its errors */
    float shifted[BAND * TILE];
    band_rounding rounding;
} band_buffers;

typedef struct {
    band_buffers *buffers;
    float *states; /* BAND x rank */
    short_rows shorts;
    weight_run source;
    const ggmlq_format *target;
    uint8_t *out;
    size_t rows;
} row_band;

static void lay_out_band(row_band *band, arena *arena, size_t rank) {
    band->buffers = take(arena, sizeof(band_buffers));
    band->states = take_floats(arena, BAND * rank);
    band->shorts = take_short_rows(arena, BAND, rank > TILE ? rank : TILE);
}

static ggmlq_feedback_bytes feedback_bytes(size_t columns, size_t rank) {
    const size_t tile_count = round_up(columns, TILE) / TILE, padded = round_up(rank, STRIP);
    arena plan = {NULL, 0}, preparing = {NULL, 0}, encoding = {NULL, 0};
    preparation work;
    row_band band;
    lay_out_plan(&plan, tile_count, padded);
    lay_out_preparation(&work, &preparing, tile_count, padded);
    lay_out_band(&band, &encoding, padded);
    return (ggmlq_feedback_bytes){plan.used, preparing.used, encoding.used};
}

/* Missing rows and columns are zeros. */
static void read_band(const row_band *band, size_t columns, const tile_plan *tile) {
    const ggmlq_format *format = band->source.format;
    float *weights = band->buffers->weights;
    for (size_t row = 0; row < band->rows; row++) {
        const uint8_t *data =
            band->source.data + bytes_for(format, row * columns + tile->first_column);
        tile_reader reader;
        start_reading(&reader, (weight_run){format, data, tile->width});
        reader.codec->decode(next_blocks(&reader), (uint8_t *)(weights + row * TILE), false);
    }
    memset(weights + band->rows * TILE, 0, (BAND - band->rows) * TILE * sizeof(float));
}

/* Weights on a grid keep only the error of fp16 scales, or of their own rounding to bfloat16.
 * Making up for that would push the later ones off their grid. */
static bool is_negligible(const float *errors, const float *decoded) {
    vf noise = vf_zero(), signal = vf_zero();
    for (int i = 0; i < TILE; i += LANES) {
        noise = vf_add(noise, vf_square(vf_load(errors + i)));
        signal = vf_add(signal, vf_square(vf_load(decoded + i)));
    }
    return vf_first(vf_add_across(noise)) < CLOSE_SHARE * vf_first(vf_add_across(signal));
}

/* Writes one row's blocks, and turns its weights into their errors. */
static void finish_row(const row_band *band, size_t row, size_t columns, const tile_plan *tile,
                       const uint8_t *blocks) {
    tile_buffer decoded;
    float *errors = band->buffers->weights + row * TILE;
    memcpy(band->out + bytes_for(band->target, row * columns + tile->first_column), blocks,
           bytes_for(band->target, tile->width));
    codecs[band->target->id].decode(blocks, decoded.bytes, false);
    add_multiple(errors, -1, decoded.weights, TILE);
    if (is_negligible(errors, decoded.weights)) memset(errors, 0, TILE * sizeof(float));
}

/* A shift may carry a weight beyond the format's reach. That row's tile is then fitted as it is.
 * `fitted` says which each row's scales are for. */
static bool fit_band(const row_band *band, const encode_options *options,
                     const searched_format *format, const float *fitted[BAND]) {
    tile_scales *scales = band->buffers->rounding.scales;
    for (size_t first = 0; first < band->rows; first += BATCH) {
        const size_t end = first + BATCH < band->rows ? first + BATCH : band->rows;
        tile_list tiles = {.count = (int)(end - first)};
        for (size_t row = first; row < end; row++) {
            tiles.x[row - first] = fitted[row] = band->buffers->shifted + row * TILE;
            tiles.importance[row - first] = options->importance;
        }
        if (format->kind != CODEBOOK && fit_levels(&tiles, options, format, scales + first))
            continue;
        for (size_t row = first; row < end; row++) {
            if (fit_scales(fitted[row], options, format, &scales[row])) continue;
            fitted[row] = band->buffers->weights + row * TILE;
            if (!fit_scales(fitted[row], options, format, &scales[row])) return false;
        }
    }
    return true;
}

/* A codebook's fit finds the entries too, which serve if there is no feedback within the tile. */
static bool encode_each_row(const row_band *band, size_t columns, const tile_plan *tile,
                            const encode_options *options) {
    const codec *codec = &codecs[band->target->id];
    tile_buffer blocks;
    for (size_t row = 0; row < band->rows; row++) {
        if (!codec->encode(band->buffers->shifted + row * TILE, options, blocks.bytes) &&
            !codec->encode(band->buffers->weights + row * TILE, options, blocks.bytes))
            return false;
        finish_row(band, row, columns, tile, blocks.bytes);
    }
    return true;
}

static bool encode_shifted(const row_band *band, size_t columns, const tile_plan *tile,
                           const encode_options *options) {
    const searched_format *format = codecs[band->target->id].search;
    band_rounding *rounding = &band->buffers->rounding;
    const float *fitted[BAND];
    tile_buffer blocks;
    if (format->kind == CODEBOOK && !tile->couplings)
        return encode_each_row(band, columns, tile, options);
    if (!fit_band(band, options, format, fitted)) return false;
    if (tile->couplings) round_band(rounding, band->buffers->shifted, band->rows, tile, format);
    for (size_t row = 0; row < band->rows; row++) {
        const tile_scales *scales = &rounding->scales[row];
        if (format->kind != CODEBOOK && (!tile->couplings || scales->on_grid))
            round_to_nearest(fitted[row], format, scales, &rounding->codes[row]);
        format->pack(scales, &rounding->codes[row], blocks.bytes);
        finish_row(band, row, columns, tile, blocks.bytes);
    }
    return true;
}

static bool encode_band(const row_band *band, const feedback_plan *plan, ggmlq_search search) {
    band_buffers *buffers = band->buffers;
    const size_t rank = plan->rank, rows = round_up(band->rows, PRODUCT_ROWS);
    memset(band->states, 0, BAND * rank * sizeof(float));
    for (size_t t = 0; t < plan->tile_count; t++) {
        const tile_plan *tile = &plan->tiles[t];
        const encode_options options = {
            .importance = tile->importance, .effort = search.effort, .tuning = search.tuning};
        read_band(band, plan->columns, tile);
        memcpy(buffers->shifted, buffers->weights, sizeof buffers->shifted);
        if (t > 0)
            accumulate_short_product(buffers->shifted, band->states, rows, tile->gains,
                                     band->shorts);
        if (!encode_shifted(band, plan->columns, tile, &options)) return false;
        if (t + 1 < plan->tile_count)
            accumulate_short_product(band->states, buffers->weights, rows, tile->factors,
                                     band->shorts);
    }
    return true;
}

static ggmlq_status convert_with_feedback(weight_run source, const ggmlq_format *target,
                                          uint8_t *out, const void *plan_bytes, void *scratch,
                                          ggmlq_search search) {
    const feedback_plan *plan = plan_in(plan_bytes);
    if (source.count % plan->columns || plan->columns % source.format->block_size ||
        plan->columns % target->block_size ||
        plan->grouped != (codecs[target->id].search->kind == CODEBOOK))
        return GGMLQ_BAD_ARGUMENT;
    row_band band = {.source = source, .target = target, .out = out};
    lay_out_band(&band, &(arena){scratch, 0}, plan->rank);
    for (size_t left = source.count / plan->columns; left > 0; left -= band.rows) {
        band.rows = left < BAND ? left : BAND;
        if (!encode_band(&band, plan, search)) return GGMLQ_TOO_LARGE;
        band.source.data += bytes_for(source.format, band.rows * plan->columns);
        band.out += bytes_for(target, band.rows * plan->columns);
    }
    return GGMLQ_OK;
}
