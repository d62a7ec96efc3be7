// Just enough of CUDA C++ to run l1.cu on a CPU.
//
// Each thread of a block is a coroutine that runs until it must wait at a barrier or a shuffle. So
// a run is repeatable, and a missing barrier shows at once: thread 0 gets there before the others.

#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads, blocks)

using std::fabs;

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace shim {

constexpr unsigned WARP = 32;

struct Thread {
    ucontext_t context;
    bool finished;
    unsigned shuffles;
    char stack[16 << 10];
};

Thread threads[BLOCK_THREADS];
ucontext_t scheduler;
const std::function<void()>* kernel;
bool made_progress;

struct Barrier {
    unsigned arrived, generation;

    void wait_for(unsigned members) {
        const unsigned mine = generation;
        made_progress = true;
        if (++arrived == members) {
            arrived = 0;
            ++generation;
        }
        while (generation == mine) swapcontext(&threads[threadIdx.x].context, &scheduler);
    }
};

Barrier block_barrier, warp_barriers[BLOCK_THREADS / WARP];

void run_thread() {
    (*kernel)();
    threads[threadIdx.x].finished = made_progress = true;
}

void run_block() {
    for (Thread& thread : threads) {
        thread.finished = false;
        thread.shuffles = 0;
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, run_thread, 0);
    }
    for (unsigned unfinished = BLOCK_THREADS; unfinished > 0;) {
        made_progress = false;
        for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; ++threadIdx.x) {
            if (threads[threadIdx.x].finished) continue;
            swapcontext(&scheduler, &threads[threadIdx.x].context);
            unfinished -= threads[threadIdx.x].finished;
        }
        if (!made_progress) {
            std::fputs("some threads wait at a barrier that others never reach\n", stderr);
            std::abort();
        }
    }
}

void run_grid(unsigned blocks, unsigned blocks_to_run, const std::function<void()>& body) {
    kernel = &body;
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks_to_run; ++blockIdx.x) run_block();
}

template <typename To, typename From>
To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

}  // namespace shim

void __syncthreads() { shim::block_barrier.wait_for(BLOCK_THREADS); }

double __shfl_down_sync(unsigned, double value, unsigned distance) {
    // Two sets of slots, since a thread may reach the next shuffle before another has read this one.
    static double slots[2][BLOCK_THREADS];
    const unsigned self = threadIdx.x;
    double* offered = slots[shim::threads[self].shuffles++ % 2];
    offered[self] = value;
    shim::warp_barriers[self / shim::WARP].wait_for(shim::WARP);
    return self % shim::WARP + distance < shim::WARP ? offered[self + distance] : value;
}

void __stwb(uint4* place, uint4 words) { *place = words; }
float __uint_as_float(unsigned bits) { return shim::same_bits<float>(bits); }
unsigned __float_as_uint(float value) { return shim::same_bits<unsigned>(value); }
