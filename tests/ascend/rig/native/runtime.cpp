// libascendcl: two devices, whose memory is the host's and can run out.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "mock.h"

using namespace mock_cann;

namespace {
constexpr int kDevices = 2;
constexpr size_t kPoisonedBytes = 32 << 20;

struct Allocation {
  size_t size;
  int device;
  bool is_mapped = true;
};

thread_local int device = -1;
thread_local const char* last_error = "";
std::mutex memory_mutex;
std::map<void*, Allocation> allocations;
size_t used[kDevices];

const char* variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

int device_count() { return std::atoi(variable("MOCK_NPU_COUNT", "2")); }
size_t capacity() { return std::atoll(variable("MOCK_NPU_MEMORY", "4294967296")); }
}  // namespace

aclError mock_cann::fail(const char* message, aclError code) {
  last_error = message;
  return code;
}

int mock_cann::current_device() { return device; }

const char* aclGetRecentErrMsg() { return std::exchange(last_error, ""); }
const char* aclrtGetSocName() { return variable("MOCK_NPU_CHIP", "Ascend910B3"); }

aclError aclsysGetCANNVersion(aclCANNPackageName name, aclCANNPackageVersion* version) {
  bool is_driver = name == ACL_PKG_NAME_DRIVER;
  std::strcpy(version->version, is_driver ? variable("MOCK_NPU_DRIVER", "25.5.0")
                                          : variable("MOCK_NPU_CANN", "9.1.0"));
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = device_count();
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t index) {
  if (index < 0 || index >= device_count()) return fail("no such device", ACL_ERROR_RT_INVALID_DEVICEID);
  device = index;
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* index) {
  if (device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *index = device;
  return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  *context = reinterpret_cast<aclrtContext>(intptr_t{device + 1});
  return device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return aclrtSetDevice(reinterpret_cast<intptr_t>(context) - 1);
}

aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t, int32_t) {
  *can = 1;
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo what, int64_t* value) {
  *value = what == ACL_DEVICE_INFO_AI_CORE_NUM ? 20 : 40;
  return ACL_SUCCESS;
}

extern "C" aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) {
  *value = 0;
  return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  *total = capacity();
  *free = *total - std::min(used[std::max(device, 0)], *total);
  return ACL_SUCCESS;
}

aclError aclrtMalloc(void** data, size_t size, aclrtMemMallocPolicy) {
  if (device < 0) return fail("this thread has no device", ACL_ERROR_RT_CONTEXT_NULL);
  std::lock_guard lock(memory_mutex);
  if (used[device] + size > capacity()) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  *data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*data == MAP_FAILED) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  std::memset(*data, 0xff, std::min(size, kPoisonedBytes));  // new memory reads as NaN, not zero
  allocations[*data] = {size, device};
  used[device] += size;
  return ACL_SUCCESS;
}

aclError aclrtMallocAlign32(void** data, size_t size, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(data, size, policy);
}

aclError aclrtFree(void* data) {
  std::lock_guard lock(memory_mutex);
  auto found = allocations.extract(data);
  if (!found) return fail("this memory is not a device's");
  munmap(data, found.mapped().size);
  if (found.mapped().is_mapped) used[found.mapped().device] -= found.mapped().size;
  return ACL_SUCCESS;
}

// For sleep_mode.py. torch-npu's pluggable allocator calls the last two.
extern "C" {
using Hook = void (*)(int device, size_t size, void* data);
static Hook note_allocation, note_free;

void mock_set_hooks(Hook allocation, Hook free) { note_allocation = allocation, note_free = free; }

void mock_set_mapped(void* data, bool is_mapped) {
  std::lock_guard lock(memory_mutex);
  Allocation& allocation = allocations.at(data);
  if (std::exchange(allocation.is_mapped, is_mapped) == is_mapped) std::abort();
  int access = is_mapped ? PROT_READ | PROT_WRITE : PROT_NONE;
  mmap(data, allocation.size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (is_mapped) std::memset(data, 0xff, std::min(allocation.size, kPoisonedBytes));
  used[allocation.device] += is_mapped ? allocation.size : -allocation.size;
}

void* my_malloc(size_t size, int device, aclrtStream) {
  void* data = nullptr;
  if (aclrtMalloc(&data, size, ACL_MEM_MALLOC_HUGE_FIRST)) return nullptr;
  note_allocation(device, size, data);
  return data;
}

void my_free(void* data, size_t size, int device, aclrtStream) {
  note_free(device, size, data);
  aclrtFree(data);
}
}

aclError aclrtMallocHost(void** data, size_t size) {
  *data = std::malloc(size);
  return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* data) {
  std::free(data);
  return ACL_SUCCESS;
}

// For tests to read: how often the host has waited for the device's data, and for how many bytes.
extern "C" {
size_t mock_copies_to_host, mock_bytes_to_host;
}

static void note_copy(aclrtMemcpyKind kind, size_t size) {
  if (kind == ACL_MEMCPY_DEVICE_TO_HOST) mock_copies_to_host++, mock_bytes_to_host += size;
}

aclError aclrtMemcpy(void* to, size_t, const void* from, size_t size, aclrtMemcpyKind kind) {
  note_copy(kind, size);
  std::memmove(to, from, size);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* to, size_t, const void* from, size_t size, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  note_copy(kind, size);
  launch(stream, [=] { std::memmove(to, from, size); });
  return ACL_SUCCESS;
}

aclError aclrtMemset(void* data, size_t, int32_t value, size_t size) {
  std::memset(data, value, size);
  return ACL_SUCCESS;
}

// As a stub this would succeed, and leave its result unwritten.
extern "C" aclError aclopCompileAndExecute(const char*, int, const aclTensorDesc* const*,
                                           const aclDataBuffer* const*, int,
                                           const aclTensorDesc* const*, aclDataBuffer* const*,
                                           const aclopAttr*, aclopEngineType, int, const char*,
                                           aclrtStream) {
  return fail("the mock of CANN compiles no single operator");
}
