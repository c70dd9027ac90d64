"""`install`, for libraries that build their own metrics out of the user's sight."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from metricsync.adapter.batch import tracked_of
from metricsync.adapter.wrapping import bind_new
from metricsync.compat import torchmetrics_names as tm

_installations: set[Installation] = set()
_undo: list[Callable[[], None]] = []


class Installation:
    """What `install` returns. `uninstall()`, or the end of a `with` block, undoes that call."""

    def uninstall(self) -> None:
        """Metrics that have been bound stay so. New ones are bound while any other installation lasts."""
        _installations.discard(self)
        while _undo and not _installations:
            _undo.pop()()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install() -> Installation:
    """Bind every Metric and MetricCollection that is made from now on, in any thread of this process."""
    tm.verify()
    if not _undo:
        _undo.append(tm.after_construction(_bind))
    installation = Installation()
    _installations.add(installation)
    return installation


def _bind(module: nn.Module) -> None:
    # Lightning keeps each logged value in a Metric of its own, which it reduces in its own way.
    is_lightnings = type(module).__module__.startswith(("lightning.", "pytorch_lightning."))
    if not (is_lightnings or tracked_of(module)):
        bind_new(module)
