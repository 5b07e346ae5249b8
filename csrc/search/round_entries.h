/* Rounding groups of 8 weights to the nearest entries of a codebook. */
#pragma once

#include <float.h>
#include <stdint.h>

#include "search/codebook.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "search/nearest_entry.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

/* One group of 8 weights in each lane: its entries, and their fit. */
typedef struct {
    vi patterns, flags; /* the first pattern is the low short */
    moments moments;
} group_choice;

/* Rounded, and wrapped to shorts. Neither may affect the other: with feedback they are two rows. */
INLINE vi as_pair(vf first, vf second) {
    return vi_or(vi_and(vf_round(first), vi_splat(0xFFFF)), vi_shl(vf_round(second), 16));
}

/* Out of 2^15. With less, a weight's levels would all have the same error, and it would get any. */
enum { LEAST_SHARE = 64 };

INLINE void share_within_entries(lane_tile *tile, int size) {
    for (int first = 0; first < RUN; first += 2 * size) {
        const vf *w = tile->w + first;
        vf shares[2][GROUP];
        UNROLL
        for (int e = 0; e < 2; e++, w += size) {
            vf total = w[0];
            UNROLL
            for (int i = 1; i < size; i++) total = vf_add(total, w[i]);
            const vf per_w = vf_div(vf_splat(INT16_MAX - 1), total);
            UNROLL
            for (int i = 0; i < size; i++) shares[e][i] = vf_mul(w[i], per_w);
        }
        UNROLL
        for (int i = 0; i < size; i++)
            tile->shares[first / 2 + i] =
                vi_max_i16(as_pair(shares[0][i], shares[1][i]), vi_splat_i16(LEAST_SHARE));
    }
}

/* Readies a tile for passes, from its w. */
static void share_weights(lane_tile *tile, const codebook *book) {
    if (entry_size(book) == 4) share_within_entries(tile, 4);
    else share_within_entries(tile, GROUP);
}

/* Each weight in units of its scale, less the shift, in the layout of the shares. */
INLINE void find_positions(const lane_tile *tile, const searched_format *format, int size,
                           const vf scales[], int shift, vi positions[RUN / 2]) {
    const codebook *book = format->book;
    const int unit = position_unit(book), overshoot = OVERSHOOT * level_step(book);
    const vf lowest = vf_splat((float)((book->levels[0] + shift - overshoot) * unit));
    const vf highest = vf_splat((float)((top_level(book) + shift + overshoot) * unit));
    vf factors[GROUPS];
    UNROLL
    for (int g = 0; g < GROUPS; g++) {
        const vf scale = vf_max(scales[g * GROUP / format->span], vf_splat(0x1p-60f));
        factors[g] = vf_div(vf_splat((float)unit), scale);
    }
    UNROLL
    for (int k = 0; k < RUN / 2; k++) {
        const int i = k / size * 2 * size + k % size, j = i + size;
        const vi pair = as_pair(vf_clamp(vf_mul(tile->x[i], factors[i / GROUP]), lowest, highest),
                                vf_clamp(vf_mul(tile->x[j], factors[j / GROUP]), lowest, highest));
        positions[k] = vi_sub_i16(pair, vi_splat_i16(shift * unit));
    }
}

/* `levels` repeats itself where a digit has fewer than three bits. */
INLINE group_choice judge_group(const lane_tile *tile, int g, vi patterns, int digit_bits,
                                const float levels[8]) {
    moments sum = {vf_zero(), vf_zero()};
    UNROLL
    for (int i = 0; i < GROUP; i++) {
        const vf q = vf_lookup(levels, vi_shr(patterns, i * digit_bits));
        const vf wq = vf_mul(tile->w[g * GROUP + i], q);
        sum.qq = vf_mul_add(wq, q, sum.qq);
        sum.qx = vf_mul_add(wq, tile->x[g * GROUP + i], sum.qx);
    }
    return (group_choice){.patterns = patterns, .flags = vi_splat(0), .moments = sum};
}

INLINE void choose_entries(const lane_tile *tile, const searched_format *format, int digit_bits,
                           const vf scales[], int shift, group_choice groups[GROUPS]) {
    const codebook *book = format->book;
    const int size = 16 / digit_bits;
    float levels[8];
    vi positions[RUN / 2], pairs[GROUPS];
    UNROLL
    for (int v = 0; v < 8; v++) levels[v] = (float)(book->levels[v % (1 << digit_bits)] + shift);
    find_positions(tile, format, size, scales, shift, positions);
    for (int k = 0; k < RUN / 2 / size; k += WIDE)
        book->nearest(positions + k * size, tile->shares + k * size, pairs + k);
    UNROLL
    for (int g = 0; g < GROUPS; g++) {
        vi patterns = pairs[g * GROUP / 2 / size];
        if (size == GROUP) patterns = vi_and(vi_shr(patterns, g % 2 * 16), vi_splat(0xFFFF));
        groups[g] = judge_group(tile, g, patterns, digit_bits, levels);
    }
}

/* The best entries at these scales, for levels + shift. */
static void codebook_pass(const lane_tile *tile, const searched_format *format, const vf scales[],
                          int shift, group_choice groups[GROUPS]) {
    if (format->book->digit_bits == 4) choose_entries(tile, format, 4, scales, shift, groups);
    else choose_entries(tile, format, 2, scales, shift, groups);
}

INLINE moments sum_moments(const group_choice *groups, int count) {
    moments sum = groups[0].moments;
    for (int g = 1; g < count; g++)
        sum = (moments){vf_add(sum.qq, groups[g].moments.qq), vf_add(sum.qx, groups[g].moments.qx)};
    return sum;
}

INLINE moments part_moments(const group_choice groups[GROUPS], int part, int parts) {
    return parts == 1 ? sum_moments(groups, GROUPS) : sum_moments(groups + 2 * part, 2);
}

static void adopt_groups(vi mask, group_choice *best, const group_choice *rivals, int count) {
    for (int g = 0; g < count; g++) {
        best[g].patterns = vi_select(mask, rivals[g].patterns, best[g].patterns);
        best[g].flags = vi_select(mask, rivals[g].flags, best[g].flags);
        best[g].moments = select_moments(mask, rivals[g].moments, best[g].moments);
    }
}

static void pass_with_shifts(const lane_tile *tile, const searched_format *format,
                             const vf scales[], group_choice groups[GROUPS]) {
    codebook_pass(tile, format, scales, is_shifted(format) ? 1 - SHIFTED_CENTRE : 0, groups);
    if (!is_shifted(format)) return;
    const int sharing = format->signs == SHIFT_PER_RUN ? GROUPS : 1;
    group_choice lowered[GROUPS];
    codebook_pass(tile, format, scales, -1 - SHIFTED_CENTRE, lowered);
    for (int g = 0; g < GROUPS; g++) lowered[g].flags = vi_splat(1);
    for (int g = 0; g < GROUPS; g += sharing) {
        const vf scale = scales[g * GROUP / format->span];
        const vi better = vf_less(loss_at(sum_moments(lowered + g, sharing), scale),
                                  loss_at(sum_moments(groups + g, sharing), scale));
        adopt_groups(better, groups + g, lowered + g, sharing);
    }
}

/* Leaves magnitudes in the tile. Where the parity is odd, the weight that matters least gets the
 * wrong sign, and so a negative magnitude. */
static void take_signs(lane_tile *tile, sign_rule rule, vi signs[GROUPS]) {
    for (int g = 0; g < GROUPS; g++) {
        vf *x = tile->x + g * GROUP, least = vf_splat(FLT_MAX);
        vi bits = vi_splat(0), odd = vi_splat(0), cheapest = vi_splat(0);
        for (int i = 0; i < GROUP; i++) {
            const vi negative = vf_less(x[i], vf_zero());
            const vf cost = vf_mul(tile->w[g * GROUP + i], vf_abs(x[i]));
            bits = vi_or(bits, vi_and(negative, vi_splat(1 << i)));
            odd = vi_xor(odd, negative);
            cheapest = vi_select(vf_less(cost, least), vi_splat(1 << i), cheapest);
            least = vf_min(cost, least);
        }
        signs[g] = rule == EVEN_SIGNS ? vi_xor(bits, vi_and(odd, cheapest)) : bits;
        for (int i = 0; i < GROUP; i++) x[i] = vf_flip(x[i], vi_shl(vi_shr(signs[g], i), 31));
    }
}

/* Looks up each pattern's index. */
static void store_entries(const codebook *book, const group_choice groups[GROUPS],
                          tile_codes *codes) {
    for (int g = 0; g < GROUPS; g++) {
        uint32_t numbers[LANES];
        int32_t flags[LANES];
        vi_store(numbers, entry_numbers(book, groups[g].patterns));
        vi_store(flags, groups[g].flags);
        for (int run = 0, at = g; run < RUNS; run++, at += GROUPS) {
            codes->flags[at] = flags[run];
            if (entry_size(book) == GROUP) {
                codes->indices[at] = index_of_entry(book, numbers[run]);
            } else {
                codes->indices[2 * at] = index_of_entry(book, numbers[run] & 0xFFFF);
                codes->indices[2 * at + 1] = index_of_entry(book, numbers[run] >> 16);
            }
        }
    }
}
