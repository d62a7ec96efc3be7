// The sum of absolute values and its gradient, for four floating types.
//
// The work is bound by memory, so each thread keeps four 16-byte loads in flight. The sum is
// repeatable: blocks write partial sums, a second launch adds them, and every addition has a fixed
// place in a tree that depends only on the input's length and alignment.
//
// No header is included, so NVRTC needs no CUDA toolkit. BLOCK_THREADS and PACKS_PER_THREAD are
// defined by compiler.py, where the launch code reads them too.

using Index = long long;

constexpr int WARP_THREADS = 32;
constexpr int PACK_BYTES = 16;

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#ifdef __CUDACC__
__device__ inline float widen(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

__device__ inline void narrow(float wide, Half& value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value.bits) : "f"(wide));
}
#else
// The tests run this file on a CPU, and bring their own two conversions.
float widen(Half value);
void narrow(float wide, Half& value);
#endif

__device__ inline float widen(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
__device__ inline float widen(float value) { return value; }
__device__ inline double widen(double value) { return value; }

// Rounds to nearest, ties to even. By hand, as sm_75 has no instruction for it.
__device__ inline void narrow(float wide, BFloat16& value) {
    const unsigned bits = __float_as_uint(wide);
    value.bits = wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline void narrow(float wide, float& value) { value = wide; }
__device__ inline void narrow(double wide, double& value) { value = wide; }

// The type of the cost and of its upstream gradient: double for double, else float.
template <typename T>
using Wide = decltype(widen(T()));

// What one instruction loads or stores.
template <typename T>
struct alignas(PACK_BYTES) Pack {
    static constexpr int LENGTH = PACK_BYTES / sizeof(T);
    T items[LENGTH];
};

// A gradient takes one of three values, so each thread rounds them once and then only selects.
template <typename T>
struct Slopes {
    T rising, falling, flat;

    __device__ explicit Slopes(Wide<T> upstream) {
        narrow(upstream, rising);
        narrow(-upstream, falling);
        narrow(upstream * 0, flat);  // NaN if upstream is not finite, as in torch
    }

    // Both comparisons are false for zero, negative zero and NaN.
    __device__ T at(T item) const {
        const Wide<T> value = widen(item);
        T slope = flat;
        if (value > 0) slope = rising;
        if (value < 0) slope = falling;
        return slope;
    }
};

// The sum over the block, in thread 0.
__device__ inline double block_sum(double value) {
    __shared__ double warp_sums[BLOCK_THREADS / WARP_THREADS];
    for (int distance = WARP_THREADS / 2; distance > 0; distance /= 2) {
        value += __shfl_down_sync(0xffffffffu, value, distance);
    }
    if (threadIdx.x % WARP_THREADS == 0) warp_sums[threadIdx.x / WARP_THREADS] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < BLOCK_THREADS / WARP_THREADS; ++warp) value += warp_sums[warp];
    }
    return value;
}

template <typename T>
__device__ inline Wide<T> pack_cost(const Pack<T>& pack) {
    Wide<T> cost = fabs(widen(pack.items[0]));
#pragma unroll
    for (int i = 1; i < Pack<T>::LENGTH; ++i) cost += fabs(widen(pack.items[i]));
    return cost;
}

// How the gradient is written. It is a fresh, aligned tensor, so if the input is not aligned then
// the gradient of an aligned pack straddles two packs, and must be stored item by item.
enum class Stores { none, packs, items };

template <Stores STORES, typename T>
__device__ inline void store_slopes(const Pack<T>& pack, const Slopes<T>& slopes, T* gradient,
                                    Index place) {
    if constexpr (STORES == Stores::packs) {
        Pack<T> result;
#pragma unroll
        for (int i = 0; i < Pack<T>::LENGTH; ++i) result.items[i] = slopes.at(pack.items[i]);
        // Through the intrinsic, as the compiler splits some plain stores of 16-bit items in three.
        uint4 words;
        memcpy(&words, &result, PACK_BYTES);
        __stwb(reinterpret_cast<uint4*>(gradient + place), words);
    } else if constexpr (STORES == Stores::items) {
#pragma unroll
        for (int i = 0; i < Pack<T>::LENGTH; ++i) gradient[place + i] = slopes.at(pack.items[i]);
    }
}

__device__ inline int bytes_past_boundary(const void* address) {
    return reinterpret_cast<unsigned long long>(address) % PACK_BYTES;
}

// One pass over x, which is a head up to the first 16-byte boundary, whole packs, and a tail.
// Returns this thread's share of the cost. A kernel that ignores it pays nothing for it.
template <Stores STORES, typename T>
__device__ inline double sweep(const T* __restrict__ x, Index count, Wide<T> upstream,
                               T* __restrict__ gradient) {
    constexpr int LENGTH = Pack<T>::LENGTH;
    constexpr int TILE_PACKS = BLOCK_THREADS * PACKS_PER_THREAD;
    const Index to_boundary = (PACK_BYTES - bytes_past_boundary(x)) % PACK_BYTES / sizeof(T);
    const Index head = to_boundary < count ? to_boundary : count;
    const Index pack_count = (count - head) / LENGTH;
    const Pack<T>* packs = reinterpret_cast<const Pack<T>*>(x + head);
    const Slopes<T> slopes(upstream);

    // A tile's few items are added in their own type and the tiles in double, so that the error
    // does not grow with the length, at one slow addition in 64 bytes.
    double cost = 0;
    Index first = Index(blockIdx.x) * TILE_PACKS + threadIdx.x;
    for (; first + (TILE_PACKS - BLOCK_THREADS) < pack_count;
         first += Index(gridDim.x) * TILE_PACKS) {
        Pack<T> loaded[PACKS_PER_THREAD];
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) loaded[i] = packs[first + i * BLOCK_THREADS];
        Wide<T> tile_cost = 0;
#pragma unroll
        for (int i = 0; i < PACKS_PER_THREAD; ++i) {
            tile_cost += pack_cost(loaded[i]);
            const Index place = head + (first + i * BLOCK_THREADS) * LENGTH;
            store_slopes<STORES>(loaded[i], slopes, gradient, place);
        }
        cost += tile_cost;
    }

    // The last tile may be short. A thread with no part in it has already passed the end.
#pragma unroll 1
    for (; first < pack_count; first += BLOCK_THREADS) {
        const Pack<T> pack = packs[first];
        cost += pack_cost(pack);
        store_slopes<STORES>(pack, slopes, gradient, head + first * LENGTH);
    }

    // The head and the tail are each shorter than a pack: one item a thread, in the first block.
    const Index loose = threadIdx.x < head ? threadIdx.x : threadIdx.x + pack_count * LENGTH;
    if (blockIdx.x == 0 && loose < count) {
        cost += fabs(widen(x[loose]));
        if constexpr (STORES != Stores::none) gradient[loose] = slopes.at(x[loose]);
    }
    return cost;
}

template <typename T>
__device__ inline double sweep_with_gradient(const T* __restrict__ x, Index count, Wide<T> upstream,
                                             T* __restrict__ gradient) {
    return bytes_past_boundary(gradient) == bytes_past_boundary(x)
               ? sweep<Stores::packs>(x, count, upstream, gradient)
               : sweep<Stores::items>(x, count, upstream, gradient);
}

// A lone block has the whole cost, which saves small inputs the second launch.
template <typename Cost>
__device__ inline void publish(double thread_cost, double* partials, Cost* cost) {
    const double block_cost = block_sum(thread_cost);
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1) {
        *cost = Cost(block_cost);
    } else {
        partials[blockIdx.x] = block_cost;
    }
}

__device__ inline double share_of_partials(const double* partials, Index count) {
    double share = 0;
#pragma unroll 8
    for (Index i = threadIdx.x; i < count; i += BLOCK_THREADS) share += partials[i];
    return share;
}

// Left to itself, NVRTC 13.0 spills in a kernel for doubles so as to fit one more block.
#define KERNEL(T) \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, sizeof(T) == 8 ? 4 : 0)

#define DEFINE_KERNELS(NAME, T)                                                                  \
    KERNEL(T)                                                                                    \
    cost_##NAME(const T* __restrict__ x, Index count, double* partials, Wide<T>* cost) {         \
        publish(sweep<Stores::none, T>(x, count, 1, nullptr), partials, cost);                   \
    }                                                                                            \
    KERNEL(T)                                                                                    \
    gradient_##NAME(const T* __restrict__ x, Index count, const Wide<T>* upstream,               \
                    T* __restrict__ gradient) {                                                  \
        sweep_with_gradient(x, count, *upstream, gradient);                                      \
    }                                                                                            \
    KERNEL(T)                                                                                    \
    cost_and_gradient_##NAME(const T* __restrict__ x, Index count, double* partials,             \
                             Wide<T>* cost, T* __restrict__ gradient) {                          \
        publish(sweep_with_gradient(x, count, 1, gradient), partials, cost);                     \
    }                                                                                            \
    KERNEL(T)                                                                                    \
    total_##NAME(double* partials, Index count, Wide<T>* cost) {                                 \
        publish(share_of_partials(partials, count), partials, cost);                             \
    }

DEFINE_KERNELS(float16, Half)
DEFINE_KERNELS(bfloat16, BFloat16)
DEFINE_KERNELS(float32, float)
DEFINE_KERNELS(float64, double)
