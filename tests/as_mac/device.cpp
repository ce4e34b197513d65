// An `mps` device for a Linux build of PyTorch. Its memory is the host's and its operators are the
// CPU's kernels, but PyTorch sees a GPU, and so treats its tensors as it would on a Mac.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Storage;

const Device GPU(at::kMPS, 0), HOST(at::kCPU);

struct Guard : c10::impl::NoOpDeviceGuardImpl<at::kMPS> {
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  c10::Stream getStream(Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks : at::MPSHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasMPS() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

c10::DataPtr labelled(c10::DataPtr memory, Device device) {
  memory.unsafe_set_device(device);
  return memory;
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return labelled(c10::GetCPUAllocator()->allocate(bytes), GPU);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

// A tensor with the dtype, layout and lazy bits of `like`, on the device of `storage`.
Tensor view_of(Storage storage, const Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::MPS);
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// Lends the device's memory to the CPU for one call, without a copy, and takes the results back.
struct Loan {
  std::vector<std::pair<Storage, Storage>> storages;  // The device's, and the host's alias of it.
  std::vector<std::pair<Tensor, Tensor>> tensors;
  bool may_mix = false;
  Device destination = GPU;

  Storage lend(const Storage& storage) {
    for (auto& [ours, alias] : storages)
      if (ours.is_alias_of(storage)) return alias;
    c10::DataPtr memory(storage.mutable_data(), HOST);
    Storage alias({}, storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
    return storages.emplace_back(storage, alias).second;
  }

  Storage take(const Storage& storage) {
    for (auto& [ours, alias] : storages)
      if (alias.is_alias_of(storage)) return ours;
    auto memory = labelled(storage.set_data_ptr({}), destination);
    Storage ours({}, storage.nbytes(), std::move(memory), &allocator, true);
    return storages.emplace_back(ours, storage).first;
  }

  IValue lend(const IValue& value) {
    if (value.isDevice()) return HOST;
    if (value.isStorage()) {
      Device from = value.toStorage().device(), to = tensors.at(0).first.device();
      TORCH_CHECK(from == to, "Attempted to set the storage of a tensor on device \"", to,
                  "\" to a storage on different device \"", from, "\"");
      return lend(value.toStorage());
    }
    if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) list.set(i, lend(list.get(i)));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (!tensor.is_mps()) {
      TORCH_CHECK(may_mix || tensor.dim() == 0, "Expected all tensors to be on the same device, "
                  "but found at least two devices, mps:0 and ", tensor.device(), "!");
      return tensors.emplace_back(tensor, tensor).second;
    }
    for (auto& [ours, alias] : tensors)
      if (ours.is_same(tensor)) return alias;
    return tensors.emplace_back(tensor, view_of(lend(tensor.storage()), tensor)).second;
  }

  IValue take(const IValue& value) {
    if (value.isTensorList()) {
      auto list = value.toTensorVector();
      for (Tensor& tensor : list) tensor = take(IValue(tensor)).toTensor();
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    for (auto& [ours, alias] : tensors)
      if (alias.is_same(tensor)) return ours;
    TORCH_CHECK_TYPE(c10::toRealValueType(tensor.scalar_type()) != at::kDouble,
                     "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                     "support float64. Please use float32 instead.");
    return view_of(take(tensor.storage()), tensor);
  }

  // The call may have resized an argument, or given it other memory.
  void update_arguments() {
    for (auto& [ours, alias] : storages) {
      if (ours.data() == alias.data()) continue;
      ours.set_data_ptr_noswap(labelled(alias.set_data_ptr({}), GPU));
      ours.set_nbytes(alias.nbytes());
    }
    for (auto& [ours, alias] : tensors) {
      if (!ours.is_mps()) continue;
      auto* impl = ours.unsafeGetTensorImpl();
      if (auto storage = take(alias.storage()); !storage.is_alias_of(ours.storage()))
        impl->set_storage_keep_dtype(storage);
      if (ours.sizes() != alias.sizes() || ours.strides() != alias.strides() ||
          ours.storage_offset() != alias.storage_offset())
        impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  Loan loan;
  for (size_t i = 0, count = schema.arguments().size(); i < count; i++) {
    IValue& argument = (*stack)[stack->size() - count + i];
    // A zero tensor is on the device exactly as it was named: `mps` does not become `mps:0`.
    if (name == "aten::_efficientzerotensor" && argument.isDevice())
      loan.destination = argument.toDevice();
    loan.may_mix = name == "aten::copy_" || (argument.isList() && schema.arguments()[i].name() == "indices");
    argument = loan.lend(argument);
  }
  {
    // An Apple GPU's arithmetic flushes subnormals. Its copies keep them.
    at::globalContext().setFlushDenormal(op.hasTag(at::Tag::pointwise));
    auto restore = c10::make_scope_exit([] { at::globalContext().setFlushDenormal(false); });
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  loan.update_arguments();
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++)
    (*stack)[i] = loan.take((*stack)[i]);
}

}  // namespace

// Call this before `import torch`, which settles what the machine's accelerator is.
extern "C" void install() {
  static Guard guard;
  c10::impl::registerDeviceGuard(at::kMPS, &guard);
  c10::SetAllocator(at::kMPS, &allocator);
  at::MPSHooksRegistry()->Register("MPSHooks", [](auto...) { return std::make_unique<Hooks>(); });
  // PyTorch allows one accelerator, so a CUDA build has to forget that it is one.
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](auto...) { return std::make_unique<at::CUDAHooksInterface>(); },
      c10::REGISTRY_PREFERRED);

  // These have one kernel for all devices, which then looks at the device itself.
  const std::set<std::string> generic = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::MPS, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    bool on_cpu = dispatcher.findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::CPU);
    if (name.getNamespace() == "aten" && (on_cpu || generic.count(name.name)))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}
