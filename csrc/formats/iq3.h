/* Groups of 4 magnitudes from a codebook, with signs. Each block starts with an fp16 d.
 *   IQ3_XXS: 64 index bytes, a word per run of four 7-bit signs and the scale
 *   IQ3_S:   64 low index bytes, 64 top index bits, 32 sign bytes, 8 scale nibbles */

static const codebook iq3_xxs_book = {iq3_xxs_patterns, 256, 4, {4, 12, 20, 28, 36, 44, 52, 62}};
static const codebook iq3_s_book = {iq3_s_patterns, 512, 4, {1, 3, 5, 7, 9, 11, 13, 15}};
static const int8_t iq3_xxs_levels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_levels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};
static const coding iq3_xxs_coding = {.span = 32, .code_bits = 4, .levels = iq3_xxs_levels};
static const coding iq3_s_coding = {.span = 32, .code_bits = 4, .levels = iq3_s_levels};

/* clang-format off */
#define IQ3_EFFORTS \
    {{{1, 0.91f, 0}, 0, {4, 28, 1.4f}, 1}, \
     {{3, 0.82f, 0.14f}, 0, {8, 26, 1}, 2}, \
     {{10, 0.64f, 0.07f}, 1, {24, 23, 0.5f}, 5}}

static const codebook_format iq3_xxs_search = {
    .book = &iq3_xxs_book, .span = 32, .signs = EVEN_SIGNS, .unit = 0.25f, .top_multiplier = 31,
    .per_rms = 0.0072f, .per_peak = 0.0127f, .largest_d = F16_MAX, .emphasis = {0.5f, 0.1f},
    .efforts = IQ3_EFFORTS};

static const codebook_format iq3_s_search = {
    .book = &iq3_s_book, .span = 32, .signs = ALL_SIGNS, .unit = 1, .top_multiplier = 31,
    .per_rms = 0.03f, .per_peak = 0.056f, .largest_d = F16_MAX, .emphasis = {0.5f, 0.1f},
    .efforts = IQ3_EFFORTS};
/* clang-format on */

static void unpack_iq3_xxs(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.25f;
    codebook_entries entries;
    UNROLL
    for (int f = 0; f < 64; f++) entries.patterns[f] = iq3_xxs_patterns[block[2 + f]];
    for (int run = 0; run < RUNS; run++)
        unpack_sign_word(load_u32(block + 66 + 4 * run), step, run, &entries, tile);
    unpack_entries(&entries, 4, tile);
}

static bool encode_iq3_xxs(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq3_xxs_search, &result)) return false;
    store_f16(out, result.d);
    pack_fields(out + 2, 8, result.indices, 64, 0);
    for (int run = 0; run < RUNS; run++) store_u32(out + 66 + 4 * run, sign_word(&result, run));
    return true;
}

static void unpack_iq3_s(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        UNROLL
        for (int f = 0; f < 8; f++)
            entries.patterns[8 * run + f] =
                iq3_s_patterns[block[2 + 8 * run + f] | get_field(block + 66 + run, 1, f) << 8];
    }
    memcpy(entries.flags, block + 74, sizeof entries.flags);
    unpack_scale_nibbles(block + 106, 8, load_f16(block), tile);
    unpack_entries(&entries, 4, tile);
}

static bool encode_iq3_s(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq3_s_search, &result)) return false;
    store_f16(out, result.d);
    pack_fields(out + 2, 8, result.indices, 64, 0);
    pack_fields(out + 66, 1, result.indices, 64, 8);
    pack_fields(out + 74, 8, result.flags, 32, 0);
    pack_fields(out + 106, 4, result.scales, 8, 0);
    return true;
}
