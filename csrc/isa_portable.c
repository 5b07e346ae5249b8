#define BACKEND portable
#define BACKEND_HEADER "portable.h"
#include "backend.h"
#include "kernels.h"
