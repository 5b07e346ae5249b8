/* A matrix product in 16-bit integers, which multiply twice as fast as floats.
 *
 * The left side's rows and the right side's columns are each scaled to a Euclidean length of about
 * 2^15, so no sum overflows. A result is off by about 1e-5 of the product of its two lengths. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "loops/arena.h"
#include "loops/product.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

/* The right side, strip by strip. A lane holds one column of two rows. */
typedef struct {
    vi (*pairs)[2];
    float *steps; /* the value of one unit, by column */
    size_t depth, columns;
} short_strips;

/* STRIP divides both sizes. */
static short_strips take_short_strips(arena *arena, size_t depth, size_t columns) {
    void *pairs = take(arena, depth * columns * sizeof(int16_t));
    return (short_strips){pairs, take_floats(arena, columns), depth, columns};
}

/* The left side, row by row. */
typedef struct {
    int16_t *values;
    float *steps;
} short_rows;

static short_rows take_short_rows(arena *arena, size_t rows, size_t depth) {
    void *values = take(arena, rows * depth * sizeof(int16_t));
    return (short_rows){values, take_floats(arena, rows)};
}

/* The added term makes up for squares that underflow. */
INLINE vf steps_for(vf squared_lengths) {
    return vf_scale(vf_sqrt(vf_add(squared_lengths, vf_splat(1e-32f))), 1.0f / (INT16_MAX - 1));
}

/* The matrix is finite. */
static void fill_short_strips(short_strips out, strips matrix) {
    for (size_t column = 0; column < out.columns; column += LANES) {
        vf squares = vf_zero();
        for (size_t k = 0; k < out.depth; k++)
            squares = vf_add(squares, vf_square(vf_load(element(matrix, k, column))));
        const vf steps = steps_for(squares), factors = vf_div(vf_splat(1), steps);
        vf_store(out.steps + column, steps);
        vi(*pair)[2] = out.pairs + column / STRIP * (out.depth / 2);
        for (size_t k = 0; k < out.depth; k += 2, pair++) {
            const vi first = vf_round(vf_mul(vf_load(element(matrix, k, column)), factors));
            const vi second = vf_round(vf_mul(vf_load(element(matrix, k + 1, column)), factors));
            (*pair)[column / LANES % 2] =
                vi_or(vi_and(first, vi_splat(0xFFFF)), vi_shl(second, 16));
        }
    }
}

/* Returns the row's step. */
static float fill_short_row(int16_t *out, const float *row, size_t depth) {
    vf low = vf_zero(), high = vf_zero();
    for (size_t k = 0; k < depth; k += STRIP) {
        low = vf_add(low, vf_square(vf_load(row + k)));
        high = vf_add(high, vf_square(vf_load(row + k + LANES)));
    }
    const float step = vf_first(steps_for(vf_add_across(vf_add(low, high))));
    for (size_t k = 0; k < depth; k += STRIP) {
        const vi a = vf_round(vf_scale(vf_load(row + k), 1 / step));
        const vi b = vf_round(vf_scale(vf_load(row + k + LANES), 1 / step));
        vi_store(out + k, vi_pack_i16(vi_low_halves(a, b), vi_high_halves(a, b)));
    }
    return step;
}

/* PRODUCT_ROWS rows, from `row`, times one strip. A plan outgrows the cache, so meanwhile each row
 * fetches a 32nd of the next strip. */
INLINE void strip_sums(vi sums[PRODUCT_ROWS][2], const int16_t *values, size_t row, vi (*strip)[2],
                       size_t depth) {
    const int16_t *left = values + row * depth;
    const uint8_t *next_strip = (const uint8_t *)(strip + depth / 2);
    /* The strip's even and odd vw: its two halves, or if one holds both, alternate pairs of rows.
     */
    vw partial[PRODUCT_ROWS][2];
    UNROLL
    for (size_t i = 0; i < PRODUCT_ROWS; i++) partial[i][0] = partial[i][1] = vw_splat(0);
    for (size_t k = 0; k < depth; k += 2 * WIDE, strip += WIDE) {
        prefetch_beyond(next_strip, (int)(row * depth + k * PRODUCT_ROWS));
        UNROLL
        for (size_t i = 0; i < 2 * PRODUCT_ROWS; i++) {
            const size_t odd = i % 2, ahead = odd * (WIDE - 1);
            int32_t pair;
            memcpy(&pair, left + i / 2 * depth + k + 2 * ahead, sizeof pair);
            vw *sum = &partial[i / 2][odd];
            *sum = vw_add_dot_i16(*sum, vw_splat(pair), vw_load(strip[ahead] + odd - ahead));
        }
    }
    UNROLL
    for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        vw_settle(&partial[i][0]), vw_settle(&partial[i][1]); /* or GCC keeps each sum twice */
        if (WIDE == 1) vw_store(sums[i], partial[i][0]), vw_store(sums[i] + 1, partial[i][1]);
        else vw_store(sums[i], vw_add(partial[i][0], partial[i][1]));
    }
}

/* out += left times right. Both are whole matrices by rows, whose count PRODUCT_ROWS divides. */
static void accumulate_short_product(float *out, const float *left, size_t rows, short_strips right,
                                     short_rows scratch) {
    const size_t depth = right.depth;
    for (size_t row = 0; row < rows; row++)
        scratch.steps[row] =
            fill_short_row(scratch.values + row * depth, left + row * depth, depth);
    for (size_t column = 0; column < right.columns; column += STRIP) {
        for (size_t row = 0; row < rows; row += PRODUCT_ROWS) {
            vi sums[PRODUCT_ROWS][2];
            strip_sums(sums, scratch.values, row, right.pairs + column / STRIP * (depth / 2),
                       depth);
            UNROLL
            for (size_t i = 0; i < 2 * PRODUCT_ROWS; i++) {
                const size_t here = row + i / 2, at = column + i % 2 * LANES;
                const vf value = vf_mul(vf_from_int(sums[i / 2][i % 2]), vf_load(right.steps + at));
                float *total = out + here * right.columns + at;
                vf_store(total, vf_mul_add(value, vf_splat(scratch.steps[here]), vf_load(total)));
            }
        }
    }
}
