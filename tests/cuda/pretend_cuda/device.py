"""Makes ``torch.cuda`` find the devices, and gives them every kernel of the CPU."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Number
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pretend_cuda import native

CPU, Key = torch.device("cpu"), torch._C.DispatchKey
relabel, become = torch.ops.pretend.relabel.default, torch.ops.pretend.become.default
# These may be given tensors that are on the CPU.
_MIX_DEVICES = "copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"
# These have no kernel for the CPU alone, but one for all devices that does not know ours.
_ALSO_ON_HOST = "aten::copy_", "aten::convolution", "aten::convolution_backward"

_library = torch.library.Library("aten", "IMPL")


def install():
    _patch_torch_cuda()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        runs_on_host = name in _ALSO_ON_HOST or has_kernel(name, Key.CPU)
        if name.startswith("aten::") and runs_on_host and not has_kernel(name, Key.CUDA):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            register(op, _kernel_for(op))


def register(op, kernel):
    with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
        _library.impl(op, kernel, "CUDA", allow_override=True)


def on_host(tensor):
    return relabel(tensor, CPU) if tensor.is_cuda else tensor


def _patch_torch_cuda():
    cuda, count = torch.cuda, native.load().device_count()

    def exchange(index):  # torch's compiler hashes it, which a ctypes function does not allow
        return native.load().exchange_device(index)

    def start():
        cuda.default_generators = tuple(torch.Generator() for _ in range(count))

    def properties(device=None):
        index = cuda._get_device_index(device, optional=True)
        return SimpleNamespace(uuid=f"GPU-{index}", major=9, minor=0)

    torch._C._cuda_init = start
    torch._C._cuda_getDevice = partial(exchange, -1)
    torch._C._cuda_setDevice = cuda._exchange_device = cuda._maybe_exchange_device = exchange
    torch._C._cuda_getDeviceCount = cuda.device_count = cuda.random.device_count = lambda: count
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    cuda._cudart = object()
    cuda._queued_calls.clear()  # checks of the hardware
    cuda.get_device_properties = properties
    cuda.is_available = cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.synchronize = lambda device=None: None
    cuda.current_stream = lambda device=None: SimpleNamespace(synchronize=cuda.synchronize)


def _kernel_for(op):
    aliases = [result.alias_info for result in op._schema.returns]
    is_view = any(alias and not alias.is_write for alias in aliases)
    if is_view or op.overloadpacket is torch.ops.aten.set_:  # these never touch the memory
        return partial(op._op_dk, Key.CPU)
    return _resize if op is torch.ops.aten.resize_.default else partial(run_on_host, op)


def _resize(tensor, size, memory_format=None):
    new = torch.empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    if tensor.shape != new.shape:
        needed = (tensor.storage_offset() + new.numel()) * tensor.itemsize
        fits = needed <= tensor.untyped_storage().nbytes()
        become(tensor, tensor.as_strided(size, new.stride()) if fits else new)
    return tensor


def run_on_host(op, *args, **kwargs):
    """Run the CPU's kernel on the same memory, and put its results on the device."""
    torch.cuda._lazy_init()
    with torch._C.DisableTorchFunction():
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device = _device_of_call(op, tensors, kwargs.get("device"))
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        twins = {id(x): on_host(x) for x in tensors}
        originals = {id(twins[id(x)]): x for x in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
        draws = torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None
        with _drawing_on(device) if draws else nullcontext(), _applying_lazy_bits():
            result = _taking_numbers(op, args)(*args, **kwargs)
        for tensor in tensors:
            if _geometry(twin := twins[id(tensor)]) != _geometry(tensor):  # a resized `out`
                become(tensor, relabel(twin, tensor.device))
        return tree_map_only(
            torch.Tensor,
            lambda x: originals[id(x)] if id(x) in originals else relabel(x, device),
            result,
        )


def _taking_numbers(op, args):
    """A number that torch wrapped in a tensor arrives bare, and needs another overload."""
    pairs = zip(op._schema.arguments, args, strict=False)
    is_bare = (str(x.type) == "Tensor" and isinstance(arg, Number) for x, arg in pairs)
    return op.overloadpacket if any(is_bare) else op


def _device_of_call(op, tensors, named):
    devices = {x.device for x in tensors if x.is_cuda or x.ndim}
    if len(devices) > 1 and op.overloadpacket.__name__ not in _MIX_DEVICES:
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device, not {devices}")
    device = named or next(x.device for x in tensors if x.is_cuda)
    return torch.device("cuda", torch.cuda._get_device_index(device, optional=True))


def _geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


@contextmanager
def _drawing_on(device):
    """Lend the state of the device's generator to the CPU's."""
    generator, kept = torch.cuda.default_generators[device.index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


@contextmanager
def _applying_lazy_bits():
    guard = torch._C._SetExcludeDispatchKeyGuard
    with guard(Key.Conjugate, False), guard(Key.Negative, False):
        yield
