/* The loop of the five classic formulas, which must keep up with memory.
 *
 * It reads float32, float16 and bfloat16 directly, and scans a batch of tiles before rounding
 * them, so that the scans' divisions overlap. A `family` of formats provides
 *   scan_family(x, bits, out, rule)         stores a tile's scales; false if a weight is refused
 *   round_family(x, bits, rule, run, out)   stores a run's codes
 * and DEFINE_FORMULA makes formula_name, which returns how many tiles it could encode. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backend.h"
#include "extremes.h"
#include "ggmlq.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    float factor[RUNS], shift[RUNS];
} rounding_rule;

enum { FORMULA_BATCH = 4 };

INLINE void prefetch_run(float_source x) {
    UNROLL
    for (int line = 0; line < RUN * width_of(x.type); line += CACHE_LINE)
        prefetch_beyond(x.data, 2 * FORMULA_BATCH * TILE * width_of(x.type) + line);
}

#define DEFINE_FORMULA(name, family, bits, bytes)                                                  \
    INLINE size_t apply_##name(float_source x, size_t tiles, uint8_t *out) {                       \
        rounding_rule rules[FORMULA_BATCH];                                                        \
        for (size_t done = 0; done < tiles;) {                                                     \
            const int batch = tiles - done < FORMULA_BATCH ? (int)(tiles - done) : FORMULA_BATCH;  \
            for (int t = 0; t < batch; t++)                                                        \
                if (!scan_##family(advanced(x, t * TILE), bits, out + t * RUNS * bytes,            \
                                   rules + t))                                                     \
                    return done;                                                                   \
            for (int t = 0; t < batch; t++, done++) {                                              \
                for (int run = 0; run < RUNS; run++, x = advanced(x, RUN), out += bytes) {         \
                    prefetch_run(x);                                                               \
                    round_##family(x, bits, rules + t, run, out);                                  \
                }                                                                                  \
            }                                                                                      \
        }                                                                                          \
        return tiles;                                                                              \
    }                                                                                              \
    static size_t formula_##name(float_source x, size_t tiles, uint8_t *out) {                     \
        if (x.type == f32_id) return apply_##name((float_source){x.data, f32_id}, tiles, out);     \
        if (x.type == f16_id) return apply_##name((float_source){x.data, f16_id}, tiles, out);     \
        return apply_##name((float_source){x.data, bf16_id}, tiles, out);                          \
    }

/* Q4_0, Q4_1, Q5_0 and Q5_1 have a search too. The formula gives ggml's bytes. */
INLINE bool wants_search(const encode_options *options) {
    return options->importance || options->effort == GGMLQ_BEST;
}
