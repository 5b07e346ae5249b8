/* A tile's fp16 d, or dmin: the unit of which every sub-block can choose a multiple. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "search/batch.h"
#include "search/exact_grids.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "vec/vec.h"

/* Sub-blocks on unrelated grids have no such unit, and the search for the least bad must end. */
enum { MOST_CHOICES_TRIED = 4096 };

typedef struct {
    const searched_format *format;
    const choices *lists[TILE / HALF];
    int count;
    float good_enough; /* a loss that ends the search */
} unit_problem;

/* One choice, as a multiple of a unit. */
typedef struct {
    int index;
    float multiplier, loss;
} multiple;

typedef struct {
    float multipliers[MOST_CHOICES], losses[MOST_CHOICES];
} multiples;

/* Finds each choice's nearest multiple, and returns the first of the best. */
static multiple round_choices(const choices *list, ladder rungs, float unit, multiples *all) {
    const float inverse = unit != 0 ? 1 / unit : 0;
    for (int i = 0; i < list->count; i += LANES) {
        const vf values = vf_load(list->values + i);
        const vf multipliers = kth_integer(rungs, vf_scale(values, inverse), 0);
        const vf misses = vf_sub(vf_scale(multipliers, unit), values);
        vf_store(all->multipliers + i, multipliers);
        vf_store(all->losses + i, vf_mul(vf_square(misses), vf_load(list->weights + i)));
    }
    multiple best = {0, 0, FLT_MAX};
    for (int i = 0; i < list->count; i++)
        if (all->losses[i] < best.loss) best = (multiple){i, all->multipliers[i], all->losses[i]};
    return best;
}

INLINE multiple best_multiple(const choices *list, ladder rungs, float unit) {
    multiples all;
    return round_choices(list, rungs, unit, &all);
}

typedef struct {
    float unit, loss;
    int tried;
} unit_search;

/* Eight at once. It gives up on them when none can win. */
static void try_units(const unit_problem *problem, vf units, unit_search *search) {
    const vf inverse = vf_ratio(vf_splat(1), units);
    vf loss = vf_zero();
    for (int j = 0; j < problem->count; j++) {
        const choices *list = problem->lists[j];
        vf least = vf_splat(FLT_MAX);
        for (int i = 0; i < list->count; i++) {
            const vf value = vf_splat(list->values[i]);
            const vf c = kth_integer(problem->format->multipliers, vf_mul(value, inverse), 0);
            least = vf_min(vf_scale(vf_square(vf_sub(vf_mul(c, units), value)), list->weights[i]),
                           least);
        }
        search->tried += list->count;
        loss = vf_add(loss, least);
        if (!vi_any(vf_less(loss, vf_splat(search->loss)))) return;
    }
    float losses[LANES], values[LANES];
    vf_store(losses, loss), vf_store(values, units);
    for (int lane = 0; lane < LANES; lane++)
        if (losses[lane] < search->loss) search->loss = losses[lane], search->unit = values[lane];
}

/* Of the lists that a unit of zero would not satisfy, the shortest, and then the largest. */
static const choices *choose_anchor(const unit_problem *problem) {
    const choices *anchor = NULL;
    for (int j = 0; j < problem->count; j++) {
        const choices *list = problem->lists[j];
        const bool better =
            !anchor || list->count < anchor->count ||
            (list->count == anchor->count && fabsf(list->values[0]) > fabsf(anchor->values[0]));
        if (better &&
            best_multiple(list, problem->format->multipliers, 0).loss > problem->good_enough)
            anchor = list;
    }
    return anchor;
}

/* From both ends in turn. Trained weights have the coarsest of their grids, and an encoder's output
 * has one of the finest. */
INLINE int ends_first(int k, int count) { return k % 2 ? count - 1 - k / 2 : k / 2; }

/* Gives each of the anchor's values each multiplier. */
static void scan_units(const unit_problem *problem, const choices *anchor, unit_search *search) {
    static const float one_to_eight[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    const ladder rungs = problem->format->multipliers;
    const int groups = ((int)rungs.highest + 1) / LANES;
    const float limit = largest_super_scale(problem->format);
    for (int i = 0; i < anchor->count; i++) {
        const float value = anchor->values[ends_first(i, anchor->count)];
        if (rungs.lowest == 0 && value <= 0) continue;
        for (int k = 0; k < groups; k++) {
            const int group = k == 0 ? 0 : groups - k; /* small multipliers, then from the top */
            const vf c = vf_add(vf_load(one_to_eight), vf_splat((float)(LANES * group)));
            const vf units = storable(vf_div(vf_splat(value), c), limit);
            try_units(problem, units, search);
            if (rungs.lowest < 0) try_units(problem, vf_negate(units), search);
            if (search->loss <= problem->good_enough || search->tried > MOST_CHOICES_TRIED) return;
        }
    }
}

static float find_unit(const unit_problem *problem) {
    const choices *anchor = choose_anchor(problem);
    unit_search search = {0, FLT_MAX, 0};
    if (!anchor) return 0;
    scan_units(problem, anchor, &search);
    if (search.loss <= problem->good_enough) return search.unit;
    /* All the values together say more than the anchor's, if they were stored in 16 bits. */
    float squares = 0, products = 0;
    for (int j = 0; j < problem->count; j++) {
        const choices *list = problem->lists[j];
        const multiple best = best_multiple(list, problem->format->multipliers, search.unit);
        squares += list->weights[best.index] * best.multiplier * best.multiplier;
        products += list->weights[best.index] * best.multiplier * list->values[best.index];
    }
    const vf refit = vf_ratio(vf_splat(products), vf_splat(squares));
    try_units(problem, storable(refit, largest_super_scale(problem->format)), &search);
    return search.unit;
}
