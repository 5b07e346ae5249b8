# Fake quantization on evenly spaced levels.

cdef extern from "ggmlq.h" nogil:
    ctypedef struct ggmlq_uniform:
        int grid, bits, rounding
        size_t group
        uint64_t seed, first
        int surveyed
        float low, high
    ctypedef struct ggmlq_survey:
        float low, high, sum, count

    ggmlq_status ggmlq_move_to_levels(const ggmlq_backend *, ggmlq_blocks, void *,
                                      const ggmlq_uniform *, int)
    ggmlq_status ggmlq_survey_part(const ggmlq_backend *, ggmlq_blocks, int, float, ggmlq_survey *)


def move_to_levels(Backend backend not None, const uint8_t[::1] source not None, int type,
                   uint8_t[::1] out not None, dict settings not None, bint streaming):
    cdef ggmlq_uniform uniform = <object>settings
    cdef ggmlq_blocks blocks = as_blocks(source, type)
    if out.shape[0] != source.shape[0]:
        check(GGMLQ_BAD_ARGUMENT)
    with nogil:
        status = ggmlq_move_to_levels(backend.kernels, blocks, &out[0], &uniform, streaming)
    check(status)


def survey_part(Backend backend not None, const uint8_t[::1] source not None, int type, int grid,
                float threshold):
    cdef ggmlq_blocks blocks = as_blocks(source, type)
    cdef ggmlq_survey result
    with nogil:
        status = ggmlq_survey_part(backend.kernels, blocks, grid, threshold, &result)
    check(status)
    return result.low, result.high, result.sum, result.count
