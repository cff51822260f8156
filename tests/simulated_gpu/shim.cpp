// Lets a CPU-only torch hold tensors whose device is "cuda" or "mps". It is loaded before torch.
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;
C10_REGISTER_GUARD_IMPL(CUDA, impl::NoOpDeviceGuardImpl<DeviceType::CUDA>);
C10_REGISTER_GUARD_IMPL(MPS, impl::NoOpDeviceGuardImpl<DeviceType::MPS>);

// Autograd would otherwise ask the device for streams and events.
namespace at::accelerator {
bool isAccelerator(DeviceType) { return false; }
}
