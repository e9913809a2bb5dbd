// A `cuda` device with no GPU behind it. Its memory is the host's, and each of its kernels is the CPU's.
// torch's own code above the kernels runs as on a GPU: autocast, autograd's device threads, DDP and c10d.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <unistd.h>

using namespace c10;

extern "C" {
int64_t allocated[8], peak[8], reserved[8];
GeneratorImpl* generators[9];  // each GPU's, and last the CPU's
int started_in = 0, without_kernels = 0;
thread_local DeviceIndex current = 0;

// As the driver does, it reads the environment once, and is of no use after a fork.
int count() {
  static int found = [] {
    started_in = getpid();
    const char *shown = getenv("CUDA_VISIBLE_DEVICES"), *fault = getenv("MOCK_CUDA_FAULT");
    std::string list = shown ? shown : "";
    if (fault && std::string(fault) == "old_driver") return 0;
    return !shown ? atoi(getenv("MOCK_CUDA_GPUS")) : list.empty() ? 0 : 1 + int(std::count(list.begin(), list.end(), ','));
  }();
  return found;
}
int get_device() { return current; }
void set_device(int index) { current = index; }
}

namespace {
std::mutex books;

struct Block {
  Storage host;
  int64_t size;
  int index;
};

void account(int index, int64_t change) {
  std::lock_guard lock(books);
  peak[index] = std::max(peak[index], allocated[index] += change);
  reserved[index] = std::max(reserved[index], allocated[index]);
}

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  account(block->index, -block->size);
}

DataPtr adopt(const Storage& host, DeviceIndex index) {
  account(index, host.nbytes());
  return {host.mutable_data(), new Block{host, int64_t(host.nbytes()), index}, release, Device(kCUDA, index)};
}

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override { return adopt(Storage({}, bytes, GetCPUAllocator(), true), current); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, current}; }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < count(), "CUDA error: invalid device ordinal");
    current = device.index();
  }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return count(); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct CUDAHooks : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return count(); }
  bool hasCUDA() const override { return count(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return count(); }
  DeviceIndex deviceCount() const override { return count(); }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::Generator(generators[8]->clone()); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

void take_shape(const at::Tensor& tensor, const at::Tensor& from) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

at::Tensor view_on(Storage storage, const at::Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  at::Tensor view = at::detail::make_tensor_base<TensorImpl>(std::move(storage), keys, like.dtype());
  take_shape(view, like);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

template <class Change>
IValue each(const IValue& value, Change change) {
  if (!value.isList()) return change(value);
  impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(each(item, change));
  return changed;
}

// One call of a kernel: its arguments go down to the host, and its results come back up.
struct Call {
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors;  // on the GPU, and on the host
  std::vector<std::pair<Storage, Storage>> storages;
  std::optional<DeviceIndex> index;
  bool mixed = false;

  Storage down(const Storage& storage) {
    Storage host = static_cast<Block*>(storage.data_ptr().get_context())->host;
    storages.emplace_back(storage, host);
    return host;
  }

  IValue down(const IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      index = value.toDevice().has_index() ? value.toDevice().index() : current;
      TORCH_CHECK(*index < count(), "CUDA error: invalid device ordinal");
      return Device(kCPU);
    }
    if (value.isStorage() && value.toStorage().device().is_cuda()) return down(value.toStorage());
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    mixed |= tensor.is_cuda() ? index && *index != tensor.device().index() : tensor.dim() > 0;
    if (!tensor.is_cuda()) return value;
    index = tensor.device().index();
    for (auto& [gpu, host] : tensors)
      if (gpu.is_same(tensor)) return host;
    return tensors.emplace_back(tensor, view_on(down(tensor.storage()), tensor)).second;
  }

  Storage up(const Storage& host) {
    for (auto& [gpu, known] : storages)
      if (known.is_alias_of(host)) return gpu;
    return storages.emplace_back(Storage({}, host.nbytes(), adopt(host, *index), &memory, true), host).first;
  }

  void follow_resizes() {
    for (auto& [gpu, host] : storages)
      if (gpu.data() != host.data()) {
        gpu.set_data_ptr_noswap(adopt(host, gpu.device().index()));
        gpu.set_nbytes(host.nbytes());
      }
    for (auto& [gpu, host] : tensors) {
      if (Storage storage = up(host.storage()); !storage.is_alias_of(gpu.storage()))
        gpu.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (gpu.sizes() != host.sizes() || gpu.strides() != host.strides() || gpu.storage_offset() != host.storage_offset())
        take_shape(gpu, host);
    }
  }

  IValue up(const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    for (auto& [gpu, host] : tensors)
      if (host.is_same(value.toTensor())) return gpu;
    return view_on(up(value.toTensor().storage()), value.toTensor());
  }
};

void swap_generators(int index) {
  auto state = generators[8]->get_state();
  generators[8]->set_state(*generators[index]->get_state());
  generators[index]->set_state(*state);
}

void kernel(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const std::string& name = op.schema().name();
  const bool collective = name.starts_with("c10d::");
  const size_t first = stack->size() - op.schema().arguments().size();
  const bool to_host = name == "aten::copy_" && (*stack)[first].toTensor().is_cpu();
  Call call;
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = each((*stack)[i], [&](const IValue& value) { return call.down(value); });
  if (collective && !call.index)
    return op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), stack);
  TORCH_CHECK(!without_kernels || name.starts_with("aten::empty"),
              "CUDA error: no kernel image is available for execution on the device");
  TORCH_CHECK(!call.mixed || name == "aten::copy_" || name == "aten::index" || name == "aten::_index_put_impl_",
              "Expected all tensors to be on the same device, but ", name, " got several");
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    if (draws) swap_generators(*call.index);
    // c10d picks a group's backend by this key, so a collective of GPU tensors still goes to the one for `cuda`.
    op.redispatchBoxed(DispatchKeySet(collective ? DispatchKey::CUDA : DispatchKey::CPU), stack);
    if (draws) swap_generators(*call.index);
  }
  call.follow_resizes();
  for (size_t i = first; i < stack->size() && !to_host; i++)
    (*stack)[i] = each((*stack)[i], [&](const IValue& value) { return call.up(value); });
}

auto boxed() { return torch::CppFunction::makeFromBoxedFunction<&kernel>(); }
}  // namespace

// Once torch is loaded, since a CUDA build registers its own as it loads.
extern "C" void take_over() {
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  SetAllocator(kCUDA, &memory, 255);
  auto& dispatcher = Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  struct : WarningHandler {
    void process(const Warning&) override {}
  } silence;
  WarningUtils::WarningHandlerGuard overriding(&silence);
  for (const OperatorName& op : dispatcher.getRegistrationsForDispatchKey(DispatchKey::CUDA))
    if (op.name.starts_with("aten::")) library->impl(toString(op).c_str(), boxed());
}

extern "C" void resize(StorageImpl* storage, int64_t bytes) {
  DataPtr data = memory.allocate(bytes);
  memcpy(data.get(), storage->data(), std::min<int64_t>(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

namespace at {
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, REGISTRY_PREFERRED, CUDAHooks)
}

namespace c10d {
struct NoTimer : Timer {
  NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};
C10_REGISTER_TYPED_CLASS_WITH_PRIORITY(TimerRegistry, kCUDA, REGISTRY_PREFERRED, NoTimer)
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(boxed()); }

// Their shared code would call a CUDA kernel directly, and not through the dispatcher.
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  for (auto name : {"copy_", "native_layer_norm", "native_group_norm"})
    m.impl(name, boxed());
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (auto name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "allgather_", "_allgather_base_",
                    "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_", "gather_",
                    "scatter_", "alltoall_", "alltoall_base_", "barrier", "send", "recv_"})
    m.impl(name, boxed());
}
