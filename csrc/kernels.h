/* One back end's kernels. An isa_*.c file defines BACKEND and BACKEND_HEADER, then includes this.
 */
#pragma once

#include "loops/algebra.h"
#include "loops/attention.h"
#include "loops/convert.h"
#include "loops/feedback.h"
#include "loops/feedback_prepare.h"
#include "loops/linear.h"
#include "loops/measure.h"
#include "loops/uniform.h"

#if defined(BACKEND)
#define DEFINE_BACKEND_NAMED(name)                                                                 \
    const ggmlq_backend ggmlq_##name = {                                                           \
        #name,          convert,          convert_and_measure,   compare,                          \
        histogram,      add_product,      row_energies,          transpose,                        \
        feedback_bytes, prepare_feedback, convert_with_feedback, move_to_levels,                   \
        survey_part,    linear_scratch,   apply_linear,          attend}
#define DEFINE_BACKEND(name) DEFINE_BACKEND_NAMED(name)
DEFINE_BACKEND(BACKEND);
#endif
