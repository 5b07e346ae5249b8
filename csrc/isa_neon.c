#include "backend.h"

#if defined(GGMLQ_ARM)
#include <arm_neon.h>

#define BACKEND neon
#define BACKEND_HEADER "vec/neon.h"
#include "kernels.h"
#endif
