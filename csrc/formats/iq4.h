/* 4-bit codes into the uneven iq4_levels.
 *   IQ4_NL: Q4_0's layout. y = d * level
 *   IQ4_XS: fp16 d, the top 2 then the low 4 bits of eight c + 32, codes. y = (d * c) * level */

static const coding iq4_nl_coding = {.span = 32, .code_bits = 4, .levels = iq4_levels};
static const coding iq4_xs_coding = {.span = 32, .code_bits = 4, .levels = iq4_levels};

/* clang-format off */
static const symmetric_format iq4_search = {
    .span = 32, .lowest = -127, .highest = 113, .iq4 = true, .multipliers = {-32, 31, 1}, .emphasis = {0.3f, 0.1f},
    .efforts = {{{4, -108, -10}, {3, 104, 12}, 0, {1, -32, 0}, 0},
                {{8, -100, -6.5f}, {6, 96, 7.5f}, 2, {6, -32, 0.5f}, 2},
                {{48, -78, -1.8f}, {40, 76, 2}, 2, {32, -33, 0.2f}, 4}}};
/* clang-format on */

static void unpack_iq4_nl(const uint8_t *blocks, unpacked_tile *tile) {
    unpack_small_symmetric(blocks, 4, tile);
}

static bool encode_iq4_nl(const float *x, const encode_options *options, uint8_t *out) {
    return search_small_symmetric(x, options, &iq4_search, 4, out);
}

static void unpack_iq4_xs(const uint8_t *block, unpacked_tile *tile) {
    const float d = load_f16(block);
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        tile->scales[run] =
            d *
            (float)((int)(get_field(block + 4, 4, run) | get_field(block + 2, 2, run) << 4) - 32);
        tile->codes[run] = vb_load_nibbles(block + 8 + 16 * run);
    }
}

static bool encode_iq4_xs(const float *x, const encode_options *options, uint8_t *out) {
    symmetric_result result;
    if (!search_symmetric_tile(x, options, &iq4_search, &result)) return false;
    store_f16(out, vf_first(result.d));
    for (int run = 0; run < RUNS; run++) {
        result.multipliers[run] += 32;
        vb_store_nibbles(out + 8 + 16 * run, result.codes[run]);
    }
    pack_fields(out + 2, 2, result.multipliers, RUNS, 4);
    pack_fields(out + 4, 4, result.multipliers, RUNS, 0);
    return true;
}
