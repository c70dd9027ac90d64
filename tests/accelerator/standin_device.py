"""A stand-in accelerator, on which the device path runs without a GPU.

Its tensors are plain tensors of the device type "standin". Their bytes are in host memory, and each operator
runs its CPU kernel on them. As on a GPU, operators refuse to mix devices, each thread has a current device
that starts at 0, and memory can run out. `install` changes the process for good.
"""

import collections
import ctypes
import itertools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils import backend_registration
from torch.utils.dlpack import from_dlpack, to_dlpack

NAME = "standin"
needs_support = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this release of torch cannot take a device that is written in Python",
)

aten = torch.ops.aten
_DLPACK_EXTENSION_DEVICE = 12  # which torch takes for its one spare device type
_TAKE_HOST_INDICES = {"index", "_index_put_impl_"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries = []  # their kernels last as long as they do


class Stream:
    """Collectives count as running until the host has waited for their stream."""

    def __init__(self):
        self.running = []

    def synchronize(self):
        self.running.clear()

    def record_event(self):
        """It counts as done from its second query on, so a caller that does not wait for it shows."""
        answers = itertools.chain([False], itertools.repeat(True))
        return types.SimpleNamespace(query=lambda: runtime.touch() or next(answers))


class Runtime:
    """`torch.standin`, the counterpart of `torch.cuda`. Tests also read its counters and set its limit."""

    def __init__(self):
        self.allocated = self.peak = 0
        self.limit = float("inf")
        self.copies = collections.Counter()  # by the type of device that they went to
        self.blocking_reads = 0  # copies to the host that the caller waited for
        self.touched = set()  # the devices that were current when an event was queried
        self._streams = collections.defaultdict(Stream)
        self._thread = threading.local()

    def is_available(self):
        return True

    def device_count(self):
        return 8

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = device.index

    def touch(self):
        self.touched.add(self.current_device())

    def current_stream(self, device=None):
        return self._streams[self.current_device() if device is None else device.index]

    def memory_allocated(self, device):
        return self.allocated

    def max_memory_allocated(self, device):
        return self.peak

    def reset_peak_memory_stats(self, device):
        self.peak = self.allocated

    def allocate(self, size):
        if size and self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f"The stand-in is out of memory. Tried to allocate {size} bytes.")
        block = np.full(size + 16, 0xA5, np.uint8)  # not zeros, which would hide a read of unwritten bytes
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(block, self._free, size)
        return block

    def _free(self, size):
        self.allocated -= size


runtime = Runtime()


def install():
    if _libraries:
        return
    backend_registration._setup_privateuseone_for_python_backend(NAME, runtime)
    # torch gives a device written in Python no streams, and an autograd thread for index 0 alone.
    torch.accelerator.current_stream = runtime.current_stream
    torch.autograd.set_multithreading_enabled(False)
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("resize_", _resize, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    fallback.fallback(_run_on_host, "PrivateUse1")
    _libraries.extend([kernels, fallback])


def on_host(tensor):
    """A CPU tensor on the same bytes."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():  # a kernel may resize this one
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _empty(size, dtype=None, device=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype, device)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    """Exports a CPU tensor through DLPack, changes the device in its description, and imports it again."""
    dtype = dtype or torch.get_default_dtype()
    elements = 1 + sum((length - 1) * step for length, step in zip(size, stride)) if all(size) else 0
    block = runtime.allocate(elements * dtype.itemsize)
    capsule = to_dlpack(torch.frombuffer(block, dtype=dtype).as_strided(size, stride))
    description = _capsule_pointer(capsule, b"dltensor")
    device_field = (ctypes.c_int32 * 2).from_address(description + ctypes.sizeof(ctypes.c_void_p))
    index = runtime.current_device() if device.index is None else device.index
    device_field[:] = _DLPACK_EXTENSION_DEVICE, index
    return from_dlpack(capsule)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        resized = _empty(size, tensor.dtype, tensor.device)
        kept = min(tensor.numel(), resized.numel())
        on_host(resized).view(-1)[:kept] = on_host(tensor).reshape(-1)[:kept]
        tensor.set_(resized)
    return tensor


def _copy(source, target, non_blocking=False):
    if source.device != target.device and target.numel():
        runtime.copies[target.device.type] += 1
        runtime.blocking_reads += target.is_cpu and not non_blocking
    on_host(target).copy_(on_host(source))
    return target


def _run_on_host(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if op.is_view or name == "set_":  # these kernels touch no data, and so serve any device
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    if op is aten._local_scalar_dense.default:
        runtime.copies["cpu"] += 1
        runtime.blocking_reads += 1

    originals, devices = {}, set()

    def to_host(tensor):
        if not tensor.is_cpu or (tensor.ndim and name not in _TAKE_HOST_INDICES):
            devices.add(tensor.device)
        alias = on_host(tensor)
        originals[id(alias)] = tensor
        return alias

    def to_device(result):
        target = originals.get(id(result))
        if target is not None and target.shape == result.shape:  # written in place
            return target
        target = _empty(result.shape, result.dtype, *devices) if target is None else target
        on_host(_resize(target, result.shape)).copy_(result)
        return target

    args = [_restore_tensor(value, declared) for value, declared in zip(args, op._schema.arguments)]
    args, kwargs = map_tensors(to_host, (args, kwargs))
    if len(devices) != 1:
        raise RuntimeError(f"Expected all tensors of {op} to be on the same device, but found {devices}.")
    return map_tensors(to_device, op(*args, **kwargs))


def _restore_tensor(value, declared):
    """The 2 in `x % 2` reaches a Python kernel as a number, although the operator wants a tensor."""
    if isinstance(value, (int, float)) and isinstance(declared.type, torch.TensorType):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value
