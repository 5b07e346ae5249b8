/* Groups of 8 from an 11-bit codebook of -1, 0 and 1, shifted by 1/8 up or down.
 *   IQ1_S: fp16 d, 32 low index bytes, a word per run of top index bits, 3-bit scale and shift
 *   IQ1_M: 32 low index bytes, 32 nibbles of top index bits and shift, four words of four 3-bit
 *          scales and a nibble of d
 * As in all codebook formats, a code is the weight's digit, plus 8 if its sign or shift bit is set.
 */

static const codebook iq1_book = {iq1_patterns, 2048, 2, {0, 8, 16}};
static const int8_t iq1_levels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
static const coding iq1_s_coding = {.span = 32, .code_bits = 4, .levels = iq1_levels};
static const coding iq1_m_coding = {.span = 16, .code_bits = 4, .levels = iq1_levels};

/* GPU kernels form 1.125 * d * 15 in fp16. */
#define IQ1_LARGEST_D 3880.0f

/* clang-format off */
static const codebook_format iq1_s_search = {
    .book = &iq1_book, .span = 32, .signs = SHIFT_PER_RUN, .unit = 0.125f, .top_multiplier = 15,
    .per_rms = 0.14f, .per_peak = 0, .largest_d = IQ1_LARGEST_D, .emphasis = {0.5f, 0.1f},
    .efforts = {{{1, 0.95f, 0}, 0, {4, 15, 0.5f}, 1},
                {{2, 0.8f, 0.25f}, 0, {8, 13.5f, 0.5f}, 1},
                {{3, 0.7f, 0.2f}, 1, {16, 12, 0.3f}, 2}}};

static const codebook_format iq1_m_search = {
    .book = &iq1_book, .span = 16, .signs = SHIFT_PER_GROUP, .unit = 0.125f, .top_multiplier = 15,
    .per_rms = 0.14f, .per_peak = 0, .largest_d = IQ1_LARGEST_D, .emphasis = {0.5f, 0.1f},
    .efforts = {{{1, 0.95f, 0}, 0, {4, 15, 0.5f}, 1},
                {{2, 0.8f, 0.25f}, 0, {8, 13.5f, 0.5f}, 2},
                {{5, 0.6f, 0.17f}, 1, {16, 12, 0.3f}, 3}}};
/* clang-format on */

typedef struct {
    uint16_t patterns[TILE / 4];
    uint8_t flags[TILE / GROUP];
} codebook_entries;

INLINE void unpack_entries(const codebook_entries *entries, int digit_bits, unpacked_tile *tile) {
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        const vb digits = digit_bits == 2
                              ? spread_two_bit_fields(entries->patterns + run / 2 * 8, run % 2)
                              : spread_nibbles(entries->patterns + run * 8);
        tile->codes[run] = vb_or(
            digits, vb_and(vb_from_bits(load_u32(entries->flags + run * GROUPS)), vb_splat(8)));
    }
}

INLINE float odd_multiple(float step, unsigned scale) { return step * (float)(int)(2 * scale + 1); }

static void unpack_iq1_s(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.125f;
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        const unsigned word = load_u16(block + 34 + 2 * run);
        tile->scales[run] = odd_multiple(step, word >> 12 & 7);
        store_u32(entries.flags + run * GROUPS, 0u - (word >> 15));
        UNROLL
        for (int l = 0; l < GROUPS; l++)
            entries.patterns[run * GROUPS + l] =
                iq1_patterns[block[2 + run * GROUPS + l] | (word >> 3 * l & 7) << 8];
    }
    unpack_entries(&entries, 2, tile);
}

static bool encode_iq1_s(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq1_s_search, &result)) return false;
    store_f16(out, result.d);
    pack_fields(out + 2, 8, result.indices, 32, 0);
    for (int run = 0; run < RUNS; run++) {
        int32_t word = result.scales[run] << 12 | result.flags[run * GROUPS] << 15;
        for (int l = 0; l < GROUPS; l++) word |= result.indices[run * GROUPS + l] >> 8 << 3 * l;
        store_u16(out + 34 + 2 * run, (uint32_t)word);
    }
    return true;
}

static void unpack_iq1_m(const uint8_t *block, unpacked_tile *tile) {
    const uint64_t words = load_u64(block + 48);
    const uint16_t d = (uint16_t)((words >> 12 & 0xF) | (words >> 24 & 0xF0) |
                                  (words >> 36 & 0xF00) | (words >> 48 & 0xF000));
    const float step = load_f16(&d) * 0.125f;
    codebook_entries entries;
    UNROLL
    for (int j = 0; j < 16; j++) {
        tile->scales[j] = odd_multiple(step, words >> (j / 4 * 16 + j % 4 * 3) & 7);
        UNROLL
        for (int g = 2 * j; g < 2 * j + 2; g++) {
            const unsigned nibble = get_field(block + 32, 4, g);
            entries.patterns[g] = iq1_patterns[block[g] | (nibble & 7) << 8];
            entries.flags[g] = (uint8_t)(0u - (nibble >> 3));
        }
    }
    unpack_entries(&entries, 2, tile);
}

static bool encode_iq1_m(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    uint16_t d;
    uint64_t words = 0;
    if (!search_codebook(x, options, &iq1_m_search, &result)) return false;
    for (int g = 0; g < 32; g++) result.indices[g] |= result.flags[g] << 11;
    pack_fields(out, 8, result.indices, 32, 0);
    pack_fields(out + 32, 4, result.indices, 32, 8);
    store_f16(&d, result.d);
    for (int j = 0; j < 16; j++) words |= (uint64_t)result.scales[j] << (j / 4 * 16 + j % 4 * 3);
    for (int n = 0; n < 4; n++) words |= (uint64_t)(d >> 4 * n & 15) << (16 * n + 12);
    store_u64(out + 48, words);
    return true;
}
