/* The table from a format's id to its functions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "formats/floats.h"
#include "formats/fp4.h"
#include "formats/iq1.h"
#include "formats/iq2.h"
#include "formats/iq3.h"
#include "formats/iq4.h"
#include "formats/low_bit.h"
#include "formats/q2_k.h"
#include "formats/q3_k_q6_k.h"
#include "formats/q4_0_q5_0.h"
#include "formats/q4_1_q5_1.h"
#include "formats/q4_k_q5_k.h"
#include "formats/q8.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    void (*decode)(const uint8_t *blocks, uint8_t *out, bool streaming);
    bool (*encode)(const float *x, const encode_options *options, uint8_t *out);
    void (*unpack)(const uint8_t *blocks, unpacked_tile *tile);
    const coding *coding;
    const searched_format *search;
} codec;

#define FLOAT(name, id, bytes)                                                                     \
    static void decode_##name(const uint8_t *values, uint8_t *out, bool streaming) {               \
        const float_source x = {values, name##_id};                                                \
        if (streaming) widen_tile(x, out, true);                                                   \
        else widen_tile(x, out, false);                                                            \
    }
#define BLOCK(name, id, size, bytes)                                                               \
    static void decode_##name(const uint8_t *blocks, uint8_t *out, bool streaming) {               \
        unpacked_tile tile;                                                                        \
        unpack_##name(blocks, &tile);                                                              \
        if (streaming) expand_tile(&tile, name##_coding, out, true);                               \
        else expand_tile(&tile, name##_coding, out, false);                                        \
    }
#include "formats.def"

static const codec codecs[] = {
#define FLOAT(name, id, bytes) [id] = {decode_##name, encode_##name, NULL, NULL, NULL},
#define BLOCK(name, id, size, bytes)                                                               \
    [id] = {decode_##name, encode_##name, unpack_##name, &name##_coding, NULL},
#define SEARCHED(name, id, size, bytes)                                                            \
    [id] = {decode_##name, encode_##name, unpack_##name, &name##_coding, &name##_search},
#include "formats.def"
};
