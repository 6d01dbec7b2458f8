// As much of CUDA's floats of 16 bits as CuPy's float16 and bfloat16 need.
#pragma once

#include "threads.h"

struct __half_raw { unsigned short x; };

namespace emulated {

template <int fraction_bits> struct ShortFloat {
    unsigned short bits;

    ShortFloat() = default;
    ShortFloat(__half_raw raw) : bits(raw.x) {}
    template <class Number, class = decltype(+Number())>
    ShortFloat(Number value) : bits(narrowed(value, fraction_bits)) {}

    operator __half_raw() const { return {bits}; }
    operator float() const { return widened(bits, fraction_bits); }

    void operator+=(ShortFloat other) { *this = float(*this) + float(other); }
    void operator-=(ShortFloat other) { *this = float(*this) - float(other); }
    void operator*=(ShortFloat other) { *this = float(*this) * float(other); }
    void operator/=(ShortFloat other) { *this = float(*this) / float(other); }
};

}  // namespace emulated

typedef emulated::ShortFloat<10> half, __half;
typedef emulated::ShortFloat<7> __nv_bfloat16;

inline unsigned short __half_as_ushort(half value) { return value.bits; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short bits) { return __half_raw{bits}; }
inline bool __hisnan(float value) { return __builtin_isnan(value); }
inline int __hisinf(float value) { return __builtin_isinf_sign(value); }
