// A stand-in for libcuda.so.1 that runs l1.cu on the CPU, so that hetero's real launch code and
// NVIDIA's real Python bindings can be tested with no GPU. Like the driver, it refuses work from a
// thread that has no current context.

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "cuda_shim.h"
#include "l1.cu"

float widen(Half value) { return shim::same_bits<_Float16>(value.bits); }
void narrow(float wide, Half& value) { value.bits = shim::same_bits<unsigned short>(_Float16(wide)); }

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

using Kernel = std::function<void(void**)>;

// The driver reads each argument at the width that the kernel declares, whatever the caller meant.
template <typename... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <typename... Parameters>
Kernel with_packed_arguments(void (*kernel)(Parameters...)) {
    return [kernel](void** arguments) {
        call(kernel, arguments, std::index_sequence_for<Parameters...>());
    };
}

#define ENTRY(name) {#name, with_packed_arguments(name)}
#define ENTRIES(type) \
    ENTRY(cost_##type), ENTRY(gradient_##type), ENTRY(cost_and_gradient_##type), ENTRY(total_##type)

std::map<std::string, Kernel> kernels = {
    ENTRIES(float16), ENTRIES(bfloat16), ENTRIES(float32), ENTRIES(float64)};

int primary_context;
thread_local int pushed_contexts;

}  // namespace

extern "C" {

// For the tests to read and set.
void* last_stream;
int launch_count, launch_status;
unsigned most_blocks_to_run = -1;
int context_depth() { return pushed_contexts; }

int cuInit(unsigned) { return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &primary_context; return SUCCESS; }

int cuCtxPushCurrent(void* context) {
    if (context != &primary_context) return INVALID_CONTEXT;
    ++pushed_contexts;
    return SUCCESS;
}

int cuCtxPopCurrent(void** context) {
    *context = &primary_context;
    --pushed_contexts;
    return SUCCESS;
}

int cuModuleLoadData(void** module, const char* image) {
    if (pushed_contexts == 0) return INVALID_CONTEXT;
    *module = &kernels;
    return std::memcmp(image, "\177ELF", 4) == 0 ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(Kernel** function, void* module, const char* name) {
    if (module != &kernels || kernels.count(name) == 0) return NOT_FOUND;
    *function = &kernels[name];
    return SUCCESS;
}

int cuLaunchKernel(Kernel* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
    if (pushed_contexts == 0) return INVALID_CONTEXT;
    const bool is_flat = grid_y * grid_z * block_y * block_z == 1;
    if (!is_flat || grid_x == 0 || block_x != BLOCK_THREADS || shared_bytes || extra) return INVALID_VALUE;
    if (launch_status != SUCCESS) return launch_status;
    last_stream = stream;
    ++launch_count;
    shim::run_grid(grid_x, std::min(grid_x, most_blocks_to_run), [&] { (*function)(arguments); });
    return SUCCESS;
}

// The bindings find every other function through this one.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, void*) {
    static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name);
    return SUCCESS;
}

}  // extern "C"
