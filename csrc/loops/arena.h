/* Sharing out the memory that a caller provides. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "tile.h"
#include "vec/vec.h"

INLINE size_t round_up(size_t count, size_t step) { return (count + step - 1) / step * step; }

/* Hands out aligned parts of the caller's memory. With none, it only counts the bytes. */
typedef struct {
    uint8_t *memory;
    size_t used;
} arena;

static void *take(arena *arena, size_t bytes) {
    uint8_t *start = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += bytes + CACHE_LINE;
    return start ? start + (CACHE_LINE - (uintptr_t)start % CACHE_LINE) % CACHE_LINE : NULL;
}

INLINE float *take_floats(arena *arena, size_t count) { return take(arena, count * sizeof(float)); }
