// libopapi: the two aclnn operators that torch-npu's own copy, clone and cast are built on.
#include <ATen/ops/from_blob.h>
#include <ATen/core/Tensor.h>

#include <map>

#include "host.h"
#include "mock.h"

using at::Tensor;
using namespace mock_cann;

namespace {
const std::map<aclDataType, at::ScalarType> kTypes = {
    {ACL_BOOL, at::kBool},     {ACL_UINT8, at::kByte},    {ACL_INT8, at::kChar},
    {ACL_INT16, at::kShort},   {ACL_INT32, at::kInt},     {ACL_INT64, at::kLong},
    {ACL_FLOAT16, at::kHalf},  {ACL_BF16, at::kBFloat16}, {ACL_FLOAT, at::kFloat},
    {ACL_DOUBLE, at::kDouble}, {ACL_COMPLEX64, at::kComplexFloat},
    {ACL_COMPLEX128, at::kComplexDouble},
};
}  // namespace

extern "C" {
Tensor* aclCreateTensor(const int64_t* sizes, uint64_t rank, aclDataType type, const int64_t* strides,
                        int64_t offset, aclFormat, const int64_t*, uint64_t, char* storage) {
  BelowDispatcher below;
  at::ScalarType dtype = kTypes.at(type);
  char* data = storage + offset * c10::elementSize(dtype);
  return new Tensor(at::from_blob(data, {sizes, rank}, {strides, rank}, at::TensorOptions(dtype)));
}

int aclDestroyTensor(Tensor* tensor) {
  delete tensor;
  return ACL_SUCCESS;
}

int aclnnInplaceCopyGetWorkspaceSize(Tensor* to, Tensor* from, uint64_t* bytes, Kernel** kernel) {
  *bytes = 0;
  *kernel = new Kernel([to = *to, from = *from] {
    BelowDispatcher below;
    to.copy_(from);
  });
  return ACL_SUCCESS;
}

int aclnnInplaceCopy(void*, uint64_t, Kernel* kernel, aclrtStream stream) {
  launch(stream, *std::unique_ptr<Kernel>(kernel));
  return ACL_SUCCESS;
}

int aclnnCastGetWorkspaceSize(Tensor* from, aclDataType, Tensor* to, uint64_t* bytes,
                              Kernel** kernel) {
  return aclnnInplaceCopyGetWorkspaceSize(to, from, bytes, kernel);
}

int aclnnCast(void* workspace, uint64_t bytes, Kernel* kernel, aclrtStream stream) {
  return aclnnInplaceCopy(workspace, bytes, kernel, stream);
}
}
