/* The loop of the five classic formulas, which must keep up with memory.
 *
 * It reads float32, float16 and bfloat16 directly, and scans a batch of tiles before rounding
 * them, so that the scans' divisions overlap. A `family` of formats provides
 *   scan_family(x, bits, rule)              finds a tile's scales; false if a weight is refused
 *   round_family(x, bits, rule, run, out)   stores a run's block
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
    uint16_t d[RUNS], minimum[RUNS]; /* as fp16 */
} rounding_rule;

enum { FORMULA_BATCH = 2, FORMULA_LOOKAHEAD = 2048 };

/* The scans ask for half of what comes next and the rounding for the rest, so memory never idles.
 */
INLINE void prefetch_next(const uint8_t **next, int bytes) {
    UNROLL
    for (int line = 0; line < bytes; line += CACHE_LINE)
        prefetch_beyond(*next, FORMULA_LOOKAHEAD + line);
    *next += bytes;
}

#define DEFINE_FORMULA(name, family, bits, bytes)                                                  \
    SPECIALISED size_t apply_##name(float_source x, size_t tiles, uint8_t *out) {                  \
        rounding_rule rules[FORMULA_BATCH];                                                        \
        const uint8_t *next = x.data;                                                              \
        for (size_t done = 0; done < tiles;) {                                                     \
            const int batch = tiles - done < FORMULA_BATCH ? (int)(tiles - done) : FORMULA_BATCH;  \
            for (int t = 0; t < batch; t++) {                                                      \
                prefetch_next(&next, TILE / 2 * width_of(x.type));                                 \
                if (!scan_##family(advanced(x, t * TILE), bits, rules + t)) return done;           \
            }                                                                                      \
            for (int t = 0; t < batch; t++, done++) {                                              \
                for (int run = 0; run < RUNS; run += 2) {                                          \
                    prefetch_next(&next, RUN * width_of(x.type));                                  \
                    UNROLL                                                                         \
                    for (int k = 0; k < 2; k++, x = advanced(x, RUN), out += bytes)                \
                        round_##family(x, bits, rules + t, run + k, out);                          \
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
