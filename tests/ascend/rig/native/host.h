// Running ATen's CPU kernels in a device kernel's place.
#pragma once
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace mock_cann {
// A device's kernel is out of reach of autograd, autocast and Python's modes.
class BelowDispatcher {
 public:
  BelowDispatcher() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~BelowDispatcher() { at::impl::PythonTorchFunctionTLS::set_disabled_state(before_); }

 private:
  at::impl::TorchFunctionDisabledState before_ =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset | c10::python_ks};
};
}  // namespace mock_cann
