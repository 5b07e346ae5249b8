/* A search has three steps, and this is all that they know of each other.
 *   fit     fit_*.h     weights to tile_scales
 *   round   round_*.h   weights and scales to tile_codes
 *   pack    formats/    scales and codes to bytes
 * Error feedback uses the same fit and the same packing, and rounds in an order of its own. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "search/codebook.h"
#include "tile.h"
#include "vec/vec.h"

/* Lane j of a vector belongs to run j. With sub-blocks of 16, a run has two `parts`. */
enum { MOST_PARTS = 2 };

INLINE int parts_of(int span) { return span == RUN ? 1 : MOST_PARTS; }

/* y = scale * level + offset */
typedef struct {
    vf scale, offset;
} grid;

typedef struct {
    /* As they are stored. d and minimum differ by lane only in formats without multipliers. */
    vf d, minimum;
    int32_t c[TILE / 16], m[TILE / 16]; /* their multipliers, in sub-block order */
    /* As they decode. IQ1_S's offset is its run's shift. */
    grid grids[MOST_PARTS];
    bool on_grid; /* the weights already lay on these grids; not set for a codebook */
} tile_scales;

enum { GROUP = 8, GROUPS = RUN / GROUP };

typedef union {
    vb runs[RUNS]; /* a code per weight, or in a codebook format: */
    struct {
        int32_t indices[TILE / 4];
        int32_t flags[TILE / GROUP]; /* a group's sign bits, or its shift bit */
    };
} tile_codes;

/* The multipliers are lowest, lowest + step, ... highest. */
typedef struct {
    float lowest, highest, step;
} ladder;

typedef enum {
    SYMMETRIC, /* y = (d * c) * level */
    AFFINE,    /* y = (d * c) * level - minimum * m, or without multipliers d * level + minimum */
    CODEBOOK   /* y = (d * (2 * c + 1) * unit) * level, with a group's levels from a codebook */
} search_kind;

typedef enum {
    ALL_SIGNS,     /* the entry holds magnitudes, and each weight has a sign bit */
    EVEN_SIGNS,    /* likewise, but each group of 8 has an even number of negatives */
    SHIFT_PER_RUN, /* the entry holds -1, 0 or 1, and a bit adds or subtracts 1/8 */
    SHIFT_PER_GROUP
} sign_rule;

typedef struct {
    search_kind kind;
    int span;           /* weights to a sub-block */
    ladder multipliers; /* all zero where each sub-block is a block, with its own d */
    void (*pack)(const tile_scales *scales, const tile_codes *codes, uint8_t *out);
    /* SYMMETRIC and AFFINE */
    float lowest, highest; /* the levels are the integers between these, or ... */
    bool iq4;              /* ... iq4_levels */
    /* CODEBOOK */
    const codebook *book;
    sign_rule signs;
    float unit, largest_d;
} searched_format;

INLINE bool has_multipliers(const searched_format *format) { return format->multipliers.step != 0; }

/* The shifted formats' levels are 0, 8 and 16, less 8, then plus or minus 1. */
enum { SHIFTED_CENTRE = 8 };

INLINE bool is_shifted(const searched_format *format) { return format->signs >= SHIFT_PER_RUN; }
