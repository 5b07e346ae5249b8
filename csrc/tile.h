/* A tile is 256 weights: one large block or several small ones. Formats handle whole tiles only.
 *
 * A block format `name` provides
 *   name_coding                    what its codes mean
 *   unpack_name(blocks, tile)      its layout, read
 *   encode_name(x, options, out)   false if a weight is not finite or too large
 * and a searched one also name_search (search/format.h).
 * A block's bytes never depend on the other blocks of its tile. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "ggmlq.h"
#include "vec/vec.h"

enum { TILE = 256, RUN = 32, RUNS = TILE / RUN };

#define F16_MAX 65504.0f
#define F16_OVERFLOW 65520.0f /* the least magnitude that rounds to infinity */

/* A weight is scale * level, plus offset. */
typedef struct {
    int span;             /* weights that share a scale: 16 or 32 */
    int code_bits;        /* 8 means a signed byte */
    int bias;             /* level = code - bias ... */
    const int8_t *levels; /* ... or levels[code], from a table of 16 */
    bool has_offset;
} coding;

typedef struct {
    vb codes[RUNS];
    float scales[TILE / 16], offsets[TILE / 16];
} unpacked_tile;

typedef struct {
    const float *importance; /* one per weight of the tile, or NULL */
    int effort;
    const ggmlq_tuning *tuning; /* NULL if the format has no search */
} encode_options;

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

enum { CACHE_LINE = 64 };

/* In integers, because the address may lie outside the array. */
INLINE void prefetch_beyond(const uint8_t *p, int bytes) {
    vec_prefetch((const void *)((uintptr_t)p + (uintptr_t)bytes));
}

INLINE void store_weights(uint8_t *out, vf y, bool streaming) {
    if (streaming) vf_stream((float *)(void *)out, y);
    else vf_store(out, y);
}

/* In place, as signed bytes. */
INLINE void codes_to_levels(unpacked_tile *tile, coding coding) {
    if (coding.levels || coding.bias)
        for (int run = 0; run < RUNS; run++)
            tile->codes[run] = coding.levels ? vb_lookup(coding.levels, tile->codes[run])
                                             : vb_sub(tile->codes[run], vb_splat(coding.bias));
}

INLINE void expand_tile(unpacked_tile *tile, coding coding, uint8_t *out, bool streaming) {
    codes_to_levels(tile, coding);
    const uint8_t *levels = (const uint8_t *)tile->codes;
    for (int part = 0; part < TILE / coding.span; part++) {
        const vf scale = vf_splat(tile->scales[part]);
        const vf offset = coding.has_offset ? vf_splat(tile->offsets[part]) : vf_zero();
        UNROLL
        for (int i = 0; i < coding.span; i += LANES, levels += LANES, out += sizeof(vf)) {
            const vf y = vf_mul(vf_load_i8(levels), scale);
            store_weights(out, coding.has_offset ? vf_add(y, offset) : y, streaming);
        }
    }
}

/* For formats with one fp16 scale per block, at byte `at`. */
INLINE void unpack_block_scales(const uint8_t *blocks, int block_size, int block_bytes, int at,
                                float scales[RUNS]) {
    UNROLL
    for (int run = 0; run < RUNS; run++)
        scales[run] = load_f16(blocks + run * RUN / block_size * block_bytes + at);
}

/* Lane i goes to the start of block i. */
INLINE void store_block_scales(uint8_t *blocks, int block_bytes, vf scales) {
    uint16_t halves[LANES];
    vf_store_f16(halves, scales);
    UNROLL
    for (int i = 0; i < LANES; i++) memcpy(blocks + i * block_bytes, &halves[i], 2);
}

INLINE void store_block_scale_pairs(uint8_t *blocks, int block_bytes, vf first, vf second) {
    store_block_scales(blocks, block_bytes, first);
    store_block_scales(blocks + 2, block_bytes, second);
}

/* out[j] = d * multipliers[j], for 8 or 16 signed bytes. */
INLINE void scale_multipliers(float *out, float d, const void *multipliers, int count) {
    for (int j = 0; j < count; j += LANES)
        vf_store(out + j, vf_scale(vf_load_i8((const int8_t *)multipliers + j), d));
}
