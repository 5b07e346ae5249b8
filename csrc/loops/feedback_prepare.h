/* Makes a feedback_plan, going backwards through the order of rounding.
 *
 * M is what remains of the cost s^T M s once the later columns have made up for s as well as they
 * can. It starts as the identity, and each column j takes its share:
 *   m = M u_j    v_j = d_j + u_j . m    g_j = m / v_j    M = M - m m^T / v_j
 * v_j is the cost of that column's rounding error, and g_j . s is its shift. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "ggmlq.h"
#include "loops/feedback_plan.h"
#include "loops/product.h"
#include "loops/short_product.h"
#include "search/format.h"
#include "tile.h"
#include "vec/vec.h"

enum { COLUMNS_AT_ONCE = 16 };

/* The tile in hand. Its arrays go by column, unless they say otherwise. */
typedef struct {
    size_t rank;
    float *remaining;      /* M */
    float *u, *transposed; /* TILE x rank, and rank x TILE */
    float *g;              /* TILE x rank, by position */
    float *product;        /* rank x TILE */
    float *batch, *shares; /* COLUMNS_AT_ONCE x rank each */
    float *tile_sums;      /* of the importance, for all tiles */
    float d[TILE], v[TILE];
} preparation;

static void lay_out_preparation(preparation *work, arena *arena, size_t tile_count, size_t rank) {
    work->rank = rank;
    work->remaining = take_floats(arena, rank * rank);
    work->u = take_floats(arena, TILE * rank);
    work->transposed = take_floats(arena, TILE * rank);
    work->g = take_floats(arena, TILE * rank);
    work->product = take_floats(arena, TILE * rank);
    work->batch = take_floats(arena, COLUMNS_AT_ONCE * rank);
    work->shares = take_floats(arena, COLUMNS_AT_ONCE * rank);
    work->tile_sums = take_floats(arena, tile_count);
}

/* Couplings come last and are used from the front, so the rest of them is never touched. */
typedef struct {
    feedback_plan *plan;
    tile_plan *tiles;
    float *couplings;
} plan_memory;

static plan_memory lay_out_plan(arena *arena, size_t tile_count, size_t rank) {
    plan_memory memory;
    memory.plan = take(arena, sizeof(feedback_plan));
    memory.tiles = take(arena, tile_count * sizeof(tile_plan));
    for (size_t t = 0; t < tile_count; t++) {
        const short_strips gains = take_short_strips(arena, rank, TILE);
        const short_strips factors = take_short_strips(arena, TILE, rank);
        if (memory.tiles) memory.tiles[t] = (tile_plan){.gains = gains, .factors = factors};
    }
    memory.couplings = take_floats(arena, tile_count * TILE * TILE);
    return memory;
}

static float sum_in_order(const float *values, size_t count) {
    float sum = 0;
    for (size_t i = 0; i < count; i++) sum += values[i];
    return sum;
}

/* In falling order, with equal keys in their own. */
static size_t place_of(const float *keys, size_t count, size_t index) {
    unsigned place = 0;
    for (size_t i = 0; i < index; i++) place += keys[i] >= keys[index];
    for (size_t i = index + 1; i < count; i++) place += keys[i] > keys[index];
    return place;
}

static void order_tiles(const ggmlq_inputs *inputs, float *sums, feedback_plan *plan) {
    for (size_t t = 0; t < plan->tile_count; t++) {
        const size_t left = inputs->columns - t * TILE;
        sums[t] = sum_in_order(inputs->importance + t * TILE, left < TILE ? left : TILE);
    }
    for (size_t t = 0; t < plan->tile_count; t++) {
        tile_plan *tile = &plan->tiles[place_of(sums, plan->tile_count, t)];
        const size_t left = inputs->columns - t * TILE;
        tile->first_column = t * TILE;
        tile->width = left < TILE ? left : TILE;
    }
}

/* The most important come first, so that the most others can make up for them. */
static void order_columns(const ggmlq_inputs *inputs, tile_plan *tile) {
    const size_t unit = inputs->grouped ? GROUP : 1;
    float keys[TILE] = {0};
    for (size_t j = 0; j < tile->width; j++)
        keys[j / unit] += inputs->importance[tile->first_column + j];
    for (size_t k = 0; k < TILE / unit; k++) {
        const size_t place = place_of(keys, TILE / unit, k);
        for (size_t i = 0; i < unit; i++) tile->order[place * unit + i] = (uint8_t)(k * unit + i);
    }
}

/* Fills in U and D. */
static void load_moments(const ggmlq_inputs *inputs, const tile_plan *tile, preparation *work) {
    memset(work->u, 0, TILE * work->rank * sizeof(float));
    for (size_t j = 0; j < TILE; j++) work->d[j] = 1; /* the padding's is never felt */
    for (size_t j = 0; j < tile->width; j++) {
        const float importance = inputs->importance[tile->first_column + j];
        float *u = work->u + j * work->rank;
        memcpy(u, inputs->correlations + (tile->first_column + j) * inputs->rank,
               inputs->rank * sizeof(float));
        set_multiple(u, sqrtf(importance), u, work->rank);
        const float shared = dot(u, u, work->rank);
        const float own = importance > shared ? importance - shared : 0;
        work->d[j] = own + inputs->damping * importance + inputs->floor;
    }
}

/* U^T, with its columns in `order`, or as they are if that is NULL. */
static strips transposed_factors(preparation *work, const uint8_t *order) {
    const strips transposed = strip_major(work->transposed, work->rank);
    for (size_t p = 0; p < TILE; p++) {
        const float *u = work->u + (order ? order[p] : p) * work->rank;
        float *column = element(transposed, 0, p);
        for (size_t k = 0; k < work->rank; k++) column[k * STRIP] = u[k];
    }
    return transposed;
}

/* M U^T */
static strips remaining_times(const preparation *work, strips transposed) {
    const strips product = strip_major(work->product, work->rank);
    memset(work->product, 0, TILE * work->rank * sizeof(float));
    accumulate_product(product, work->remaining, work->rank, transposed, work->rank, work->rank,
                       TILE);
    return product;
}

/* The cost of each column's error if only later tiles make up for it: d_j + u_j . M u_j. */
static void uncoupled_costs(const preparation *work, strips transposed, float costs[TILE]) {
    const strips product = remaining_times(work, transposed);
    for (size_t j = 0; j < TILE; j += LANES) {
        vf sum = vf_zero();
        for (size_t k = 0; k < work->rank; k++)
            sum = vf_mul_add(vf_load(element(product, k, j)), vf_load(element(transposed, k, j)),
                             sum);
        vf_store(costs + j, vf_add(vf_load(work->d + j), vf_max(sum, vf_zero())));
    }
}

/* The recurrence, for COLUMNS_AT_ONCE positions from `first`, with one update of M at the end.
 * That update is by m / sqrt(v) on both sides, which keeps M exactly symmetric. */
static void absorb_columns(preparation *work, const uint8_t *order, size_t first) {
    const size_t rank = work->rank;
    const strips remaining = row_major(work->remaining, rank),
                 shares = row_major(work->shares, rank);
    for (size_t i = 0; i < COLUMNS_AT_ONCE; i++)
        memcpy(work->batch + i * rank, work->u + order[first + i] * rank, rank * sizeof(float));
    memset(work->shares, 0, COLUMNS_AT_ONCE * rank * sizeof(float));
    accumulate_product(shares, work->batch, rank, remaining, COLUMNS_AT_ONCE, rank, rank);
    float *negated = work->batch; /* now rank x COLUMNS_AT_ONCE */
    for (size_t i = COLUMNS_AT_ONCE; i-- > 0;) {
        const size_t column = order[first + i];
        const float *u = work->u + column * rank;
        float *m = work->shares + i * rank;
        for (size_t later = i + 1; later < COLUMNS_AT_ONCE; later++) {
            const float *share = work->shares + later * rank;
            add_multiple(m, -dot(u, share, rank), share, rank);
        }
        const float shared = dot(u, m, rank), v = work->d[column] + (shared > 0 ? shared : 0);
        work->v[column] = v;
        set_multiple(work->g + (first + i) * rank, 1 / v, m, rank);
        set_multiple(m, 1 / sqrtf(v), m, rank);
        for (size_t k = 0; k < rank; k++) negated[k * COLUMNS_AT_ONCE + i] = -m[k];
    }
    accumulate_product(remaining, negated, COLUMNS_AT_ONCE, shares, rank, COLUMNS_AT_ONCE, rank);
}

/* The shift of all the tile's columns together is D^-1 U M s, with the M that includes them. */
static void store_matrices(const preparation *work, strips transposed, tile_plan *tile) {
    const strips gains = remaining_times(work, transposed);
    for (size_t j = 0; j < TILE; j += LANES) {
        const vf inverse = vf_div(vf_splat(1), vf_load(work->d + j));
        for (size_t k = 0; k < work->rank; k++) {
            float *gain = element(gains, k, j);
            vf_store(gain, vf_mul(vf_load(gain), inverse));
        }
    }
    fill_short_strips(tile->gains, gains);
    fill_short_strips(tile->factors, row_major(work->u, work->rank));
}

/* couplings[p][q] = g_p . u_q, for q < p. */
static void store_couplings(preparation *work, tile_plan *tile) {
    const strips transposed = transposed_factors(work, tile->order);
    memset(tile->couplings, 0, TILE * TILE * sizeof(float));
    for (size_t p = 0; p < TILE; p += STRIP)
        accumulate_product(row_major(tile->couplings + p * TILE, TILE), work->g + p * work->rank,
                           work->rank, transposed, STRIP, work->rank, p + STRIP);
}

/* A codebook rounds a group's columns at once, so they cannot make up for each other. Each error
 * costs more, and each column's shift allows for the shifts of those before it. */
static void couple_by_groups(preparation *work, tile_plan *tile) {
    for (size_t first = 0; first < TILE; first += GROUP) {
        for (size_t p = first + 1; p < first + GROUP; p++) {
            float *row = tile->couplings + p * TILE;
            for (size_t q = first; q < p; q++) {
                work->v[tile->order[q]] += work->v[tile->order[p]] * row[q] * row[q];
                add_multiple(row, -row[q], tile->couplings + q * TILE, first);
            }
        }
    }
}

static void prepare_feedback(const ggmlq_inputs *inputs, void *plan_bytes, void *scratch) {
    const size_t tile_count = round_up(inputs->columns, TILE) / TILE,
                 rank = round_up(inputs->rank, STRIP);
    const plan_memory memory = lay_out_plan(&(arena){plan_bytes, 0}, tile_count, rank);
    float *next_couplings = memory.couplings;
    preparation work;
    lay_out_preparation(&work, &(arena){scratch, 0}, tile_count, rank);
    *memory.plan =
        (feedback_plan){inputs->columns, rank, inputs->grouped != 0, tile_count, memory.tiles};
    order_tiles(inputs, work.tile_sums, memory.plan);
    memset(work.remaining, 0, rank * rank * sizeof(float));
    for (size_t k = 0; k < rank; k++) work.remaining[k * rank + k] = 1;

    for (size_t t = tile_count; t-- > 0;) {
        tile_plan *tile = &memory.tiles[t];
        order_columns(inputs, tile);
        load_moments(inputs, tile, &work);
        const strips transposed = transposed_factors(&work, NULL);
        uncoupled_costs(&work, transposed, tile->importance);
        for (size_t end = TILE; end > 0; end -= COLUMNS_AT_ONCE)
            absorb_columns(&work, tile->order, end - COLUMNS_AT_ONCE);
        store_matrices(&work, transposed, tile);

        const float gain =
            sum_in_order(tile->importance, tile->width) / sum_in_order(work.v, tile->width);
        tile->couplings = NULL;
        if (gain > inputs->least_gain) {
            tile->couplings = next_couplings;
            next_couplings += TILE * TILE;
            store_couplings(&work, tile);
            if (inputs->grouped) couple_by_groups(&work, tile);
            memcpy(tile->importance, work.v, sizeof work.v);
        }
        set_multiple(tile->importance, 0.5f, tile->importance, TILE); /* a search wants at most 1 */
        /* Over very long rows, rounding errors would otherwise turn M negative. */
        for (size_t k = 0; k < rank; k++) work.remaining[k * rank + k] += 0x1p-20f;
    }
}
