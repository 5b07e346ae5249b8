/* A codebook. Each entry is a 16-bit pattern of digits, and each digit numbers a level. */
#pragma once

#include <stdint.h>

typedef struct {
    const uint16_t *patterns; /* ascending, and followed by END_OF_CODEBOOK */
    int count;
    int digit_bits; /* 2, for 8 weights of 3 levels; or 4, for 4 weights of 8 levels */
    uint8_t levels[16];
} codebook;

enum { END_OF_CODEBOOK = 0xFFFF };
