/* The matrix arithmetic behind merged adapters and estimated importance. */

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

static void row_energies(const float *matrix, const float *weights, size_t rows, size_t columns,
                         float *energies) {
    for (size_t row = 0; row < rows; row++, matrix += columns) {
        vf sums[4] = {vf_zero(), vf_zero(), vf_zero(), vf_zero()};
        size_t column = 0;
        for (; column + RUN <= columns; column += RUN) {
            UNROLL
            for (size_t i = 0; i < 4; i++)
                sums[i] = vf_mul_add(vf_square(vf_load(matrix + column + i * LANES)),
                                     vf_load(weights + column + i * LANES), sums[i]);
        }
        float sum =
            vf_first(vf_add_across(vf_add(vf_add(sums[0], sums[1]), vf_add(sums[2], sums[3]))));
        for (; column < columns; column++) sum += matrix[column] * matrix[column] * weights[column];
        energies[row] = sum;
    }
}
