/* The nearest entry of a codebook, for as many groups of weights as a vw has shorts.
 *
 * An entry's error is the sum of its halves' errors. So each high half needs only the best of the
 * low halves that go with it, and as those sets overlap, a few hundred minima give them all.
 *
 * Errors travel as keys: nine bits of error above the low half's number. Each weight's error counts
 * from that of its nearest level, which leaves little to hold. Sums stop at the largest key. */
#pragma once

#include <stdint.h>

#include "search/codebook.h"
#include "vec/vec.h"
#include "vec/wide.h"

enum {
    NUMBER_BITS = 7,
    NUMBER_MASK = (1 << NUMBER_BITS) - 1,
    LARGEST_ERROR = UINT16_MAX >> NUMBER_BITS,
    MOST_NIBBLES = 9,
    OVERSHOOT = 4 /* a weight's position stops so many steps beyond the outermost levels */
};

INLINE int level_step(const codebook *book) { return book->levels[1] - book->levels[0]; }

/* A level's position is so many times the level: no position is a short's range from a level. */
INLINE int position_unit(const codebook *book) {
    return INT16_MAX / (top_level(book) - book->levels[0] + OVERSHOOT * level_step(book) + 1);
}

/* One weight's key for each level. `place` is its digit's worth in the low half's number. */
INLINE void digit_keys(const codebook *book, vw position, vw share, int place, vw keys[]) {
    vw squares[8], least = vw_splat_i16(INT16_MAX);
    UNROLL
    for (int v = 0; v < level_count(book); v++) {
        const vw miss = vw_sub_i16(position, vw_splat_i16(book->levels[v] * position_unit(book)));
        squares[v] = vw_scale_i16(miss, miss);
        least = v ? vw_min_i16(squares[v], least) : squares[v];
    }
    UNROLL
    for (int v = 0; v < level_count(book); v++) {
        const vw error = vw_min_i16(vw_scale_i16(vw_sub_i16(squares[v], least), share),
                                    vw_splat_i16(LARGEST_ERROR));
        keys[v] = vw_or(vw_shl(error, NUMBER_BITS), vw_splat_i16(v * place));
    }
}

/* The key for each value of nibble n. */
INLINE void nibble_keys(const codebook *book, const vw *positions, const vw *shares, int n,
                        vw keys[MOST_NIBBLES]) {
    const int place = n == 0 ? 1 : n == 1 ? nibble_count(book) : 0;
    if (book->digit_bits == 4) {
        digit_keys(book, positions[n], shares[n], place, keys);
        return;
    }
    vw first[3], second[3];
    digit_keys(book, positions[2 * n], shares[2 * n], place, first);
    digit_keys(book, positions[2 * n + 1], shares[2 * n + 1], 3 * place, second);
    UNROLL
    for (int v = 0; v < 9; v++) keys[v] = vw_add_clamped_u16(first[v % 3], second[v / 3]);
}

/* From the running minima of `count` keys, the place of the first that is least. */
INLINE vw place_of_least(const vw minima[], int count) {
    vw place = vw_splat_i16(count - 1);
    UNROLL
    for (int k = 0; k < count - 1; k++)
        place = vw_add_i16(place, vw_equal_i16(minima[k], minima[count - 1]));
    return place;
}

/* Returns the least key. `upper` gets the values of its two high nibbles. */
INLINE vw least_key(const codebook *book, vw keys[4][MOST_NIBBLES], vw upper[2]) {
    const int base = nibble_count(book), halves = base * base;
    vw nodes[MOST_HALVES + MOST_UNIONS];
    UNROLL_FULLY
    for (int low = 0; low < halves; low++)
        nodes[low] = vw_add_clamped_u16(keys[0][low % base], keys[1][low / base]);
    UNROLL_FULLY
    for (int u = 0; u < book->union_count; u++)
        nodes[halves + u] = vw_min_u16(nodes[book->unions[u][0]], nodes[book->unions[u][1]]);
    vw outer[MOST_NIBBLES];
    UNROLL_FULLY
    for (int top = 0; top < base; top++) {
        vw inner[MOST_NIBBLES];
        UNROLL_FULLY
        for (int k = 0; k < base; k++) {
            const int node = book->partners[top * base + k];
            const vw key =
                node == NO_PARTNERS ? vw_splat(-1) : vw_add_clamped_u16(nodes[node], keys[2][k]);
            inner[k] = k ? vw_min_u16(key, inner[k - 1]) : key;
        }
        const vw key = vw_add_clamped_u16(inner[base - 1], keys[3][top]);
        const vw place = place_of_least(inner, base);
        outer[top] = top ? vw_min_u16(key, outer[top - 1]) : key;
        upper[0] =
            top ? vw_select(vw_equal_i16(outer[top], outer[top - 1]), upper[0], place) : place;
    }
    upper[1] = place_of_least(outer, base);
    return outer[base - 1];
}

/* Exact for the small numbers here. */
INLINE vw quotient_i16(vw v, int divisor) {
    return vw_scale_u16(v, vw_splat_i16(UINT16_MAX / divisor + 1));
}

INLINE vw pattern_of(const codebook *book, vw low, const vw upper[2]) {
    const int base = nibble_count(book);
    const vw second = quotient_i16(low, base);
    const vw values[4] = {vw_sub_i16(low, vw_mul_i16(second, vw_splat_i16(base))), second, upper[0],
                          upper[1]};
    vw pattern = vw_splat(0);
    UNROLL
    for (int n = 0; n < 4; n++) {
        const vw nibble =
            book->digit_bits == 4 ? values[n] : vw_add_i16(values[n], quotient_i16(values[n], 3));
        pattern = vw_or(pattern, vw_shl(nibble, 4 * n));
    }
    return pattern;
}

/* The patterns. A weight's share of its entry's w is out of 2^15. Where even the best error is too
 * large for a key, the shares are cut until it fits. */
INLINE vw nearest_patterns(const codebook *book, const vw *positions, const vw *shares) {
    vw smaller_shares[8];
    for (;;) {
        vw keys[4][MOST_NIBBLES], upper[2];
        UNROLL
        for (int n = 0; n < 4; n++) nibble_keys(book, positions, shares, n, keys[n]);
        const vw least = least_key(book, keys, upper);
        const vw too_large = vw_equal_i16(vw_or(least, vw_splat_i16(NUMBER_MASK)), vw_splat(-1));
        if (vw_is_zero(too_large))
            return pattern_of(book, vw_and(least, vw_splat_i16(NUMBER_MASK)), upper);
        for (int i = 0; i < entry_size(book); i++)
            smaller_shares[i] = vw_select(too_large, quotient_i16(shares[i], 4), shares[i]);
        shares = smaller_shares;
    }
}

/* WIDE vectors of patterns, each from an entry's worth of positions and of shares. */
INLINE void nearest_entries(const codebook *book, const vi *positions, const vi *shares,
                            vi *patterns) {
    const int size = entry_size(book);
    vw wide_positions[8], wide_shares[8];
    UNROLL
    for (int i = 0; i < size; i++)
        wide_positions[i] = vw_gather(positions + i, size),
        wide_shares[i] = vw_gather(shares + i, size);
    vw_store(patterns, nearest_patterns(book, wide_positions, wide_shares));
}

/* Defines name_book, from its tables in formats/ and its levels. */
#define DEFINE_CODEBOOK(name, bits, ...)                                                           \
    static void nearest_in_##name(const vi *positions, const vi *shares, vi *patterns);            \
    _Static_assert(sizeof name##_unions <= MOST_UNIONS * sizeof *name##_unions, "too many");       \
    static const codebook name##_book = {                                                          \
        .patterns = name##_patterns,                                                               \
        .digit_bits = bits,                                                                        \
        .levels = {__VA_ARGS__},                                                                   \
        .unions = name##_unions,                                                                   \
        .union_count = sizeof name##_unions / sizeof *name##_unions,                               \
        .partners = name##_partners,                                                               \
        .members = name##_members,                                                                 \
        .ranks = name##_ranks,                                                                     \
        .nearest = nearest_in_##name,                                                              \
    };                                                                                             \
    static void nearest_in_##name(const vi *positions, const vi *shares, vi *patterns) {           \
        nearest_entries(&name##_book, positions, shares, patterns);                                \
    }
