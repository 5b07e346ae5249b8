/* Sub-blocks of 16 with a signed multiplier c. y = (d * c) * (code - half the range).
 *   Q3_K: a plane of top bits, 2-bit planes, 12 bytes of 6-bit c + 32, fp16 d
 *   Q6_K: 128 bytes of nibbles, 2-bit planes of top bits, 16 bytes of c, fp16 d */

static const coding q3_k_coding = {.span = 16, .code_bits = 3, .bias = 4};
static const coding q6_k_coding = {.span = 16, .code_bits = 6, .bias = 32};

/* clang-format off */
static const symmetric_format q3_k_search = {
    .span = 16, .lowest = -4, .highest = 3, .multipliers = {-32, 31, 1}, .emphasis = {0.8f, 0.05f},
    .efforts = {{{3, -3.9f, -0.6f}, {1, 3.2f, 0}, 0, {1, -32, 0}, 0},
                {{6, -3.5f, -0.5f}, {3, 2.9f, 0.7f}, 1, {4, -32.7f, 0.9f}, 2},
                {{16, -2.8f, -0.24f}, {10, 2.4f, 0.3f}, 2, {16, -33, 0.3f}, 3}}};

static const symmetric_format q6_k_search = {
    .span = 16, .lowest = -32, .highest = 31, .multipliers = {-128, 127, 1}, .emphasis = {2.0f, 0.1f},
    .efforts = {{{3, -31, -0.75f}, {0, 0, 0}, 0, {1, -128, 0}, 0},
                {{10, -27, -0.65f}, {0, 0, 0}, 0, {4, -128, 1}, 0},
                {{40, -22, -0.28f}, {4, 29.5f, 0.6f}, 1, {16, -128, 0.6f}, 3}}};
/* clang-format on */

static void unpack_q3_k(const uint8_t *block, unpacked_tile *tile) {
    const uint64_t low = load_u64(block + 96), top = load_u32(block + 104),
                   tops = top | top >> 2 << 32;
    const uint64_t nibbles = 15 * EACH_BYTE, fifth_and_sixth = 0x30 * EACH_BYTE;
    const vb raised = vb_from_words((low & nibbles) | (tops << 4 & fifth_and_sixth),
                                    (low >> 4 & nibbles) | (tops & fifth_and_sixth), 0, 0);
    const vb c = vb_sub(raised, vb_splat(32));
    scale_multipliers(tile->scales, load_f16(block + 108), &c, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] =
            vb_or(load_plane(block + 32, 2, run), vb_shl(load_plane(block, 1, run), 2));
}

static bool encode_q3_k(const float *x, const encode_options *options, uint8_t *out) {
    symmetric_result result;
    uint8_t scales[12] = {0};
    if (!search_symmetric_tile(x, options, &q3_k_search, &result)) return false;
    store_planes(out, 1, result.codes, 2);
    store_planes(out + 32, 2, result.codes, 0);
    UNROLL
    for (int j = 0; j < 16; j++) {
        const int raised = result.multipliers[j] + 32;
        scales[j % 8] |= (uint8_t)((raised & 15) << j / 8 * 4);
        scales[8 + j % 4] |= (uint8_t)(raised >> 4 << j / 4 * 2);
    }
    memcpy(out + 96, scales, sizeof scales);
    store_f16(out + 108, vf_first(result.d));
    return true;
}

/* Q6_K pairs the nibbles of runs that are two apart. */
INLINE int q6_k_nibble_run(int run) { return (run & 4) | (run & 1) << 1 | (run >> 1 & 1); }

static void unpack_q6_k(const uint8_t *block, unpacked_tile *tile) {
    scale_multipliers(tile->scales, load_f16(block + 208), block + 192, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = vb_or(load_plane(block, 4, q6_k_nibble_run(run)),
                                 vb_shl(load_plane(block + 128, 2, run), 4));
}

static bool encode_q6_k(const float *x, const encode_options *options, uint8_t *out) {
    symmetric_result result;
    vb paired[RUNS];
    if (!search_symmetric_tile(x, options, &q6_k_search, &result)) return false;
    UNROLL
    for (int run = 0; run < RUNS; run++) paired[q6_k_nibble_run(run)] = result.codes[run];
    store_planes(out, 4, paired, 0);
    store_planes(out + 128, 2, result.codes, 4);
    for (int j = 0; j < 16; j++) out[192 + j] = (uint8_t)result.multipliers[j];
    store_f16(out + 208, vf_first(result.d));
    return true;
}
