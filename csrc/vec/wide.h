/* Vectors as wide as a register. A vw is WIDE consecutive vi, a vwb as many vb and a vwf as many
 * vf, and their operations are those of vec.h. The width changes no result: integer sums are exact
 * in any order, and floats are never summed across a vwf.
 *
 *   vw_load(p), vw_store(p, v)   of WIDE vi
 *   vw_repeat(v)                 a vi in every part
 *   vw_gather(p, step)           part k is p[k * step]
 *   vw_is_zero(v)                in every bit
 *   vw_part(v, k)                the k-th vi; k is a constant
 *   vw_add_dot_i16(sum, a, b)    sum + vi_dot_i16(a, b)
 *   vw_high_nibbles(v)           vb_shr(v, 4)
 *   vb_narrow_wide(a, b), vb_narrow_wide_halved(a, b)   of 16 lanes at a, and 16 at b
 *   stream_bytes(out, p, count)  a copy, with stores like vf_stream's; 16 divides the count
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "vec/base.h"
#include "vec/vec.h"

#if !defined(WIDE)
#define WIDE 1
typedef vi vw;
typedef vb vwb;
typedef vf vwf;

INLINE vw vw_load(const vi *p) { return *p; }
INLINE void vw_store(vi *p, vw v) { *p = v; }
INLINE vw vw_repeat(vi v) { return v; }
INLINE vw vw_gather(const vi *p, int step) { return (void)step, *p; }
INLINE bool vw_is_zero(vw v) { return vi_all(vi_equal(v, vi_splat(0))); }
INLINE vi vw_part(vw v, int k) { return (void)k, v; }
INLINE vw vw_add_dot_i16(vw sum, vw a, vw b) { return vi_add(sum, vi_dot_i16(a, b)); }
INLINE vwb vw_high_nibbles(vwb v) { return vb_shr(v, 4); }
INLINE vb vb_narrow_wide(const vw *a, const vw *b) { return vb_narrow(a[0], a[1], b[0], b[1]); }
INLINE vb vb_narrow_wide_halved(const vw *a, const vw *b) {
    return vb_narrow_halved(a[0], a[1], b[0], b[1]);
}
INLINE void stream_bytes(uint8_t *out, const uint8_t *bytes, int count) {
    memcpy(out, bytes, (size_t)count);
}

#define vw_splat vi_splat
#define vw_settle vi_settle
#define vw_add vi_add
#define vw_and vi_and
#define vw_or vi_or
#define vw_shl vi_shl
#define vw_select vi_select
#define vw_add_i16 vi_add_i16
#define vw_mul_i16 vi_mul_i16
#define vw_min_i16 vi_min_i16
#define vw_max_i16 vi_max_i16
#define vw_min_u16 vi_min_u16
#define vw_excess_u16 vi_excess_u16
#define vw_scale_i16 vi_scale_i16
#define vw_scale_u16 vi_scale_u16
#define vw_sub_i16 vi_sub_i16
#define vw_add_clamped_u16 vi_add_clamped_u16
#define vw_equal_i16 vi_equal_i16
#define vw_square_nibble_i16 vi_square_nibble_i16
#define vw_pack_u8 vb_pack_u8
#define vw_first_i8 vi_first_i8
#define vw_second_i8 vi_second_i8
#define vw_add_u8 vb_add
#define vw_lookup_u8 vb_lookup
#define vwf_load vf_load
#define vwf_load_f16 vf_load_f16
#define vwf_load_bf16 vf_load_bf16
#define vwf_splat vf_splat
#define vwf_add vf_add
#define vwf_sub vf_sub
#define vwf_mul vf_mul
#define vwf_truncate vf_truncate
#endif

enum { WIDE_LANES = WIDE * LANES };

INLINE vw vw_splat_i16(int x) { return vw_splat(x * 0x10000 | (x & 0xFFFF)); }

/* The parts, added lane by lane. */
INLINE vi vw_total(vw v) {
    return WIDE == 1 ? vw_part(v, 0) : vi_add(vw_part(v, 0), vw_part(v, 1));
}
