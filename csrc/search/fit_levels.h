/* The fit of every format whose weights are rounded one by one. */
#pragma once

#include <stdbool.h>

#include "search/batch.h"
#include "search/batch_load.h"
#include "search/exact_check.h"
#include "search/fit_affine.h"
#include "search/fit_affine_tile.h"
#include "search/fit_exact.h"
#include "search/fit_symmetric.h"
#include "search/fit_trials.h"
#include "search/format.h"
#include "search/round_levels.h"
#include "tile.h"
#include "vec/vec.h"

/* False if a weight is not finite or too large. */
static bool load_within_reach(tile_batch *batch, const tile_list *tiles,
                              const searched_format *format, const ggmlq_tuning *tuning) {
    if (format->kind == SYMMETRIC) {
        const float largest_scale =
            has_multipliers(format) ? F16_MAX * -format->multipliers.lowest : F16_OVERFLOW;
        return load_batch(batch, tiles, format, tuning, largest_scale * -format->lowest);
    }
    if (has_multipliers(format)) return load_batch(batch, tiles, format, tuning, F16_OVERFLOW);
    const float widest = F16_OVERFLOW * format->highest;
    if (!load_batch(batch, tiles, format, tuning, 2 * widest)) return false;
    for (int p = 0; p < batch->count; p++) {
        const short_part *part = &batch->parts[p];
        if (!vf_all_below(part->lo, F16_OVERFLOW) ||
            !vf_all_below(vf_sub(part->hi, part->lo), widest))
            return false;
    }
    return true;
}

/* Each lane has its run's block's sums. */
typedef struct {
    vf energy, plain, weighted;
} block_errors;

static block_errors errors_with(const float *x, const float *importance,
                                const searched_format *format, const tile_scales *scales) {
    vf energies[RUNS], plain[RUNS], weighted[RUNS];
    inverse_grids inverted;
    invert_grids(format, scales, &inverted);
    for (int run = 0, at = 0; run < RUNS; run++) {
        energies[run] = plain[run] = weighted[run] = vf_zero();
        for (int i = 0; i < RUN; i += LANES, at += LANES) {
            const vf v = vf_load(x + at),
                     above = vf_sub(v, vf_splat(inverted.offsets[i / HALF][run]));
            const vf level =
                nearest_level(format, vf_scale(above, inverted.inverses[i / HALF][run]));
            const float scale = lane_of(scales->grids[i / format->span].scale, run);
            const vf error = vf_square(vf_sub(vf_scale(level, scale), above));
            energies[run] = vf_mul_add(v, v, energies[run]);
            plain[run] = vf_add(plain[run], error);
            weighted[run] = vf_mul_add(error, importance ? vf_load(importance + at) : vf_splat(1),
                                       weighted[run]);
        }
    }
    const block_errors runs = {vf_add_each(energies), vf_add_each(plain), vf_add_each(weighted)};
    if (!has_multipliers(format)) return runs;
    return (block_errors){vf_add_across(runs.energy), vf_add_across(runs.plain),
                          vf_add_across(runs.weighted)};
}

/* Squared errors, as shares of the weights' own squares. */
#define CLOSE_SHARE 0x1p-16f /* within the rounding of weights to bfloat16 */
#define EXACT_SHARE 0x1p-26f /* well within the rounding of scales to fp16 */

/* A tile's exact fit. The masks have a bit for each run, and each includes the next. */
typedef struct {
    unsigned fitted, close, exact;
    tile_scales scales;
    block_errors errors;
} exact_fit;

static void try_exact_fit(const float *x, const float *importance, const searched_format *format,
                          unsigned suspects, exact_fit *fit) {
    fit->fitted = suspects ? fit_exact(x, format, suspects, &fit->scales) : 0;
    fit->close = fit->exact = 0;
    if (!fit->fitted) return;
    fit->errors = errors_with(x, importance, format, &fit->scales);
    const vf energy = fit->errors.energy, error = fit->errors.plain;
    fit->close = fit->fitted & ~vi_mask_bits(vf_less(vf_scale(energy, CLOSE_SHARE), error));
    fit->exact = fit->fitted & ~vi_mask_bits(vf_less(vf_scale(energy, EXACT_SHARE), error));
}

/* Importance has no say over a close fit: it would give up the other weights for a tiny gain. */
static void keep_better_fit(const float *x, const float *importance, const searched_format *format,
                            const exact_fit *fit, tile_scales *scales) {
    const block_errors usual = errors_with(x, importance, format, scales);
    const unsigned plainly = vi_mask_bits(vf_less(fit->errors.plain, usual.plain)),
                   weighted = vi_mask_bits(vf_less(fit->errors.weighted, usual.weighted));
    const unsigned wins =
        fit->exact | (fit->close & plainly) | (fit->fitted & ~fit->close & weighted);
    if (wins == ALL_RUNS) *scales = fit->scales;
    if (wins == ALL_RUNS || wins == 0) return;
    static const int32_t bit_of_run[RUNS] = {1, 2, 4, 8, 16, 32, 64, 128};
    const vi mask = vi_less(vi_splat(0), vi_and(vi_splat((int32_t)wins), vi_load(bit_of_run)));
    scales->d = vf_select(mask, fit->scales.d, scales->d);
    scales->minimum = vf_select(mask, fit->scales.minimum, scales->grids[0].offset);
    scales->grids[0] = (grid){scales->d, scales->minimum};
}

/* A tile's scales do not depend on the others in the list. The options' importance is not used. */
static bool fit_levels(const tile_list *tiles, const encode_options *options,
                       const searched_format *format, tile_scales scales[]) {
    tile_batch batch;
    unsigned suspects[BATCH], all_exact = ALL_RUNS;
    exact_fit exact[BATCH];
    if (!load_within_reach(&batch, tiles, format, options->tuning)) return false;
    find_suspects(&batch, suspects);
    for (int t = 0; t < tiles->count; t++) {
        try_exact_fit(tiles->x[t], tiles->importance[t], format, suspects[t], &exact[t]);
        all_exact &= exact[t].exact;
    }
    if (all_exact != ALL_RUNS) {
        if (format->kind == SYMMETRIC) fit_symmetric(&batch, plan_of(options), scales);
        else if (has_multipliers(format)) fit_affine_tiles(&batch, plan_of(options), scales);
        else fit_affine_blocks(&batch, plan_of(options), scales);
    }
    for (int t = 0; t < tiles->count; t++) {
        if (exact[t].exact == ALL_RUNS) scales[t] = exact[t].scales;
        else if (exact[t].fitted)
            keep_better_fit(tiles->x[t], tiles->importance[t], format, &exact[t], &scales[t]);
        scales[t].on_grid = exact[t].close == ALL_RUNS;
    }
    return true;
}
