/* The vector layer on AArch64 NEON, two registers to a vector. vec.h has the contract. */
#pragma once

#include <arm_neon.h>
#include <stdint.h>
#include <string.h>

#include "vec/base.h"

typedef struct {
    float32x4_t lo, hi;
} vf;
typedef struct {
    int32x4_t lo, hi;
} vi;
typedef struct {
    uint8x16_t lo, hi;
} vb;

#define UNARY(name, result, type, op)                                                              \
    INLINE result name(type v) { return (result){op(v.lo), op(v.hi)}; }
#define BINARY(name, result, type, op)                                                             \
    INLINE result name(type a, type b) { return (result){op(a.lo, b.lo), op(a.hi, b.hi)}; }
#define AS_SIGNED vreinterpretq_s32_u32
#define AS_UNSIGNED vreinterpretq_u32_s32

/* Memory is accessed as bytes, because the wider intrinsics assume alignment. */
INLINE uint8x16_t load_16_bytes(const void *p) { return vld1q_u8((const uint8_t *)p); }
INLINE vb vb_load(const void *p) {
    return (vb){load_16_bytes(p), load_16_bytes((const uint8_t *)p + 16)};
}
INLINE void vb_store(void *p, vb v) {
    vst1q_u8((uint8_t *)p, v.lo);
    vst1q_u8((uint8_t *)p + 16, v.hi);
}
UNARY(vi_from_bytes, vi, vb, vreinterpretq_s32_u8)
UNARY(vi_bytes, vb, vi, vreinterpretq_u8_s32)
UNARY(vf_bits, vi, vf, vreinterpretq_s32_f32)
UNARY(vf_from_bits, vf, vi, vreinterpretq_f32_s32)
INLINE vi vi_load(const void *p) { return vi_from_bytes(vb_load(p)); }
INLINE vf vf_load(const void *p) { return vf_from_bits(vi_load(p)); }
INLINE void vi_store(void *p, vi v) { vb_store(p, vi_bytes(v)); }
INLINE void vf_store(void *p, vf v) { vi_store(p, vf_bits(v)); }
INLINE vf vf_splat(float x) { return (vf){vdupq_n_f32(x), vdupq_n_f32(x)}; }
INLINE vi vi_splat(int32_t x) { return (vi){vdupq_n_s32(x), vdupq_n_s32(x)}; }
INLINE vb vb_splat(int x) { return (vb){vdupq_n_u8((uint8_t)x), vdupq_n_u8((uint8_t)x)}; }

/* Arm cores recognise long runs of stores by themselves. */
INLINE void vf_stream(float *p, vf v) { vf_store(p, v); }
INLINE void vec_end_streaming(void) {}
INLINE void vec_prefetch(const void *p) {
#if defined(__GNUC__)
    __builtin_prefetch(p);
#else
    (void)p;
#endif
}

UNARY(vf_truncate, vi, vf, vcvtq_s32_f32)
UNARY(vf_round, vi, vf, vcvtnq_s32_f32)
UNARY(vf_from_int, vf, vi, vcvtq_f32_s32)

INLINE vf vf_load_i8(const void *p) {
    const int16x8_t wide = vmovl_s8(vld1_s8((const int8_t *)p));
    return vf_from_int((vi){vmovl_s16(vget_low_s16(wide)), vmovl_high_s16(wide)});
}
INLINE vf vf_load_bf16(const void *p) {
    const uint16x8_t words = vreinterpretq_u16_u8(load_16_bytes(p));
    return (vf){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(words), 16)),
                vreinterpretq_f32_u32(vshll_high_n_u16(words, 16))};
}
INLINE int16x8_t narrow_to_16(vi v) {
    return vuzp1q_s16(vreinterpretq_s16_s32(v.lo), vreinterpretq_s16_s32(v.hi));
}
INLINE void vi_store_u16(void *p, vi v) {
    vst1q_u8((uint8_t *)p, vreinterpretq_u8_s16(narrow_to_16(v)));
}
INLINE vf vf_load_f16(const void *p) {
    const float16x8_t halves = vreinterpretq_f16_u8(load_16_bytes(p));
    return (vf){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
INLINE float load_f16(const void *p) {
    uint16_t half;
    memcpy(&half, p, sizeof half);
    return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half))), 0);
}
INLINE void vf_store_f16(void *p, vf v) {
    vst1q_u8((uint8_t *)p, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.lo), v.hi)));
}

/* NEON's own minimum and maximum order the zeros and pass NaN on, which the contract forbids. */
#define FLOAT_MIN(a, b) vbslq_f32(vcltq_f32(a, b), a, b)
#define FLOAT_MAX(a, b) vbslq_f32(vcgtq_f32(a, b), a, b)
#define FLOAT_LESS(a, b) AS_SIGNED(vcltq_f32(a, b))
#define FLOAT_EQUAL(a, b) AS_SIGNED(vceqq_f32(a, b))
BINARY(vf_add, vf, vf, vaddq_f32)
BINARY(vf_sub, vf, vf, vsubq_f32)
BINARY(vf_mul, vf, vf, vmulq_f32)
BINARY(vf_div, vf, vf, vdivq_f32)
UNARY(vf_sqrt, vf, vf, vsqrtq_f32)
BINARY(vf_min, vf, vf, FLOAT_MIN)
BINARY(vf_max, vf, vf, FLOAT_MAX)
BINARY(vf_less, vi, vf, FLOAT_LESS)
BINARY(vf_equal, vi, vf, FLOAT_EQUAL)
INLINE vf vf_nearest(vf v, vf lo, vf hi) {
    return (vf){vrndnq_f32(vminq_f32(vmaxq_f32(v.lo, lo.lo), hi.lo)),
                vrndnq_f32(vminq_f32(vmaxq_f32(v.hi, lo.hi), hi.hi))};
}

#define WRAPPING_ADD(a, b) AS_SIGNED(vaddq_u32(AS_UNSIGNED(a), AS_UNSIGNED(b)))
#define WRAPPING_SUB(a, b) AS_SIGNED(vsubq_u32(AS_UNSIGNED(a), AS_UNSIGNED(b)))
#define WRAPPING_MUL(a, b) AS_SIGNED(vmulq_u32(AS_UNSIGNED(a), AS_UNSIGNED(b)))
#define UNSIGNED_MAX(a, b) AS_SIGNED(vmaxq_u32(AS_UNSIGNED(a), AS_UNSIGNED(b)))
#define INT_EQUAL(a, b) AS_SIGNED(vceqq_s32(a, b))
#define INT_LESS(a, b) AS_SIGNED(vcltq_s32(a, b))
BINARY(vi_add, vi, vi, WRAPPING_ADD)
BINARY(vi_mul, vi, vi, WRAPPING_MUL)
BINARY(vi_sub, vi, vi, WRAPPING_SUB)
BINARY(vi_and, vi, vi, vandq_s32)
BINARY(vi_or, vi, vi, vorrq_s32)
BINARY(vi_xor, vi, vi, veorq_s32)
BINARY(vi_min, vi, vi, vminq_s32)
BINARY(vi_max, vi, vi, vmaxq_s32)
BINARY(vi_max_unsigned, vi, vi, UNSIGNED_MAX)
BINARY(vi_equal, vi, vi, INT_EQUAL)
BINARY(vi_less, vi, vi, INT_LESS)
INLINE vi vi_shl(vi v, int n) {
    const int32x4_t count = vdupq_n_s32(n);
    return (vi){AS_SIGNED(vshlq_u32(AS_UNSIGNED(v.lo), count)),
                AS_SIGNED(vshlq_u32(AS_UNSIGNED(v.hi), count))};
}
INLINE vi vi_shr(vi v, int n) { return vi_shl(v, -n); }
INLINE vi vi_select(vi mask, vi a, vi b) {
    return (vi){vbslq_s32(AS_UNSIGNED(mask.lo), a.lo, b.lo),
                vbslq_s32(AS_UNSIGNED(mask.hi), a.hi, b.hi)};
}
INLINE void vi_settle(vi *v) { (void)v; }
INLINE unsigned vi_mask_bits(vi mask) {
    static const int16_t bit[LANES] = {1, 2, 4, 8, 16, 32, 64, 128};
    return (unsigned)vaddvq_s16(vandq_s16(narrow_to_16(mask), vld1q_s16(bit)));
}

#define I16 vreinterpretq_s16_s32
#define U16 vreinterpretq_u16_s32
#define ON_I16(name, op)                                                                           \
    INLINE vi name(vi a, vi b) {                                                                   \
        return (vi){vreinterpretq_s32_s16(op(I16(a.lo), I16(b.lo))),                               \
                    vreinterpretq_s32_s16(op(I16(a.hi), I16(b.hi)))};                              \
    }
#define ON_U16(name, op)                                                                           \
    INLINE vi name(vi a, vi b) {                                                                   \
        return (vi){vreinterpretq_s32_u16(op(U16(a.lo), U16(b.lo))),                               \
                    vreinterpretq_s32_u16(op(U16(a.hi), U16(b.hi)))};                              \
    }
INLINE uint16x8_t high_products(uint16x8_t a, uint16x8_t b) {
    return vuzp2q_u16(vreinterpretq_u16_u32(vmull_u16(vget_low_u16(a), vget_low_u16(b))),
                      vreinterpretq_u16_u32(vmull_high_u16(a, b)));
}
INLINE int32x4_t paired_products(int32x4_t a, int32x4_t b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(I16(a)), vget_low_s16(I16(b))),
                      vmull_high_s16(I16(a), I16(b)));
}
#define ABS_16(v) vreinterpretq_s32_s16(vabsq_s16(I16(v)))
#define TWICE_16(v) vreinterpretq_s32_s16(vtrn1q_s16(I16(v), I16(v)))
#define PACK_16(a, b) vreinterpretq_s32_s16(vqmovn_high_s32(vqmovn_s32(a), b))
#define PACK_8(a, b) vqmovun_high_s16(vqmovun_s16(I16(a)), I16(b))
#define FIRST_8(v) vreinterpretq_s32_s16(vmovl_s8(vget_low_s8(vreinterpretq_s8_u8(v))))
#define SECOND_8(v) vreinterpretq_s32_s16(vmovl_high_s8(vreinterpretq_s8_u8(v)))
ON_U16(vi_add_i16, vaddq_u16)
ON_U16(vi_sub_i16, vsubq_u16)
ON_U16(vi_mul_i16, vmulq_u16)
INLINE vi vi_square_nibble_i16(vi v) { return vi_mul_i16(v, v); }
ON_I16(vi_min_i16, vminq_s16)
ON_I16(vi_max_i16, vmaxq_s16)
ON_U16(vi_min_u16, vminq_u16)
ON_U16(vi_max_u16, vmaxq_u16)
ON_U16(vi_add_clamped_u16, vqaddq_u16)
ON_U16(vi_equal_i16, vceqq_u16)
ON_U16(vi_excess_u16, vqsubq_u16)
ON_I16(vi_scale_i16, vqrdmulhq_s16)
ON_U16(vi_scale_u16, high_products)
BINARY(vi_dot_i16, vi, vi, paired_products)
UNARY(vi_abs_i16, vi, vi, ABS_16)
UNARY(vi_twice_i16, vi, vi, TWICE_16)
BINARY(vi_pack_i16, vi, vi, PACK_16)
BINARY(vb_pack_u8, vb, vi, PACK_8)
UNARY(vi_first_i8, vi, vb, FIRST_8)
UNARY(vi_second_i8, vi, vb, SECOND_8)

BINARY(vi_evens, vi, vi, vuzp1q_s32)
BINARY(vi_odds, vi, vi, vuzp2q_s32)
INLINE vi vi_low_halves(vi a, vi b) { return (vi){a.lo, b.lo}; }
INLINE vi vi_high_halves(vi a, vi b) { return (vi){a.hi, b.hi}; }

BINARY(vb_add, vb, vb, vaddq_u8)
BINARY(vb_sub, vb, vb, vsubq_u8)
BINARY(vb_and, vb, vb, vandq_u8)
BINARY(vb_or, vb, vb, vorrq_u8)
BINARY(vb_min, vb, vb, vminq_u8)
BINARY(vb_equal, vb, vb, vceqq_u8)
INLINE vb vb_shl(vb v, int n) {
    const int8x16_t count = vdupq_n_s8((int8_t)n);
    return (vb){vshlq_u8(v.lo, count), vshlq_u8(v.hi, count)};
}
INLINE vb vb_shl_small(vb v, int n) { return vb_shl(v, n); }
INLINE vb vb_shr(vb v, int n) { return vb_shl(v, -n); }
INLINE uint32_t vb_sum(vb v) { return (uint32_t)vaddlvq_u8(v.lo) + vaddlvq_u8(v.hi); }
INLINE vb vb_lookup(const void *table, vb v) {
    return (vb){vqtbl1q_u8(load_16_bytes(table), v.lo), vqtbl1q_u8(load_16_bytes(table), v.hi)};
}
INLINE float32x4_t look_up_floats(const float table[8], int32x4_t v) {
    const uint8x16x2_t bytes = {{load_16_bytes(table), load_16_bytes(table + 4)}};
    const uint32x4_t places =
        vmlaq_n_u32(vdupq_n_u32(0x03020100), vandq_u32(AS_UNSIGNED(v), vdupq_n_u32(7)), 0x04040404);
    return vreinterpretq_f32_u8(vqtbl2q_u8(bytes, vreinterpretq_u8_u32(places)));
}
INLINE vf vf_lookup(const float table[8], vi v) {
    return (vf){look_up_floats(table, v.lo), look_up_floats(table, v.hi)};
}
INLINE vi vi_lookup(const uint8_t table[16], vi v) {
    return vi_and(vi_from_bytes(vb_lookup(table, vi_bytes(v))), vi_splat(0xFF));
}
INLINE uint8x16_t narrow_to_8(vi a, vi b) {
    return vuzp1q_u8(vreinterpretq_u8_s16(narrow_to_16(a)), vreinterpretq_u8_s16(narrow_to_16(b)));
}
INLINE vb vb_narrow(vi a, vi b, vi c, vi d) { return (vb){narrow_to_8(a, b), narrow_to_8(c, d)}; }
INLINE uint8x16_t halve_to_8(vi a, vi b) {
    const int16_t over_half = 0x4001;
    return vuzp1q_u8(vreinterpretq_u8_s16(vqrdmulhq_n_s16(narrow_to_16(a), over_half)),
                     vreinterpretq_u8_s16(vqrdmulhq_n_s16(narrow_to_16(b), over_half)));
}
INLINE vb vb_narrow_halved(vi a, vi b, vi c, vi d) {
    return (vb){halve_to_8(a, b), halve_to_8(c, d)};
}
INLINE vb vb_from_words(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    return (vb){vcombine_u8(vcreate_u8(a), vcreate_u8(b)),
                vcombine_u8(vcreate_u8(c), vcreate_u8(d))};
}
INLINE vb vb_load_nibbles(const void *p) {
    return (vb){vandq_u8(load_16_bytes(p), vdupq_n_u8(15)), vshrq_n_u8(load_16_bytes(p), 4)};
}
INLINE void vb_store_nibbles(void *p, vb v) { vst1q_u8((uint8_t *)p, vsliq_n_u8(v.lo, v.hi, 4)); }
INLINE void vb_store_halves(void *first, void *second, vb v) {
    vst1q_u8((uint8_t *)first, v.lo);
    vst1q_u8((uint8_t *)second, v.hi);
}
INLINE uint8x16_t bit_of_lane(void) {
    return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
}
INLINE vb vb_from_bits(uint32_t word) {
    const uint64_t ones = 0x0101010101010101;
    const uint8x16_t bytes = vreinterpretq_u8_u32(vdupq_n_u32(word));
    const vb byte_of_lane = vb_from_words(0, ones, 2 * ones, 3 * ones);
    return (vb){vtstq_u8(vqtbl1q_u8(bytes, byte_of_lane.lo), bit_of_lane()),
                vtstq_u8(vqtbl1q_u8(bytes, byte_of_lane.hi), bit_of_lane())};
}
INLINE uint32_t vb_top_bits(vb v) {
    uint8x16_t bits = vpaddq_u8(vandq_u8(vcltzq_s8(vreinterpretq_s8_u8(v.lo)), bit_of_lane()),
                                vandq_u8(vcltzq_s8(vreinterpretq_s8_u8(v.hi)), bit_of_lane()));
    bits = vpaddq_u8(bits, bits);
    return vgetq_lane_u32(vreinterpretq_u32_u8(vpaddq_u8(bits, bits)), 0);
}
