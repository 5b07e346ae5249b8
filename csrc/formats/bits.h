/* The bit layouts that the formats share. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "tile.h"
#include "vec/vec.h"

#define DEFINE_WORD_ACCESS(bits)                                                                   \
    INLINE uint##bits##_t load_u##bits(const void *p) {                                            \
        uint##bits##_t word;                                                                       \
        memcpy(&word, p, sizeof word);                                                             \
        return word;                                                                               \
    }                                                                                              \
    INLINE void store_u##bits(void *p, uint64_t value) {                                           \
        const uint##bits##_t word = (uint##bits##_t)value;                                         \
        memcpy(p, &word, sizeof word);                                                             \
    }
DEFINE_WORD_ACCESS(16)
DEFINE_WORD_ACCESS(32)
DEFINE_WORD_ACCESS(64)

#define EACH_BYTE 0x0101010101010101u

INLINE vb vb_field(vb v, int from, int width) {
    return vb_and(vb_shr(v, from), vb_splat((1 << width) - 1));
}

/* Planes: 32 bytes hold a `width`-bit field of each code of 8 / width runs, lowest bits first. */
INLINE vb load_plane(const uint8_t *planes, int width, int run) {
    return vb_field(vb_load(planes + run * width / 8 * RUN), run * width % 8, width);
}

/* Stores bits from..from + width - 1 of every code. */
INLINE void store_planes(uint8_t *planes, int width, const vb codes[RUNS], int from) {
    UNROLL
    for (int plane = 0; plane < width; plane++) {
        vb bytes = vb_splat(0);
        UNROLL
        for (int i = 0; i < 8 / width; i++)
            bytes = vb_or(bytes,
                          vb_shl(vb_field(codes[plane * 8 / width + i], from, width), i * width));
        vb_store(planes + plane * RUN, bytes);
    }
}

/* Codes of 4 or 5 bits: a word of fifth bits if there are any, then 16 bytes of nibbles. */
INLINE vb load_small_codes(const uint8_t *p, int code_bits) {
    if (code_bits == 4) return vb_load_nibbles(p);
    return vb_or(vb_load_nibbles(p + 4), vb_and(vb_from_bits(load_u32(p)), vb_splat(16)));
}

INLINE void store_small_codes(uint8_t *p, int code_bits, vb codes) {
    if (code_bits == 5) {
        store_u32(p, vb_top_bits(vb_shl(codes, 3)));
        codes = vb_and(codes, vb_splat(15));
        p += 4;
    }
    vb_store_nibbles(p, codes);
}

/* The same for two blocks, `step` bytes apart, in fewer instructions. `fronts` has the first 16
 * codes of each, and `backs` the rest. */
INLINE void store_small_code_pair(uint8_t *p, int step, int code_bits, vb fronts, vb backs) {
    if (code_bits == 5) {
        const uint32_t front_bits = vb_top_bits(vb_shl_small(fronts, 3)),
                       back_bits = vb_top_bits(vb_shl_small(backs, 3));
        store_u16(p, front_bits), store_u16(p + 2, back_bits);
        store_u16(p + step, front_bits >> 16), store_u16(p + step + 2, back_bits >> 16);
        fronts = vb_and(fronts, vb_splat(15)), backs = vb_and(backs, vb_splat(15));
        p += 4;
    }
    vb_store_halves(p, p + step, vb_or(fronts, vb_shl_small(backs, 4)));
}

INLINE vb vb_repeat_word(uint64_t word) { return vb_from_words(word, word, word, word); }

/* Of the 64 consecutive 2-bit fields in 16 bytes, half 0 or 1. */
INLINE vb spread_two_bit_fields(const void *p, int half) {
    static const uint8_t value_of_nibble[16] = {0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0};
    const uint64_t first = 0x0101010100000000 + (half ? 8 * EACH_BYTE : 0), step = 2 * EACH_BYTE;
    const vb bytes =
        vb_lookup(p, vb_from_words(first, first + step, first + 2 * step, first + 3 * step));
    const vb alone = vb_and(bytes, vb_repeat_word(0xC0300C03C0300C03));
    return vb_lookup(value_of_nibble, vb_or(vb_field(alone, 0, 4), vb_shr(alone, 4)));
}

/* 32 consecutive nibbles. */
INLINE vb spread_nibbles(const void *p) {
    const uint64_t first = 0x0303020201010000, step = 4 * EACH_BYTE;
    const vb bytes =
        vb_lookup(p, vb_from_words(first, first + step, first + 2 * step, first + 3 * step));
    const vb alone = vb_and(bytes, vb_repeat_word(0xF00FF00FF00FF00F));
    return vb_or(vb_field(alone, 0, 4), vb_shr(alone, 4));
}

/* Field k of a packed array of `width`-bit fields, where width divides 8. */
INLINE unsigned get_field(const uint8_t *fields, int width, int k) {
    return (unsigned)fields[k * width / 8] >> k * width % 8 & ((1u << width) - 1);
}

/* Packs bits from..from + width - 1 of each value. */
INLINE void pack_fields(uint8_t *fields, int width, const int32_t *values, int count, int from) {
    for (int k = 0; k < count; k += 8 / width) {
        unsigned byte = 0;
        UNROLL
        for (int i = 0; i < 8 / width; i++)
            byte |= ((unsigned)values[k + i] >> from & ((1u << width) - 1)) << i * width;
        *fields++ = (uint8_t)byte;
    }
}
