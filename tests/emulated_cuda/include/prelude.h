// CUDA's keywords, vector types and operations on threads, for g++. Every kernel starts with this.

#include <assert.h>
#include <stddef.h>

#include "device_math.h"
#include "threads.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks run one at a time

constexpr int warpSize = emulated::WARP;

#define VECTORS(name, T)                                 \
    struct __align__(2 * sizeof(T)) name##2 { T x, y; }; \
    struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
VECTORS(float, float)
VECTORS(double, double)
#undef VECTORS

inline void __syncthreads() { emulated::wait_for_block(); }
inline void __syncwarp(unsigned = 0) { emulated::wait_for_warp(); }
inline void __threadfence() {}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulated::ballot(vote) & mask; }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

namespace emulated {

// A lane keeps its own value if the other is outside its group of `width` lanes.
template <class T> T shuffled(T value, int from_lane, int width) {
    const bool is_in_group = from_lane >= 0 && from_lane / width == lane() / width;
    exchange(&value, sizeof value, is_in_group ? from_lane : lane());
    return value;
}

template <class... Parameters> constexpr unsigned sizes[] = {sizeof(Parameters)..., 0};

template <int...> struct Indices {};

template <auto function, class... Parameters, int... indices>
constexpr Kernel described(Indices<indices...>) {
    return {[](void **arguments) { function(*(Parameters *)arguments[indices]...); }, sizes<Parameters...>};
}

template <auto function, class... Parameters> constexpr Kernel kernel_of(void (*)(Parameters...)) {
    return described<function, Parameters...>(Indices<__integer_pack(sizeof...(Parameters))...>());
}

}  // namespace emulated

// Describes a function under the one name that the library exports.
#define EXPORT_KERNEL(...)                                                 \
    __attribute__((externally_visible)) emulated::Kernel exported_kernel = \
        emulated::kernel_of<&__VA_ARGS__>(&__VA_ARGS__);

template <class T> T __shfl_sync(unsigned, T value, int from, int width = warpSize) {
    return emulated::shuffled(value, emulated::lane() / width * width + from % width, width);
}
template <class T> T __shfl_up_sync(unsigned, T value, int distance, int width = warpSize) {
    return emulated::shuffled(value, emulated::lane() - distance, width);
}
template <class T> T __shfl_down_sync(unsigned, T value, int distance, int width = warpSize) {
    return emulated::shuffled(value, emulated::lane() + distance, width);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int bits, int width = warpSize) {
    return emulated::shuffled(value, emulated::lane() ^ bits, width);
}

// One thread runs at a time, so these are plain updates. They exist for the same types as in CUDA.
#define ATOMIC(name, T, result)          \
    inline T name(T *address, T value) { \
        const T old = *address;          \
        *address = result;               \
        return old;                      \
    }
#define ORDER_AND_BIT_ATOMICS(T)                    \
    ATOMIC(atomicMin, T, value < old ? value : old) \
    ATOMIC(atomicMax, T, value > old ? value : old) \
    ATOMIC(atomicAnd, T, old & value)               \
    ATOMIC(atomicOr, T, old | value)                \
    ATOMIC(atomicXor, T, old ^ value)
#define INTEGER_ATOMICS(T)                                                   \
    ORDER_AND_BIT_ATOMICS(T)                                                 \
    ATOMIC(atomicAdd, T, old + value)                                        \
    ATOMIC(atomicExch, T, value)                                             \
    inline T atomicCAS(T *address, T expected, T value) {                    \
        return *address == expected ? atomicExch(address, value) : *address; \
    }
INTEGER_ATOMICS(int)
INTEGER_ATOMICS(unsigned)
INTEGER_ATOMICS(unsigned long long)
ORDER_AND_BIT_ATOMICS(long long)
ATOMIC(atomicSub, int, old - value)
ATOMIC(atomicSub, unsigned, old - value)
ATOMIC(atomicAdd, float, old + value)
ATOMIC(atomicAdd, double, old + value)
ATOMIC(atomicExch, float, value)
#undef ATOMIC
#undef ORDER_AND_BIT_ATOMICS
#undef INTEGER_ATOMICS
