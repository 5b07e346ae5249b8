/* Q4_0 and Q5_0: an fp16 d, then 32 codes. y = d * (code - half the range). */

static const coding q4_0_coding = {.span = 32, .code_bits = 4, .bias = 8};
static const coding q5_0_coding = {.span = 32, .code_bits = 5, .bias = 16};

static const symmetric_format q4_0_search = {
    .span = 32, .lowest = -8, .highest = 7, .emphasis = {0.1f, 0.1f},
    .efforts = {{{3, -7.4f, -0.6f}, {0, 0, 0}, 0, {0, 0, 0}, 0},
                {{8, -6.6f, -0.35f}, {2, 6.8f, 0.5f}, 1, {0, 0, 0}, 0},
                {{32, -6.0f, -0.125f}, {16, 6.0f, 0.15f}, 2, {0, 0, 0}, 0}}};

static const symmetric_format q5_0_search = {
    .span = 32, .lowest = -16, .highest = 15, .emphasis = {0.1f, 0.1f},
    .efforts = {{{3, -15.2f, -0.6f}, {0, 0, 0}, 0, {0, 0, 0}, 0},
                {{8, -14.2f, -0.37f}, {1, 15.2f, 0}, 1, {0, 0, 0}, 0},
                {{32, -12.8f, -0.15f}, {12, 13.5f, 0.2f}, 2, {0, 0, 0}, 0}}};

/* Q4_0, Q4_1, Q5_0 and Q5_1 have a formula, which gives ggml's bytes, and a search. */
INLINE bool wants_search(const encode_options *options) { return options->importance || options->effort == GGMLQ_BEST; }

INLINE void unpack_small_symmetric(const uint8_t *blocks, int code_bits, unpacked_tile *tile) {
    const int bytes = 2 + 4 * code_bits;
    unpack_block_scales(blocks, RUN, bytes, 0, tile->scales);
    UNROLL for (int run = 0; run < RUNS; run++) tile->codes[run] = load_small_codes(blocks + run * bytes + 2, code_bits);
}

INLINE bool search_small_symmetric(const float *x, const encode_options *options, const symmetric_format *format,
                                   int code_bits, uint8_t *out) {
    const int bytes = 2 + 4 * code_bits;
    symmetric_result result;
    if (!search_symmetric_blocks(x, options, format, &result)) return false;
    store_block_scales(out, bytes, 0, result.d);
    for (int run = 0; run < RUNS; run++) store_small_codes(out + run * bytes + 2, code_bits, result.codes[run]);
    return true;
}

INLINE bool round_small_symmetric(const float *x, int code_bits, uint8_t *out) {
    const int bytes = 2 + 4 * code_bits, half = 1 << (code_bits - 1);
    const vf d = vf_scale(signed_peaks(x), -1 / (float)half), r = finite_reciprocal(d);
    if (!vf_all_below(d, F16_OVERFLOW)) return false;
    float factors[RUNS], biases[RUNS];
    vf_store(factors, r);
    vf_store(biases, vf_select(too_small_to_invert(d, r), vf_zero(), vf_splat((float)half + 0.5f)));
    store_block_scales(out, bytes, 0, d);
    for (int run = 0; run < RUNS; run++, x += RUN) {
        vi q[4];
        UNROLL for (int i = 0; i < 4; i++)
            q[i] = vf_truncate(vf_mul_add(vf_load(x + i * LANES), vf_splat(factors[run]), vf_splat(biases[run])));
        store_small_codes(out + run * bytes + 2, code_bits, vb_min(vb_narrow(q[0], q[1], q[2], q[3]), vb_splat(2 * half - 1)));
    }
    return true;
}

static void unpack_q4_0(const uint8_t *blocks, unpacked_tile *tile) { unpack_small_symmetric(blocks, 4, tile); }
static void unpack_q5_0(const uint8_t *blocks, unpacked_tile *tile) { unpack_small_symmetric(blocks, 5, tile); }

static bool encode_q4_0(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_symmetric(x, options, &q4_0_search, 4, out) : round_small_symmetric(x, 4, out);
}

static bool encode_q5_0(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_symmetric(x, options, &q5_0_search, 5, out) : round_small_symmetric(x, 5, out);
}
