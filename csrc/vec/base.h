/* What every back end of the vector layer builds on. */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(GGMLQ_SMALL_CODE) /* sanitizers take many minutes to compile everything inlined */
#define INLINE static __attribute__((noinline, unused))
#define UNROLL
#define UNROLL_FULLY
#elif defined(_MSC_VER) && !defined(__clang__)
#define INLINE static __forceinline
#define UNROLL
#define UNROLL_FULLY
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL
#define UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_FULLY _Pragma("GCC unroll 1024") /* turns a constant table into code */
#endif

/* A large function that is compiled again for each set of constant arguments. */
#define SPECIALISED INLINE

/* A function that needs every register, and would have to share them if it were inlined. */
#if defined(_MSC_VER) && !defined(__clang__)
#define ISOLATED static __declspec(noinline)
#else
#define ISOLATED static __attribute__((noinline))
#endif

enum { LANES = 8 };

INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
