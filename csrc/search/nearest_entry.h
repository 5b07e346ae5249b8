/* The exactly nearest entry of a codebook, for eight groups of weights at once.
 *
 * An entry is a 16-bit pattern of digits, and its error is the sum of its two bytes' errors. The
 * patterns are sorted, so those with one high byte are adjacent, and each costs one minimum. */
#pragma once

#include <float.h>
#include <stdint.h>

#include "search/codebook.h"
#include "vec/vec.h"

enum { BATCH_OF_ENTRIES = 4 };

/* costs[n][v]: the error if nibble n of an entry's pattern is v. */
INLINE void nibble_costs(vf costs[4][16], const vf *x, const vf *w, const vf *levels,
                         int digit_bits) {
    for (int n = 0; n < 4; n++) {
        if (digit_bits == 4) {
            UNROLL
            for (int v = 0; v < 8; v++)
                costs[n][v] = vf_mul(w[n], vf_square(vf_sub(x[n], levels[v])));
            continue;
        }
        vf digits[2][3];
        UNROLL
        for (int k = 0; k < 6; k++) {
            const int i = 2 * n + k / 3;
            digits[k / 3][k % 3] = vf_mul(w[i], vf_square(vf_sub(x[i], levels[k % 3])));
        }
        UNROLL
        for (int k = 0; k < 9; k++)
            costs[n][k % 3 + k / 3 * 4] = vf_add(digits[0][k % 3], digits[1][k / 3]);
    }
}

/* Errors are not negative, so they compare as integers, and their low 8 bits carry the low byte. */
INLINE void nearest_entries(const codebook *book, int digit_bits, vf costs[BATCH_OF_ENTRIES][4][16],
                            vi patterns[BATCH_OF_ENTRIES]) {
    enum { LARGEST_BYTE = 0xAA };
    const int nibbles = digit_bits == 4 ? 8 : 9;
    vi low_keys[LARGEST_BYTE + 1][BATCH_OF_ENTRIES];
    vf least[BATCH_OF_ENTRIES];
    for (int j = 0; j < nibbles; j++) {
        UNROLL
        for (int i = 0; i < nibbles; i++) {
            const int low = digit_bits == 4 ? i : i + i / 3, high = digit_bits == 4 ? j : j + j / 3;
            UNROLL
            for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
                const vi cost = vf_bits(vf_add(costs[e][0][low], costs[e][1][high]));
                low_keys[16 * high + low][e] =
                    vi_or(vi_and(cost, vi_splat(~0xFF)), vi_splat(16 * high + low));
            }
        }
    }
    UNROLL
    for (int e = 0; e < BATCH_OF_ENTRIES; e++)
        least[e] = vf_splat(FLT_MAX), patterns[e] = vi_splat(0);
    for (const uint16_t *entry = book->patterns; *entry != END_OF_CODEBOOK;) {
        const int first = *entry & 0xFF00;
        vi keys[BATCH_OF_ENTRIES];
        UNROLL
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) keys[e] = low_keys[*entry - first][e];
        for (int low; (low = *++entry - first) <= 0xFF;) {
            UNROLL
            for (int e = 0; e < BATCH_OF_ENTRIES; e++) keys[e] = vi_min(keys[e], low_keys[low][e]);
        }
        UNROLL
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
            const vf cost = vf_add(vf_from_bits(keys[e]),
                                   vf_add(costs[e][2][first >> 8 & 15], costs[e][3][first >> 12]));
            const vi pattern = vi_or(vi_and(keys[e], vi_splat(0xFF)), vi_splat(first));
            patterns[e] = vi_select(vf_less(cost, least[e]), pattern, patterns[e]);
            least[e] = vf_min(cost, least[e]);
        }
    }
}
