"""Sums one large tensor over the ranks: each rank adds up one slice, and the slices are gathered.

A rank moves about twice its own tensor, however many ranks there are, as in an all-reduce. Unlike an
all-reduce, this adds in rank order, so the result has the same bits as a sum of gathered tensors.

Where an all-to-all is not worth its connections, every rank gathers and adds up one chunk after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metricsync.comm.collective import all_gather, all_to_all, is_all_to_all_worthwhile
from metricsync.comm.delivery import PendingGather
from metricsync.tensors import add_in_order, allocate


def sum_in_slices(
    pending: PendingGather,
    own: Tensor | None,
    senders: Sequence[bool],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    home: torch.device,
) -> Tensor:
    """The sum of the tensors of the ranks marked in `senders`, on `home`. `own` is None on the other ranks.

    With a `dst`, ranks other than that one get an empty tensor.
    """
    channel, label, device = pending.channel, pending.label, pending.device
    world, me, length = len(senders), channel.transport.rank, math.prod(shape)
    if not is_all_to_all_worthwhile(device, world * length * dtype.itemsize):
        return _sum_gathered_chunks(pending, own, senders, shape, dtype, home)
    widest = min(-(-length // world), pending.step // dtype.itemsize)  # of the slices in one step
    with pending.allocating(length * dtype.itemsize), torch.inference_mode(False), torch.no_grad():
        total = allocate((length if pending.receives else 0,), dtype, home)
        flat = total[:0] if own is None else own.detach().reshape(-1)
        slices = allocate((world * widest,), dtype, device)
        needs_staging = home != device or (flat.device, flat.dtype) != (device, dtype) or flat.is_inference()
        staging = allocate((world * widest if needs_staging else 0,), dtype, device)
        wide = torch.promote_types(dtype, torch.float32)  # half precision is added in single precision
        widened = allocate((widest if wide != dtype else 0,), wide, device)

    for start in range(0, length, world * widest):
        span = slice(start, min(start + world * widest, length))
        widths = [min(widest, max(0, span.stop - start - rank * widest)) for rank in range(world)]
        width = widths[me]

        send_buffer = staging[: len(flat[span])].copy_(flat[span]) if needs_staging else flat[span]
        receive_buffer = slices[: width * sum(senders)]
        receives = [width * sends for sends in senders]
        all_to_all(
            channel,
            label,
            _byte_rows(receive_buffer),
            _byte_rows(send_buffer),
            receives,
            [w * senders[me] for w in widths],
        )

        sends = [width * (pending.dst in (None, rank)) for rank in range(world)]
        if width:
            first, *others = receive_buffer.view(-1, width).unbind()
            first = first if wide == dtype else widened[:width].copy_(first)
            slice_total = add_in_order([first, *others], in_place=True)
            copies = slices[: sum(sends)].view(-1, width)
            copies[0], copies[1:] = slice_total, slice_total
        receive_buffer = staging[: len(total[span])] if needs_staging else total[span]
        receives = [w * pending.receives for w in widths]
        all_to_all(
            channel, label, _byte_rows(receive_buffer), _byte_rows(slices[: sum(sends)]), receives, sends
        )
        if needs_staging:
            total[span].copy_(receive_buffer)
    return total.view(shape) if pending.receives else total


def _sum_gathered_chunks(
    pending: PendingGather,
    own: Tensor | None,
    senders: Sequence[bool],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    home: torch.device,
) -> Tensor:
    world, length, device = len(senders), math.prod(shape), pending.device
    widest = min(length, pending.step // dtype.itemsize)
    with pending.allocating(length * dtype.itemsize), torch.inference_mode(False), torch.no_grad():
        total = allocate((length if pending.receives else 0,), dtype, home)
        flat = None if own is None else own.detach().reshape(-1)
        send_buffer, receive_buffer = (
            allocate((widest,), dtype, device),
            allocate((world * widest,), dtype, device),
        )
        running = allocate((widest,), torch.promote_types(dtype, torch.float32), device)

    for start in range(0, length, widest):
        width = min(widest, length - start)
        sent, received = send_buffer[:width], receive_buffer[: world * width]
        if flat is not None:
            sent.copy_(flat[start : start + width])
        all_gather(pending.channel, pending.label, received.view(torch.uint8), sent.view(torch.uint8))
        if pending.receives:
            first, *others = itertools.compress(received.view(world, width), senders)
            total[start : start + width] = add_in_order(
                [running[:width].copy_(first), *others], in_place=True
            )
    return total.view(shape) if pending.receives else total


def _byte_rows(flat: Tensor) -> Tensor:
    """One row of bytes for each element, because backends refuse some dtypes."""
    return flat.view(torch.uint8).view(len(flat), flat.itemsize)
