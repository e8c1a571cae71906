// The part of CANN's runtime API that Triton's launchers and its npu_utils.cpp call.
#pragma once

#include <profiling/aprof_pub.h>
#include <profiling/prof_api.h>

#include <cstdint>
#include <cstdio>

using rtError_t = int32_t;
using rtStream_t = void*;
constexpr rtError_t RT_ERROR_NONE = 0;
constexpr uint32_t RT_MEMORY_HBM = 1, RT_MEMORY_HOST = 2;
constexpr uint32_t RT_DEV_BINARY_MAGIC_ELF = 1, RT_DEV_BINARY_MAGIC_ELF_AIVEC = 2;
constexpr uint32_t MSPROF_GE_TASK_TYPE_AIV = 2, MSPROF_GE_TASK_TYPE_MIX_AIC = 4,
                   MSPROF_GE_TASK_TYPE_MIX_AIV = 5;
enum rtMemcpyKind_t { RT_MEMCPY_HOST_TO_DEVICE, RT_MEMCPY_DEVICE_TO_HOST };
enum rtLimitType_t {
  RT_LIMIT_TYPE_LOW_POWER_TIMEOUT,
  RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE,
  RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE,
  RT_LIMIT_TYPE_STACK_SIZE,
};
struct rtDevBinary_t {
  uint32_t magic;
  uint32_t version;
  const void* data;
  uint64_t length;
};

extern "C" const char* aclrtGetSocName();

static rtError_t rtGetSocVersion(char* name, uint32_t size) {
  std::snprintf(name, size, "%s", aclrtGetSocName());
  return RT_ERROR_NONE;
}

static rtError_t rtGetAiCoreCount(uint32_t* count) {
  *count = 20;
  return RT_ERROR_NONE;
}

// There is no chip to load a binary into or to launch it on, so the rest only succeed.
static const auto succeed = [](auto...) { return RT_ERROR_NONE; };
static const auto &rtSetDevice = succeed, &rtDeviceSetLimit = succeed;
static const auto &rtDevBinaryRegister = succeed, &rtFunctionRegister = succeed;
static const auto &rtKernelLaunch = succeed, &rtGetC2cCtrlAddr = succeed;
static const auto &rtStreamCreate = succeed, &rtStreamDestroy = succeed;
static const auto &rtStreamSynchronize = succeed, &rtMemcpy = succeed;
static const auto &rtMalloc = succeed, &rtFree = succeed;
static const auto &rtMallocHost = succeed, &rtFreeHost = succeed;
