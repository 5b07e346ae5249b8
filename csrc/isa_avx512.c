#include "backend.h"

#if defined(GGMLQ_X86)
#include <immintrin.h>

/* Pragmas rather than flags, so that one command line builds every file, universal2 included. */
#if defined(__clang__)
#pragma clang attribute push(                                                                      \
    __attribute__((target("avx2,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vbmi,avx512vnni"))), \
    apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vbmi,avx512vnni")
#endif

#define BACKEND avx512
#define BACKEND_HEADER "vec/avx512.h"
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
