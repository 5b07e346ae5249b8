#define BACKEND portable
#define BACKEND_HEADER "vec/portable.h"
#include "backend.h"
#include "kernels.h"
