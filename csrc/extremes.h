/* The extremes of a tile's eight runs, one run to a lane. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "backend.h"
#include "tile.h"
#include "vec/vec.h"

INLINE vi largest_magnitude_bits(const void *floats, int count) {
    const uint8_t *x = floats;
    vi largest = vi_magnitude(vi_load(x));
    UNROLL
    for (int i = LANES; i < count; i += LANES)
        largest = vi_max(largest, vi_magnitude(vi_load(x + 4 * i)));
    return largest;
}

/* Of eight consecutive parts. Floats are compared as integers, so a NaN wins and is noticed. */
INLINE vf largest_magnitudes(const void *floats, int part_size) {
    vi largest[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        largest[i] = largest_magnitude_bits((const uint8_t *)floats + 4 * i * part_size, part_size);
    return vf_from_bits(vi_max_each(largest));
}

/* Of one block, in every lane. */
INLINE vf largest_magnitude(const float *x, int count) {
    return vf_from_bits(vi_max_across(largest_magnitude_bits(x, count)));
}

/* Weights as they are stored. `type` is a constant wherever this is inlined. */
typedef struct {
    const uint8_t *data;
    format_id type;
} float_source;

INLINE float_source from_f32(const float *x) { return (float_source){(const uint8_t *)x, f32_id}; }
INLINE int width_of(format_id type) { return type == f32_id ? 4 : 2; }
INLINE float_source advanced(float_source x, int weights) {
    return (float_source){x.data + weights * width_of(x.type), x.type};
}

INLINE vf load_weights(float_source x, int at) {
    const uint8_t *p = advanced(x, at).data;
    return x.type == f32_id ? vf_load(p) : x.type == f16_id ? vf_load_f16(p) : vf_load_bf16(p);
}

static float first_with_magnitude(float_source x, float magnitude) {
    float lanes[LANES], *lane = lanes;
    while (!vi_any(vf_equal(vf_abs(load_weights(x, 0)), vf_splat(magnitude))))
        x = advanced(x, LANES);
    vf_store(lanes, load_weights(x, 0));
    while (fabsf(*lane) != magnitude) lane++;
    return *lane;
}

/* In the lanes of `mask`, the run's first weight of the same magnitude as `values`. */
INLINE vf first_of_equals(float_source x, vf values, vi mask) {
    const unsigned runs = vi_mask_bits(mask);
    if (runs == 0) return values;
    float lanes[RUNS];
    vf_store(lanes, values);
    for (int run = 0; run < RUNS; run++)
        if (runs >> run & 1)
            lanes[run] = first_with_magnitude(advanced(x, run * RUN), fabsf(lanes[run]));
    return vf_load(lanes);
}

/* Floats compared as integers, which needs no widening and lets no NaN hide. The signed maximum
 * is the largest positive weight and the unsigned one the most negative; a run that lacks either
 * kind gives its largest magnitude for both. */
typedef struct {
    vf positive, negative;
} outermost;

INLINE vf widen_upper_halves(vi bits, format_id type) {
    uint16_t halves[LANES];
    if (type == bf16_id) return vf_from_bits(vi_and(bits, vi_splat(~0xFFFF)));
    vi_store_u16(halves, vi_shr(bits, 16));
    return vf_load_f16(halves);
}

INLINE outermost outermost_weights(float_source x) {
    vi positives[RUNS], negatives[RUNS];
    UNROLL
    for (int run = 0; run < RUNS; run++) {
        const uint8_t *p = advanced(x, run * RUN).data;
        const vi a = vi_load_once(p), b = vi_load_once(p + 32);
        if (x.type == f32_id) {
            const vi c = vi_load_once(p + 64), d = vi_load_once(p + 96);
            positives[run] = vi_max(vi_max(a, b), vi_max(c, d));
            negatives[run] = vi_max_unsigned(vi_max_unsigned(a, b), vi_max_unsigned(c, d));
        } else {
            positives[run] = vi_max_i16(a, b), negatives[run] = vi_max_u16(a, b);
        }
    }
    if (x.type == f32_id)
        return (outermost){vf_from_bits(vi_max_each(positives)),
                           vf_from_bits(vi_max_unsigned_each(negatives))};
    const vi positive = vi_max_i16_each(positives), negative = vi_max_u16_each(negatives);
    return (outermost){widen_upper_halves(vi_max_i16(positive, vi_shl(positive, 16)), x.type),
                       widen_upper_halves(vi_max_u16(negative, vi_shl(negative, 16)), x.type)};
}

INLINE vf larger_in_magnitude(outermost outer) {
    const vi positive = vi_magnitude(vf_bits(outer.positive)),
             negative = vi_magnitude(vf_bits(outer.negative));
    return vf_select(vi_less(positive, negative), outer.negative, outer.positive);
}

/* The first weight of largest magnitude, with its sign; +0 for a run of zeros. */
INLINE vf signed_peaks(float_source x) {
    const outermost outer = outermost_weights(x);
    const vi tied = vi_and(vf_less(vf_zero(), outer.positive),
                           vf_equal(outer.positive, vf_negate(outer.negative)));
    return vf_add(first_of_equals(x, larger_in_magnitude(outer), tied), vf_zero());
}

/* For finite weights, where some run has only one sign or its minimum is a zero. Inlined, this rare
 * path would have the common one copy every weight to the stack for it. */
ISOLATED void one_sided_ranges(float_source x, vf *lo, vf *hi) {
    vf lows[RUNS], highs[RUNS];
    for (int run = 0; run < RUNS; run++) {
        const int at = run * RUN;
        const vf a = load_weights(x, at), b = load_weights(x, at + 8), c = load_weights(x, at + 16),
                 d = load_weights(x, at + 24);
        lows[run] = vf_min(vf_min(a, b), vf_min(c, d));
        highs[run] = vf_max(vf_max(a, b), vf_max(c, d));
    }
    const vf minima = vf_min_each(lows);
    *lo =
        first_of_equals(x, minima, vf_equal(minima, vf_zero())); /* the sign of a zero is stored */
    *hi = vf_max_each(highs);
}

/* The first smallest and the largest weight. If one is not finite, neither is some hi - lo. */
INLINE void run_ranges(float_source x, vf *lo, vf *hi) {
    const outermost outer = outermost_weights(x);
    *lo = outer.negative, *hi = outer.positive;
    const bool two_sided = vi_all(vi_and(vf_less(*lo, vf_zero()), vf_less(vf_zero(), *hi)));
    if (!two_sided && vf_all_below(larger_in_magnitude(outer), FLT_MAX)) {
        vf low, high;
        one_sided_ranges(x, &low, &high);
        *lo = low, *hi = high;
    }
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

/* For |v| < 2^22: a sum with 1.5 * 2^23 has no fraction, and holds the integer in its low bits. */
INLINE vi round_to_even(vf v) {
    const vf no_fraction = vf_splat(0x1.8p23f);
    return vi_sub(vf_bits(vf_add(v, no_fraction)), vf_bits(no_fraction));
}

/* To nearest, ties away from zero. Adding 0.5 itself would round 0.49999997 up. */
INLINE vi round_away(vf v) {
    return vf_truncate(vf_add(v, vf_flip(vf_splat(0.49999997f), vf_sign(v))));
}

INLINE vb round_run_away(float_source x, vf factor) {
    vi q[4];
    UNROLL
    for (int i = 0; i < 4; i++) q[i] = round_away(vf_mul(load_weights(x, i * LANES), factor));
    return vb_narrow(q[0], q[1], q[2], q[3]);
}
