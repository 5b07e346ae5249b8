/* The nearest entry of a codebook, for sixteen groups of weights at once, in shorts.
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
INLINE void digit_keys(const codebook *book, vi position, vi share, int place, vi keys[]) {
    vi squares[8], least = vi_splat_i16(INT16_MAX);
    UNROLL
    for (int v = 0; v < level_count(book); v++) {
        const vi miss = vi_sub_i16(position, vi_splat_i16(book->levels[v] * position_unit(book)));
        squares[v] = vi_scale_i16(miss, miss);
        least = v ? vi_min_i16(squares[v], least) : squares[v];
    }
    UNROLL
    for (int v = 0; v < level_count(book); v++) {
        const vi error = vi_min_i16(vi_scale_i16(vi_sub_i16(squares[v], least), share),
                                    vi_splat_i16(LARGEST_ERROR));
        keys[v] = vi_or(vi_shl(error, NUMBER_BITS), vi_splat_i16(v * place));
    }
}

/* The key for each value of nibble n. */
INLINE void nibble_keys(const codebook *book, const vi *positions, const vi *shares, int n,
                        vi keys[MOST_NIBBLES]) {
    const int place = n == 0 ? 1 : n == 1 ? nibble_count(book) : 0;
    if (book->digit_bits == 4) {
        digit_keys(book, positions[n], shares[n], place, keys);
        return;
    }
    vi first[3], second[3];
    digit_keys(book, positions[2 * n], shares[2 * n], place, first);
    digit_keys(book, positions[2 * n + 1], shares[2 * n + 1], 3 * place, second);
    UNROLL
    for (int v = 0; v < 9; v++) keys[v] = vi_add_clamped_u16(first[v % 3], second[v / 3]);
}

/* From the running minima of `count` keys, the place of the first that is least. */
INLINE vi place_of_least(const vi minima[], int count) {
    vi place = vi_splat_i16(count - 1);
    UNROLL
    for (int k = 0; k < count - 1; k++)
        place = vi_add_i16(place, vi_equal_i16(minima[k], minima[count - 1]));
    return place;
}

/* Returns the least key. `upper` gets the values of its two high nibbles. */
INLINE vi least_key(const codebook *book, vi keys[4][MOST_NIBBLES], vi upper[2]) {
    const int base = nibble_count(book), halves = base * base;
    vi nodes[MOST_HALVES + MOST_UNIONS];
    UNROLL_FULLY
    for (int low = 0; low < halves; low++)
        nodes[low] = vi_add_clamped_u16(keys[0][low % base], keys[1][low / base]);
    UNROLL_FULLY
    for (int u = 0; u < book->union_count; u++)
        nodes[halves + u] = vi_min_u16(nodes[book->unions[u][0]], nodes[book->unions[u][1]]);
    vi outer[MOST_NIBBLES];
    UNROLL_FULLY
    for (int top = 0; top < base; top++) {
        vi inner[MOST_NIBBLES];
        UNROLL_FULLY
        for (int k = 0; k < base; k++) {
            const int node = book->partners[top * base + k];
            const vi key =
                node == NO_PARTNERS ? vi_splat(-1) : vi_add_clamped_u16(nodes[node], keys[2][k]);
            inner[k] = k ? vi_min_u16(key, inner[k - 1]) : key;
        }
        const vi key = vi_add_clamped_u16(inner[base - 1], keys[3][top]);
        const vi place = place_of_least(inner, base);
        outer[top] = top ? vi_min_u16(key, outer[top - 1]) : key;
        upper[0] =
            top ? vi_select(vi_equal_i16(outer[top], outer[top - 1]), upper[0], place) : place;
    }
    upper[1] = place_of_least(outer, base);
    return outer[base - 1];
}

/* Exact for the small numbers here. */
INLINE vi quotient_i16(vi v, int divisor) {
    return vi_scale_u16(v, vi_splat_i16(UINT16_MAX / divisor + 1));
}

INLINE vi pattern_of(const codebook *book, vi low, const vi upper[2]) {
    const int base = nibble_count(book);
    const vi second = quotient_i16(low, base);
    const vi values[4] = {vi_sub_i16(low, vi_mul_i16(second, vi_splat_i16(base))), second, upper[0],
                          upper[1]};
    vi pattern = vi_splat(0);
    UNROLL
    for (int n = 0; n < 4; n++) {
        const vi nibble =
            book->digit_bits == 4 ? values[n] : vi_add_i16(values[n], quotient_i16(values[n], 3));
        pattern = vi_or(pattern, vi_shl(nibble, 4 * n));
    }
    return pattern;
}

/* The patterns. A weight's share of its entry's w is out of 2^15. Where even the best error is too
 * large for a key, the shares are cut until it fits. */
INLINE vi nearest_entries(const codebook *book, const vi *positions, const vi *shares) {
    vi smaller_shares[8];
    for (;;) {
        vi keys[4][MOST_NIBBLES], upper[2];
        UNROLL
        for (int n = 0; n < 4; n++) nibble_keys(book, positions, shares, n, keys[n]);
        const vi least = least_key(book, keys, upper);
        const vi too_large = vi_equal_i16(vi_or(least, vi_splat_i16(NUMBER_MASK)), vi_splat(-1));
        if (vi_all(vi_equal(too_large, vi_splat(0))))
            return pattern_of(book, vi_and(least, vi_splat_i16(NUMBER_MASK)), upper);
        for (int i = 0; i < entry_size(book); i++)
            smaller_shares[i] = vi_select(too_large, quotient_i16(shares[i], 4), shares[i]);
        shares = smaller_shares;
    }
}

/* Defines name_book, from its tables in formats/ and its levels. */
#define DEFINE_CODEBOOK(name, bits, ...)                                                           \
    static vi nearest_in_##name(const vi *positions, const vi *shares);                            \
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
    static vi nearest_in_##name(const vi *positions, const vi *shares) {                           \
        return nearest_entries(&name##_book, positions, shares);                                   \
    }
