// What every kernel of CuPy starts with.
#include "prelude.h"
#include "short_float.h"

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>
