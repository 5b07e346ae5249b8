/* The extremes of a tile's eight runs, one run to a lane. */

INLINE vi largest_magnitude_bits(const float *x, int count) {
    vi largest = vi_magnitude(vi_load(x));
    UNROLL for (int i = LANES; i < count; i += LANES) largest = vi_max(largest, vi_magnitude(vi_load(x + i)));
    return largest;
}

/* Of eight consecutive parts. Floats are compared as integers, so a NaN wins and is noticed. */
INLINE vf largest_magnitudes(const float *x, int part_size) {
    vi largest[LANES];
    UNROLL for (int i = 0; i < LANES; i++) largest[i] = largest_magnitude_bits(x + i * part_size, part_size);
    return vf_from_bits(vi_max_each(largest));
}

/* Of one block, in every lane. */
INLINE vf largest_magnitude(const float *x, int count) {
    return vf_from_bits(vi_max_across(largest_magnitude_bits(x, count)));
}

static float first_with_magnitude(const float *x, float magnitude) {
    while (!vi_any(vf_equal(vf_abs(vf_load(x)), vf_splat(magnitude)))) x += LANES;
    while (fabsf(*x) != magnitude) x++;
    return *x;
}

/* The first weight of largest magnitude, with its sign; +0 for a run of zeros. As bits, the signed
 * maximum is the largest positive weight and the unsigned one the largest negative weight. */
INLINE vf signed_peaks(const float *x) {
    vi positives[RUNS], negatives[RUNS];
    UNROLL for (int run = 0; run < RUNS; run++) {
        const float *p = x + run * RUN;
        const vi a = vi_load(p), b = vi_load(p + 8), c = vi_load(p + 16), d = vi_load(p + 24);
        positives[run] = vi_max(vi_max(a, b), vi_max(c, d));
        negatives[run] = vi_max_unsigned(vi_max_unsigned(a, b), vi_max_unsigned(c, d));
    }
    const vi positive = vi_max_each(positives), negative = vi_max_unsigned_each(negatives);
    vf peak = vf_from_bits(vi_select(vi_less(vi_magnitude(positive), vi_magnitude(negative)), negative, positive));
    const vi ordinary = vf_less(vf_zero(), vf_abs(peak)); /* neither zero nor NaN */
    const unsigned ties = vi_mask_bits(vi_and(ordinary, vi_equal(vi_xor(positive, negative), vi_splat(SIGN_BIT))));
    if (ties) {
        float peaks[RUNS];
        vf_store(peaks, peak);
        for (int run = 0; run < RUNS; run++)
            if (ties >> run & 1) peaks[run] = first_with_magnitude(x + run * RUN, peaks[run]);
        peak = vf_load(peaks);
    }
    return vf_add(peak, vf_zero());
}

/* The first smallest and the largest weight. False if some weight is NaN or infinite, or so
 * large that sums overflow. */
INLINE bool run_ranges(const float *x, vf *lo, vf *hi) {
    vf lows[RUNS], highs[RUNS], sum = vf_zero();
    UNROLL for (int run = 0; run < RUNS; run++) {
        const float *p = x + run * RUN;
        const vf a = vf_load(p), b = vf_load(p + 8), c = vf_load(p + 16), d = vf_load(p + 24);
        lows[run] = vf_min(vf_min(a, b), vf_min(c, d));
        highs[run] = vf_max(vf_max(a, b), vf_max(c, d));
        sum = vf_add(sum, vf_add(vf_add(a, b), vf_add(c, d)));
    }
    if (!vf_all_below(sum, FLT_MAX)) return false;
    *lo = vf_min_each(lows);
    *hi = vf_max_each(highs);
    const unsigned zeros = vi_mask_bits(vf_equal(*lo, vf_zero()));
    if (zeros) { /* the sign of a zero minimum is stored */
        float minima[RUNS];
        vf_store(minima, *lo);
        for (int run = 0; run < RUNS; run++)
            if (zeros >> run & 1) minima[run] = first_with_magnitude(x + run * RUN, 0);
        *lo = vf_load(minima);
    }
    return true;
}

/* 1 / d, or 0 where that is infinite: the stored scale is then zero whatever the codes. */
INLINE vf finite_reciprocal(vf d) {
    const vf r = vf_div(vf_splat(1), d);
    return vf_keep(vf_less(vf_abs(r), vf_from_bits(vi_splat(INFINITY_BITS))), r);
}

/* Where d is not zero, yet too small to invert. ggml's x86 builds write code 0 there. */
INLINE vi too_small_to_invert(vf d, vf reciprocal) {
    return vi_and(vf_less(vf_zero(), vf_abs(d)), vf_equal(reciprocal, vf_zero()));
}

/* To nearest, ties away from zero. Adding 0.5 itself would round 0.49999997 up. */
INLINE vi round_away(vf v) { return vf_truncate(vf_add(v, vf_flip(vf_splat(0.49999997f), vf_sign(v)))); }

INLINE vb round_run_away(const float *x, vf factor) {
    return vb_narrow(round_away(vf_mul(vf_load(x), factor)), round_away(vf_mul(vf_load(x + 8), factor)),
                     round_away(vf_mul(vf_load(x + 16), factor)), round_away(vf_mul(vf_load(x + 24), factor)));
}
