/* The vector layer on AVX-512: AVX2's vectors with twice the registers, and wide ones of
 * two. vec.h and wide.h have the contract. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#include "vec/avx2.h"
#include "vec/base.h"

#define WIDE 2
typedef __m512i vw;
typedef __m512i vwb;
typedef __m512 vwf;

INLINE vw vw_load(const vi *p) { return _mm512_loadu_si512(p); }
INLINE void vw_store(vi *p, vw v) { _mm512_storeu_si512(p, v); }
INLINE vw vw_splat(int32_t x) { return _mm512_set1_epi32(x); }
INLINE vw vw_repeat(vi v) { return _mm512_broadcast_i64x4(v); }
INLINE vw vw_gather(const vi *p, int step) {
    return _mm512_inserti64x4(vw_repeat(p[0]), p[step], 1);
}
INLINE vi vw_part(vw v, int k) {
    return k ? _mm512_extracti64x4_epi64(v, 1) : _mm512_castsi512_si256(v);
}
INLINE void vw_settle(vw *v) {
#if defined(__GNUC__)
    __asm__("" : "+v"(*v));
#else
    (void)v;
#endif
}

INLINE vw vw_add(vw a, vw b) { return _mm512_add_epi32(a, b); }
INLINE vw vw_and(vw a, vw b) { return _mm512_and_si512(a, b); }
INLINE vw vw_or(vw a, vw b) { return _mm512_or_si512(a, b); }
INLINE vw vw_shl(vw v, int n) { return _mm512_sllv_epi32(v, vw_splat(n)); }
INLINE vw vw_select(vw mask, vw a, vw b) { return _mm512_ternarylogic_epi32(mask, a, b, 0xCA); }
INLINE bool vw_is_zero(vw v) { return _mm512_test_epi32_mask(v, v) == 0; }

INLINE vw vw_add_dot_i16(vw sum, vw a, vw b) { return _mm512_dpwssd_epi32(sum, a, b); }
INLINE vw vw_add_i16(vw a, vw b) { return _mm512_add_epi16(a, b); }
INLINE vw vw_mul_i16(vw a, vw b) { return _mm512_mullo_epi16(a, b); }
INLINE vw vw_min_i16(vw a, vw b) { return _mm512_min_epi16(a, b); }
INLINE vw vw_max_i16(vw a, vw b) { return _mm512_max_epi16(a, b); }
INLINE vw vw_min_u16(vw a, vw b) { return _mm512_min_epu16(a, b); }
INLINE vw vw_excess_u16(vw a, vw b) { return _mm512_subs_epu16(a, b); }
INLINE vw vw_scale_i16(vw a, vw b) { return _mm512_mulhrs_epi16(a, b); }
INLINE vw vw_scale_u16(vw a, vw b) { return _mm512_mulhi_epu16(a, b); }
INLINE vw vw_sub_i16(vw a, vw b) { return _mm512_sub_epi16(a, b); }
INLINE vw vw_add_clamped_u16(vw a, vw b) { return _mm512_adds_epu16(a, b); }
INLINE vw vw_equal_i16(vw a, vw b) { return _mm512_movm_epi16(_mm512_cmpeq_epi16_mask(a, b)); }

INLINE vwb vw_pack_u8(vw a, vw b) { return _mm512_packus_epi16(a, b); }
INLINE vw vw_first_i8(vwb v) { return _mm512_srai_epi16(_mm512_unpacklo_epi8(v, v), 8); }
INLINE vw vw_second_i8(vwb v) { return _mm512_srai_epi16(_mm512_unpackhi_epi8(v, v), 8); }
INLINE vwb vw_add_u8(vwb a, vwb b) { return _mm512_add_epi8(a, b); }
INLINE vwb vw_high_nibbles(vwb v) {
    return _mm512_and_si512(_mm512_srli_epi16(v, 4), _mm512_set1_epi8(15));
}
INLINE vwb vw_lookup_u8(const void *table, vwb v) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(table)), v);
}
INLINE vw vw_square_nibble_i16(vw v) { return vw_lookup_u8(nibble_squares, v); }

INLINE vwf vwf_load(const void *p) { return _mm512_loadu_ps(p); }
INLINE vwf vwf_load_f16(const void *p) { return _mm512_cvtph_ps(vi_load(p)); }
INLINE vwf vwf_load_bf16(const void *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(vi_load(p)), 16));
}
INLINE vwf vwf_splat(float x) { return _mm512_set1_ps(x); }
INLINE vwf vwf_add(vwf a, vwf b) { return _mm512_add_ps(a, b); }
INLINE vwf vwf_sub(vwf a, vwf b) { return _mm512_sub_ps(a, b); }
INLINE vwf vwf_mul(vwf a, vwf b) { return _mm512_mul_ps(a, b); }
INLINE vw vwf_truncate(vwf v) { return _mm512_cvttps_epi32(v); }

/* The low bytes of packed shorts, which come in fours from each source in turn. */
INLINE vb narrow_wide_packed(vw v) {
    const vb order = vb_from_words(0x1614121006040200, 0x3634323026242220, 0x1E1C1A180E0C0A08,
                                   0x3E3C3A382E2C2A28);
    return vw_part(_mm512_permutexvar_epi8(vw_repeat(order), v), 0);
}
INLINE vb vb_narrow_wide(const vw *a, const vw *b) {
    return narrow_wide_packed(_mm512_packs_epi32(*a, *b));
}
INLINE vb vb_narrow_wide_halved(const vw *a, const vw *b) {
    return narrow_wide_packed(vw_scale_i16(_mm512_packs_epi32(*a, *b), _mm512_set1_epi16(0x4001)));
}

INLINE void stream_bytes(uint8_t *out, const uint8_t *bytes, int count) {
    UNROLL_FULLY
    for (int i = 0; i < count; i += 16)
        _mm_stream_si128((__m128i *)(void *)(out + i), load_16_bytes(bytes + i));
}
