// Takes the place of each compute kernel that torch-npu has, and of no other.
//
// An ATen operator runs its CPU kernel on the device's memory. One of the vendor's own runs its
// namesake in operators.py. Results are contiguous, as a device's are.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include "host.h"
#include "mock.h"

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;
using namespace mock_cann;

namespace {
constexpr auto kNpu = c10::DeviceType::PrivateUse1;

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// The same memory, which it does not keep alive.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor.clone();  // a kernel is given the host's values, not their place
  auto options = at::TensorOptions(tensor.scalar_type());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor outline(const Tensor& tensor) {
  if (tensor.is_cpu() && !tensor.dim()) return tensor;
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
}

at::Generator on_host(at::Generator generator) {
  if (generator.device().is_cpu()) return generator;
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(generator.current_seed() + 7919 * offset);
}

Values moved(Values values, c10::Device to) {
  for (IValue& value : values) {
    if (value.isDevice()) value = to;
    else if (value.isGenerator()) value = to.is_cpu() ? IValue(on_host(value.toGenerator())) : IValue();
    else if (to.is_cpu()) value = map_tensors(value, [](const Tensor& t) { return on_host(t); });
    else value = map_tensors(value, outline);
  }
  return values;
}

c10::Device common_device(const c10::FunctionSchema& schema, const Values& given) {
  std::optional<c10::Device> common;
  auto note = [&](c10::Device device) {
    TORCH_CHECK(common.value_or(device) == device, "Expected all tensors to be on the same device, but ",
                schema.name(), " found ", *common, " and ", device);
    common = device;
  };
  for (size_t at = 0; at < given.size(); ++at) {
    const std::string& name = schema.arguments()[at].name();
    for (const Tensor& tensor : tensors_in(given[at])) {
      if (!(tensor.is_cpu() && (!tensor.dim() || name == "indices"))) note(tensor.device());
    }
  }
  for (const IValue& value : given) {
    if (value.isDevice()) return value.toDevice();
  }
  return common.value_or(c10::Device(kNpu));
}

c10::OperatorHandle cpu_kernel(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  if (name.getNamespace() == "aten") return op;
  auto found = c10::Dispatcher::singleton().findSchema(
      {"mock_cann" + name.name.substr(name.name.find("::")), name.overload_name});
  TORCH_CHECK(found, "the mock of CANN has no kernel for ", name);
  return *found;
}

Values call(const c10::OperatorHandle& op, Values stack) {
  BelowDispatcher below;
  op.callBoxed(stack);
  return stack;
}

// The argument that the operator writes and returns in this place, if there is one.
std::optional<IValue> written(const c10::FunctionSchema& schema, const Values& given, size_t result) {
  const c10::AliasInfo* alias = schema.returns()[result].alias_info();
  for (size_t at = 0; at < given.size(); ++at) {
    const c10::Argument& argument = schema.arguments()[at];
    if (alias && argument.alias_info() && *argument.alias_info() == *alias) return given[at];
    if (argument.name() == "out" && given[at].isTensorList()) return given[at].toTensorVector()[result];
  }
  return std::nullopt;
}

// A device's kernel for these would have to tell the host how many elements the mask chooses.
bool indexes_by_mask(const c10::FunctionSchema& schema, const Values& given) {
  auto at = schema.argumentIndexWithName("indices");
  for (const Tensor& index : at ? tensors_in(given[*at]) : std::vector<Tensor>()) {
    if (index.scalar_type() == at::kBool) return true;
  }
  return false;
}

void store(const Values& computed, const Values& results) {
  BelowDispatcher below;
  for (size_t at = 0; at < results.size(); ++at) {
    std::vector<Tensor> from = tensors_in(computed[at]), to = tensors_in(results[at]);
    for (size_t each = 0; each < to.size(); ++each) {
      // Where the CPU's kernel leaves a result empty, the shape function may not.
      if (from[each].numel() && to[each].data_ptr() != from[each].data_ptr()) to[each].copy_(from[each]);
    }
  }
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Values given = torch::jit::pop(*stack, schema.arguments().size());
  BelowDispatcher below;
  c10::DeviceGuard guard(common_device(schema, given));
  c10::Device device = guard.current_device();
  aclrtStream stream = c10_npu::getCurrentNPUStream(device.index()).stream(false);
  c10::OperatorHandle kernel = cpu_kernel(op);
  Values on_cpu = moved(given, at::kCPU);

  // A capture computes nothing, so an operator whose shapes depend on values fails in it.
  bool is_deferred = is_recording(stream) && !schema.name().ends_with("workspace");
  TORCH_CHECK(!(is_deferred && indexes_by_mask(schema, given)), schema.name(),
              " with a mask synchronises, which a capture does not allow");
  Values computed;
  bool is_in_place = true;
  for (size_t at = 0; at < schema.returns().size(); ++at) {
    auto target = written(schema, given, at);
    is_in_place &= target && (!schema.returns()[at].alias_info() || target->toTensor().numel());
    computed.push_back(target.value_or(IValue()));
  }
  if (!is_deferred) {
    if (is_recording(stream)) computed = call(kernel, on_cpu);
    else launch(stream, [&] { computed = call(kernel, on_cpu); });
  } else if (!is_in_place) {
    computed = call(op, moved(given, at::kMeta));
  }

  Values results;
  for (size_t at = 0; at < computed.size(); ++at) {
    if (auto target = written(schema, given, at)) {
      const Tensor& tensor = target->toTensor();
      auto sizes = computed[at].toTensor().sizes();
      if (tensor.sizes() != sizes) tensor.resize_(sizes);
      results.push_back(tensor);
    } else {
      results.push_back(map_tensors(computed[at], [&](const Tensor& like) {
        return at::empty(like.sizes(), like.options().device(device));
      }));
    }
  }
  Values places = moved(results, at::kCPU);
  if (is_deferred) launch(stream, [=] { store(call(kernel, on_cpu), places); });
  else store(computed, places);
  stack->insert(stack->end(), results.begin(), results.end());
}

// For some composite operators, torch-npu's kernel stands in autograd's place too.
std::unordered_map<c10::OperatorName, c10::SafeKernelFunction> autograd_kernels;

void compute_in_autograds_place(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) {
  // Under a Python mode, real tensors still need a kernel that computes.
  auto given = tensors_in(torch::jit::peek(*stack, 0, op.schema().arguments().size()));
  constexpr c10::DispatchKeySet kWrapped({c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  bool is_real = !given.empty() && !given[0].key_set().has_any(kWrapped);
  bool is_traced = keys.has(c10::DispatchKey::Python) && !is_real;
  if (is_traced) autograd_kernels.at(op.operator_name()).callBoxed(op, keys, stack);
  else compute(op, stack);
}

template <auto kernel>
void replace(const c10::OperatorName& name, c10::DispatchKey key) {
  std::string space(*name.getNamespace());
  auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool is_view(const c10::FunctionSchema& schema) {
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  }
  return false;
}
}  // namespace

// `kept` names the operators, with a space on either side of each, that keep torch-npu's own kernel.
extern "C" void replace_kernels(const char* kept) {
  Silence silence;  // overriding a kernel warns
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::string space(name.getNamespace().value_or(""));
    auto op = dispatcher.findSchema(name);
    if (!op || (space != "aten" && space != "npu") || is_view(op->schema())) continue;
    if (std::string_view(kept).find(" " + name.name.substr(space.size() + 2) + " ") != std::string::npos) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    replace<&compute>(name, c10::DispatchKey::PrivateUse1);
    constexpr auto kAutograd = c10::DispatchKey::AutogradPrivateUse1;
    if (op->hasKernelForDispatchKey(kAutograd) &&
        op->dumpState().find("RegisterAutogradNPU") != std::string::npos) {
      autograd_kernels.emplace(name, op->getComputedKernelForDispatchKey(kAutograd));
      replace<&compute_in_autograds_place>(name, kAutograd);
    }
  }
}
