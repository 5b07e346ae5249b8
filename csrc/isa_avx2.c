#include "backend.h"

#if defined(GGMLQ_X86)
#include <immintrin.h>

/* Pragmas rather than flags, so that one command line builds every file, universal2 included. */
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,f16c")
#endif

#define BACKEND avx2
#define BACKEND_HEADER "vec/avx2.h"
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
