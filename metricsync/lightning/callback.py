"""The callback, which wraps a module's metrics and settles its logged values at each epoch's end."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection

from metricsync.adapter import metrics_computed_with, wrap
from metricsync.lightning.logged import settle
from metricsync.private import lightning_names

_PACKAGES = [
    importlib.import_module(f"{name}.callbacks")
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError("metricsync.lightning needs Lightning. Install it with `pip install lightning`.")

# Each package's Trainer looks for its own Callback class.
_Callback: Any = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
_MONITORS = tuple(cls for package in _PACKAGES for cls in (package.Checkpoint, package.EarlyStopping))
_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


class MetricSyncCallback(_Callback):  # type: ignore[misc]
    """Wraps the module's metrics, and settles logged values on all ranks before any rank reads them.

    It works at any position among the callbacks, and adds nothing to checkpoints.
    """

    def __init__(self) -> None:
        self._shadowed: list[tuple[object, str, Any]] = []

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._restore()
        _wrap_all(trainer)
        connector = lightning_names.logger_connector(trainer)
        self._shadow(connector, lightning_names.EPOCH_END_REACHED, _settle_training_after, trainer)
        self._shadow(connector, lightning_names.DATALOADER_END, _settle_dataloader_before, trainer)
        self._shadow(connector, lightning_names.EPOCH_END, _settle_before, trainer, "after an epoch's hooks")
        # Earlier callbacks may log more, and only rank 0's bar reads it. A rank without a bar settles here.
        for hook in _EPOCH_END_HOOKS:
            self._shadow(trainer.progress_bar_callback or self, hook, _settle_before, trainer, f"in {hook}")
        if monitors := [callback for callback in trainer.callbacks if isinstance(callback, _MONITORS)]:
            self._shadow(
                monitors[0], _EPOCH_END_HOOKS[0], _settle_before, trainer, "before they are monitored"
            )

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        _wrap_all(trainer)  # the module's own `setup` runs after ours

    on_validation_start = on_test_start = on_fit_start

    def teardown(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._restore()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        self._restore()

    def _shadow(self, owner: object, name: str, around: Callable[..., Any], *arguments: Any) -> None:
        self._shadowed.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = functools.partial(around, getattr(owner, name), *arguments)

    def _restore(self) -> None:
        while self._shadowed:
            owner, name, earlier = self._shadowed.pop()
            del vars(owner)[name]
            if earlier is not None:
                vars(owner)[name] = earlier


def _settle_before(
    method: Callable[..., Any], trainer: Any, moment: str, /, *args: Any, **kwargs: Any
) -> Any:
    settle(trainer, moment)
    return method(*args, **kwargs)


def _settle_training_after(method: Callable[[], None], trainer: Any) -> None:
    method()
    if trainer.training:
        settle(trainer, "at the end of a training epoch")


def _settle_dataloader_before(method: Callable[[], Any], trainer: Any) -> Any:
    if not trainer.sanity_checking:  # then Lightning computes nothing here
        settle(trainer, "at the end of an evaluation dataloader")
    return method()


def _wrap_all(trainer: Any) -> None:
    module = wrap(trainer.lightning_module)
    for owner in (module, trainer.datamodule, *trainer.callbacks):
        for name, metric in _held_loosely(getattr(owner, "__dict__", {}), type(owner).__name__, depth=3):
            if not metrics_computed_with(metric):
                wrap(metric, name=name)


def _held_loosely(value: Any, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Metrics that are no submodule: attributes of a callback, or items of a plain dict or list."""
    if isinstance(value, (Metric, MetricCollection)):
        yield name, value
    elif depth and isinstance(value, (dict, list, tuple)) and len(value) <= 1000:  # longer ones hold data
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held_loosely(item, f"{name}.{key}", depth - 1)
