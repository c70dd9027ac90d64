"""Sends the gradients of gathered tensors back to the ranks that own them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync.comm import Channel, Label, collective_failed
from metricsync.errors import MismatchError
from metricsync.matching import post_in_call_order
from metricsync.tensors import CPU
from metricsync.wire import Message, pack


class Output(NamedTuple):
    """A gathered tensor that needs a gradient on some rank, and this rank's part of it, if it has one."""

    tensor: Tensor
    source: Tensor | None = None
    rows: slice | None = None


def connect(channel: Channel, label: Label, outputs: Sequence[Output]) -> Sequence[Tensor]:
    """The outputs, as results of their sources."""
    # A rank whose own batch is empty must still take part in the backward pass.
    anchor = torch.empty(0, device=CPU, requires_grad=True)
    apply: Callable[..., Sequence[Tensor]] = _Gathered.apply
    return apply(channel, label, outputs, anchor, *(output.source for output in outputs))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, channel: Channel, label: Label, outputs: Sequence[Output], *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.channel, ctx.label = channel, label
        ctx.parts = [
            None if source is None else (rows, source.shape, source.dtype, source.device)
            for _, source, rows in outputs
        ]
        return tuple(output.tensor.detach() for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        totals = _sum_over_ranks(ctx.channel, lambda: f"the backward pass of {ctx.label()}", grads)
        own: list[Tensor | None] = []
        for total, part in zip(totals, ctx.parts):
            if part is None:
                own.append(None)
            else:
                rows, shape, dtype, device = part
                own.append((total if rows is None else total[rows]).reshape(shape).to(device, dtype))
        return None, None, None, None, *own


def _sum_over_ranks(channel: Channel, label: Label, grads: Sequence[Tensor]) -> list[Tensor]:
    """Every rank's loss depends on this rank's rows, so their gradient is the sum. DDP then averages."""
    dtype = torch.float32
    for grad in grads:
        dtype = torch.promote_types(dtype, grad.dtype)
    sizes = [grad.numel() for grad in grads]
    ready: list[Tensor] = []

    def make_message() -> Message:
        ready.append(torch.cat([grad.reshape(-1).to(grads[0].device, dtype) for grad in grads]))
        return pack((sizes, dtype, not ready[0].is_cpu))

    delivery = post_in_call_order(channel, "backward", label, make_message)
    delivery.move()
    if len({str(value[:2]) for value in delivery.values()}) > 1:
        raise MismatchError(
            "The ranks ran the backward passes of different gathers. Use the same loss on each."
        )
    flat = ready[0].to(channel.info.device(any(value[2] for value in delivery.values())))
    try:
        dist.all_reduce(flat, group=channel.info.group)
    except RuntimeError as error:
        raise collective_failed(label()) from error
    return [total.view(grad.shape) for total, grad in zip(flat.split_with_sizes(sizes), grads)]
