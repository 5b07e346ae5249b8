/* A linear layer's outputs, in 16-bit integers, which multiply twice as fast as floats.
 *
 * Rows of weights and of inputs are cut into panels, and each is scaled to a Euclidean length of at
 * most 2^15, so that no dot product can overflow. Winograd's identity then halves the multiplying:
 *   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 * Its last two terms are summed once for each panel. Values stay below 2^14, so that their sums fit
 * a short. The other sums may wrap, since the result does not. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "backend.h"
#include "extremes.h"
#include "loops/arena.h"
#include "tile.h"
#include "vec/vec.h"

enum {
    PAIR = GGMLQ_LINEAR_COLUMNS, /* the shorts in two vectors */
    PANEL = GGMLQ_LINEAR_PANEL,
    TOKEN_GROUP = 4,
    ROW_GROUP = LANES / TOKEN_GROUP,
    ROWS_IN_CACHE = 32,
    PREFETCH_TURNS = 8 /* token groups that share the fetching of the next rows */
};

/* One panel of each of some rows, as they are stored. */
typedef struct {
    float_source first;
    size_t count, row_bytes;
    int width;
    float *steps; /* NULL, or one for each row, which is 0 until it is known */
    size_t steps_apart;
} float_panels;

typedef struct {
    float step;           /* the value of one unit. If it is not finite, the shorts are zeros */
    uint32_t own_product; /* the sum of x0 x1 */
} panel_terms;

/* A group's rows alternate pair by pair, so that a product reads them as one stream. */
typedef struct {
    vi (*pairs)[2];
    panel_terms *terms;
} short_panels;

static short_panels take_panels(arena *arena, size_t count) {
    void *pairs = take(arena, count * PANEL * sizeof(int16_t));
    return (short_panels){pairs, take(arena, count * sizeof(panel_terms))};
}

static size_t linear_scratch(size_t tokens) {
    arena arena = {NULL, 0};
    take_panels(&arena, ROWS_IN_CACHE);
    take_panels(&arena, round_up(tokens, TOKEN_GROUP));
    return arena.used;
}

INLINE float step_for(float_source x, int width) {
    vf squares[PAIR / LANES];
    UNROLL
    for (int k = 0; k < PAIR / LANES; k++) squares[k] = vf_splat(1e-32f); /* some may underflow */
    for (int i = 0; i < width; i += PAIR) {
        UNROLL
        for (int k = 0; k < PAIR / LANES; k++)
            squares[k] = vf_add(squares[k], vf_square(load_weights(x, i + k * LANES)));
    }
    const vf by_lane = vf_add(vf_add(squares[0], squares[1]), vf_add(squares[2], squares[3]));
    const float length = sqrtf(vf_first(vf_add_across(by_lane)));
    const float peak_bound = sqrtf(vf_first(vf_max_across(by_lane)));
    return (2 * peak_bound > length ? 2 * peak_bound : length) / (INT16_MAX - 1);
}

INLINE vi load_shorts(float_source x, int at, float factor) {
    return vi_pack_i16(vf_round(vf_scale(load_weights(x, at), factor)),
                       vf_round(vf_scale(load_weights(x, at + LANES), factor)));
}

INLINE panel_terms to_shorts(float_source x, int width, float step, vi (*out)[2], size_t spacing) {
    if (step == 0) step = step_for(x, width);
    if (!isfinite(step)) {
        for (int i = 0; i < width; i += PAIR, out += spacing) memset(out, 0, sizeof *out);
        return (panel_terms){step, 0};
    }
    vi own = vi_splat(0);
    for (int i = 0; i < width; i += PAIR, x = advanced(x, PAIR), out += spacing) {
        const vi first = load_shorts(x, 0, 1 / step), second = load_shorts(x, PAIR / 2, 1 / step);
        (*out)[0] = first, (*out)[1] = second;
        own = vi_add(own, vi_dot_i16(first, second));
    }
    uint32_t totals[LANES];
    vi_store(totals, vi_add_across(own));
    return (panel_terms){step, totals[0]};
}

/* The last row is repeated to fill its group. */
static void fill_panels(short_panels out, size_t group, float_panels rows) {
    for (size_t i = 0; i < round_up(rows.count, group); i++) {
        const size_t row = i < rows.count ? i : rows.count - 1;
        const uint8_t *x = rows.first.data + row * rows.row_bytes;
        float unknown = 0, *step = rows.steps ? rows.steps + row * rows.steps_apart : &unknown;
        vi(*place)[2] = out.pairs + (i - i % group) * (size_t)(rows.width / PAIR) + i % group;
        if (rows.first.type == f32_id)
            out.terms[i] = to_shorts((float_source){x, f32_id}, rows.width, *step, place, group);
        else if (rows.first.type == f16_id)
            out.terms[i] = to_shorts((float_source){x, f16_id}, rows.width, *step, place, group);
        else out.terms[i] = to_shorts((float_source){x, bf16_id}, rows.width, *step, place, group);
        *step = out.terms[i].step;
    }
}

/* The sums of (x0 + w1) (x1 + w0), for each token of one group with each row of another. */
ISOLATED vi group_sums(vi (*inputs)[2], vi (*weights)[2], size_t pairs) {
    vi sums[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) sums[i] = vi_splat(0);
    for (size_t k = 0; k < pairs; k++, inputs += TOKEN_GROUP, weights += ROW_GROUP) {
        UNROLL
        for (int token = 0; token < TOKEN_GROUP; token++) {
            const vi x0 = vi_load_once(&inputs[token][0]), x1 = vi_load_once(&inputs[token][1]);
            UNROLL
            for (int row = 0; row < ROW_GROUP; row++) {
                vi *sum = &sums[token * ROW_GROUP + row];
                *sum = vi_add(*sum, vi_dot_i16(vi_add_i16(x0, weights[row][1]),
                                               vi_add_i16(x1, weights[row][0])));
            }
        }
    }
    UNROLL
    for (int i = 0; i < LANES; i++) vi_settle(&sums[i]); /* or GCC keeps each sum twice */
    return vi_add_each(sums);
}

/* One token's products with some rows. Compilers vectorise this. */
INLINE void add_outputs(float *restrict outputs, const uint32_t *sums, panel_terms x,
                        const panel_terms *w, size_t rows) {
    for (size_t row = 0; row < rows; row++)
        outputs[row] +=
            (float)(int32_t)(sums[row] - x.own_product - w[row].own_product) * w[row].step * x.step;
}

/* With few tokens, the weights would otherwise arrive from memory while nothing is multiplied. */
INLINE void prefetch_next_rows(float_panels rows, size_t row, size_t turn) {
    if (turn >= PREFETCH_TURNS) return;
    const size_t part = (size_t)(rows.width * width_of(rows.first.type)) / PREFETCH_TURNS;
    for (size_t next = row + ROWS_IN_CACHE; next < row + ROWS_IN_CACHE + ROW_GROUP; next++) {
        const uintptr_t start = (uintptr_t)rows.first.data + next * rows.row_bytes + turn * part;
        for (size_t i = 0; i < part; i += CACHE_LINE) vec_prefetch((const void *)(start + i));
    }
}

static void add_panel_products(const ggmlq_batch *batch, float *outputs, short_panels inputs,
                               short_panels weights, float_panels rows) {
    const size_t pairs = (size_t)(rows.width / PAIR);
    for (size_t token = 0; token < batch->tokens; token += TOKEN_GROUP) {
        uint32_t sums[TOKEN_GROUP][ROWS_IN_CACHE];
        for (size_t row = 0; row < rows.count; row += ROW_GROUP) {
            prefetch_next_rows(rows, row, token / TOKEN_GROUP);
            uint32_t lanes[TOKEN_GROUP][ROW_GROUP];
            vi_store(lanes,
                     group_sums(inputs.pairs + token * pairs, weights.pairs + row * pairs, pairs));
            UNROLL
            for (int t = 0; t < TOKEN_GROUP; t++) memcpy(&sums[t][row], lanes[t], sizeof *lanes);
        }
        for (size_t t = token; t < token + TOKEN_GROUP && t < batch->tokens; t++)
            add_outputs(outputs + t * batch->output_step, sums[t - token], inputs.terms[t],
                        weights.terms, rows.count);
    }
}

static void apply_linear(weight_run source, float *steps, const ggmlq_batch *batch, void *scratch) {
    const size_t columns = batch->columns, rows = source.count / columns;
    const size_t item = source.format->block_bytes, panels = round_up(columns, PANEL) / PANEL;
    arena arena = {scratch, 0};
    const short_panels weights = take_panels(&arena, ROWS_IN_CACHE);
    const short_panels inputs = take_panels(&arena, round_up(batch->tokens, TOKEN_GROUP));
    for (size_t token = 0; token < batch->tokens; token++)
        memset(batch->outputs + token * batch->output_step, 0, rows * sizeof(float));
    for (size_t column = 0; column < columns; column += PANEL) {
        const int width = columns - column < PANEL ? (int)(columns - column) : PANEL;
        fill_panels(inputs, TOKEN_GROUP,
                    (float_panels){from_f32(batch->inputs + column), batch->tokens,
                                   columns * sizeof(float), width, NULL, 0});
        for (size_t row = 0; row < rows; row += ROWS_IN_CACHE) {
            const float_source first = {source.data + (row * columns + column) * item,
                                        (format_id)source.format->id};
            const size_t count = rows - row < ROWS_IN_CACHE ? rows - row : ROWS_IN_CACHE;
            const float_panels stored = {
                first, count, columns * item, width, steps + row * panels + column / PANEL, panels};
            fill_panels(weights, ROW_GROUP, stored);
            add_panel_products(batch, batch->outputs + row, inputs, weights, stored);
        }
    }
}
