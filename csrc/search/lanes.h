/* A tile turned on its side: lane j holds run j, so a sum over a sub-block is a sum of vectors
 * and its order is the same on every back end. With sub-blocks of 16, a lane holds two `parts`. */

enum { MOST_PARTS = 2 };

typedef struct {
    vf x[RUN];
    vf w[RUN];                /* every search minimises the sum of w * (y - x)^2 */
    vi dominated[MOST_PARTS]; /* where one weight has most of a sub-block's importance */
} lane_tile;

/* The error weighting: w = importance * (1 + emphasis * x^2 / mean x^2 of the sub-block).
 * Large weights matter more to a model than RMSE says, so emphasis trades one for the other. */
typedef struct {
    float plain, with_importance;
} emphasis;

INLINE int parts_of(int span) { return span == RUN ? 1 : MOST_PARTS; }

INLINE void transpose_in(vf lanes[RUN], const float *values) {
    for (int i = 0; i < RUN; i += LANES) {
        vi square[LANES];
        UNROLL
        for (int run = 0; run < RUNS; run++) square[run] = vi_load(values + run * RUN + i);
        vi_transpose(square);
        UNROLL
        for (int k = 0; k < LANES; k++) lanes[i + k] = vf_from_bits(square[k]);
    }
}

/* Each code is in 0..255. */
INLINE void transpose_out(vb codes[RUNS], const vi lanes[RUN]) {
    vi square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        const vi *four = lanes + 4 * i;
        square[i] = vi_or(vi_or(four[0], vi_shl(four[1], 8)),
                          vi_or(vi_shl(four[2], 16), vi_shl(four[3], 24)));
    }
    vi_transpose(square);
    UNROLL
    for (int run = 0; run < RUNS; run++) vi_store(&codes[run], square[run]);
}

/* In sub-block order. */
INLINE void store_parts(int32_t *out, const vf values[], int parts) {
    for (int part = 0; part < parts; part++) {
        int32_t lanes[LANES];
        vi_store(lanes, vf_truncate(values[part]));
        UNROLL
        for (int j = 0; j < LANES; j++) out[j * parts + part] = lanes[j];
    }
}

INLINE void part_range(const vf *x, int span, vf *lo, vf *hi) {
    vf low = x[0], high = x[0];
    for (int i = 0; i < span; i += 2)
        low = vf_min(vf_min(x[i], x[i + 1]), low), high = vf_max(vf_max(x[i], x[i + 1]), high);
    *lo = low, *hi = high;
}

/* Returns where the sub-block is dominated. */
INLINE vi weigh_part(vf *x, vf *w, int span, float emphasis, bool has_importance) {
    vf energies[2] = {vf_zero(), vf_zero()}, heaviest = vf_zero(), total = vf_zero();
    for (int i = 0; i < span; i += 2) {
        UNROLL
        for (int k = 0; k < 2; k++) {
            /* No fp16 scale reaches these, and their reciprocals would overflow. */
            x[i + k] = vf_keep(vf_less(vf_splat(0x1p-40f), vf_abs(x[i + k])), x[i + k]);
            energies[k] = vf_mul_add(x[i + k], x[i + k], energies[k]);
        }
        if (has_importance) {
            heaviest = vf_max(vf_max(w[i], w[i + 1]), heaviest);
            total = vf_add(total, vf_add(w[i], w[i + 1]));
        }
    }
    const vf growth = vf_ratio(vf_splat(emphasis * (float)span), vf_add(energies[0], energies[1]));
    const vf lightest = vf_scale(heaviest, 0x1p-20f); /* less would vanish from float32 sums */
    for (int i = 0; i < span; i++) {
        const vf factor = vf_mul_add(vf_square(x[i]), growth, vf_splat(1));
        w[i] = has_importance ? vf_mul(factor, vf_max(w[i], lightest)) : factor;
    }
    return vf_less(vf_scale(total, 0.95f), heaviest);
}

/* False if some weight is NaN or at least `limit` in magnitude. */
static bool load_lanes(lane_tile *tile, const float *x, const float *importance, int span,
                       emphasis emphasis, float limit) {
    if (!vf_all_below(vf_from_bits(largest_magnitude_bits(x, TILE)), limit)) return false;
    transpose_in(tile->x, x);
    if (importance) transpose_in(tile->w, importance);
    for (int part = 0; part < parts_of(span); part++) {
        vf *xs = tile->x + part * span, *ws = tile->w + part * span;
        tile->dominated[part] = importance
                                    ? weigh_part(xs, ws, span, emphasis.with_importance, true)
                                    : weigh_part(xs, ws, span, emphasis.plain, false);
    }
    return true;
}

/* In a dominated sub-block the best scale puts this weight exactly on a level, and may lie far
 * from the usual trials. Models with huge activations in a few columns have such sub-blocks. */
static vf heaviest_weight(const lane_tile *tile, int part, int span) {
    vf x = vf_zero(), heaviest = vf_zero();
    for (int i = part * span; i < (part + 1) * span; i++) {
        x = vf_select(vf_less(heaviest, tile->w[i]), tile->x[i], x);
        heaviest = vf_max(tile->w[i], heaviest);
    }
    return x;
}

/* Evenly spaced trial values. */
typedef struct {
    int count;
    float first, step;
} trials;

enum { TRIALS_AT_ONCE = 12 };

INLINE float trial_value(trials trials, int k) { return trials.first + trials.step * (float)k; }

/* The nearest finite fp16. */
INLINE vf storable(vf v, float limit) {
    return vf_round_to_f16(vf_clamp(v, vf_splat(-limit), vf_splat(limit)));
}

/* Likewise, but below 2^-19 rounding away from zero: there fp16 is so coarse that rounding a
 * super-block's scale down would clip its largest sub-block. */
INLINE vf storable_super_scale(vf v, float limit) {
    const vi coarse = vi_and(vf_less(vf_zero(), vf_abs(v)), vf_less(vf_abs(v), vf_splat(0x1p-19f)));
    return storable(vf_add(v, vf_keep(coarse, vf_flip(vf_splat(0x1.02p-25f), vf_sign(v)))), limit);
}
