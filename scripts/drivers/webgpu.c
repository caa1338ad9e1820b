// A Vulkan driver that forwards to the one it is linked with, and gives its device only what every
// WebGPU device has: the default limits, and no 16-bit or 64-bit types.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vulkan.h>

static PFN_vkGetPhysicalDeviceProperties real_properties;
static PFN_vkGetPhysicalDeviceProperties2 real_properties2;
static PFN_vkGetPhysicalDeviceFeatures real_features;
static PFN_vkGetPhysicalDeviceFeatures2 real_features2;

static void lower(VkPhysicalDeviceLimits *limits) {
    limits->maxStorageBufferRange = 128 << 20;
    limits->maxPerStageDescriptorStorageBuffers = 8;
    limits->maxComputeSharedMemorySize = 16384;
    limits->maxComputeWorkGroupInvocations = 256;
    limits->maxComputeWorkGroupSize[0] = limits->maxComputeWorkGroupSize[1] = 256;
    limits->maxComputeWorkGroupSize[2] = 64;
}

static void get_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
    real_properties(device, out);
    lower(&out->limits);
}

static void get_properties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
    real_properties2(device, out);
    lower(&out->properties.limits);
}

static void get_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures *out) {
    real_features(device, out);
    out->shaderInt64 = out->shaderFloat64 = VK_FALSE;
}

static void get_features2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *out) {
    real_features2(device, out);
    get_features(device, &out->features);
    for (VkBaseOutStructure *next = out->pNext; next; next = next->pNext) {
        if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES) {
            ((VkPhysicalDeviceShaderFloat16Int8Features *)next)->shaderFloat16 = VK_FALSE;
        }
    }
}

// With or without the suffix KHR.
#define REPLACE(suffix, function)                                                        \
    if (real && (!strcmp(name, "vkGetPhysicalDevice" suffix) ||                          \
                 !strcmp(name, "vkGetPhysicalDevice" suffix "KHR"))) {                   \
        real_##function = real;                                                          \
        return get_##function;                                                           \
    }

// The loader finds the other entry points in the real driver.
void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *(*look_up)(void *, const char *) = dlsym(RTLD_NEXT, "vk_icdGetInstanceProcAddr");
    void *real = look_up(instance, name);
    REPLACE("Properties", properties)
    REPLACE("Properties2", properties2)
    REPLACE("Features", features)
    REPLACE("Features2", features2)
    return real;
}
