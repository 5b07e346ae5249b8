/* Q4_1 and Q5_1: fp16 d and m, then 32 codes. y = d * code + m. */

static const coding q4_1_coding = {.span = 32, .code_bits = 4, .has_offset = true};
static const coding q5_1_coding = {.span = 32, .code_bits = 5, .has_offset = true};

static const affine_format q4_1_search = {
    .span = 32, .top_code = 15, .emphasis = {0.1f, 0.1f},
    .efforts = {{{2, 14.8f, 0.7f}, {2, -0.2f, 0.4f}, 1, {0, 0, 0}, 0},
                {{5, 14.2f, 0.5f}, {3, -0.33f, 0.33f}, 1, {0, 0, 0}, 0},
                {{17, 13.0f, 0.25f}, {9, -0.8f, 0.2f}, 2, {0, 0, 0}, 0}}};

static const affine_format q5_1_search = {
    .span = 32, .top_code = 31, .emphasis = {0.1f, 0.1f},
    .efforts = {{{2, 30.6f, 0.7f}, {2, -0.2f, 0.4f}, 1, {0, 0, 0}, 0},
                {{5, 29.8f, 0.5f}, {3, -0.33f, 0.33f}, 1, {0, 0, 0}, 0},
                {{21, 27.5f, 0.25f}, {7, -0.6f, 0.2f}, 2, {0, 0, 0}, 0}}};

INLINE void unpack_small_affine(const uint8_t *blocks, int code_bits, unpacked_tile *tile) {
    const int bytes = 4 + 4 * code_bits;
    unpack_block_scales(blocks, RUN, bytes, 0, tile->scales);
    unpack_block_scales(blocks, RUN, bytes, 2, tile->offsets);
    UNROLL for (int run = 0; run < RUNS; run++) tile->codes[run] = load_small_codes(blocks + run * bytes + 4, code_bits);
}

INLINE bool search_small_affine(const float *x, const encode_options *options, const affine_format *format,
                                int code_bits, uint8_t *out) {
    const int bytes = 4 + 4 * code_bits;
    affine_result result;
    if (!search_affine_blocks(x, options, format, &result)) return false;
    store_block_scales(out, bytes, 0, result.d);
    store_block_scales(out, bytes, 2, result.minimum);
    for (int run = 0; run < RUNS; run++) store_small_codes(out + run * bytes + 4, code_bits, result.codes[run]);
    return true;
}

INLINE bool round_small_affine(const float *x, int code_bits, uint8_t *out) {
    const int bytes = 4 + 4 * code_bits, top = (1 << code_bits) - 1;
    vf lo, hi;
    if (!run_ranges(x, &lo, &hi)) return false;
    const vf d = vf_div(vf_abs(vf_sub(hi, lo)), vf_splat((float)top));
    if (!vf_all_below(vf_max(d, vf_abs(lo)), F16_OVERFLOW)) return false;
    float factors[RUNS], minima[RUNS];
    vf_store(factors, finite_reciprocal(d));
    vf_store(minima, lo);
    store_block_scales(out, bytes, 0, d);
    store_block_scales(out, bytes, 2, lo);
    for (int run = 0; run < RUNS; run++, x += RUN) {
        vi q[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const vf above = vf_sub(vf_load(x + i * LANES), vf_splat(minima[run]));
            q[i] = vf_truncate(vf_mul_add(above, vf_splat(factors[run]), vf_splat(0.5f)));
        }
        store_small_codes(out + run * bytes + 4, code_bits, vb_narrow(q[0], q[1], q[2], q[3]));
    }
    return true;
}

static void unpack_q4_1(const uint8_t *blocks, unpacked_tile *tile) { unpack_small_affine(blocks, 4, tile); }
static void unpack_q5_1(const uint8_t *blocks, unpacked_tile *tile) { unpack_small_affine(blocks, 5, tile); }

static bool encode_q4_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_affine(x, options, &q4_1_search, 4, out) : round_small_affine(x, 4, out);
}

static bool encode_q5_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_affine(x, options, &q5_1_search, 5, out) : round_small_affine(x, 5, out);
}
