// The mathematical functions that CUDA has and C++ lacks.
#pragma once

#include <math.h>

namespace emulated {
template <class To, class From> To same_bits(From value) { return __builtin_bit_cast(To, value); }
}  // namespace emulated

inline float __int_as_float(int x) { return emulated::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulated::same_bits<float>(x); }
inline int __float_as_int(float x) { return emulated::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulated::same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emulated::same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return emulated::same_bits<long long>(x); }
inline long long __float2ll_rn(float x) { return llrintf(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

// CUDA has these for two integers of one size, and for any two floats.
#define EXTREMES(Result, A, B)                                            \
    inline Result min(A a, B b) { return (Result)b < (Result)a ? b : a; } \
    inline Result max(A a, B b) { return (Result)a < (Result)b ? b : a; }
#define INTEGER_EXTREMES(T)                      \
    EXTREMES(T, T, T)                            \
    EXTREMES(unsigned T, unsigned T, unsigned T) \
    EXTREMES(unsigned T, T, unsigned T)          \
    EXTREMES(unsigned T, unsigned T, T)
#define FLOAT_EXTREMES(Result, A, B)                   \
    inline Result min(A a, B b) { return fmin(a, b); } \
    inline Result max(A a, B b) { return fmax(a, b); }
INTEGER_EXTREMES(int)
INTEGER_EXTREMES(long)
INTEGER_EXTREMES(long long)
FLOAT_EXTREMES(float, float, float)
FLOAT_EXTREMES(double, double, double)
FLOAT_EXTREMES(double, float, double)
FLOAT_EXTREMES(double, double, float)
#undef EXTREMES
#undef INTEGER_EXTREMES
#undef FLOAT_EXTREMES

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double sinpi(double x) { return x == rint(x) ? 0 * x : sinl(M_PIl * fmod(x, 2)); }
inline double cospi(double x) { return sinpi(0.5 - fmod(fabs(x), 2)); }
inline double normcdf(double x) { return erfcl(-x * M_SQRT1_2l) / 2; }
inline double erfcx(double x) {
    if (x < 100) return expl((long double)x * x) * erfcl(x);
    const double t = 0.5 / (x * x);
    return (1 - t * (1 - 3 * t * (1 - 5 * t))) * M_2_SQRTPI / 2 / x;
}

namespace emulated {
// Solves function(x) = value by bisection, for a function that rises between 0 and 30.
template <class Function> double solved(Function function, double value) {
    double low = 0, high = 30, middle;
    while (middle = (low + high) / 2, low < middle && middle < high)
        (function(middle) < value ? low : high) = middle;
    return value == function(0) ? 0 : high;
}

// Sums the power series, for order 0 or 1.
inline double bessel_i(int order, long double x) {
    long double sum = 0, term = order ? x / 2 : 1;
    for (int k = 1; k < 1000; term *= x * x / (4 * k * (k + order)), k++) sum += term;
    return sum;
}
}  // namespace emulated

inline double erfcinv(double y) {
    if (!(y > 0)) return y == 0 ? INFINITY : NAN;
    return y > 1 ? -erfcinv(2 - y) : emulated::solved([](double x) { return -erfcl(x); }, -y);
}
inline double erfinv(double y) {
    return copysign(fabs(y) < 0.5 ? emulated::solved(erfl, fabs(y)) : erfcinv(1 - fabs(y)), y);
}
inline double normcdfinv(double p) { return -M_SQRT2 * erfcinv(2 * p); }
inline double cyl_bessel_i0(double x) { return emulated::bessel_i(0, x); }
inline double cyl_bessel_i1(double x) { return emulated::bessel_i(1, x); }

#define FOR_FLOATS(name)                                   \
    inline float name(float x) { return name(double(x)); } \
    inline float name##f(float x) { return name(x); }
FOR_FLOATS(rsqrt)
FOR_FLOATS(sinpi)
FOR_FLOATS(cospi)
FOR_FLOATS(normcdf)
FOR_FLOATS(normcdfinv)
FOR_FLOATS(erfcx)
FOR_FLOATS(erfcinv)
FOR_FLOATS(erfinv)
FOR_FLOATS(cyl_bessel_i0)
FOR_FLOATS(cyl_bessel_i1)
#undef FOR_FLOATS
