// What the mock's libraries share.
#pragma once
#include <acl/acl.h>

#include <functional>

namespace mock_cann {
using Kernel = std::function<void()>;

// Keeps the message for aclGetRecentErrMsg, and returns the code.
aclError fail(const char* message, aclError code = ACL_ERROR_INVALID_PARAM);
int current_device();

// While a stream is captured or updated, its kernels are kept for later and do not run.
bool is_recording(aclrtStream stream);
void launch(aclrtStream stream, Kernel kernel);
}  // namespace mock_cann
