/* The kernels for any CPU: the compiler lowers their vectors to SSE2, NEON or scalars. */
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

const Kernels portable_kernels = ALL_KERNELS;
