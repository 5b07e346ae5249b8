/* Groups of 8 magnitudes from a codebook, with signs. Each block starts with an fp16 d.
 *   IQ2_XXS: per run, 4 index bytes and a word of four 7-bit signs and the scale
 *   IQ2_XS:  32 words of a 9-bit index and 7 signs, 16 scale nibbles
 *   IQ2_S:   32 low index bytes, 32 sign bytes, 32 pairs of top index bits, 16 scale nibbles */

static const codebook iq2_xxs_book = {iq2_xxs_patterns, 256, 2, {8, 25, 43}};
static const codebook iq2_xs_book = {iq2_xs_patterns, 512, 2, {8, 25, 43}};
static const codebook iq2_s_book = {iq2_s_patterns, 1024, 2, {8, 25, 43}};
static const int8_t iq2_levels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
static const coding iq2_xxs_coding = {.span = 32, .code_bits = 4, .levels = iq2_levels};
static const coding iq2_xs_coding = {.span = 16, .code_bits = 4, .levels = iq2_levels};
static const coding iq2_s_coding = {.span = 16, .code_bits = 4, .levels = iq2_levels};

/* clang-format off */
#define IQ2_EFFORTS \
    {{{2, 0.77f, 0.24f}, 0, {4, 28, 2}, 1}, \
     {{4, 0.64f, 0.18f}, 0, {8, 26, 1.4f}, 2}, \
     {{12, 0.5f, 0.08f}, 1, {24, 22, 0.6f}, 5}}

static const codebook_format iq2_xxs_search = {
    .book = &iq2_xxs_book, .span = 32, .signs = EVEN_SIGNS, .unit = 0.125f, .top_multiplier = 31,
    .per_rms = 0.02f, .per_peak = 0.012f, .largest_d = F16_MAX, .emphasis = {0.5f, 0.1f},
    .efforts = IQ2_EFFORTS};

static const codebook_format iq2_xs_search = {
    .book = &iq2_xs_book, .span = 16, .signs = EVEN_SIGNS, .unit = 0.125f, .top_multiplier = 31,
    .per_rms = 0.02f, .per_peak = 0.012f, .largest_d = F16_MAX, .emphasis = {0.5f, 0.1f},
    .efforts = IQ2_EFFORTS};

static const codebook_format iq2_s_search = {
    .book = &iq2_s_book, .span = 16, .signs = ALL_SIGNS, .unit = 0.125f, .top_multiplier = 31,
    .per_rms = 0.02f, .per_peak = 0.012f, .largest_d = F16_MAX, .emphasis = {0.5f, 0.1f},
    .efforts = IQ2_EFFORTS};
/* clang-format on */

/* Each byte holds 7 signs, and gets the eighth that makes their number even. */
INLINE uint32_t with_parity(uint32_t bytes) {
    uint32_t parity = bytes ^ bytes << 4;
    parity ^= parity << 2 & 0xC0C0C0C0;
    return bytes | ((parity ^ parity << 1) & 0x80808080);
}

/* The XXS formats' word: four 7-bit sign fields, then the scale. */
INLINE void unpack_sign_word(uint32_t word, float step, int run, codebook_entries *entries,
                             unpacked_tile *tile) {
    const uint32_t bytes =
        (word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) | (word << 3 & 0x7F000000);
    store_u32(entries->flags + run * GROUPS, with_parity(bytes));
    tile->scales[run] = odd_multiple(step, word >> 28);
}

INLINE uint32_t sign_word(const codebook_result *result, int run) {
    uint32_t word = (uint32_t)result->scales[run] << 28;
    for (int l = 0; l < GROUPS; l++)
        word |= (uint32_t)(result->flags[run * GROUPS + l] & 0x7F) << 7 * l;
    return word;
}

INLINE void unpack_scale_nibbles(const uint8_t *nibbles, int count, float step,
                                 unpacked_tile *tile) {
    UNROLL
    for (int j = 0; j < count; j++) tile->scales[j] = odd_multiple(step, get_field(nibbles, 4, j));
}

static void unpack_iq2_xxs(const uint8_t *block, unpacked_tile *tile) {
    const float step = load_f16(block) * 0.125f;
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        const uint8_t *record = block + 2 + 8 * run;
        UNROLL
        for (int l = 0; l < GROUPS; l++)
            entries.patterns[run * GROUPS + l] = iq2_xxs_patterns[record[l]];
        unpack_sign_word(load_u32(record + 4), step, run, &entries, tile);
    }
    unpack_entries(&entries, 2, tile);
}

static bool encode_iq2_xxs(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq2_xxs_search, &result)) return false;
    store_f16(out, result.d);
    for (int run = 0; run < RUNS; run++) {
        pack_fields(out + 2 + 8 * run, 8, result.indices + run * GROUPS, GROUPS, 0);
        store_u32(out + 6 + 8 * run, sign_word(&result, run));
    }
    return true;
}

static void unpack_iq2_xs(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    for (int run = 0; run < RUNS; run++) {
        uint32_t signs = 0;
        UNROLL
        for (int l = 0; l < GROUPS; l++) {
            const uint32_t word = load_u16(block + 2 + 2 * (run * GROUPS + l));
            entries.patterns[run * GROUPS + l] = iq2_xs_patterns[word & 511];
            signs |= word >> 9 << 8 * l;
        }
        store_u32(entries.flags + run * GROUPS, with_parity(signs));
    }
    unpack_scale_nibbles(block + 66, 16, load_f16(block) * 0.125f, tile);
    unpack_entries(&entries, 2, tile);
}

static bool encode_iq2_xs(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq2_xs_search, &result)) return false;
    store_f16(out, result.d);
    for (int g = 0; g < 32; g++)
        store_u16(out + 2 + 2 * g, (uint32_t)(result.indices[g] | result.flags[g] << 9));
    pack_fields(out + 66, 4, result.scales, 16, 0);
    return true;
}

static void unpack_iq2_s(const uint8_t *block, unpacked_tile *tile) {
    codebook_entries entries;
    UNROLL
    for (int g = 0; g < 32; g++)
        entries.patterns[g] = iq2_s_patterns[block[2 + g] | get_field(block + 66, 2, g) << 8];
    memcpy(entries.flags, block + 34, sizeof entries.flags);
    unpack_scale_nibbles(block + 74, 16, load_f16(block) * 0.125f, tile);
    unpack_entries(&entries, 2, tile);
}

static bool encode_iq2_s(const float *x, const encode_options *options, uint8_t *out) {
    codebook_result result;
    if (!search_codebook(x, options, &iq2_s_search, &result)) return false;
    store_f16(out, result.d);
    pack_fields(out + 2, 8, result.indices, 32, 0);
    pack_fields(out + 34, 8, result.flags, 32, 0);
    pack_fields(out + 66, 2, result.indices, 32, 8);
    pack_fields(out + 74, 4, result.scales, 16, 0);
    return true;
}
