/* Rounding groups of 8 weights to the exactly nearest entries of a codebook. */
#pragma once

#include <float.h>
#include <stdint.h>
#include <string.h>

#include "search/codebook.h"
#include "search/format.h"
#include "search/lanes.h"
#include "search/moments.h"
#include "search/nearest_entry.h"
#include "tile.h"
#include "vec/vec.h"

/* One group of 8 weights in each lane: its entries, and their fit. */
typedef struct {
    vi patterns[2], flags;
    moments moments;
} group_choice;

INLINE void choose_entries(const lane_tile *tile, const searched_format *format, int digit_bits,
                           const vf scales[], float shift, group_choice groups[GROUPS]) {
    const int size = 16 / digit_bits, per_group = GROUP / size, alphabet = digit_bits == 4 ? 8 : 3;
    const codebook *book = format->book;
    memset(groups, 0, GROUPS * sizeof *groups);
    for (int first = 0; first < RUN / size; first += BATCH_OF_ENTRIES) {
        vf costs[BATCH_OF_ENTRIES][4][16];
        vi patterns[BATCH_OF_ENTRIES];
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
            const int at = (first + e) * size;
            vf levels[8];
            UNROLL
            for (int v = 0; v < alphabet; v++)
                levels[v] = vf_scale(scales[at / format->span], (float)book->levels[v] + shift);
            nibble_costs(costs[e], tile->x + at, tile->w + at, levels, digit_bits);
        }
        nearest_entries(book, digit_bits, costs, patterns);
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
            const int at = (first + e) * size;
            group_choice *group = &groups[at / GROUP];
            group->patterns[(first + e) % per_group] = patterns[e];
            UNROLL
            for (int i = 0; i < size; i++) {
                const vi digit =
                    vi_and(vi_shr(patterns[e], i * digit_bits), vi_splat((1 << digit_bits) - 1));
                const vf q = vf_add(vf_from_int(vi_lookup(book->levels, digit)), vf_splat(shift));
                const vf wq = vf_mul(tile->w[at + i], q);
                group->moments.qq = vf_mul_add(wq, q, group->moments.qq);
                group->moments.qx = vf_mul_add(wq, tile->x[at + i], group->moments.qx);
            }
        }
    }
}

/* The best entries at these scales, for levels + shift. */
static void codebook_pass(const lane_tile *tile, const searched_format *format, const vf scales[],
                          float shift, group_choice groups[GROUPS]) {
    if (format->book->digit_bits == 4) choose_entries(tile, format, 4, scales, shift, groups);
    else choose_entries(tile, format, 2, scales, shift, groups);
}

INLINE moments sum_moments(const group_choice *groups, int count) {
    moments sum = groups[0].moments;
    for (int g = 1; g < count; g++)
        sum = (moments){vf_add(sum.qq, groups[g].moments.qq), vf_add(sum.qx, groups[g].moments.qx)};
    return sum;
}

static void adopt_groups(vi mask, group_choice *best, const group_choice *rivals, int count) {
    for (int g = 0; g < count; g++) {
        for (int k = 0; k < 2; k++)
            best[g].patterns[k] = vi_select(mask, rivals[g].patterns[k], best[g].patterns[k]);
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
    const int per_group = book->digit_bits / 2, per_run = GROUPS * per_group;
    for (int e = 0; e < per_run; e++) {
        int32_t patterns[LANES], flags[LANES], found[LANES] = {0};
        vi_store(patterns, groups[e / per_group].patterns[e % per_group]);
        vi_store(flags, groups[e / per_group].flags);
        for (int step = book->count / 2; step > 0; step /= 2) {
            UNROLL
            for (int run = 0; run < RUNS; run++)
                found[run] += step & -(book->patterns[found[run] + step] <= patterns[run]);
        }
        for (int run = 0; run < RUNS; run++) {
            codes->indices[run * per_run + e] = found[run];
            codes->flags[run * GROUPS + e / per_group] = flags[run];
        }
    }
}
