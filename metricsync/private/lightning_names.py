"""Lightning's private names. They are reached through the Trainer, so both of its packages work."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from metricsync.private import require

# Methods of the logger connector.
EPOCH_END_REACHED = "epoch_end_reached"  # before any hook of an epoch's end
DATALOADER_END = "update_eval_epoch_metrics"  # computes one evaluation dataloader's entries
EPOCH_END = "on_epoch_end"  # computes whatever the hooks have logged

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


def logger_connector(trainer: Any) -> Any:
    package = next(cls for cls in type(trainer).__mro__[::-1] if cls.__name__ == "Trainer").__module__
    distribution = package.partition(".")[0]
    require(type(trainer), ["_results"], distribution)
    require(trainer, ["_logger_connector"], distribution)
    require(trainer._logger_connector, [EPOCH_END_REACHED, DATALOADER_END, EPOCH_END], distribution)
    module = sys.modules[type(trainer._logger_connector).__module__.rpartition(".")[0] + ".result"]
    require(module, ["_Metadata", "_ResultMetric", "_Sync"], distribution)
    return trainer._logger_connector


class Results:
    """The values that the running loop has logged for its epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer._results
        self.dataloader = self._results.dataloader_idx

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
