"""`wrap` and `install`, which bind the metrics in a module, and all that are made from now on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import nn

from metricsync.adapter.binding import BindOptions, bind_all, bind_new
from metricsync.adapter.bound import bound_of
from metricsync.comm import Group, as_process_group
from metricsync.compat import torchmetrics_names as tm
from metricsync.matching import Origin, find_origin
from metricsync.search import metrics_in

_Module = TypeVar("_Module", bound=nn.Module)


def wrap(
    module: _Module, name: str | None = None, *, group: Group = None, local: Iterable[str] | None = None
) -> _Module:
    """Make a Metric, a MetricCollection or every metric in a module sync through metricsync.

    Changes the module in place and returns it. A collection or wrapper then computes in one exchange.

    Args:
        name: Identifies the metrics across ranks, in place of the lines that created them.
        group: The process group, or one dimension of a DeviceMesh, for every metric in it, later ones too.
        local: The names of states that stay on their rank, because the class gathers them itself or needs
            no other rank's.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"metricsync got a {type(module).__name__}. Pass a Metric, a MetricCollection or an nn.Module; "
            "put a dict or list of metrics in a MetricCollection."
        )
    if name is not None and not (isinstance(name, str) and name):
        raise (ValueError if name == "" else TypeError)(f"name={name!r}: give a string that is not empty.")
    options = BindOptions(as_process_group(group), None if local is None else _checked_names(module, local))
    bind_all(module, find_origin() if name is None else Origin(name), options)
    return module


def _checked_names(module: nn.Module, local: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(local, Iterable):
        raise TypeError(f"local={local!r}: give a list of state names, such as local=['errors'].")
    names, metrics = (local,) if isinstance(local, str) else tuple(local), metrics_in(module)
    known = sorted({name for metric in metrics for name in tm.declared(metric)})
    if metrics and (unknown := [name for name in names if name not in known]):
        raise ValueError(
            f"local= names {unknown}, but the states of this {type(module).__name__} are {known}."
        )
    return names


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
        _undo.append(tm.after_construction(_bind_unless_lightnings))
    installation = Installation()
    _installations.add(installation)
    return installation


def _bind_unless_lightnings(module: nn.Module) -> None:
    # Lightning keeps each logged value in a Metric of its own, which it reduces in its own way.
    is_lightnings = type(module).__module__.startswith(("lightning.", "pytorch_lightning."))
    if not (is_lightnings or bound_of(module)):
        bind_new(module)
