/* The search for formats that store groups of 8 or 4 weights as an entry of a codebook.
 *
 * At each trial scale it takes the exactly nearest entries, so few trials are needed: some to
 * find each sub-block's scale, then some on the multipliers that can be stored. */

enum { GROUP = 8, GROUPS = RUN / GROUP };

typedef enum {
    ALL_SIGNS,     /* the entry holds magnitudes, and each weight has a sign bit */
    EVEN_SIGNS,    /* likewise, but each group of 8 has an even number of negatives */
    SHIFT_PER_RUN, /* the entry holds -1, 0 or 1, and a bit adds or subtracts 1/8 */
    SHIFT_PER_GROUP
} sign_rule;

typedef struct {
    trials scales; /* as factors on the first guess */
    int refits;
    trials top_multipliers;
    int rungs;
} codebook_effort;

typedef struct {
    const codebook *book;
    int span;
    sign_rule signs;
    float unit;              /* y = d * multiplier * unit * level */
    float top_multiplier;    /* the multipliers are odd */
    float per_rms, per_peak; /* the first guess at a scale */
    float largest_d;
    emphasis emphasis;
    codebook_effort efforts[GGMLQ_EFFORTS];
} codebook_format;

typedef struct {
    float d;
    int32_t scales[TILE / 16]; /* multiplier / 2 */
    int32_t indices[TILE / 4];
    int32_t flags[TILE / GROUP]; /* a group's sign bits, or its shift bit */
} codebook_result;

/* One group of 8 weights in each lane: its entries, and their fit. */
typedef struct {
    vi patterns[2], flags;
    moments moments;
} group_choice;

/* The shifted formats' levels are 0, 8 and 16, less 8, then plus or minus 1. */
enum { SHIFTED_CENTRE = 8 };

INLINE bool is_shifted(const codebook_format *format) { return format->signs >= SHIFT_PER_RUN; }

INLINE void choose_entries(const lane_tile *tile, const codebook_format *format, int digit_bits,
                           const vf scales[], float shift, group_choice groups[GROUPS]) {
    const int size = 16 / digit_bits, per_group = GROUP / size, alphabet = digit_bits == 4 ? 8 : 3;
    const codebook *book = format->book;
    memset(groups, 0, GROUPS * sizeof *groups);
    for (int first = 0; first < RUN / size; first += BATCH_OF_ENTRIES) {
        vf costs[BATCH_OF_ENTRIES][4][16];
        vi patterns[BATCH_OF_ENTRIES];
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
            const int at = (first + e) * size;
            vf levels[8];
            UNROLL
            for (int v = 0; v < alphabet; v++)
                levels[v] = vf_scale(scales[at / format->span], (float)book->levels[v] + shift);
            nibble_costs(costs[e], tile->x + at, tile->w + at, levels, digit_bits);
        }
        nearest_entries(book, digit_bits, costs, patterns);
        for (int e = 0; e < BATCH_OF_ENTRIES; e++) {
            const int at = (first + e) * size;
            group_choice *group = &groups[at / GROUP];
            group->patterns[(first + e) % per_group] = patterns[e];
            UNROLL
            for (int i = 0; i < size; i++) {
                const vi digit =
                    vi_and(vi_shr(patterns[e], i * digit_bits), vi_splat((1 << digit_bits) - 1));
                const vf q = vf_add(vf_from_int(vi_lookup(book->levels, digit)), vf_splat(shift));
                const vf wq = vf_mul(tile->w[at + i], q);
                group->moments.qq = vf_mul_add(wq, q, group->moments.qq);
                group->moments.qx = vf_mul_add(wq, tile->x[at + i], group->moments.qx);
            }
        }
    }
}

/* The best entries at these scales, for levels + shift. */
static void codebook_pass(const lane_tile *tile, const codebook_format *format, const vf scales[],
                          float shift, group_choice groups[GROUPS]) {
    if (format->book->digit_bits == 4) choose_entries(tile, format, 4, scales, shift, groups);
    else choose_entries(tile, format, 2, scales, shift, groups);
}

INLINE moments sum_moments(const group_choice *groups, int count) {
    moments sum = groups[0].moments;
    for (int g = 1; g < count; g++)
        sum = (moments){vf_add(sum.qq, groups[g].moments.qq), vf_add(sum.qx, groups[g].moments.qx)};
    return sum;
}

static void adopt_groups(vi mask, group_choice *best, const group_choice *rivals, int count) {
    for (int g = 0; g < count; g++) {
        for (int k = 0; k < 2; k++)
            best[g].patterns[k] = vi_select(mask, rivals[g].patterns[k], best[g].patterns[k]);
        best[g].flags = vi_select(mask, rivals[g].flags, best[g].flags);
        best[g].moments = select_moments(mask, rivals[g].moments, best[g].moments);
    }
}

static void pass_with_shifts(const lane_tile *tile, const codebook_format *format,
                             const vf scales[], group_choice groups[GROUPS]) {
    codebook_pass(tile, format, scales, is_shifted(format) ? 1 - SHIFTED_CENTRE : 0, groups);
    if (!is_shifted(format)) return;
    const int sharing = format->signs == SHIFT_PER_RUN ? GROUPS : 1;
    group_choice lowered[GROUPS];
    codebook_pass(tile, format, scales, -1 - SHIFTED_CENTRE, lowered);
    for (int g = 0; g < GROUPS; g++) lowered[g].flags = vi_splat(1);
    for (int g = 0; g < GROUPS; g += sharing) {
        const vf scale = scales[g * GROUP / format->span];
        const vi better = vf_less(loss_at(sum_moments(lowered + g, sharing), scale),
                                  loss_at(sum_moments(groups + g, sharing), scale));
        adopt_groups(better, groups + g, lowered + g, sharing);
    }
}

/* Leaves magnitudes in the tile. Where the parity is odd, the weight that matters least gets the
 * wrong sign, and so a negative magnitude. */
static void take_signs(lane_tile *tile, sign_rule rule, vi signs[GROUPS]) {
    for (int g = 0; g < GROUPS; g++) {
        vf *x = tile->x + g * GROUP, least = vf_splat(FLT_MAX);
        vi bits = vi_splat(0), odd = vi_splat(0), cheapest = vi_splat(0);
        for (int i = 0; i < GROUP; i++) {
            const vi negative = vf_less(x[i], vf_zero());
            const vf cost = vf_mul(tile->w[g * GROUP + i], vf_abs(x[i]));
            bits = vi_or(bits, vi_and(negative, vi_splat(1 << i)));
            odd = vi_xor(odd, negative);
            cheapest = vi_select(vf_less(cost, least), vi_splat(1 << i), cheapest);
            least = vf_min(cost, least);
        }
        signs[g] = rule == EVEN_SIGNS ? vi_xor(bits, vi_and(odd, cheapest)) : bits;
        for (int i = 0; i < GROUP; i++) x[i] = vf_flip(x[i], vi_shl(vi_shr(signs[g], i), 31));
    }
}

static vf guess_scale(const lane_tile *tile, int part, const codebook_format *format) {
    vf energy = vf_zero(), weight = vf_zero(), peak = vf_zero();
    for (int i = part * format->span; i < (part + 1) * format->span; i++) {
        energy = vf_mul_add(tile->w[i], vf_square(tile->x[i]), energy);
        weight = vf_add(weight, tile->w[i]);
        peak = vf_max(vf_abs(tile->x[i]), peak);
    }
    return vf_add(vf_scale(vf_sqrt(vf_div(energy, weight)), format->per_rms),
                  vf_scale(peak, format->per_peak));
}

/* The shift barely moves the best scale, unless one weight dominates; and it doubles the work. */
static void try_scales(const lane_tile *tile, const codebook_format *format, const vf scales[],
                       bool with_shifts, scale_fit fits[]) {
    const int parts = parts_of(format->span), per_part = GROUPS / parts;
    group_choice groups[GROUPS];
    if (with_shifts) pass_with_shifts(tile, format, scales, groups);
    else codebook_pass(tile, format, scales, is_shifted(format) ? -SHIFTED_CENTRE : 0, groups);
    for (int part = 0; part < parts; part++) {
        const moments m = sum_moments(groups + part * per_part, per_part);
        consider(&fits[part], (moments){m.qq, vf_max(m.qx, vf_zero())}); /* no scale is negative */
    }
}

/* Equal magnitudes fit entry 0, which repeats the smallest level, at a scale beyond the trials. */
static moments unless_flat(const lane_tile *tile, int part, const codebook_format *format,
                           moments fit) {
    const vf *x = tile->x + part * format->span, *w = tile->w + part * format->span;
    vf lo, hi;
    part_range(x, format->span, &lo, &hi);
    const vi flat = vf_less(hi, vf_scale(lo, 1.25f));
    if (is_shifted(format) || !vi_any(flat)) return fit;
    moments ones = {vf_zero(), vf_zero()};
    for (int i = 0; i < format->span; i++)
        ones = (moments){vf_add(ones.qq, w[i]), vf_mul_add(w[i], x[i], ones.qx)};
    return select_moments(flat, with_levels_times(ones, format->book->levels[0]), fit);
}

static void fit_codebook_scales(const lane_tile *tile, const codebook_format *format,
                                const codebook_effort *effort, moments best[MOST_PARTS]) {
    const int parts = parts_of(format->span);
    const bool anchored =
        is_shifted(format) && vi_any(vi_or(tile->dominated[0], tile->dominated[parts - 1]));
    vf guesses[MOST_PARTS], scales[MOST_PARTS];
    scale_fit fits[MOST_PARTS] = {no_fit(), no_fit()};
    for (int part = 0; part < parts; part++) guesses[part] = guess_scale(tile, part, format);
    for (int k = 0; k < effort->scales.count + effort->refits; k++) {
        for (int part = 0; part < parts; part++)
            scales[part] = k < effort->scales.count
                               ? vf_scale(guesses[part], trial_value(effort->scales, k))
                               : best_scale(fits[part].best);
        try_scales(tile, format, scales, anchored, fits);
    }
    if (anchored) { /* the heaviest weight on the smallest level, which is 1 */
        for (int part = 0; part < parts; part++)
            scales[part] = vf_abs(heaviest_weight(tile, part, format->span));
        try_scales(tile, format, scales, true, fits);
    }
    for (int part = 0; part < parts; part++)
        best[part] = unless_flat(tile, part, format, fits[part].best);
}

static void store_entries(const codebook *book, const group_choice groups[GROUPS],
                          codebook_result *result) {
    const int per_group = book->digit_bits / 2, per_run = GROUPS * per_group;
    for (int e = 0; e < per_run; e++) {
        int32_t patterns[LANES], flags[LANES], found[LANES] = {0};
        vi_store(patterns, groups[e / per_group].patterns[e % per_group]);
        vi_store(flags, groups[e / per_group].flags);
        for (int step = book->count / 2; step > 0; step /= 2) {
            UNROLL
            for (int run = 0; run < RUNS; run++)
                found[run] += step & -(book->patterns[found[run] + step] <= patterns[run]);
        }
        for (int run = 0; run < RUNS; run++) {
            result->indices[run * per_run + e] = found[run];
            result->flags[run * GROUPS + e / per_group] = flags[run];
        }
    }
}

static bool search_codebook(const float *x, const encode_options *options,
                            const codebook_format *format, codebook_result *result) {
    const codebook_effort *effort = &format->efforts[options->effort];
    const int parts = parts_of(format->span), per_part = GROUPS / parts;
    const ladder ladder = {1, format->top_multiplier, 2};
    const int top_level = is_shifted(format)
                              ? SHIFTED_CENTRE
                              : format->book->levels[format->book->digit_bits == 4 ? 7 : 2];
    const float limit =
        format->largest_d * format->top_multiplier * format->unit * (float)top_level;
    lane_tile tile;
    vi signs[GROUPS];
    moments fits[MOST_PARTS], per_d[MOST_PARTS];
    vf multipliers[MOST_PARTS] = {vf_zero(), vf_zero()},
       least[MOST_PARTS] = {vf_splat(FLT_MAX), vf_splat(FLT_MAX)};
    group_choice best[GROUPS], groups[GROUPS];
    memset(best, 0, sizeof best);
    if (!load_lanes(&tile, x, options->importance, format->span, format->emphasis, limit))
        return false;
    if (!is_shifted(format)) take_signs(&tile, format->signs, signs);
    fit_codebook_scales(&tile, format, effort, fits);
    for (int part = 0; part < parts; part++)
        per_d[part] = with_levels_times(fits[part], format->unit);
    const vf d = vf_min(choose_super_scale(per_d, parts, ladder, effort->top_multipliers),
                        vf_splat(format->largest_d));
    for (int k = 0; k < effort->rungs; k++) {
        vf rungs[MOST_PARTS], scales[MOST_PARTS];
        for (int part = 0; part < parts; part++) {
            rungs[part] = kth_rung(ladder, vf_ratio(best_scale(per_d[part]), d), k);
            scales[part] = vf_scale(vf_mul(d, rungs[part]), format->unit);
        }
        pass_with_shifts(&tile, format, scales, groups);
        for (int part = 0, g = 0; part < parts; part++, g += per_part) {
            const vf loss = loss_at(sum_moments(groups + g, per_part), scales[part]);
            const vi better = vf_less(loss, least[part]);
            adopt_groups(better, best + g, groups + g, per_part);
            multipliers[part] = vf_select(better, rungs[part], multipliers[part]);
            least[part] = vf_min(loss, least[part]);
        }
    }
    for (int part = 0; part < parts; part++)
        per_d[part] =
            with_levels_times(sum_moments(best + part * per_part, per_part), format->unit);
    result->d = vf_first(
        vf_max(refit_super_scale(per_d, multipliers, parts, format->largest_d), vf_zero()));
    for (int part = 0; part < parts; part++) multipliers[part] = vf_scale(multipliers[part], 0.5f);
    store_parts(result->scales, multipliers, parts);
    if (!is_shifted(format))
        for (int g = 0; g < GROUPS; g++) best[g].flags = signs[g];
    store_entries(format->book, best, result);
    return true;
}
