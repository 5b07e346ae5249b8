/* Noise for stochastic rounding, as a function of a seed and a value's index alone.
 *
 * Value 16 b + 8 h + lane gets half h of the hash of counter 8 b + lane. The hash has the constants
 * of Wellons's lowbias32, and takes in a key before each multiplication. SplitMix64 makes the keys
 * from the seed and the counter's upper word. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "vec/vec.h"

enum { NOISE_VALUES = 256, NOISE_BLOCK = 2 * LANES };

typedef struct {
    uint64_t seed;
    uint64_t first, stop; /* the indices of the values at hand */
    /* A request may start within a block, and is read in whole vectors. */
    _Alignas(32) float values[NOISE_VALUES + NOISE_BLOCK];
} noise_source;

INLINE uint64_t split_mix(uint64_t z) {
    z += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

INLINE void start_noise(noise_source *source, uint64_t seed) {
    source->seed = split_mix(seed);
    source->first = source->stop = 0;
}

INLINE vi splat_word(uint32_t word) { return vi_splat((int32_t)word); }
INLINE vi fold_down(vi word, int by) { return vi_xor(word, vi_shr(word, by)); }

/* The middles of 2^16 equal parts of (-0.5, 0.5). A float of 128 and more has steps of 2^-16. */
INLINE vf centred_noise(vi field) {
    const vf above_128 = vf_from_bits(vi_or(field, vf_bits(vf_splat(128))));
    return vf_add(vf_sub(above_128, vf_splat(128.5f)), vf_splat(0x1p-17f));
}

static void fill_noise(noise_source *source, uint64_t index) {
    static const int32_t lanes[LANES] = {0, 1, 2, 3, 4, 5, 6, 7};
    const size_t count = NOISE_VALUES + (index % NOISE_BLOCK ? NOISE_BLOCK : 0);
    source->first = index - index % NOISE_BLOCK, source->stop = source->first + count;
    for (size_t at = 0; at < count;) { /* twice only where the counter's upper word changes */
        const uint64_t counter = (source->first + at) / 2, left = 2 * (~counter % (1ull << 32) + 1);
        const uint64_t key = split_mix(source->seed + (counter >> 32));
        const size_t stop = left < count - at ? at + (size_t)left : count;
        const vi second_key = splat_word((uint32_t)(key >> 32));
        vi counters = vi_add(vi_load(lanes), splat_word((uint32_t)(counter + key)));
        for (; at < stop; at += NOISE_BLOCK, counters = vi_add(counters, vi_splat(LANES))) {
            vi word = vi_xor(vi_mul(fold_down(counters, 16), splat_word(0x7FEB352Du)), second_key);
            word = fold_down(vi_mul(fold_down(word, 15), splat_word(0x846CA68Bu)), 16);
            vf_store(source->values + at, centred_noise(vi_and(word, vi_splat(0xFFFF))));
            vf_store(source->values + at + LANES, centred_noise(vi_shr(word, 16)));
        }
    }
}

/* For `count` values, at most NOISE_VALUES. Indices only rise from call to call. */
INLINE const float *noise_at(noise_source *source, uint64_t index, size_t count) {
    if (index + (count + LANES - 1) / LANES * LANES > source->stop) fill_noise(source, index);
    return source->values + (index - source->first);
}
