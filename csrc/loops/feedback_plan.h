/* What error feedback knows of one input, whose second moments are H = D + U U^T.
 *
 * A row's state is s = U^T (x - y) over the columns that it has encoded. A tile's `gains` turn s
 * into the shift that best makes up for it, given that later tiles will do their share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "loops/arena.h"
#include "loops/short_product.h"
#include "tile.h"
#include "vec/vec.h"

typedef struct {
    _Alignas(CACHE_LINE) float importance[TILE]; /* of each column's rounding error */
    uint8_t order[TILE];                         /* the columns, as they are rounded */
    size_t first_column, width;
    short_strips gains;   /* rank x TILE */
    short_strips factors; /* TILE x rank: the tile's rows of U */
    /* NULL where feedback within the tile would gain little. Otherwise TILE x TILE, by position in
     * `order`: row p has the share of each earlier error that moves to position p. */
    float *couplings;
} tile_plan;

typedef struct {
    size_t columns, rank; /* the rank is padded with zeros to whole strips */
    bool grouped;
    size_t tile_count;
    tile_plan *tiles; /* as they are encoded */
} feedback_plan;

/* The plan itself comes first. */
INLINE const feedback_plan *plan_in(const void *memory) {
    arena arena = {(uint8_t *)memory, 0};
    return take(&arena, sizeof(feedback_plan));
}
