"""Allocating and comparing tensors, and seeing them as bytes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
_HUGE_PAGE_BYTES = 4 * 2**20
_HALF_PRECISION = (torch.float16, torch.bfloat16, torch.complex32)
SMALL_BYTES = 2**20  # as much as is ever copied to or from a device merely to save round trips


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor with storage of its own."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES or device.type != "cpu":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    # numpy asks the kernel for huge pages. With small ones, first touch costs more than the copy.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(tuple(shape))


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype that all of these promote to. Raises RuntimeError if there is none."""
    return functools.reduce(torch.promote_types, dict.fromkeys(dtypes))


def result_dtype() -> torch.dtype:
    """The dtype for a float result that torchmetrics would give torch's default dtype.

    That is float64 if the user has made it the default, and otherwise float32. Lightning's "bf16-true" makes
    half precision the default during each step, and half precision cannot even count to 257.
    """
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


@contextlib.contextmanager
def no_half_precision_default() -> Iterator[None]:
    """For a trial of torchmetrics' code, which rounds to the default dtype. This affects all threads."""
    default = torch.get_default_dtype()
    if default not in _HALF_PRECISION:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def describe_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"shape {shape}, {str(dtype).removeprefix('torch.')}"


def add_in_order(parts: Sequence[Tensor], in_place: bool = False) -> Tensor:
    """((a + b) + c) + ..., so that floats round alike by every route. `in_place` may overwrite the first."""
    dtype = parts[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype in _HALF_PRECISION else dtype
    total = parts[0].to(wide, copy=not in_place)
    for part in parts[1:]:
        total += part
    return total.to(dtype)


def same_numbers(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this takes nan as equal to itself."""
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's elements as flat uint8: a view if it is contiguous, else a copy."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A dimension of length one may keep any stride, which `view` refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def move_small_ones(pieces: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move up to `SMALL_BYTES` of these flat byte tensors in one copy, as each copy stalls the host."""
    moved, room = list(pieces), SMALL_BYTES
    by_source: dict[torch.device, list[int]] = {}
    for index, piece in enumerate(pieces):
        if piece.device != device and 0 < len(piece) <= room:
            by_source.setdefault(piece.device, []).append(index)
            room -= len(piece)
    for indices in by_source.values():
        together = torch.cat([pieces[index] for index in indices]).to(device)
        for index, piece in zip(
            indices, together.split_with_sizes([len(pieces[index]) for index in indices])
        ):
            moved[index] = piece
    return moved


class HostCopy:
    """Copies many tensors from one accelerator to the host in one transfer that does not block.

    A blocking copy would wait for everything that is queued on the device's stream, once for each tensor.
    Call `add` for each tensor and then `start`. Once the stream has got that far, any thread may `finish`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sources: dict[torch.dtype, list[Tensor]] = {}
        self._targets: dict[torch.dtype, list[Tensor]] = {}
        self._received: dict[torch.dtype, Tensor] = {}

    def add(self, tensor: Tensor) -> Tensor:
        """The CPU tensor that `finish` will fill."""
        target = torch.empty_like(tensor, device=CPU)
        plain = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
        self._sources.setdefault(tensor.dtype, []).append(plain.reshape(-1))
        self._targets.setdefault(tensor.dtype, []).append(target)
        return target

    def start(self) -> None:
        """Queue the transfer. After this, the tensors that were added may change."""
        # With the widest dtype first, every dtype's part of the buffer is aligned.
        dtypes = sorted(self._sources, key=lambda dtype: -dtype.itemsize)
        sizes = [sum(map(Tensor.numel, self._sources[dtype])) * dtype.itemsize for dtype in dtypes]
        joined = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        for dtype, part in zip(dtypes, joined.split_with_sizes(sizes)):
            torch.cat(self._sources.pop(dtype), out=part.view(dtype))
        # Only a copy to pinned memory returns at once. On MPS, a copy is safe only if it blocks.
        received = torch.empty_like(joined, device=CPU, pin_memory=self.device.type in ("cuda", "xpu"))
        received.copy_(joined, non_blocking=self.device.type != "mps")
        for dtype, part in zip(dtypes, received.split_with_sizes(sizes)):
            self._received[dtype] = part.view(dtype)

    def finish(self) -> None:
        """Fill the CPU tensors. They may be kept for long, so they are not views of the pinned buffer."""
        for dtype, received in self._received.items():
            targets = self._targets[dtype]
            for target, piece in zip(targets, received.split_with_sizes(list(map(Tensor.numel, targets)))):
                target.copy_(piece.view(target.shape))
        self._received, self._targets = {}, {}


def from_bytes(data: bytes | bytearray) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous()
    if not plain or tensor.is_conj() or tensor.is_neg():
        tensor = as_bytes(tensor).cpu()
    # Unlike .numpy(), this takes every dtype, and leaves the user's tensor resizable.
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
