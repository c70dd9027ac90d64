"""The private names of torch's DataLoader, and of the loader and sampler that Lightning puts around it."""

from __future__ import annotations

from typing import Any, TypeVar

from torch.utils.data import DataLoader

from metricsync.private import require

_Object = TypeVar("_Object")
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def copy_with(original: _Object, **attributes: Any) -> _Object:
    """A shallow copy with some attributes replaced. Loaders refuse assignment, and some defeat `copy`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


def loader_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy that does not share the loader's persistent workers, which would use the old attributes."""
    require(loader, ["_iterator"], "torch")
    return copy_with(loader, _iterator=None, **attributes)


def _is_lightnings(value: object, name: str) -> bool:
    cls = type(value)
    return cls.__name__ == name and cls.__module__.partition(".")[0] in _LIGHTNING


def is_lightning_sampler(sampler: object) -> bool:
    """Whether Lightning made this DistributedSampler out of a user's sampler. It pads as torch's does."""
    return _is_lightnings(sampler, "DistributedSamplerWrapper")


def is_fabric_loader(loader: object) -> bool:
    return _is_lightnings(loader, "_FabricDataLoader")


def inside_fabric_loader(loader: Any) -> Any:
    require(loader, ["_dataloader", "_num_iter_calls"], type(loader).__module__.partition(".")[0])
    return loader._dataloader


def fabric_loader_around(loader: Any, inner: Any) -> Any:
    return copy_with(loader, _dataloader=inner)


def count_fabric_epoch(loader: Any) -> None:
    loader._num_iter_calls += 1
