// CuPy includes this for bfloat16.
#include "short_float.h"
