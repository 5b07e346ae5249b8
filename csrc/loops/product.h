/* Error feedback's matrix product in floats. Each sum runs in index order. */
#pragma once

#include <stddef.h>

#include "vec/vec.h"

enum { STRIP = 2 * LANES, PRODUCT_ROWS = 4 };

/* A matrix in strips of STRIP columns. */
typedef struct {
    float *data;
    size_t row_step, strip_step;
} strips;

INLINE strips row_major(float *data, size_t columns) { return (strips){data, columns, STRIP}; }

/* Each strip lies in one piece, which is the quickest form for a product's right side. */
INLINE strips strip_major(float *data, size_t rows) { return (strips){data, STRIP, rows * STRIP}; }

INLINE float *element(strips matrix, size_t row, size_t column) {
    return matrix.data + row * matrix.row_step + column / STRIP * matrix.strip_step +
           column % STRIP;
}

/* out (rows x columns) += left (rows x depth, `left_step` apart) times right (depth x columns).
 * PRODUCT_ROWS divides the rows, and STRIP the columns. */
static void accumulate_product(strips out, const float *left, size_t left_step, strips right,
                               size_t rows, size_t depth, size_t columns) {
    for (size_t column = 0; column < columns; column += STRIP) {
        for (size_t row = 0; row < rows; row += PRODUCT_ROWS) {
            const float *factors = left + row * left_step, *strip = element(right, 0, column);
            vf low[PRODUCT_ROWS], high[PRODUCT_ROWS];
            UNROLL
            for (size_t i = 0; i < PRODUCT_ROWS; i++) {
                low[i] = vf_load(element(out, row + i, column));
                high[i] = vf_load(element(out, row + i, column) + LANES);
            }
            for (size_t k = 0; k < depth; k++, strip += right.row_step) {
                const vf a = vf_load(strip), b = vf_load(strip + LANES);
                UNROLL
                for (size_t i = 0; i < PRODUCT_ROWS; i++) {
                    const vf factor = vf_splat(factors[i * left_step + k]);
                    low[i] = vf_mul_add(factor, a, low[i]);
                    high[i] = vf_mul_add(factor, b, high[i]);
                }
            }
            UNROLL
            for (size_t i = 0; i < PRODUCT_ROWS; i++) {
                vf_store(element(out, row + i, column), low[i]);
                vf_store(element(out, row + i, column) + LANES, high[i]);
            }
        }
    }
}

/* In these three, LANES divides the count. */
INLINE float dot(const float *a, const float *b, size_t count) {
    vf sum = vf_zero();
    for (size_t i = 0; i < count; i += LANES) sum = vf_mul_add(vf_load(a + i), vf_load(b + i), sum);
    return vf_first(vf_add_across(sum));
}

INLINE void add_multiple(float *out, float factor, const float *values, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        vf_store(out + i, vf_mul_add(vf_splat(factor), vf_load(values + i), vf_load(out + i)));
}

INLINE void set_multiple(float *out, float factor, const float *values, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        vf_store(out + i, vf_scale(vf_load(values + i), factor));
}
