// What a device needs in C++: a guard, an allocator and hooks. Its kernels are in Python.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstdlib>
#include <cstring>

using namespace c10;
using at::Tensor;
using std::optional;

constexpr DeviceIndex DEVICE_COUNT = 2;
static thread_local DeviceIndex current = 0;

extern "C" int device_count() { return DEVICE_COUNT; }

// Returns the device that was current. A negative index changes nothing.
extern "C" int exchange_device(int index) {
  int before = current;
  if (index >= 0) current = index;
  return before;
}

// All work is done at once, so streams and events have nothing to do.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device to) const override {
    return Device(kCUDA, exchange_device(to.index()));
  }
  void setDevice(Device to) const override { exchange_device(to.index()); }
  void uncheckedSetDevice(Device to) const noexcept override { exchange_device(to.index()); }
  Stream getStream(Device of) const noexcept override { return Stream(Stream::DEFAULT, of); }
  Stream getDefaultStream(Device of) const override { return getStream(of); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

static struct HostMemory : Allocator {
  HostMemory() { SetAllocator(kCUDA, this); }
  DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {memory, memory, &free, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} host_memory;

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICE_COUNT; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Returns a tensor that has the same memory, and claims to be on `device`.
static Tensor relabel(const Tensor& tensor, Device device) {
  auto* owner = new Storage(tensor.storage());
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(),
                  DataPtr(owner->mutable_data(), owner, release, device),
                  device.is_cpu() ? GetCPUAllocator() : &host_memory, /*resizable=*/true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  auto* fields = result.unsafeGetTensorImpl();
  fields->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  fields->_set_conj(tensor.is_conj());
  fields->_set_neg(tensor.is_neg());
  return result;
}

// Gives `tensor` the memory and the shape of `other`.
static void become(const Tensor& tensor, const Tensor& other) {
  auto* fields = tensor.unsafeGetTensorImpl();
  fields->set_storage_keep_dtype(other.storage());
  fields->set_sizes_and_strides(other.sizes(), other.strides(), other.storage_offset());
}

static Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>,
                    optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &host_memory, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype,
                            optional<Layout>, optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &host_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

// Torch asks this which kernel serves scaled_dot_product_attention. attention.py answers.
static int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const optional<Tensor>& mask, double, bool, optional<double>,
                                bool) {
  impl::ExcludeDispatchKeyGuard unseen_by_subclasses(python_ks);
  return Dispatcher::singleton()
      .findSchemaOrThrow("pretend::choose_attention", "")
      .typed<int64_t(const Tensor&, const Tensor&, const Tensor&, const optional<Tensor>&)>()
      .call(query, key, value, mask);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

TORCH_LIBRARY(pretend, library) {
  library.def("relabel", relabel);
  library.def("become", become);
  library.def("choose_attention(Tensor query, Tensor key, Tensor value, Tensor? mask) -> int");
}
