/* Q4_K and Q5_K: fp16 d and dmin, 12 bytes of 6-bit c and m, Q5_K's plane of fifth bits, then 4-bit
 * planes. y = (d * c) * code - dmin * m. */

static const coding q4_k_coding = {.span = 32, .code_bits = 4, .has_offset = true};
static const coding q5_k_coding = {.span = 32, .code_bits = 5, .has_offset = true};

/* clang-format off */
static const affine_format q4_k_search = {
    .span = 32, .top_code = 15, .top_multiplier = 63, .emphasis = {0.4f, 0.1f},
    .efforts = {{{2, 14.2f, 1.3f}, {2, -0.22f, 0.44f}, 0, {1, 0, 0}, 0},
                {{3, 13.9f, 1}, {3, -0.31f, 0.31f}, 0, {2, 0, 1}, 2},
                {{15, 12.2f, 0.36f}, {7, -0.66f, 0.22f}, 2, {16, -0.5f, 0.3f}, 10}}};

static const affine_format q5_k_search = {
    .span = 32, .top_code = 31, .top_multiplier = 63, .emphasis = {0.5f, 0.1f},
    .efforts = {{{1, 30.6f, 0}, {3, -0.33f, 0.33f}, 0, {1, 0.3f, 0}, 0},
                {{3, 28.7f, 1.25f}, {2, -0.23f, 0.46f}, 0, {2, 0, 1}, 2},
                {{19, 26, 0.37f}, {5, -0.44f, 0.22f}, 2, {16, -0.5f, 0.3f}, 10}}};
/* clang-format on */

/* The first four c, and m, are the low 6 bits of a byte. The last four have their top 2 bits above
 * those, and their low 4 bits in the last four bytes. */
INLINE uint64_t six_bit_multipliers(uint32_t firsts, uint32_t nibbles) {
    return (firsts & 0x3F3F3F3F) | (uint64_t)((nibbles & 0x0F0F0F0F) | (firsts >> 2 & 0x30303030))
                                       << 32;
}

INLINE void unpack_affine_tile(const uint8_t *block, int code_bits, unpacked_tile *tile) {
    const uint64_t c = six_bit_multipliers(load_u32(block + 4), load_u32(block + 12));
    const uint64_t m = six_bit_multipliers(load_u32(block + 8), load_u32(block + 12) >> 4);
    scale_multipliers(tile->scales, load_f16(block), &c, 8);
    scale_multipliers(tile->offsets, -load_f16(block + 2), &m, 8);
    UNROLL
    for (int run = 0; run < RUNS; run++)
        tile->codes[run] = code_bits == 4 ? load_plane(block + 16, 4, run)
                                          : vb_or(load_plane(block + 48, 4, run),
                                                  vb_shl(load_plane(block + 16, 1, run), 4));
}

INLINE bool encode_affine_tile(const float *x, const encode_options *options,
                               const affine_format *format, int code_bits, uint8_t *out) {
    affine_result result;
    if (!search_affine_tile(x, options, format, &result)) return false;
    store_f16(out, vf_first(result.d));
    store_f16(out + 2, vf_first(result.minimum));
    UNROLL
    for (int j = 0; j < 4; j++) {
        out[4 + j] = (uint8_t)(result.c[j] | result.c[j + 4] >> 4 << 6);
        out[8 + j] = (uint8_t)(result.m[j] | result.m[j + 4] >> 4 << 6);
        out[12 + j] = (uint8_t)((result.c[j + 4] & 15) | result.m[j + 4] << 4);
    }
    if (code_bits == 5) store_planes(out + 16, 1, result.codes, 4);
    store_planes(out + (code_bits == 5 ? 48 : 16), 4, result.codes, 0);
    return true;
}

static void unpack_q4_k(const uint8_t *block, unpacked_tile *tile) {
    unpack_affine_tile(block, 4, tile);
}
static void unpack_q5_k(const uint8_t *block, unpacked_tile *tile) {
    unpack_affine_tile(block, 5, tile);
}

static bool encode_q4_k(const float *x, const encode_options *options, uint8_t *out) {
    return encode_affine_tile(x, options, &q4_k_search, 4, out);
}

static bool encode_q5_k(const float *x, const encode_options *options, uint8_t *out) {
    return encode_affine_tile(x, options, &q5_k_search, 5, out);
}
