/* The vector layer's contract, and the operations built from it.
 *
 * Every back end has the same width, so a kernel's arithmetic is the same everywhere:
 *   vf: 8 float32     vi: 8 int32     vb: 32 bytes
 * A mask is a vi or vb whose lanes are all ones or all zeros. Pointers need no alignment.
 *
 * Memory
 *   v?_load(p), v?_store(p, v), v?_splat(x)
 *   vf_stream(p, v)       a store that may bypass the cache; p is 16-byte aligned
 *   vec_end_streaming()   orders earlier vf_stream calls before later stores
 *   vec_prefetch(p)       a hint; p need not be valid
 *   vf_load_i8(p)         8 signed bytes
 *   vi_store_u16(p, v)    v is in 0..65535
 *   vf_load_bf16(p)       the upper halves of float32, unaltered
 *   vf_load_f16(p), load_f16(p)          exact; a NaN keeps its payload and comes out quiet
 *   vf_store_f16(p, v)    nearest even, subnormals kept, overflow to infinity; a NaN keeps its
 *                         sign and the top of its payload, and comes out quiet
 * Floats: IEEE, nearest even, never fused. The payload of a computed NaN is unspecified.
 *   vf_add, vf_sub, vf_mul, vf_div, vf_sqrt
 *   vf_min(a, b), vf_max(a, b)   a < b ? a : b and a > b ? a : b, so b on a tie or a NaN
 *   vf_nearest(v, lo, hi)  v, not NaN, clamped and rounded to the nearest integer, ties to even.
 *                          The bounds are integers within 2^22. A zero's sign is unspecified
 *   vf_less, vf_equal      masks; false for a NaN
 *   vf_truncate(v), vf_round(v)   to int32, for |v| < 2^31; the second to nearest, ties to even
 *   vf_from_int(v)
 *   vf_lookup(table, v)    table[v & 7] from 8 floats
 *   vf_bits(v), vf_from_bits(v)   reinterpretation
 * Integers: wrapping.
 *   vi_mul(a, b)          the low 32 bits
 *   vi_add, vi_sub, vi_and, vi_or, vi_xor, vi_min, vi_max, vi_max_unsigned, vi_equal, vi_less
 *   vi_shl(v, n), vi_shr(v, n)    logical, n in 0..31
 *   vi_select(mask, a, b)  a where the mask is set;   vi_mask_bits(mask)  bit i from lane i
 *   vi_settle(&v)          changes nothing, but keeps the compiler from looking through v
 *   vi_lookup(table, v)    table[v] from 16 unsigned bytes, v in 0..15
 * Shorts: each lane of a vi as two 16-bit integers, signed (i16) or not (u16), the low one first.
 *   vi_add_i16, vi_sub_i16, vi_mul_i16, vi_abs_i16   wrapping
 *   vi_square_nibble_i16(v)   v * v, for v in 0..15
 *   vi_min_i16, vi_max_i16, vi_min_u16, vi_max_u16
 *   vi_equal_i16           a mask of shorts, which vi_select takes too
 *   vi_add_clamped_u16(a, b)   a + b, or 65535 if that is more
 *   vi_excess_u16(a, b)    a - b, or 0 if that is negative
 *   vi_scale_i16(a, b)     (a * b + 2^14) >> 15, unless both are -2^15
 *   vi_scale_u16(a, b)     a * b >> 16
 *   vi_dot_i16(a, b)       in each lane, the 32-bit sum of its two products; wrapping
 *   vi_twice_i16(v)        each lane's low short, in both of its halves
 *   vi_pack_i16(a, b)      a0..a3 b0..b3 a4..a7 b4..b7, each lane clamped to a short
 *   vb_pack_u8(a, b)       of the shorts, a0..a7 b0..b7 a8..a15 b8..b15, each clamped to 0..255
 *   vi_first_i8(v), vi_second_i8(v)   the bytes in a's places, or b's, as signed shorts
 * Shuffles
 *   vi_evens(a, b)       a0 a2 b0 b2 a4 a6 b4 b6      vi_odds(a, b)         a1 a3 b1 b3 a5 a7 b5 b7
 *   vi_low_halves(a, b)  a0 a1 a2 a3 b0 b1 b2 b3      vi_high_halves(a, b)  a4 a5 a6 a7 b4 b5 b6 b7
 * Bytes: unsigned, wrapping.
 *   vb_add, vb_sub, vb_and, vb_or, vb_min, vb_equal, vb_shl(v, n), vb_shr(v, n), vb_sum(v)
 *   vb_shl_small(v, n)          vb_shl, where no set bit is shifted out
 *   vb_lookup(table, v)         table[v] from 16 bytes, v in 0..15
 *   vb_narrow(a, b, c, d)       the lanes in order; each is in -128..127
 *   vb_narrow_halved(a, b, c, d)   likewise of their halves, with ties rounded away from zero
 *   vb_from_words(a, b, c, d)   four little-endian uint64
 *   vb_load_nibbles(p)          the low nibbles of 16 bytes, then the high ones
 *   vb_store_nibbles(p, v)      its inverse; v is in 0..15
 *   vb_store_halves(p, q, v)    the first 16 lanes at p, and the rest at q
 *   vb_from_bits(word)          a mask with lane i from bit i
 *   vb_top_bits(v)              bit i from the top bit of lane i
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "vec/base.h"

#if !defined(BACKEND_HEADER)
#define BACKEND_HEADER "vec/portable.h"
#endif
#include BACKEND_HEADER

#define SIGN_BIT INT32_MIN
#define INFINITY_BITS 0x7F800000

INLINE vf vf_zero(void) { return vf_splat(0); }
INLINE vi vi_magnitude(vi bits) { return vi_and(bits, vi_splat(INT32_MAX)); }
INLINE vf vf_abs(vf v) { return vf_from_bits(vi_magnitude(vf_bits(v))); }
INLINE vi vf_sign(vf v) { return vi_and(vf_bits(v), vi_splat(SIGN_BIT)); }
INLINE vf vf_flip(vf v, vi sign) { return vf_from_bits(vi_xor(vf_bits(v), sign)); }
INLINE vf vf_negate(vf v) { return vf_flip(v, vi_splat(SIGN_BIT)); }
INLINE vf vf_scale(vf v, float factor) { return vf_mul(v, vf_splat(factor)); }
INLINE vf vf_square(vf v) { return vf_mul(v, v); }
INLINE vf vf_mul_add(vf a, vf b, vf c) { return vf_add(vf_mul(a, b), c); } /* two roundings */
INLINE vf vf_keep(vi mask, vf v) { return vf_from_bits(vi_and(mask, vf_bits(v))); }
INLINE vf vf_clamp(vf v, vf lo, vf hi) { return vf_min(vf_max(v, lo), hi); }
INLINE vi vi_splat_i16(int x) { return vi_splat(x * 0x10000 | (x & 0xFFFF)); }
INLINE bool vi_any(vi mask) { return vi_mask_bits(mask) != 0; }
INLINE bool vi_all(vi mask) { return vi_mask_bits(mask) == 0xFF; }

INLINE vf vf_select(vi mask, vf a, vf b) {
    return vf_from_bits(vi_select(mask, vf_bits(a), vf_bits(b)));
}

/* a / b, or 0 where b is 0. */
INLINE vf vf_ratio(vf a, vf b) { return vf_keep(vf_less(vf_zero(), vf_abs(b)), vf_div(a, b)); }

/* False for a NaN too. */
INLINE bool vf_all_below(vf v, float limit) { return vi_all(vf_less(vf_abs(v), vf_splat(limit))); }

/* Compilers would rather load again than keep a value, but half of NumPy's vectors straddle lines.
 */
INLINE vi vi_load_once(const void *p) {
    vi v = vi_load(p);
    vi_settle(&v);
    return v;
}

INLINE float vf_first(vf v) {
    float lanes[LANES];
    vf_store(lanes, v);
    return lanes[0];
}

INLINE vf vf_round_to_f16(vf v) {
    uint16_t halves[LANES];
    vf_store_f16(halves, v);
    return vf_load_f16(halves);
}

INLINE void store_f16(void *p, float value) {
    uint16_t halves[LANES];
    vf_store_f16(halves, vf_splat(value));
    memcpy(p, halves, sizeof *halves);
}

INLINE void vi_transpose(vi v[LANES]) {
    vi quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 4) {
        const vi even01 = vi_evens(v[i], v[i + 1]), even23 = vi_evens(v[i + 2], v[i + 3]);
        const vi odd01 = vi_odds(v[i], v[i + 1]), odd23 = vi_odds(v[i + 2], v[i + 3]);
        quads[i] = vi_evens(even01, even23);
        quads[i + 1] = vi_evens(odd01, odd23);
        quads[i + 2] = vi_odds(even01, even23);
        quads[i + 3] = vi_odds(odd01, odd23);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        v[i] = vi_low_halves(quads[i], quads[i + 4]);
        v[i + 4] = vi_high_halves(quads[i], quads[i + 4]);
    }
}

/* Reductions, each in one fixed order. `op_each(v)` reduces eight vectors at once, leaving v[i]'s
 * result in lane i. `op_across(v)` reduces one vector, leaving the result in every lane. */
#define DEFINE_REDUCTIONS(op, type, to_bits, from_bits)                                            \
    INLINE type op##_pairs(type a, type b) {                                                       \
        return op(from_bits(vi_evens(to_bits(a), to_bits(b))),                                     \
                  from_bits(vi_odds(to_bits(a), to_bits(b))));                                     \
    }                                                                                              \
    INLINE type op##_halves(type a, type b) {                                                      \
        return op(from_bits(vi_low_halves(to_bits(a), to_bits(b))),                                \
                  from_bits(vi_high_halves(to_bits(a), to_bits(b))));                              \
    }                                                                                              \
    INLINE type op##_each(const type v[LANES]) {                                                   \
        return op##_halves(op##_pairs(op##_pairs(v[0], v[1]), op##_pairs(v[2], v[3])),             \
                           op##_pairs(op##_pairs(v[4], v[5]), op##_pairs(v[6], v[7])));            \
    }                                                                                              \
    INLINE type op##_across(type v) {                                                              \
        v = op##_pairs(v, v);                                                                      \
        v = op##_pairs(v, v);                                                                      \
        return op##_halves(v, v);                                                                  \
    }

DEFINE_REDUCTIONS(vf_add, vf, vf_bits, vf_from_bits)
DEFINE_REDUCTIONS(vf_min, vf, vf_bits, vf_from_bits)
DEFINE_REDUCTIONS(vf_max, vf, vf_bits, vf_from_bits)
DEFINE_REDUCTIONS(vi_add, vi, , )
DEFINE_REDUCTIONS(vi_max, vi, , )
DEFINE_REDUCTIONS(vi_max_unsigned, vi, , )
DEFINE_REDUCTIONS(vi_max_i16, vi, , )
DEFINE_REDUCTIONS(vi_max_u16, vi, , )
