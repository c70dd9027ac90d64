"""A process group for the stand-in accelerator. gloo moves its bytes, under NCCL's rules.

It takes contiguous tensors on the rank's own device only, and `wait` does not wait. Its watchdog can abort a
collective, which frees the stream with nothing received. Under `BOUND_NAME` it binds its group to a device,
as NCCL does from torch 2.16 on.
"""

import functools
import types

import standin_device
import torch
import torch.distributed as dist
from standin_device import on_host, runtime

import metricsync

NAME, BOUND_NAME = "standin_ccl", "standin_bound_ccl"
# Where an abort shows: up to torch 2.5, from 2.6 on, if it was for an earlier collective, and from 2.16 on.
ABORT_SIGNS = "next collective", "future result", "backend error", "second wait"


class Work(dist.Work):
    def __init__(self, stream, abort_sign):
        super().__init__()
        self._stream, self._abort_sign = stream, abort_sign
        stream.running.append(self)

    def wait(self, timeout=None):
        if self._abort_sign == "second wait" and self.is_completed():
            raise dist.DistBackendError("Watchdog caught collective operation timeout")
        return True

    def get_future_result(self):
        result = torch.futures.Future()
        if self._abort_sign == "future result" and self.is_completed():
            result.set_result(1)  # WorkResult.TIMEOUT
        return result

    def is_completed(self):
        return self not in self._stream.running


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.started = []  # the name of each collective
        self.overlaps = 0  # collectives that started while an earlier one was running
        self.abort_sign = None  # if set, the watchdog aborts the next collective
        self._is_aborted = False

    def getBackendName(self):
        return NAME

    def _get_backend(self, device):
        error = types.SimpleNamespace(value=int(self._is_aborted and self.abort_sign == "backend error"))
        return types.SimpleNamespace(get_error=lambda: error)

    def close(self):
        self._gloo = None

    def allreduce(self, tensors, options):
        return self._run("all_reduce", tensors, lambda tensor: self._gloo.allreduce([tensor], options))

    def all_gather_single(self, receive_buffer, send_buffer, options):
        def start(receive_buffer, send_buffer):
            return self._gloo.allgather([list(receive_buffer.view(self.size(), -1))], [send_buffer])

        return self._run("all_gather", [receive_buffer, send_buffer], start)

    def all_to_all_single(self, receive_buffer, send_buffer, receives, sends, options):
        def start(receive_buffer, send_buffer):
            return self._gloo.alltoall_base(receive_buffer, send_buffer, receives, sends, options)

        return self._run("all_to_all", [receive_buffer, send_buffer], start)

    _allgather_base, alltoall_base = all_gather_single, all_to_all_single  # their names before torch 2.13

    def _run(self, name, tensors, start):
        if self._is_aborted:
            raise dist.DistBackendError("The communicator was aborted")
        device = self.bound_device_id or own_device()
        for tensor in tensors:
            if tensor.device != device:
                raise RuntimeError(f"{name} got a tensor on {tensor.device}, and this rank owns {device}.")
            if not tensor.is_contiguous() or tensor.dtype in (torch.int16, torch.uint16):
                raise RuntimeError(f"{name} takes only contiguous tensors, and no 16-bit integers.")
        stream = runtime.current_stream(device)
        self.started.append(name)
        self.overlaps += bool(stream.running)
        self._is_aborted = bool(self.abort_sign)
        if not self._is_aborted:
            with torch.inference_mode(False):
                start(*map(on_host, tensors)).wait()
        return Work(stream, self.abort_sign)


def bound_group(*arguments):
    group = Group(*arguments)
    group.bound_device_id = torch.device(standin_device.NAME, 4 + group.rank())
    return group


def own_device():
    return torch.device(standin_device.NAME, dist.get_rank())


@functools.cache
def install():
    standin_device.install()
    dist.Backend.register_backend(NAME, Group, devices=[standin_device.NAME])
    dist.Backend.register_backend(BOUND_NAME, bound_group, devices=[standin_device.NAME])


def join(backend=NAME, current=None):
    """This rank's device and a new group. The thread's current device is the rank's, unless one is given."""
    install()
    metricsync.configure(timeout=10)
    device = own_device()
    runtime.set_device(device if current is None else torch.device(device.type, current))
    runtime.current_stream(device).synchronize()
    return device, dist.new_group(backend=backend)
