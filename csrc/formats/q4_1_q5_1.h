/* Q4_1 and Q5_1: fp16 d and m, then 32 codes. y = d * code + m. */

static const coding q4_1_coding = {.span = 32, .code_bits = 4, .has_offset = true};
static const coding q5_1_coding = {.span = 32, .code_bits = 5, .has_offset = true};

/* clang-format off */
static const affine_format q4_1_search = {
    .span = 32, .top_code = 15, .emphasis = {0.3f, 0.05f},
    .efforts = {{{2, 14.2f, 1.4f}, {2, -0.23f, 0.46f}, 1, {0, 0, 0}, 0},
                {{5, 13.2f, 0.85f}, {3, -0.33f, 0.33f}, 1, {0, 0, 0}, 0},
                {{17, 11.8f, 0.35f}, {7, -0.66f, 0.22f}, 2, {0, 0, 0}, 0}}};

static const affine_format q5_1_search = {
    .span = 32, .top_code = 31, .emphasis = {0.3f, 0.05f},
    .efforts = {{{2, 29.7f, 1.5f}, {2, -0.23f, 0.46f}, 1, {0, 0, 0}, 0},
                {{5, 27.6f, 1}, {3, -0.33f, 0.33f}, 0, {0, 0, 0}, 0},
                {{23, 25.4f, 0.35f}, {5, -0.44f, 0.22f}, 2, {0, 0, 0}, 0}}};
/* clang-format on */

INLINE void unpack_small_affine(const uint8_t *blocks, int code_bits, unpacked_tile *tile) {
    const int bytes = 4 + 4 * code_bits;
    unpack_block_scales(blocks, RUN, bytes, 0, tile->scales);
    unpack_block_scales(blocks, RUN, bytes, 2, tile->offsets);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = load_small_codes(blocks + run * bytes + 4, code_bits);
}

INLINE bool search_small_affine(const float *x, const encode_options *options,
                                const affine_format *format, int code_bits, uint8_t *out) {
    const int bytes = 4 + 4 * code_bits;
    affine_result result;
    if (!search_affine_blocks(x, options, format, &result)) return false;
    store_block_scale_pairs(out, bytes, result.d, result.minimum);
    for (int run = 0; run < RUNS; run++)
        store_small_codes(out + run * bytes + 4, code_bits, result.codes[run]);
    return true;
}

INLINE bool scan_small_affine(float_source x, int code_bits, uint8_t *out, rounding_rule *rule) {
    vf lo, hi;
    run_ranges(x, &lo, &hi);
    const vf d = vf_div(vf_abs(vf_sub(hi, lo)), vf_splat((float)((1 << code_bits) - 1)));
    vf_store(rule->factor, finite_reciprocal(d));
    vf_store(rule->shift, lo);
    store_block_scale_pairs(out, 4 + 4 * code_bits, d, lo);
    return vf_all_below(vf_max(vf_abs(lo), d), F16_OVERFLOW);
}

INLINE void round_small_affine(float_source x, int code_bits, const rounding_rule *rule, int run,
                               uint8_t *out) {
    const vf factor = vf_splat(rule->factor[run]), lo = vf_splat(rule->shift[run]);
    vi q[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        q[i] =
            vf_truncate(vf_mul_add(vf_sub(load_weights(x, i * LANES), lo), factor, vf_splat(0.5f)));
    store_small_codes(out + 4, code_bits, vb_narrow(q[0], q[1], q[2], q[3]));
}

DEFINE_FORMULA(q4_1, small_affine, 4, 20)
DEFINE_FORMULA(q5_1, small_affine, 5, 24)

static void unpack_q4_1(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_affine(blocks, 4, tile);
}
static void unpack_q5_1(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_affine(blocks, 5, tile);
}

static bool encode_q4_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_affine(x, options, &q4_1_search, 4, out)
                                 : formula_q4_1(from_f32(x), 1, out) == 1;
}

static bool encode_q5_1(const float *x, const encode_options *options, uint8_t *out) {
    return wants_search(options) ? search_small_affine(x, options, &q5_1_search, 5, out)
                                 : formula_q5_1(from_f32(x), 1, out) == 1;
}
