"""Lightning's private names. They are reached through the Trainer, so both of its packages work."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from metricsync.compat import require
from metricsync.compat.python_names import copy_with

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")

# Methods of the logger connector.
EPOCH_END_REACHED = "epoch_end_reached"  # before any hook of an epoch's end
EPOCH_END = "on_epoch_end"  # computes whatever the hooks have logged
# Methods of an evaluation loop, in the order in which it calls them.
SET_UP_LOADERS = "setup_data"  # every rank calls it, and it returns early if the loaders are set up already
OPEN_LOADERS = "reset"  # this and the rest are skipped on a rank whose loaders are all empty
START_PASS = "on_run_start"
STEP = "_evaluation_step"
STORE_OUTPUTS = "_store_dataloader_outputs"  # computes one dataloader's entries
END_PASS = "on_run_end"
# A method of the checkpoint connector.
DUMP_CHECKPOINT = "dump_checkpoint"

_OPTIONS = (
    "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx",
    "dataloader_idx", "metric_attribute",
)  # fmt: skip


class Logged(NamedTuple):
    """One rank's entry for one key. It travels as a plain tuple."""

    options: dict[str, Any]
    reduction: str
    sync_dist: bool
    pending: bool
    value: float | None  # None if a Metric was logged
    weight: float

    @property
    def metric_attribute(self) -> str:
        return str(self.options["metric_attribute"])


def _distribution(trainer: Any) -> str:
    package = next(cls for cls in type(trainer).__mro__[::-1] if cls.__name__ == "Trainer").__module__
    return package.partition(".")[0]


def checkpoint_connector(trainer: Any) -> Any:
    require(trainer, ["_checkpoint_connector"], _distribution(trainer))
    require(trainer._checkpoint_connector, [DUMP_CHECKPOINT], _distribution(trainer))
    return trainer._checkpoint_connector


def logger_connector(trainer: Any) -> Any:
    distribution = _distribution(trainer)
    require(type(trainer), ["_results"], distribution)
    require(trainer, ["_logger_connector"], distribution)
    require(trainer._logger_connector, [EPOCH_END_REACHED, EPOCH_END], distribution)
    module = sys.modules[type(trainer._logger_connector).__module__.rpartition(".")[0] + ".result"]
    require(module, ["_Metadata", "_ResultMetric", "_Sync"], distribution)
    return trainer._logger_connector


class Results:
    """The values that the running loop has logged for its epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer._results

    @property
    def dataloader(self) -> int | None:
        """The loader whose entries are read. None stands for the only one, and for the hooks' entries."""
        return self._results.dataloader_idx  # type: ignore[no-any-return]

    @dataloader.setter
    def dataloader(self, index: int | None) -> None:
        self._results.dataloader_idx = index

    def has_values(self) -> bool:
        return any(True for _ in self._results.valid_items())

    @contextlib.contextmanager
    def totals_undone(self) -> Iterator[None]:
        """Put back each logged tensor's total for the epoch. Lightning never adds to one in place."""

        def totals() -> dict[str, Any]:
            entries = self._results.items()
            return {key: e for key, e in entries if e.is_tensor and e.meta.on_epoch and not e.has_reset}

        before = {key: entry.metric_state for key, entry in totals().items()}
        yield
        for key, entry in totals().items():
            if key in before:
                vars(entry).update(before[key])
            elif entry.meta.sync.should:  # a local value would have nothing left, so it keeps the block's
                vars(entry).update(
                    {name: value.to(entry.value.device, copy=True) for name, value in entry._defaults.items()}
                )

    def shared(self) -> dict[str, Any]:
        """The entries that cover more than this rank, each with its group."""
        found = {}
        for key, entry in self._results.valid_items():
            sync = entry.meta.sync
            if entry.meta.on_epoch and not sync.rank_zero_only:
                if entry.is_tensor and sync.should:
                    found[key] = sync.group
                elif not entry.is_tensor and entry.value.sync_on_compute:
                    found[key] = None
        return found

    def is_pending(self, key: str) -> bool:
        return self._results[key]._computed is None

    def describe(self, key: str) -> Logged:
        entry = self._results[key]
        meta = entry.meta
        return Logged(
            options={name: getattr(meta, name) for name in _OPTIONS},
            reduction=meta.reduce_fx.__name__,
            sync_dist=bool(meta.sync.should),
            pending=self.is_pending(key),
            value=entry.value.item() if entry.is_tensor else None,
            weight=entry.cumulated_batch_size.item() if entry.is_tensor and meta.is_mean_reduction else 1,
        )

    def metric(self, key: str, logged: Logged) -> Metric:
        """The Metric behind a key that this rank may not have logged."""
        if key in self._results and not self._results[key].is_tensor:
            found: Metric = self._results[key].value
            return found
        return self._trainer.lightning_module.get_submodule(logged.metric_attribute)  # type: ignore[no-any-return]

    def fix(self, key: str, logged: Logged, value: float | Metric) -> None:
        """Give the key its final value, so that reading it needs no other rank."""
        if key not in self._results:
            self._results[key] = self._new_entry(logged, value)
        entry = self._results[key]
        if entry.meta.sync.rank_zero_only or (entry.is_tensor and not entry.meta.sync.should):
            return
        entry.has_reset = False
        if isinstance(value, Metric):
            entry._computed = value.compute()
        else:
            entry._computed = torch.tensor(value, dtype=entry.value.dtype, device=entry.value.device)

    def _new_entry(self, logged: Logged, value: float | Metric) -> Any:
        # Equal to what `log` would build, which refuses a key that comes again with other options.
        module, strategy = sys.modules[type(self._results).__module__], self._trainer.strategy
        meta = module._Metadata(**logged.options, reduce_fx=logged.reduction)
        meta.sync = module._Sync(_should=logged.sync_dist, fn=strategy.reduce)
        entry = module._ResultMetric(meta, not isinstance(value, Metric))
        if isinstance(value, Metric):
            entry.value = value
            return entry
        return entry.to(strategy.root_device)


class EvaluationLoop:
    """Lightning's loop for validation or for test."""

    def __init__(self, loop: Any) -> None:
        methods = [SET_UP_LOADERS, OPEN_LOADERS, START_PASS, STEP, STORE_OUTPUTS, END_PASS]
        require(loop, [*methods, "_max_batches", "_combined_loader"], _distribution(loop.trainer))
        self.raw = loop

    @property
    def limits(self) -> list[float]:
        """How many batches the loop takes from each loader. Setting up the loaders makes a new list."""
        return self.raw._max_batches  # type: ignore[no-any-return]

    @limits.setter
    def limits(self, limits: list[float]) -> None:
        self.raw._max_batches = limits

    @property
    def loaders(self) -> list[Any]:
        return list(self.raw._combined_loader.flattened)

    def count_passes(self) -> int:
        """How many loaders the loop reads one after another. Other modes read them all at once."""
        return len(self.loaders) if self.raw._is_sequential else 1

    def reads_one_batch_at_a_time(self) -> bool:
        trainer = self.raw.trainer
        step = (
            trainer.lightning_module.test_step
            if trainer.testing
            else trainer.lightning_module.validation_step
        )
        return self.raw._is_sequential and "dataloader_iter" not in inspect.signature(step).parameters

    def store_outputs_method(self) -> Callable[[], None]:
        return getattr(self.raw, STORE_OUTPUTS)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def loaders_replaced(self, loaders: list[Any]) -> Iterator[None]:
        """An iterator made in the block keeps these loaders, while `trainer.val_dataloaders` is unchanged."""
        combined = self.raw._combined_loader
        original, combined._flattened = combined._flattened, list(loaders)
        try:
            yield
        finally:
            combined._flattened = original


def evaluation_loop(trainer: Any, stage: str) -> EvaluationLoop | None:
    if stage == "fit":
        return EvaluationLoop(trainer.fit_loop.epoch_loop.val_loop)
    if stage == "predict":
        return None
    return EvaluationLoop(trainer.test_loop if stage == "test" else trainer.validate_loop)


@contextlib.contextmanager
def empty_loaders_allowed(trainer: Any, allowed: bool) -> Iterator[None]:
    module = trainer.lightning_module
    before = module.allow_zero_length_dataloader_with_multiple_devices
    module.allow_zero_length_dataloader_with_multiple_devices = before or allowed
    try:
        yield
    finally:
        module.allow_zero_length_dataloader_with_multiple_devices = before


def broadcast_buffers_now(trainer: Any) -> None:
    """Make the broadcast with which DDP starts its first forward pass after training, if one is due."""
    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        require(model, ["_sync_buffers", "require_forward_param_sync"], "torch")
        model._sync_buffers()
        model.require_forward_param_sync = False


def metrics_about_to_be_reset(trainer: Any) -> list[Metric]:
    """The logged metrics whose epoch a resumed run will not continue."""
    loops = [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    loops += [trainer.fit_loop.epoch_loop] if trainer.is_last_batch else []
    entries = (entry for loop in loops for entry in loop._results.values())
    return [entry.value for entry in entries if not (entry.is_tensor or entry.has_reset)]


def _is_lightnings(value: object, name: str) -> bool:
    cls = type(value)
    return cls.__name__ == name and cls.__module__.partition(".")[0] in _PACKAGES


def is_lightning_sampler(sampler: object) -> bool:
    """Whether Lightning made this DistributedSampler out of a user's sampler."""
    names = ("DistributedSamplerWrapper", "UnrepeatedDistributedSamplerWrapper")
    return any(_is_lightnings(sampler, name) for name in names)


def keys_to_shard(sampler: Any) -> tuple[str, list[Any]]:
    """The name of the user's sampler inside Lightning's, and the keys that it gave in this epoch."""
    require(sampler.dataset, ["_sampler", "_sampler_list"], type(sampler).__module__.partition(".")[0])
    return type(sampler.dataset._sampler).__name__, sampler.dataset._sampler_list or []


def is_fabric_loader(loader: object) -> bool:
    return _is_lightnings(loader, "_FabricDataLoader")


def inside_fabric_loader(loader: Any) -> Any:
    require(loader, ["_dataloader", "_num_iter_calls"], type(loader).__module__.partition(".")[0])
    return loader._dataloader


def fabric_loader_around(loader: Any, inner: Any) -> Any:
    return copy_with(loader, _dataloader=inner)
