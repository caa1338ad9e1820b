// A stand-in for NVIDIA's driver. Device 0 is an A100 and device 1 an H100. Neither has memory or
// runs anything: a launch appends its sizes and its PTX to the file that LAUNCHES names.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

// These ignore their arguments.
#define SUCCEEDS(name) int name(void) { return SUCCESS; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeAsync)
SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuMemcpy2DAsync_v2)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuEventDestroy_v2)

// These give a value through their first argument, and ignore the rest.
#define GIVES(name, type, value) int name(type *out) { *out = value; return SUCCESS; }
GIVES(cuDriverGetVersion, int, 12080)
GIVES(cuDeviceGetCount, int, 2)
GIVES(cuDeviceGetName, char, '\0')
GIVES(cuDeviceTotalMem_v2, size_t, (size_t)8 << 30)
GIVES(cuDevicePrimaryCtxRetain, uintptr_t, 1)
GIVES(cuStreamCreate, uintptr_t, 1)
GIVES(cuEventCreate, uintptr_t, 1)
GIVES(cuMemAlloc_v2, uint64_t, 1 << 20)
GIVES(cuMemAllocAsync, uint64_t, 1 << 20)

int cuDeviceGetPCIBusId(void) { return NOT_SUPPORTED; }

int cuDeviceGet(int *device, int index) {
    *device = index;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int is_h100) {
    switch (attribute) {
    case 1: case 2: case 3: *value = 1024; break;     // Threads in a block, and along its x and y.
    case 4: *value = 64; break;                       // Along its z.
    case 5: *value = INT32_MAX; break;                // Blocks along a grid's x.
    case 6: case 7: *value = 65535; break;            // Along its y and z.
    case 10: *value = 32; break;                      // Threads in a warp.
    case 16: *value = is_h100 ? 132 : 108; break;     // Multiprocessors.
    case 75: *value = is_h100 ? 9 : 8; break;         // Compute capability, major.
    case 76: *value = 0; break;                       // Compute capability, minor.
    case 97: *value = (is_h100 ? 227 : 163) << 10; break; // Shared memory for a block.
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

// CubeCL writes to these buffers itself, so they are real.
int cuMemAllocHost_v2(void **buffer, size_t size) {
    *buffer = malloc(size);
    return *buffer ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemFreeHost(void *buffer) {
    free(buffer);
    return SUCCESS;
}

// A module, and its only function, are just the PTX.
int cuModuleLoadData(char **module, const char *ptx) {
    *module = strdup(ptx);
    return SUCCESS;
}

int cuModuleGetFunction(char **function, char *module) {
    *function = module;
    return SUCCESS;
}

int cuLaunchKernel(const char *ptx, unsigned x, unsigned y, unsigned z, unsigned units_x,
                   unsigned units_y, unsigned units_z, unsigned shared_bytes) {
    FILE *file = fopen(LAUNCHES, "a");
    if (!file) return INVALID_VALUE;
    fprintf(file, "// Launch: %u x %u x %u cubes of %u x %u x %u units, %u shared bytes\n%s\n",
            x, y, z, units_x, units_y, units_z, shared_bytes, ptx);
    return fclose(file) ? INVALID_VALUE : SUCCESS;
}
