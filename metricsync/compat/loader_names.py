"""The insides of torch's DataLoader, of torchdata's StatefulDataLoader, and of a stream from `datasets`.

Neither torchdata nor datasets is imported here: a program that holds their objects has imported them already.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from metricsync.compat import require
from metricsync.compat.python_names import copy_with

WORKERS = "_iterator"  # the loader's attribute that keeps its persistent workers
_FINISHED = "_iterator_finished"


def loader_with(loader: DataLoader[object], **attributes: object) -> DataLoader[object]:
    """A copy that shares neither the loader's workers nor its saved position."""
    require(loader, [WORKERS], "torch")
    fresh = {"next_iter_state": None, "_initial_iter_for_state_dict": False} if is_stateful(loader) else {}
    return copy_with(loader, **{WORKERS: None}, **fresh, **attributes)


def point_workers_at(loader: DataLoader[object], sampler: object) -> None:
    """Persistent workers keep the sampler that they were started with, unless they are given another."""
    iterator = getattr(loader, WORKERS)
    iterator = getattr(iterator, "iterator", iterator)  # PyG wraps it
    if isinstance(iterator, _BaseDataLoaderIter):
        require(iterator, ["_index_sampler"], "torch")
        iterator._index_sampler = sampler


def loader_behind(iterator: object) -> DataLoader[object] | None:
    """If this is what `iter(loader)` returned, a loader with the same data set and sampler."""
    if not isinstance(iterator, _BaseDataLoaderIter):
        return None
    require(
        iterator, ["_dataset", "_index_sampler", "_auto_collation", "_collate_fn", "_num_workers"], "torch"
    )
    options: dict[str, Any] = {
        "collate_fn": iterator._collate_fn,
        "num_workers": min(1, iterator._num_workers),
    }
    if isinstance(iterator._dataset, IterableDataset):
        return DataLoader(iterator._dataset, drop_last=iterator._drop_last)
    if iterator._auto_collation:
        return DataLoader(iterator._dataset, batch_sampler=iterator._index_sampler, **options)
    return DataLoader(iterator._dataset, None, sampler=iterator._index_sampler, **options)


def _stateful_class() -> Any:
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", DataLoader)


def is_stateful(loader: object) -> bool:
    return _stateful_class() is not DataLoader and isinstance(loader, _stateful_class())


def iterates_as_usual(loader: DataLoader[object]) -> bool:
    """Whether each `iter(loader)` starts its sampler afresh, and gives one batch for each that it samples."""
    return type(loader).__iter__ in (DataLoader.__iter__, _stateful_class().__iter__)


def will_resume(loader: object) -> bool:
    return bool(_saved_state(loader))


def saved_at_end(loader: object) -> bool:
    """Whether it will resume from a state that was saved after its last batch, and so start a new epoch."""
    return bool(_saved_state(loader).get(_FINISHED))


def stay_at_end(loader: Any) -> None:
    """Make a loader that was saved after its last batch give no more, in place of a new epoch."""
    loader.load_state_dict({**_saved_state(loader), _FINISHED: False})


def prepare_to_resume(loader: Any) -> int:
    """Have the next `iter(loader)` build one new iterator. Returns how many batches that will skip."""
    if not is_stateful(loader):
        return 0
    if loader._initial_iter_for_state_dict:  # `state_dict` has built one already
        state = loader.state_dict()
        loader.load_state_dict(state if _batches_taken(state) else {})
    if saved_at_end(loader):
        loader.state_dict()  # this restores the sampler
        loader.load_state_dict({})
    return _batches_taken(_saved_state(loader))


def _saved_state(loader: Any) -> dict[str, Any]:
    if not is_stateful(loader):
        return {}
    require(loader, ["next_iter_state", "_initial_iter_for_state_dict"], "torchdata")
    return loader.next_iter_state or {}


def _batches_taken(state: dict[str, Any]) -> int:
    if "_snapshot" in state:  # the format of a loader with workers
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"]) if state else 0


def is_split_by_node(stream: object) -> bool:
    """Whether `split_dataset_by_node` has given this rank a part of a stream from `datasets`."""
    return getattr(getattr(stream, "_distributed", None), "world_size", 1) > 1


def drops_last_batch(stream: object) -> bool:
    """Whether a stream from `datasets` went through `batch` or `map` with `drop_last_batch=True`."""
    stage = getattr(stream, "_ex_iterable", None)
    while stage is not None and not getattr(stage, "drop_last_batch", False):
        stage = getattr(stage, "ex_iterable", None)
    return stage is not None
