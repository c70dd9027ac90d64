"""The object that users pass as `dist_sync_fn=`.

Pickled metrics name `metricsync.sync_fn.dist_sync_fn`, so this file must keep its path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from metricsync.comm import Group, resolve_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.gather import all_gather

GatherFunction = Callable[..., Any]  # what torchmetrics calls `dist_sync_fn`


class OurGather:
    """The base of the gather functions that we hand to a class's own sync."""


class SyncFunction(nn.Module):
    """Pass this as `dist_sync_fn=` to any Metric. Called directly, it gathers tensors of any shapes.

    torchmetrics would call it once for each tensor, and not say whose. It is a Module because assigning one
    runs torch's registration hooks, which is how we learn of its owner and take over the whole sync.
    """

    def forward(self, result: Tensor, group: Group = None) -> list[Tensor]:
        gathered: list[Tensor] = all_gather(result, group)
        if isinstance(result, Tensor) and result.requires_grad:  # stock keeps this rank's graph
            resolved = resolve_group(group)
            gathered[resolved.rank() if resolved else 0] = result.clone()
        return gathered

    def __reduce__(self) -> str:
        return "dist_sync_fn"

    def __repr__(self) -> str:
        return "metricsync.dist_sync_fn"


dist_sync_fn = SyncFunction()


def is_ours(function: GatherFunction | None) -> bool:
    """Whether our exchange replaces this `dist_sync_fn`, or must leave the sync to it."""
    return function in (None, tm.stock_gather, dist_sync_fn) or isinstance(function, OurGather)
