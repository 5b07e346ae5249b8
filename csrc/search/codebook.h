/* A codebook. Each entry is a 16-bit pattern of digits, and each digit numbers a level. Read in the
 * base of the levels' count, a pattern is the entry's number, and its two bytes are its halves. */
#pragma once

#include <stdint.h>

#include "vec/vec.h"

enum { MOST_HALVES = 81, MOST_UNIONS = 700, NO_PARTNERS = 0xFFFF };

typedef struct {
    const uint16_t *patterns; /* ascending */
    int digit_bits;           /* 2, for 8 weights of 3 levels; or 4, for 4 weights of 8 levels */
    uint8_t levels[16];
    /* Sets of low halves, as nodes: first each half alone, then these unions of earlier nodes. */
    const uint16_t (*unions)[2];
    int union_count;
    const uint16_t *partners; /* for each high half, the node of the low halves that go with it */
    const uint64_t *members;  /* bit n says whether an entry has the number n */
    const uint16_t *ranks;    /* how many entries come before each of those words */
    /* nearest_entry.h's search, compiled for this codebook */
    void (*nearest)(const vi *positions, const vi *shares, vi *patterns);
} codebook;

INLINE int entry_size(const codebook *book) { return book->digit_bits == 4 ? 4 : 8; }
INLINE int level_count(const codebook *book) { return book->digit_bits == 4 ? 8 : 3; }
INLINE int top_level(const codebook *book) { return book->levels[level_count(book) - 1]; }

/* A nibble of a pattern holds one digit or two, and so has this many values. */
INLINE int nibble_count(const codebook *book) { return book->digit_bits == 4 ? 8 : 9; }

INLINE int count_bits(uint64_t word) {
    word -= word >> 1 & 0x5555555555555555;
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
    return (int)(((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56);
}

/* The numbers of two patterns in each lane. */
INLINE vi entry_numbers(const codebook *book, vi patterns) {
    const int base = nibble_count(book);
    if (book->digit_bits == 2)
        patterns = vi_sub(patterns, vi_and(vi_shr(patterns, 2), vi_splat_i16(0x3333)));
    const vi upper_nibbles = vi_and(vi_shr(patterns, 4), vi_splat_i16(0x0F0F));
    const vi halves = vi_sub(patterns, vi_mul_i16(upper_nibbles, vi_splat_i16(16 - base)));
    const vi high = vi_and(vi_shr(halves, 8), vi_splat_i16(0xFF));
    return vi_sub(halves, vi_mul_i16(high, vi_splat_i16(256 - base * base)));
}

INLINE int index_of_entry(const codebook *book, unsigned number) {
    const uint64_t earlier = book->members[number / 64] & ((UINT64_C(1) << number % 64) - 1);
    return book->ranks[number / 64] + count_bits(earlier);
}
