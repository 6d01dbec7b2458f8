// Runs a kernel's grid. Blocks run in turn. Each thread of a block is a fiber, which runs until it meets a
// barrier. Fibers switch with _longjmp, since swapcontext makes a system call each time.
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "threads.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {

constexpr int MAX_THREADS = 1024, STACK = 64 << 10, ALIGNMENT = 16, JUNK = 0xA5;
constexpr int FAULTS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

alignas(ALIGNMENT) char dynamic_shared[48 << 10];

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, ENDED };

struct Fiber {
    jmp_buf place;
    bool started;
    State state;
    uint3 index;
    char offered[16];  // to the other lanes
};

static Fiber fibers[MAX_THREADS], *running;
static char stacks[MAX_THREADS][STACK + 320];  // an odd size spreads their tops over the processor's cache
static jmp_buf scheduler;
static sigjmp_buf on_fault;
static const Kernel *kernel;
static void **arguments;
static int block_size;

static void stop(State state) {
    running->state = state;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

static void run_threads() {
    for (;;) {
        kernel->call(arguments);
        stop(ENDED);
    }
}

static void resume(Fiber *fiber) {
    running = fiber;
    threadIdx = fiber->index;
    if (_setjmp(scheduler)) return;
    if (running->started) _longjmp(running->place, 1);
    running->started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[running - fibers];
    context.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

// Makes the fibers in this state ready, and returns whether there were any.
static bool release(Fiber *first, Fiber *end, State state) {
    bool any = false;
    for (Fiber *fiber = first; fiber < end; fiber++)
        if (fiber->state == state) fiber->state = READY, any = true;
    return any;
}

static void run_block() {
    Fiber *end = fibers + block_size;
    for (Fiber *fiber = fibers; fiber < end; fiber++) fiber->state = READY;
    do {
        for (Fiber *warp = fibers; warp < end; warp += WARP) {
            Fiber *warp_end = end - warp < WARP ? end : warp + WARP;
            do {
                for (Fiber *fiber = warp; fiber < warp_end; fiber++)
                    if (fiber->state == READY) resume(fiber);
            } while (release(warp, warp_end, AT_WARP_BARRIER));
        }
    } while (release(fibers, end, AT_BLOCK_BARRIER));
}

static void run_blocks() {
    block_size = blockDim.x * blockDim.y * blockDim.z;
    for (int i = 0; i < block_size; i++)
        fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    memset(dynamic_shared, JUNK, sizeof dynamic_shared);
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
}

void wait_for_block() { stop(AT_BLOCK_BARRIER); }
void wait_for_warp() { stop(AT_WARP_BARRIER); }
int lane() { return (running - fibers) % WARP; }

void exchange(void *value, unsigned size, int from_lane) {
    memcpy(running->offered, value, size);
    wait_for_warp();
    memcpy(value, running[from_lane - lane()].offered, size);
    wait_for_warp();
}

unsigned ballot(bool vote) {
    running->offered[0] = vote;
    wait_for_warp();
    unsigned votes = 0;
    Fiber *warp = running - lane();
    for (int i = 0; i < WARP && warp + i < fibers + block_size; i++)
        if (warp[i].state <= AT_WARP_BARRIER && warp[i].offered[0]) votes |= 1u << i;
    wait_for_warp();
    return votes;
}

unsigned short narrowed(long double value, int fraction_bits) {
    const int bias = (1 << (14 - fraction_bits)) - 1, sign = signbit(value) ? 0x8000 : 0;
    const int infinity = 0x7fff >> fraction_bits << fraction_bits;
    if (isnan(value)) return 0x7fff;
    if (value == 0) return sign;
    int exponent = ilogbl(value);
    if (exponent > bias) return sign | infinity;
    if (exponent < 1 - bias) exponent = 1 - bias;
    // The leading one adds to the exponent's field, and so does a carry from rounding.
    const int significand = nearbyintl(ldexpl(fabsl(value), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

float widened(unsigned short bits, int fraction_bits) {
    const int bias = (1 << (14 - fraction_bits)) - 1, one = 1 << fraction_bits;
    const int field = (bits & 0x7fff) >> fraction_bits, fraction = bits & (one - 1);
    float size;
    if (field == 2 * bias + 1) size = fraction ? NAN : INFINITY;
    else if (field) size = ldexpf(one + fraction, field - bias - fraction_bits);
    else size = ldexpf(fraction, 1 - bias - fraction_bits);
    return bits & 0x8000 ? -size : size;
}

static size_t aligned(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// Returns a copy of a launch's arguments, since the caller's are gone by the time that it runs.
extern "C" void **copy_arguments(const Kernel *launched, void **given) {
    size_t count = 0, total = 0;
    for (; launched->sizes[count]; count++) total += aligned(launched->sizes[count]);
    const size_t table = aligned((count + 1) * sizeof(void *));
    void **copy = (void **)aligned_alloc(ALIGNMENT, table + total);
    char *next = (char *)copy + table;
    for (size_t i = 0; i < count; next += aligned(launched->sizes[i++]))
        copy[i] = memcpy(next, given[i], launched->sizes[i]);
    return copy;
}

// Runs a kernel, and frees the copy of its arguments. Returns the signal that stopped it, or 0.
extern "C" int run_grid(const Kernel *launched, void **copy, const uint3 extents[2]) {
    kernel = launched, arguments = copy, gridDim = extents[0], blockDim = extents[1];
    static struct sigaction ours, theirs[NSIG];
    ours.sa_handler = [](int number) { siglongjmp(on_fault, number); };
    for (int number : FAULTS) sigaction(number, &ours, &theirs[number]);
    const int fault = sigsetjmp(on_fault, true);
    if (fault)
        for (Fiber &fiber : fibers) fiber.started = false;
    else
        run_blocks();
    for (int number : FAULTS) sigaction(number, &theirs[number], nullptr);
    free(arguments);
    return fault;
}

}  // namespace emulated
