/* One back end's kernels. An isa_*.c file defines BACKEND and BACKEND_HEADER, then includes this.
 * The order is that of dependence. */
#include "vec/vec.h"

#include "tile.h"
#include "bits.h"
#include "extremes.h"
#include "formula.h"

#include "search/lanes.h"
#include "search/super_scale.h"
#include "search/symmetric.h"
#include "search/affine.h"
#include "search/affine_tile.h"
#include "search/nearest_entry.h"
#include "search/codebook.h"

#include "formats/floats.h"
#include "formats/q4_0_q5_0.h"
#include "formats/q4_1_q5_1.h"
#include "formats/q8.h"
#include "formats/low_bit.h"
#include "formats/fp4.h"
#include "formats/q2_k.h"
#include "formats/q3_k_q6_k.h"
#include "formats/q4_k_q5_k.h"
#include "formats/iq4.h"
#include "formats/codebooks.h"
#include "formats/iq1.h"
#include "formats/iq2.h"
#include "formats/iq3.h"

#include "codec.h"
#include "convert.h"
#include "measure.h"
#include "algebra.h"

#define DEFINE_BACKEND_NAMED(name)                                                                 \
    const ggmlq_backend ggmlq_##name = {#name,       convert,      compare,  histogram,            \
                                        add_product, row_energies, transpose}
#define DEFINE_BACKEND(name) DEFINE_BACKEND_NAMED(name)
DEFINE_BACKEND(BACKEND);
