// A Vulkan driver that forwards to the one it is linked with, and calls its device an NVIDIA GPU.
//
// Mesa's software device has planes, but CubeCL offers them only on devices that are not CPUs.
// The vendor is for the one-row matmul, which works in fixed point only on NVIDIA's cards.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { NVIDIA = 0x10de, INTEGRATED_GPU = 1 };

// How VkPhysicalDeviceProperties and VkPhysicalDeviceProperties2 begin.
typedef struct { uint32_t api_version, driver_version, vendor, device, device_type; } Properties;
typedef struct { uint32_t type; void *next; Properties properties; } Properties2;

static void (*real_properties)(void *, Properties *);
static void (*real_properties2)(void *, Properties2 *);

static void relabel(Properties *properties) {
    properties->vendor = NVIDIA;
    properties->device_type = INTEGRATED_GPU;
}

static void get_properties(void *device, Properties *out) {
    real_properties(device, out);
    relabel(out);
}

static void get_properties2(void *device, Properties2 *out) {
    real_properties2(device, out);
    relabel(&out->properties);
}

// The loader finds the other entry points in the real driver.
void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *(*look_up)(void *, const char *) = dlsym(RTLD_NEXT, "vk_icdGetInstanceProcAddr");
    void *real = look_up(instance, name);
    if (real && !strcmp(name, "vkGetPhysicalDeviceProperties")) {
        real_properties = real;
        return get_properties;
    }
    // With or without the suffix KHR.
    if (real && strstr(name, "vkGetPhysicalDeviceProperties2")) {
        real_properties2 = real;
        return get_properties2;
    }
    return real;
}
