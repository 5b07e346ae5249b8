/* The loop of the five classic formulas, which must keep up with memory.
 *
 * It reads float32, float16 and bfloat16 directly. It takes a tile from each half of its input in
 * turn: one core draws more from memory along two streams, and the two scans' divisions overlap.
 * A `family` of formats provides
 *   scan_family(x, bits, rule)                  finds a tile's scales; false if a weight is refused
 *   round_family(x, bits, rule, run)            the codes of that run and the next
 *   store_family(codes, bits, rule, run, out)   stores their two blocks
 * and DEFINE_FORMULA makes formula_name, which returns how many of the first tiles it encoded.
 *
 * Only wide vectors outrun memory. There, `streaming` holds each tile's blocks for a turn and then
 * writes them past the cache, which spares reading the output. That must be 16-byte aligned. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backend.h"
#include "extremes.h"
#include "ggmlq.h"
#include "tile.h"
#include "vec/vec.h"
#include "vec/wide.h"

typedef struct {
    float factor[RUNS], shift[RUNS];
    uint16_t d[RUNS], minimum[RUNS]; /* as fp16 */
} rounding_rule;

typedef struct {
    vb first, second;
} code_pair;

enum { PER_RUN = RUN / WIDE_LANES }; /* wide vectors */

INLINE vwf load_wide(float_source x, int at) {
    const uint8_t *p = advanced(x, at).data;
    return x.type == f32_id ? vwf_load(p) : x.type == f16_id ? vwf_load_f16(p) : vwf_load_bf16(p);
}

/* Two runs' codes, as store_small_code_pair takes them. */
INLINE code_pair fronts_and_backs(const vw q[2 * PER_RUN]) {
    const vw *backs = q + PER_RUN / 2;
    return (code_pair){vb_narrow_wide(q, q + PER_RUN), vb_narrow_wide(backs, backs + PER_RUN)};
}

/* The CPUs with wider registers also draw more from memory. */
enum { FORMULA_STREAMS = 2, FORMULA_LOOKAHEAD = 2048 * WIDE };

/* A scan asks for half a tile of what is to come and the rounding for the rest, so memory never
 * idles. */
INLINE void prefetch_weights(float_source x, int first, int count) {
    UNROLL
    for (int line = 0; line < count * width_of(x.type); line += CACHE_LINE)
        prefetch_beyond(advanced(x, first).data, FORMULA_LOOKAHEAD + line);
}

INLINE float_source at_tile(float_source x, size_t tile) {
    return (float_source){x.data + tile * TILE * (size_t)width_of(x.type), x.type};
}

/* Codes are stored a step after they are rounded: waiting for them would clog the CPU's queue. */
#define DEFINE_FORMULA(name, family, bits, bytes)                                                  \
    SPECIALISED void finish_##name(float_source x, const rounding_rule *rule, uint8_t *out) {      \
        code_pair earlier = round_##family(x, bits, rule, 0);                                      \
        UNROLL                                                                                     \
        for (int run = 0; run < RUNS; run += 2) {                                                  \
            code_pair codes = earlier;                                                             \
            prefetch_weights(x, (TILE + run * RUN) / 2, RUN);                                      \
            if (run + 2 < RUNS) codes = round_##family(x, bits, rule, run + 2);                    \
            store_##family(earlier, bits, rule, run, out + run * bytes);                           \
            earlier = codes;                                                                       \
        }                                                                                          \
    }                                                                                              \
    SPECIALISED size_t apply_##name(float_source x, size_t tiles, uint8_t *out, bool streaming) {  \
        enum { SIZE = RUNS * bytes };                                                              \
        rounding_rule rules[FORMULA_STREAMS];                                                      \
        _Alignas(16) uint8_t held[FORMULA_STREAMS][SIZE];                                          \
        const size_t streams = tiles < FORMULA_STREAMS ? 1 : FORMULA_STREAMS;                      \
        const size_t length = tiles / streams;                                                     \
        for (size_t done = 0; done < length; done++) {                                             \
            const bool holds = WIDE > 1 && streaming && done + 1 < length;                         \
            for (size_t s = 0, tile = done; s < streams; s++, tile += length) {                    \
                prefetch_weights(at_tile(x, tile), 0, TILE / 2);                                   \
                const bool accepted = scan_##family(at_tile(x, tile), bits, rules + s);            \
                if (WIDE > 1 && streaming && done)                                                 \
                    stream_bytes(out + (tile - 1) * SIZE, held[s], SIZE);                          \
                if (!accepted) return done;                                                        \
            }                                                                                      \
            for (size_t s = 0, tile = done; s < streams; s++, tile += length)                      \
                finish_##name(at_tile(x, tile), rules + s, holds ? held[s] : out + tile * SIZE);   \
        }                                                                                          \
        return streams * length;                                                                   \
    }                                                                                              \
    static size_t formula_##name(float_source x, size_t tiles, uint8_t *out, bool streaming) {     \
        const float_source f32 = {x.data, f32_id}, f16 = {x.data, f16_id},                         \
                           bf16 = {x.data, bf16_id};                                               \
        if (x.type == f32_id) return apply_##name(f32, tiles, out, streaming);                     \
        if (x.type == f16_id) return apply_##name(f16, tiles, out, streaming);                     \
        return apply_##name(bf16, tiles, out, streaming);                                          \
    }

/* Q4_0, Q4_1, Q5_0 and Q5_1 have a search too. The formula gives ggml's bytes. */
INLINE bool wants_search(const encode_options *options) {
    return options->importance || options->effort == GGMLQ_BEST;
}
