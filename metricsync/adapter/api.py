"""The functions that users call.

`wrap` and `install` bind metrics. `synced` and `compute` make one exchange for metrics that no collection
holds.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn
from torchmetrics import MetricCollection

from metricsync.adapter.binding import BindOptions, bind_all, bind_new, settle_before_exchange
from metricsync.adapter.bound import BoundMetric, bound_of, metrics_computed_with
from metricsync.adapter.computing import Results, by_channel, fetch, holding
from metricsync.comm import Channel, Group, as_process_group, channel_for, member_index, own_rank
from metricsync.compat import torchmetrics_names as tm
from metricsync.exchange import exchange
from metricsync.matching import Identity, Loans, Merged, Origin, Request, find_origin
from metricsync.search import key_text, metrics_in

_Module = TypeVar("_Module", bound=nn.Module)
_ALONE = object()  # the key of a metric that was given without a dict


def wrap(
    module: _Module, name: str | None = None, *, group: Group = None, local: Iterable[str] | None = None
) -> _Module:
    """Make a Metric, a MetricCollection or every metric in a module sync through metricsync.

    Changes the module in place and returns it. A collection or wrapper then computes in one exchange.

    Args:
        name: Identifies the metrics across ranks, in place of the lines that created them.
        group: The process group or DeviceMesh for every metric in it, later ones too.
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


@contextlib.contextmanager
def synced(*metrics: nn.Module) -> Iterator[None]:
    """Exchange the metrics' states at once. Inside the block, `compute()` on them needs no other rank.

    Every rank must enter the block. Metrics that are not yet wrapped become so.
    """
    with prefetch({bound: "" for metric in metrics for bound in metrics_computed_with(wrap(metric))}):
        yield


def compute(metrics: Mapping[Any, Any] | nn.Module, dst: int | None = None) -> Any:
    """Compute a dict of metrics or collections in one exchange, and return a dict with the same keys.

    One metric or collection gives its own value. With `dst`, only that global rank receives the states and
    computes; the others get None.
    """
    named = {key: wrap(module) for key, module in as_dict(metrics).items()}
    channel = channel_for(None)
    member_index(channel, dst)
    return compute_dict(named, channel, dst, own_rank())


def as_dict(metrics: Mapping[Any, Any] | nn.Module) -> dict[Any, Any]:
    if isinstance(metrics, nn.Module) and hasattr(metrics, "compute"):
        return {_ALONE: metrics}
    if not isinstance(metrics, (Mapping, nn.ModuleDict)):
        raise TypeError(f"compute() got a {type(metrics).__name__}. Pass a dict, such as {{'roc': roc}}.")
    for key, module in metrics.items():
        if isinstance(module, nn.Module) and not hasattr(module, "compute"):
            raise TypeError(f"{key!r} is a {type(module).__name__}, which has no compute().")
    return dict(metrics.items())


def compute_dict(named: Mapping[Any, Any], default: Channel | None, dst: int | None, rank: int) -> Any:
    """The work of `compute` and of `async_compute`, on metrics that are bound already.

    `default` is the default group's channel, and `rank` this process's global rank.
    """
    if default and not named:  # the other ranks may have some, and would wait for this one
        exchange(default, Request({}))
    texts = {key: key_text(key) or f"number {position + 1}" for position, key in enumerate(named)}
    texts[_ALONE] = ""
    keys = sorted(named, key=texts.__getitem__)  # in one order on all ranks, however each dict is arranged
    together: dict[BoundMetric, str] = {}
    needs_everyone = set()
    for key in keys:
        members = metrics_computed_with(named[key], texts[key])
        if _may_update_in_compute(named[key]) or (dst is not None and any(map(_syncs_by_itself, members))):
            needs_everyone.add(key)  # it syncs inside its own compute, so every rank has to run that
        else:
            together |= {member: own_key for member, own_key in members.items() if member not in together}
    values = {key: named[key].compute() for key in keys if key in needs_everyone}
    with prefetch(together, dst):
        if dst is not None and dst != rank:
            return None
        values |= {key: named[key].compute() for key in keys if key not in needs_everyone}
    return values[_ALONE] if _ALONE in named else {key: values[key] for key in named}


def _syncs_by_itself(bound: BoundMetric) -> bool:
    """True if it has states that cannot be exchanged ahead, as with a class that overrides `sync`."""
    return bound.syncs_in_compute and bool(bound.layout.reductions) and not bound.can_prefetch()


def _may_update_in_compute(module: nn.Module) -> bool:
    """True of a collection with a `compute` of its own, which may update the members first."""
    return isinstance(module, MetricCollection) and type(module).compute is not MetricCollection.compute


@contextlib.contextmanager
def prefetch(
    metrics: Mapping[BoundMetric, str],
    dst: int | None = None,
    fetch_with: Callable[[Channel, Request[BoundMetric]], Results] = fetch,
) -> Iterator[None]:
    """Exchange the metrics now, once for each process group, so that the block computes them on its own.

    Each comes with its key in the caller's dict, or "". Their cached values are dropped. Metrics that cannot
    take part sync in their own `compute`, as ever.
    """
    results: Results = {}
    wanted = [bound for bound in metrics if bound.needs_prefetch()]
    settle_before_exchange(wanted)
    for channel, members in by_channel(wanted):
        if dst is None or dst in channel.transport.ranks:  # another group has nothing to give `dst`
            captures = {bound: bound.capture(dict_key=metrics[bound]) for bound in members}
            request = Request(captures, dst=member_index(channel, dst))
            results |= fetch_with(channel, request)
    for bound, result in results.items():
        if isinstance(result, Merged):  # the block may compute it more than once
            results[bound] = result.reusable()
    with holding(results):
        yield


def fetch_by_key(channel: Channel, request: Request[BoundMetric]) -> Results:
    """Exchange metrics whose dict keys the ranks have agreed on, as with Lightning's logged values.

    The keys serve as the metrics' names. Any earlier loan of these metrics is dropped, so all exchange
    afresh.
    """
    named = {
        bound: captured._replace(identity=Identity(Origin(captured.dict_key), (), captured.identity.cls))
        for bound, captured in request.metrics.items()
    }
    results = fetch(channel, dataclasses.replace(request, metrics=named), exchange)
    for bound in results:
        channel.state(Loans).discard(bound)
    return results
