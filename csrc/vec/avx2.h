/* The vector layer on AVX2 with F16C. vec.h has the contract. */
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#include "vec/base.h"

typedef __m256 vf;
typedef __m256i vi;
typedef __m256i vb;

INLINE __m128i load_16_bytes(const void *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE vb load_16_bytes_twice(const void *p) {
    return _mm256_broadcastsi128_si256(load_16_bytes(p));
}
INLINE __m128i low_half(vi v) { return _mm256_castsi256_si128(v); }
INLINE __m128i high_half(vi v) { return _mm256_extracti128_si256(v, 1); }

INLINE vf vf_load(const void *p) { return _mm256_loadu_ps((const float *)p); }
INLINE vi vi_load(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE vb vb_load(const void *p) { return vi_load(p); }
INLINE void vf_store(void *p, vf v) { _mm256_storeu_ps((float *)p, v); }
INLINE void vi_store(void *p, vi v) { _mm256_storeu_si256((__m256i *)p, v); }
INLINE void vb_store(void *p, vb v) { vi_store(p, v); }
INLINE vf vf_splat(float x) { return _mm256_set1_ps(x); }
INLINE vi vi_splat(int32_t x) { return _mm256_set1_epi32(x); }
INLINE vb vb_splat(int x) { return _mm256_set1_epi8((char)x); }

INLINE void vf_stream(float *p, vf v) {
    _mm_stream_ps(p, _mm256_castps256_ps128(v));
    _mm_stream_ps(p + 4, _mm256_extractf128_ps(v, 1));
}
INLINE void vec_end_streaming(void) { _mm_sfence(); }
INLINE void vec_prefetch(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T0); }

INLINE vf vf_load_i8(const void *p) {
    int64_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
}
INLINE vf vf_load_bf16(const void *p) {
    const vb high_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                             -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(load_16_bytes_twice(p), high_halves));
}
INLINE void vi_store_u16(void *p, vi v) {
    _mm_storeu_si128((__m128i *)p, _mm_packus_epi32(low_half(v), high_half(v)));
}
INLINE vf vf_load_f16(const void *p) { return _mm256_cvtph_ps(load_16_bytes(p)); }
INLINE float load_f16(const void *p) {
    uint16_t half;
    memcpy(&half, p, sizeof half);
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}
INLINE void vf_store_f16(void *p, vf v) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vi vf_bits(vf v) { return _mm256_castps_si256(v); }
INLINE vf vf_from_bits(vi v) { return _mm256_castsi256_ps(v); }
INLINE vf vf_add(vf a, vf b) { return _mm256_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm256_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm256_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm256_div_ps(a, b); }
INLINE vf vf_sqrt(vf v) { return _mm256_sqrt_ps(v); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vf_nearest(vf v, vf lo, vf hi) {
    return _mm256_round_ps(vf_min(vf_max(v, lo), hi),
                           _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
INLINE vi vf_less(vf a, vf b) { return vf_bits(_mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
INLINE vi vf_equal(vf a, vf b) { return vf_bits(_mm256_cmp_ps(a, b, _CMP_EQ_OQ)); }
INLINE vi vf_truncate(vf v) { return _mm256_cvttps_epi32(v); }
INLINE vi vf_round(vf v) { return _mm256_cvtps_epi32(v); }
INLINE vf vf_from_int(vi v) { return _mm256_cvtepi32_ps(v); }

INLINE vi vi_add(vi a, vi b) { return _mm256_add_epi32(a, b); }
INLINE vi vi_mul(vi a, vi b) { return _mm256_mullo_epi32(a, b); }
INLINE vi vi_sub(vi a, vi b) { return _mm256_sub_epi32(a, b); }
INLINE vi vi_and(vi a, vi b) { return _mm256_and_si256(a, b); }
INLINE vi vi_or(vi a, vi b) { return _mm256_or_si256(a, b); }
INLINE vi vi_xor(vi a, vi b) { return _mm256_xor_si256(a, b); }
INLINE vi vi_min(vi a, vi b) { return _mm256_min_epi32(a, b); }
INLINE vi vi_max(vi a, vi b) { return _mm256_max_epi32(a, b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return _mm256_max_epu32(a, b); }
INLINE vi vi_equal(vi a, vi b) { return _mm256_cmpeq_epi32(a, b); }
INLINE vi vi_less(vi a, vi b) { return _mm256_cmpgt_epi32(b, a); }
INLINE vi vi_shl(vi v, int n) { return _mm256_slli_epi32(v, n); }
INLINE vi vi_shr(vi v, int n) { return _mm256_srli_epi32(v, n); }
INLINE vi vi_select(vi mask, vi a, vi b) { return _mm256_blendv_epi8(b, a, mask); }
INLINE unsigned vi_mask_bits(vi mask) { return (unsigned)_mm256_movemask_ps(vf_from_bits(mask)); }
INLINE void vi_settle(vi *v) {
#if defined(__GNUC__)
    __asm__("" : "+v"(*v));
#else
    (void)v;
#endif
}
INLINE vf vf_lookup(const float table[8], vi v) {
    return _mm256_permutevar8x32_ps(vf_load(table), v);
}
INLINE vi vi_lookup(const uint8_t table[16], vi v) {
    return vi_and(_mm256_shuffle_epi8(load_16_bytes_twice(table), v), vi_splat(0xFF));
}

INLINE vi vi_add_i16(vi a, vi b) { return _mm256_add_epi16(a, b); }
INLINE vi vi_sub_i16(vi a, vi b) { return _mm256_sub_epi16(a, b); }
INLINE vi vi_mul_i16(vi a, vi b) { return _mm256_mullo_epi16(a, b); }
INLINE vi vi_min_i16(vi a, vi b) { return _mm256_min_epi16(a, b); }
INLINE vi vi_max_i16(vi a, vi b) { return _mm256_max_epi16(a, b); }
INLINE vi vi_min_u16(vi a, vi b) { return _mm256_min_epu16(a, b); }
INLINE vi vi_max_u16(vi a, vi b) { return _mm256_max_epu16(a, b); }
INLINE vi vi_add_clamped_u16(vi a, vi b) { return _mm256_adds_epu16(a, b); }
INLINE vi vi_equal_i16(vi a, vi b) { return _mm256_cmpeq_epi16(a, b); }
INLINE vi vi_excess_u16(vi a, vi b) { return _mm256_subs_epu16(a, b); }
INLINE vi vi_scale_i16(vi a, vi b) { return _mm256_mulhrs_epi16(a, b); }
INLINE vi vi_scale_u16(vi a, vi b) { return _mm256_mulhi_epu16(a, b); }
INLINE vi vi_dot_i16(vi a, vi b) { return _mm256_madd_epi16(a, b); }
INLINE vi vi_pack_i16(vi a, vi b) { return _mm256_packs_epi32(a, b); }
INLINE vi vi_abs_i16(vi v) { return _mm256_abs_epi16(v); }
INLINE vi vi_twice_i16(vi v) {
    const int64_t first = 0x0504050401000100, second = 0x0D0C0D0C09080908;
    return _mm256_shuffle_epi8(v, _mm256_setr_epi64x(first, second, first, second));
}
INLINE vb vb_pack_u8(vi a, vi b) { return _mm256_packus_epi16(a, b); }
INLINE vi vi_first_i8(vb v) { return _mm256_srai_epi16(_mm256_unpacklo_epi8(v, v), 8); }
INLINE vi vi_second_i8(vb v) { return _mm256_srai_epi16(_mm256_unpackhi_epi8(v, v), 8); }

INLINE vi vi_evens(vi a, vi b) {
    return vf_bits(_mm256_shuffle_ps(vf_from_bits(a), vf_from_bits(b), 0x88));
}
INLINE vi vi_odds(vi a, vi b) {
    return vf_bits(_mm256_shuffle_ps(vf_from_bits(a), vf_from_bits(b), 0xDD));
}
INLINE vi vi_low_halves(vi a, vi b) { return _mm256_inserti128_si256(a, low_half(b), 1); }
INLINE vi vi_high_halves(vi a, vi b) { return _mm256_permute2x128_si256(a, b, 0x31); }

INLINE vb vb_add(vb a, vb b) { return _mm256_add_epi8(a, b); }
INLINE vb vb_sub(vb a, vb b) { return _mm256_sub_epi8(a, b); }
INLINE vb vb_and(vb a, vb b) { return vi_and(a, b); }
INLINE vb vb_or(vb a, vb b) { return vi_or(a, b); }
INLINE vb vb_min(vb a, vb b) { return _mm256_min_epu8(a, b); }
INLINE vb vb_equal(vb a, vb b) { return _mm256_cmpeq_epi8(a, b); }
INLINE vb vb_shl(vb v, int n) {
    return vb_and(_mm256_slli_epi16(v, n), vb_splat(0xFF << n & 0xFF));
}
INLINE vb vb_shl_small(vb v, int n) { return _mm256_slli_epi16(v, n); }
INLINE vb vb_shr(vb v, int n) { return vb_and(_mm256_srli_epi16(v, n), vb_splat(0xFF >> n)); }
INLINE uint32_t vb_sum(vb v) {
    const vi quarters = _mm256_sad_epu8(v, _mm256_setzero_si256());
    const __m128i halves = _mm_add_epi32(low_half(quarters), high_half(quarters));
    return (uint32_t)(_mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2));
}
INLINE vb vb_lookup(const void *table, vb v) {
    return _mm256_shuffle_epi8(load_16_bytes_twice(table), v);
}
/* A look-up spares the multipliers, which the passes keep busy. */
static const uint8_t nibble_squares[16] = {0,  1,  4,   9,   16,  25,  36,  49,
                                           64, 81, 100, 121, 144, 169, 196, 225};
INLINE vi vi_square_nibble_i16(vi v) { return vb_lookup(nibble_squares, v); }
INLINE vb narrow_packed(vi first, vi second) {
    return _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second),
                                       _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
INLINE vb vb_narrow(vi a, vi b, vi c, vi d) {
    return narrow_packed(vi_pack_i16(a, b), vi_pack_i16(c, d));
}
INLINE vb vb_narrow_halved(vi a, vi b, vi c, vi d) {
    const vi over_half = _mm256_set1_epi16(0x4001);
    return narrow_packed(vi_scale_i16(vi_pack_i16(a, b), over_half),
                         vi_scale_i16(vi_pack_i16(c, d), over_half));
}
INLINE vb vb_from_words(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    return _mm256_setr_epi64x((int64_t)a, (int64_t)b, (int64_t)c, (int64_t)d);
}
INLINE vb vb_load_nibbles(const void *p) {
    const vb shifted = _mm256_srlv_epi64(load_16_bytes_twice(p), _mm256_setr_epi64x(0, 0, 4, 4));
    return vb_and(shifted, vb_splat(15));
}
INLINE void vb_store_nibbles(void *p, vb v) {
    _mm_storeu_si128((__m128i *)p, _mm_or_si128(low_half(v), _mm_slli_epi16(high_half(v), 4)));
}
INLINE void vb_store_halves(void *first, void *second, vb v) {
    _mm_storeu_si128((__m128i *)first, low_half(v));
    _mm_storeu_si128((__m128i *)second, high_half(v));
}
INLINE vb vb_from_bits(uint32_t word) {
    const uint64_t ones = 0x0101010101010101;
    const vb bytes =
        _mm256_shuffle_epi8(vi_splat((int32_t)word), vb_from_words(0, ones, 2 * ones, 3 * ones));
    const vb bit = _mm256_set1_epi64x((int64_t)0x8040201008040201);
    return vb_equal(vb_and(bytes, bit), bit);
}
INLINE uint32_t vb_top_bits(vb v) { return (uint32_t)_mm256_movemask_epi8(v); }
