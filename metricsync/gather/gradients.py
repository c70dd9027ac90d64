"""Sends the gradients of gathered tensors back to the ranks that own them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync.comm import Channel, run_collective
from metricsync.errors import MismatchError, by_rank
from metricsync.matching import share
from metricsync.tensors import CPU, common_dtype


class Gather(NamedTuple):
    """The call that made the outputs. Its number keeps two gathers' backward passes apart."""

    channel: Channel
    label: str
    number: int


class Output(NamedTuple):
    """A gathered tensor that needs a gradient on some rank, and this rank's part of it, if it has one."""

    tensor: Tensor
    source: Tensor | None = None
    rows: slice | None = None


def connect(gather: Gather, outputs: Sequence[Output]) -> Sequence[Tensor]:
    """The outputs, as results of their sources."""
    # A rank whose own batch is empty must still take part in the backward pass.
    anchor = torch.empty(0, device=CPU, requires_grad=True)
    apply: Callable[..., Sequence[Tensor]] = _Gathered.apply
    return apply(gather, outputs, anchor, *(output.source for output in outputs))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gather: Gather, outputs: Sequence[Output], *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.gather = gather
        ctx.parts = [
            None if source is None else (rows, source.shape, source.dtype, source.device)
            for _, source, rows in outputs
        ]
        return tuple(output.tensor.detach() for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        totals = _sum_over_ranks(ctx.gather, grads)
        own: list[Tensor | None] = []
        for total, part in zip(totals, ctx.parts):
            if part is None:
                own.append(None)
            else:
                rows, shape, dtype, device = part
                own.append((total if rows is None else total[rows]).reshape(shape).to(device, dtype))
        return None, None, None, *own


def _sum_over_ranks(gather: Gather, grads: Sequence[Tensor]) -> list[Tensor]:
    """Every rank's loss depends on this rank's rows, so their gradient is the sum. DDP then averages."""
    channel, sizes = gather.channel, [grad.numel() for grad in grads]
    dtype = common_dtype([torch.float32, *(grad.dtype for grad in grads)])

    def label() -> str:
        return f"the backward pass of {gather.label}"

    with channel.exchanging(label):
        told = share(
            channel, "a gather's backward pass", lambda: (gather.number, gather.label, not grads[0].is_cpu)
        )
        numbers, labels, on_accelerator = zip(*told.values())
        if len(set(numbers)) > 1:
            facts = by_rank(zip(channel.info.ranks, labels))
            raise MismatchError(
                f"The ranks ran the backward passes of different gathers:\n{facts}\nUse the same loss on "
                "each, and call backward() in the same order. Keep gathers with gradients on one device."
            )
        device = channel.info.collective_device(any(on_accelerator))
        with channel.confirming(label):
            flat = torch.cat([grad.reshape(-1).to(device, dtype) for grad in grads])
        run_collective(
            channel, label, device, lambda group: dist.all_reduce(flat, group=group, async_op=True)
        )
    return [total.view(grad.shape) for total, grad in zip(flat.split_with_sizes(sizes), grads)]
