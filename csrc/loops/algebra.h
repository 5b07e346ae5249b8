/* The matrix arithmetic behind checkpoints, merged adapters and estimated importance. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "extremes.h"
#include "tile.h"
#include "vec/vec.h"

static void add_product(float *matrix, const float *left, const float *right, size_t rows,
                        size_t rank, size_t columns) {
    const size_t whole = columns - columns % RUN;
    for (size_t column = 0; column < whole; column += RUN) { /* a strip of `right` stays in cache */
        for (size_t row = 0; row < rows; row++) {
            float *out = matrix + row * columns + column;
            vf sums[4] = {vf_zero(), vf_zero(), vf_zero(), vf_zero()};
            for (size_t k = 0; k < rank; k++) {
                const float *strip = right + k * columns + column;
                UNROLL
                for (int i = 0; i < 4; i++)
                    sums[i] = vf_mul_add(vf_splat(left[row * rank + k]), vf_load(strip + i * LANES),
                                         sums[i]);
            }
            UNROLL
            for (int i = 0; i < 4; i++)
                vf_store(out + i * LANES, vf_add(vf_load(out + i * LANES), sums[i]));
        }
    }
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = whole; column < columns; column++) {
            float sum = 0;
            for (size_t k = 0; k < rank; k++)
                sum += left[row * rank + k] * right[k * columns + column];
            matrix[row * columns + column] += sum;
        }
    }
}

INLINE float energy_of(float_source row, const float *weights, size_t columns) {
    vf sums[4] = {vf_zero(), vf_zero(), vf_zero(), vf_zero()};
    for (; columns >= RUN; columns -= RUN, weights += RUN, row = advanced(row, RUN)) {
        UNROLL
        for (int i = 0; i < 4; i++)
            sums[i] = vf_mul_add(vf_square(load_weights(row, i * LANES)),
                                 vf_load(weights + i * LANES), sums[i]);
    }
    float sum = vf_first(vf_add_across(vf_add(vf_add(sums[0], sums[1]), vf_add(sums[2], sums[3]))));
    for (size_t column = 0; column < columns; column++, row = advanced(row, 1)) {
        uint8_t alone[sizeof(vf)] = {0};
        memcpy(alone, row.data, (size_t)width_of(row.type));
        const float x = vf_first(load_weights((float_source){alone, row.type}, 0));
        sum += x * x * weights[column];
    }
    return sum;
}

static void row_energies(weight_run matrix, const float *weights, size_t columns, float *energies) {
    const int type = matrix.format->id;
    for (size_t at = 0; at < matrix.count; at += columns) {
        const uint8_t *row = matrix.data + at * matrix.format->block_bytes;
        *energies++ = type == f16_id    ? energy_of((float_source){row, f16_id}, weights, columns)
                      : type == bf16_id ? energy_of((float_source){row, bf16_id}, weights, columns)
                                        : energy_of((float_source){row, f32_id}, weights, columns);
    }
}

/* A square of one vector's width. Items of 2 bytes are moved as pairs, and then unzipped. */
INLINE void transpose_square(const uint8_t *in, size_t stride, uint8_t *out, size_t out_stride,
                             size_t item_bytes) {
    const size_t per_lane = 4 / item_bytes;
    vi squares[2][LANES];
    for (size_t k = 0; k < per_lane; k++) {
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            squares[k][i] = vi_load(in + (i * per_lane + k) * stride);
        vi_transpose(squares[k]);
    }
    UNROLL
    for (size_t i = 0; i < LANES; i++) {
        if (per_lane == 1) {
            vi_store(out + i * out_stride, squares[0][i]);
            continue;
        }
        const vi even = squares[0][i], odd = squares[1][i], low = vi_splat(0xFFFF);
        vi_store(out + 2 * i * out_stride, vi_or(vi_and(even, low), vi_shl(odd, 16)));
        vi_store(out + (2 * i + 1) * out_stride,
                 vi_or(vi_shr(even, 16), vi_and(odd, vi_splat(~0xFFFF))));
    }
}

INLINE void transpose_items(const uint8_t *matrix, size_t stride, uint8_t *out, size_t out_stride,
                            size_t rows, size_t columns, size_t item_bytes) {
    const size_t side = sizeof(vi) / item_bytes, strip = 8 * side; /* whole cache lines of `out` */
    const size_t whole_rows = rows - rows % side, whole_columns = columns - columns % side;
    for (size_t top = 0; top < whole_rows; top += strip)
        for (size_t column = 0; column < whole_columns; column += side)
            for (size_t row = top; row < top + strip && row < whole_rows; row += side)
                transpose_square(matrix + row * stride + column * item_bytes, stride,
                                 out + column * out_stride + row * item_bytes, out_stride,
                                 item_bytes);
    for (size_t row = 0; row < rows; row++)
        for (size_t column = row < whole_rows ? whole_columns : 0; column < columns; column++)
            memcpy(out + column * out_stride + row * item_bytes,
                   matrix + row * stride + column * item_bytes, item_bytes);
}

static void transpose(const uint8_t *matrix, size_t stride, uint8_t *out, size_t out_stride,
                      size_t rows, size_t columns, size_t item_bytes) {
    if (item_bytes == 2) transpose_items(matrix, stride, out, out_stride, rows, columns, 2);
    else transpose_items(matrix, stride, out, out_stride, rows, columns, 4);
}
