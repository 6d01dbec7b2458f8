// What kernels share with threads.cpp, which runs them.
#pragma once

struct uint3 { unsigned x, y, z; };
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {

constexpr int WARP = 32;

struct Kernel {
    void (*call)(void **arguments);
    const unsigned *sizes;  // of the parameters, and then a zero
};

extern char dynamic_shared[];

void wait_for_block();
void wait_for_warp();
int lane();
// Every running lane of a warp calls these together.
void exchange(void *value, unsigned size, int from_lane);
unsigned ballot(bool vote);

// Conversions for floats of 16 bits, with this many bits of fraction.
unsigned short narrowed(long double value, int fraction_bits);
float widened(unsigned short bits, int fraction_bits);

}  // namespace emulated
