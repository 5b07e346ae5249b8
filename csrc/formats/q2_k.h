/* Q2_K: 16 bytes of 4-bit c and m, 2-bit planes, fp16 d and dmin. y = (d * c) * code - dmin * m. */

static const coding q2_k_coding = {.span = 16, .code_bits = 2, .has_offset = true};

/* clang-format off */
static const affine_format q2_k_search = {
    .span = 16, .top_code = 3, .top_multiplier = 15, .emphasis = {1.0f, 0.1f},
    .efforts = {{{1, 3.4f, 0}, {2, -0.22f, 0.44f}, 0, {1, -0.2f, 0}, 0},
                {{2, 2.9f, 1.1f}, {2, -0.23f, 0.46f}, 1, {3, -0.4f, 0.5f}, 0},
                {{9, 2.2f, 0.35f}, {5, -0.5f, 0.25f}, 2, {10, -1, 0.3f}, 10}}};
/* clang-format on */

static void unpack_q2_k(const uint8_t *block, unpacked_tile *tile) {
    const vb c_then_m = vb_load_nibbles(block);
    scale_multipliers(tile->scales, load_f16(block + 80), &c_then_m, 16);
    scale_multipliers(tile->offsets, -load_f16(block + 82), (const uint8_t *)&c_then_m + 16, 16);
    UNROLL
    for (int run = 0; run < RUNS; run++) tile->codes[run] = load_plane(block + 16, 2, run);
}

static bool encode_q2_k(const float *x, const encode_options *options, uint8_t *out) {
    affine_result result;
    if (!search_affine_tile(x, options, &q2_k_search, &result)) return false;
    for (int j = 0; j < 16; j++) out[j] = (uint8_t)(result.c[j] | result.m[j] << 4);
    store_planes(out + 16, 2, result.codes, 0);
    store_f16(out + 80, vf_first(result.d));
    store_f16(out + 82, vf_first(result.minimum));
    return true;
}
