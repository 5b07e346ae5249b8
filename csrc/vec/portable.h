/* The vector layer in plain C, as loops that compilers vectorize. vec.h has the contract. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "vec/base.h"

typedef struct {
    float lane[LANES];
} vf;
typedef struct {
    uint32_t lane[LANES];
} vi;
typedef struct {
    uint8_t lane[32];
} vb;

/* GCC vectorizes these loops well only if it has not unrolled them first. */
#if defined(__GNUC__) && !defined(__clang__)
#define KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define KEEP_LOOP
#endif
/* Unrolling around those loops only multiplies the time to compile. */
#undef UNROLL
#define UNROLL
/* So does specialising. */
#undef SPECIALISED
#if defined(__GNUC__) && !defined(__clang__)
#define SPECIALISED static __attribute__((noipa, unused))
#else
#define SPECIALISED static inline
#endif
#undef UNROLL_FULLY
#define UNROLL_FULLY

#define RETURN_LANES(type, expression)                                                             \
    type result;                                                                                   \
    KEEP_LOOP                                                                                      \
    for (int i = 0; i < (int)(sizeof result / sizeof *result.lane); i++)                           \
        result.lane[i] = (expression);                                                             \
    return result
#define RETURN_COPY(type, pointer)                                                                 \
    type result;                                                                                   \
    memcpy(&result, pointer, sizeof result);                                                       \
    return result
#define A a.lane[i]
#define B b.lane[i]
#define V v.lane[i]
#define MASK(condition) ((condition) ? UINT32_MAX : 0)

INLINE vf vf_load(const void *p) { RETURN_COPY(vf, p); }
INLINE vi vi_load(const void *p) { RETURN_COPY(vi, p); }
INLINE vb vb_load(const void *p) { RETURN_COPY(vb, p); }
INLINE void vf_store(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE void vi_store(void *p, vi v) { memcpy(p, &v, sizeof v); }
INLINE void vb_store(void *p, vb v) { memcpy(p, &v, sizeof v); }
INLINE vf vf_splat(float x) { return (vf){{x, x, x, x, x, x, x, x}}; }
INLINE vi vi_splat(int32_t x) { RETURN_LANES(vi, (uint32_t)x); }
INLINE vb vb_splat(int x) { RETURN_LANES(vb, (uint8_t)x); }
INLINE void vf_stream(float *p, vf v) { vf_store(p, v); }
INLINE void vec_end_streaming(void) {}
INLINE void vec_prefetch(const void *p) { (void)p; }

INLINE float half_to_float(uint32_t half) {
    const uint32_t shifted = (half & 0x7FFF) << 13, sign = (half & 0x8000) << 16;
    const uint32_t subnormal = float_bits((float)(int32_t)(half & 0x3FF) * 0x1p-24f);
    const uint32_t is_subnormal = MASK(shifted < 0x00800000);
    const uint32_t special =
        (MASK(shifted >= 0x0F800000) & 0x7F800000) | (MASK(shifted > 0x0F800000) & 0x400000);
    const uint32_t normal = (shifted + 0x38000000) | special;
    return float_from_bits(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

INLINE uint32_t float_to_half(float value) {
    const uint32_t sign = float_bits(value) >> 16 & 0x8000, bits = float_bits(value) & 0x7FFFFFFF;
    if (bits > 0x7F800000) return sign | 0x7E00 | (bits >> 13 & 0x3FF);
    if (bits >= 0x477FF000) return sign | 0x7C00;
    /* Floats just above 0.5 are 2^-24 apart, like subnormal halves, so the addition rounds. */
    if (bits < 0x38800000) return sign | (float_bits(float_from_bits(bits) + 0.5f) & 0x7FF);
    return sign | (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13;
}

INLINE vf vf_load_i8(const void *p) { RETURN_LANES(vf, ((const int8_t *)p)[i]); }
INLINE vi load_words(const void *p) {
    uint16_t words[LANES];
    memcpy(words, p, sizeof words);
    RETURN_LANES(vi, words[i]);
}
INLINE void vi_store_u16(void *p, vi v) {
    uint16_t words[LANES];
    for (int i = 0; i < LANES; i++) words[i] = (uint16_t)V;
    memcpy(p, words, sizeof words);
}
INLINE vf vf_load_f16(const void *p) {
    const vi v = load_words(p);
    RETURN_LANES(vf, half_to_float(V));
}
INLINE vf vf_load_bf16(const void *p) {
    const vi v = load_words(p);
    RETURN_LANES(vf, float_from_bits(V << 16));
}
INLINE float load_f16(const void *p) {
    uint16_t half;
    memcpy(&half, p, sizeof half);
    return half_to_float(half);
}
static void vf_store_f16(void *p, vf v) {
    vi halves;
    for (int i = 0; i < LANES; i++) halves.lane[i] = float_to_half(V);
    vi_store_u16(p, halves);
}

INLINE vi vf_bits(vf v) { RETURN_COPY(vi, &v); }
INLINE vf vf_from_bits(vi v) { RETURN_COPY(vf, &v); }
INLINE vf vf_add(vf a, vf b) { RETURN_LANES(vf, A + B); }
INLINE vf vf_sub(vf a, vf b) { RETURN_LANES(vf, A - B); }
INLINE vf vf_mul(vf a, vf b) { RETURN_LANES(vf, A * B); }
INLINE vf vf_div(vf a, vf b) { RETURN_LANES(vf, A / B); }
INLINE vf vf_sqrt(vf v) { RETURN_LANES(vf, sqrtf(V)); }
INLINE vf vf_min(vf a, vf b) { RETURN_LANES(vf, A < B ? A : B); }
INLINE vf vf_max(vf a, vf b) { RETURN_LANES(vf, A > B ? A : B); }
INLINE vf vf_nearest(vf v, vf lo, vf hi) {
    const float no_fraction = 0x1.8p23f; /* a sum with it is rounded to an integer */
    v = vf_min(vf_max(v, lo), hi);
    RETURN_LANES(vf, (V + no_fraction) - no_fraction);
}
INLINE vi vf_less(vf a, vf b) { RETURN_LANES(vi, MASK(A < B)); }
INLINE vi vf_equal(vf a, vf b) { RETURN_LANES(vi, MASK(A == B)); }
INLINE vi vf_truncate(vf v) { RETURN_LANES(vi, (uint32_t)(int32_t)V); }
INLINE vi vf_round(vf v) { /* from 2^23 up, floats have no fraction */
    RETURN_LANES(vi, (uint32_t)(int32_t)copysignf(
                         fabsf(V) < 0x1p23f ? (fabsf(V) + 0x1p23f) - 0x1p23f : V, V));
}
INLINE vf vf_from_int(vi v) { RETURN_LANES(vf, (float)(int32_t)V); }

INLINE vi vi_add(vi a, vi b) { RETURN_LANES(vi, A + B); }
INLINE vi vi_mul(vi a, vi b) { RETURN_LANES(vi, A * B); }
INLINE vi vi_sub(vi a, vi b) { RETURN_LANES(vi, A - B); }
INLINE vi vi_and(vi a, vi b) { RETURN_LANES(vi, A & B); }
INLINE vi vi_or(vi a, vi b) { RETURN_LANES(vi, A | B); }
INLINE vi vi_xor(vi a, vi b) { RETURN_LANES(vi, A ^ B); }
INLINE vi vi_min(vi a, vi b) { RETURN_LANES(vi, (int32_t)A < (int32_t)B ? A : B); }
INLINE vi vi_max(vi a, vi b) { RETURN_LANES(vi, (int32_t)A > (int32_t)B ? A : B); }
INLINE vi vi_max_unsigned(vi a, vi b) { RETURN_LANES(vi, A > B ? A : B); }
INLINE vi vi_equal(vi a, vi b) { RETURN_LANES(vi, MASK(A == B)); }
INLINE vi vi_less(vi a, vi b) { RETURN_LANES(vi, MASK((int32_t)A < (int32_t)B)); }
INLINE vi vi_shl(vi v, int n) { RETURN_LANES(vi, V << n); }
INLINE vi vi_shr(vi v, int n) { RETURN_LANES(vi, V >> n); }
INLINE vi vi_select(vi v, vi a, vi b) { RETURN_LANES(vi, (V & A) | (~V & B)); }
INLINE void vi_settle(vi *v) { (void)v; }
INLINE unsigned vi_mask_bits(vi v) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= V & 1u << i;
    return bits;
}
INLINE vf vf_lookup(const float table[8], vi v) { RETURN_LANES(vf, table[V & 7]); }
INLINE vi vi_lookup(const uint8_t table[16], vi v) { RETURN_LANES(vi, table[V]); }

#define DEFINE_ON_SHORTS(name, type, expression)                                                   \
    INLINE vi name(vi a, vi b) {                                                                   \
        type x[2 * LANES], y[2 * LANES];                                                           \
        vi_store(x, a), vi_store(y, b);                                                            \
        KEEP_LOOP                                                                                  \
        for (int i = 0; i < 2 * LANES; i++) x[i] = (type)(expression);                             \
        return vi_load(x);                                                                         \
    }
DEFINE_ON_SHORTS(vi_add_i16, uint16_t, x[i] + y[i])
DEFINE_ON_SHORTS(vi_sub_i16, uint16_t, x[i] - y[i])
DEFINE_ON_SHORTS(vi_mul_i16, uint16_t, (uint32_t)x[i] * y[i])
DEFINE_ON_SHORTS(vi_min_i16, int16_t, x[i] < y[i] ? x[i] : y[i])
DEFINE_ON_SHORTS(vi_max_i16, int16_t, x[i] > y[i] ? x[i] : y[i])
DEFINE_ON_SHORTS(vi_min_u16, uint16_t, x[i] < y[i] ? x[i] : y[i])
DEFINE_ON_SHORTS(vi_max_u16, uint16_t, x[i] > y[i] ? x[i] : y[i])
DEFINE_ON_SHORTS(vi_add_clamped_u16, uint16_t, x[i] + y[i] > UINT16_MAX ? UINT16_MAX : x[i] + y[i])
DEFINE_ON_SHORTS(vi_equal_i16, uint16_t, x[i] == y[i] ? UINT16_MAX : 0)
DEFINE_ON_SHORTS(vi_excess_u16, uint16_t, x[i] > y[i] ? x[i] - y[i] : 0)
DEFINE_ON_SHORTS(vi_scale_i16, int16_t, (x[i] * y[i] + 0x4000) >> 15)
DEFINE_ON_SHORTS(vi_scale_u16, uint16_t, (uint32_t)x[i] * y[i] >> 16)
INLINE vi vi_abs_i16(vi v) { return vi_max_i16(v, vi_sub_i16(vi_splat(0), v)); }
INLINE vi vi_square_nibble_i16(vi v) { return vi_mul_i16(v, v); }
INLINE vi vi_twice_i16(vi v) { RETURN_LANES(vi, V << 16 | (V & 0xFFFF)); }
INLINE vi vi_dot_i16(vi a, vi b) {
    int16_t x[2 * LANES], y[2 * LANES];
    uint32_t products[2 * LANES];
    vi_store(x, a), vi_store(y, b);
    KEEP_LOOP
    for (int i = 0; i < 2 * LANES; i++) products[i] = (uint32_t)(x[i] * y[i]);
    RETURN_LANES(vi, products[2 * i] + products[2 * i + 1]);
}
INLINE vi vi_low_halves(vi a, vi b) {
    memcpy(a.lane + 4, b.lane, sizeof a / 2);
    return a;
}
INLINE vi vi_high_halves(vi a, vi b) {
    memcpy(b.lane, a.lane + 4, sizeof a / 2);
    return b;
}
#define DEFINE_PACK(name, result, wide, narrow, lowest, highest)                                   \
    INLINE result name(vi a, vi b) {                                                               \
        const vi ordered[2] = {vi_low_halves(a, b), vi_high_halves(a, b)};                         \
        wide x[2 * sizeof(vi) / sizeof(wide)];                                                     \
        narrow packed[sizeof x / sizeof *x];                                                       \
        memcpy(x, ordered, sizeof x);                                                              \
        KEEP_LOOP                                                                                  \
        for (int i = 0; i < (int)(sizeof x / sizeof *x); i++)                                      \
            packed[i] = (narrow)(x[i] < lowest ? lowest : x[i] > highest ? highest : x[i]);        \
        return result##_load(packed);                                                              \
    }
DEFINE_PACK(vi_pack_i16, vi, int32_t, int16_t, INT16_MIN, INT16_MAX)
DEFINE_PACK(vb_pack_u8, vb, int16_t, uint8_t, 0, UINT8_MAX)
INLINE vi widened_bytes(vb v, int first) {
    int16_t shorts[32];
    KEEP_LOOP
    for (int i = 0; i < 32; i++) shorts[i] = (int8_t)V;
    return first ? vi_low_halves(vi_load(shorts), vi_load(shorts + 16))
                 : vi_high_halves(vi_load(shorts), vi_load(shorts + 16));
}
INLINE vi vi_first_i8(vb v) { return widened_bytes(v, 1); }
INLINE vi vi_second_i8(vb v) { return widened_bytes(v, 0); }

INLINE vi vi_evens(vi a, vi b) {
    return (vi){
        {a.lane[0], a.lane[2], b.lane[0], b.lane[2], a.lane[4], a.lane[6], b.lane[4], b.lane[6]}};
}
INLINE vi vi_odds(vi a, vi b) {
    return (vi){
        {a.lane[1], a.lane[3], b.lane[1], b.lane[3], a.lane[5], a.lane[7], b.lane[5], b.lane[7]}};
}

INLINE vb vb_add(vb a, vb b) { RETURN_LANES(vb, (uint8_t)(A + B)); }
INLINE vb vb_sub(vb a, vb b) { RETURN_LANES(vb, (uint8_t)(A - B)); }
INLINE vb vb_and(vb a, vb b) { RETURN_LANES(vb, A & B); }
INLINE vb vb_or(vb a, vb b) { RETURN_LANES(vb, A | B); }
INLINE vb vb_min(vb a, vb b) { RETURN_LANES(vb, A < B ? A : B); }
INLINE vb vb_equal(vb a, vb b) { RETURN_LANES(vb, (uint8_t)MASK(A == B)); }
INLINE vb vb_shl(vb v, int n) { RETURN_LANES(vb, (uint8_t)(V << n)); }
INLINE vb vb_shl_small(vb v, int n) { return vb_shl(v, n); }
INLINE vb vb_shr(vb v, int n) { RETURN_LANES(vb, (uint8_t)(V >> n)); }
INLINE uint32_t vb_sum(vb v) {
    uint32_t sum = 0;
    for (int i = 0; i < 32; i++) sum += V;
    return sum;
}
INLINE vb vb_lookup(const void *table, vb v) { RETURN_LANES(vb, ((const uint8_t *)table)[V]); }
INLINE vb vb_narrow(vi a, vi b, vi c, vi d) {
    uint32_t lanes[32];
    vi_store(lanes, a), vi_store(lanes + 8, b), vi_store(lanes + 16, c), vi_store(lanes + 24, d);
    RETURN_LANES(vb, (uint8_t)lanes[i]);
}
INLINE vi halved(vi v) { RETURN_LANES(vi, (uint32_t)((int32_t)(V + 1 - (V >> 31)) >> 1)); }
INLINE vb vb_narrow_halved(vi a, vi b, vi c, vi d) {
    return vb_narrow(halved(a), halved(b), halved(c), halved(d));
}
INLINE vb vb_from_words(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    const uint64_t words[4] = {a, b, c, d};
    return vb_load(words);
}
INLINE vb vb_load_nibbles(const void *p) {
    const uint64_t low = 0x0F0F0F0F0F0F0F0F;
    uint64_t words[2];
    memcpy(words, p, sizeof words);
    return vb_from_words(words[0] & low, words[1] & low, words[0] >> 4 & low, words[1] >> 4 & low);
}
INLINE void vb_store_nibbles(void *p, vb v) {
    uint64_t words[4];
    vb_store(words, v);
    words[0] |= words[2] << 4, words[1] |= words[3] << 4;
    memcpy(p, words, 16);
}
INLINE void vb_store_halves(void *first, void *second, vb v) {
    uint8_t bytes[32];
    vb_store(bytes, v);
    memcpy(first, bytes, 16);
    memcpy(second, bytes + 16, 16);
}
INLINE vb vb_from_bits(uint32_t word) {
    const uint64_t ones = 0x0101010101010101, bits = 0x8040201008040201;
    const vb bit = vb_from_words(bits, bits, bits, bits);
    const vb bytes = vb_from_words((word & 255) * ones, (word >> 8 & 255) * ones,
                                   (word >> 16 & 255) * ones, (word >> 24) * ones);
    return vb_equal(vb_and(bytes, bit), bit);
}
INLINE uint32_t vb_top_bits(vb v) {
    uint64_t words[4];
    uint32_t bits = 0;
    vb_store(words, v);
    for (int i = 0; i < 4; i++) /* the product gathers one bit of each byte in its top byte */
        bits |= (uint32_t)((words[i] & 0x8080808080808080) * 0x0002040810204081 >> 56) << 8 * i;
    return bits;
}

#undef A
#undef B
#undef V
