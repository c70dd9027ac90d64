"""`self.all_gather` through metricsync, so that the ranks may have unequal numbers of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from metricsync.comm import Group, channel_for, own_rank
from metricsync.compat import lightning_names as names
from metricsync.compat.lightning_names import Trainer
from metricsync.compat.python_names import Patches
from metricsync.compat.torch_names import pytree
from metricsync.errors import MismatchError, by_rank, name_some
from metricsync.gather import all_gather
from metricsync.tensors import describe_tensor


def route_all_gather(trainer: Trainer, patches: Patches) -> None:
    """The strategy's method sees one tensor at a time. The module's sees them all, and their keys."""
    module_class = names.module_class(trainer)
    stock = module_class.all_gather

    @functools.wraps(stock)
    def all_gather(module: object, data: object, group: Group = None, sync_grads: bool = False) -> object:
        gather_leaf = functools.partial(stock, module, group=group, sync_grads=sync_grads)
        if not names.is_run_by(module, trainer):
            return gather_leaf(data)
        return _gather_collection(names.as_tensors(trainer, data), gather_leaf, group, sync_grads)

    # On Lightning's class, because a patch on the module would go into its copies and pickles.
    patches.replace(module_class, "all_gather", all_gather)
    patches.replace(trainer.strategy, "all_gather", _gather_tensor)


def _gather_tensor(tensor: Tensor, group: Group = None, sync_grads: bool = False) -> Tensor:
    return _gather({"data": tensor}, group, sync_grads)["data"]


def _gather_collection(
    data: object, stock: Callable[[object], object], group: Group, sync_grads: bool
) -> object:
    leaves, structure = pytree.tree_flatten_with_path(data)
    named = {f"data{pytree.keystr(path)}": leaf for path, leaf in leaves}
    tensors = {name: leaf for name, leaf in named.items() if isinstance(leaf, Tensor)}
    gathered = _gather(tensors, group, sync_grads)
    # Lightning passes text on as it is, and looks into containers that pytree does not, like dataclasses.
    results = [gathered[name] if name in gathered else stock(leaf) for name, leaf in named.items()]
    return pytree.tree_unflatten(results, structure)


def _gather(tensors: dict[str, Tensor], group: Group, sync_grads: bool) -> dict[str, Tensor]:
    channel = channel_for(group)
    ranks = channel.info.ranks if channel else [own_rank()]
    told: dict[int, dict[str, Tensor]] = dict(zip(ranks, all_gather(tensors, group, sync_grads=sync_grads)))
    every = sorted({name for own in told.values() for name in own})
    if any(len(own) < len(every) for own in told.values()):
        lacking = {rank: [name for name in every if name not in own] for rank, own in told.items()}
        facts = by_rank((rank, f"lacks {name_some(absent)}") for rank, absent in lacking.items() if absent)
        raise MismatchError(
            f"self.all_gather got other tensors on some ranks:\n{facts}\nGive it the same keys and list "
            "lengths on every rank, or use metricsync.all_gather."
        )
    return {name: _join(name, {rank: own[name] for rank, own in told.items()}) for name in every}


def _join(name: str, parts: Mapping[int, Tensor]) -> Tensor:
    """Equal shapes are stacked by rank. Unequal rows are joined, under a leading dimension of one."""
    tensors = list(parts.values())
    if len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1:
        return torch.stack(tensors)
    # torch.tensor([]) is what a rank without data has to give, whatever the others' rows are like.
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    if len({(one.shape[1:], one.dtype) for one in shaped}) > 1 or not all(one.ndim for one in shaped):
        facts = by_rank((rank, describe_tensor(tuple(one.shape), one.dtype)) for rank, one in parts.items())
        raise MismatchError(
            f"self.all_gather cannot join {name}:\n{facts}\nOnly dim 0 may differ between ranks. Pad or "
            "cast the tensors, or use metricsync.all_gather."
        )
    return torch.cat([tensor.to(shaped[0].dtype) for tensor in tensors])[None]
