"""What merging needs to know about a metric: the names, kinds and reductions of its states.

Most of that is declared by `add_state`. A few built-in metrics need more, such as an attribute that `update`
sets outside the states. `QUIRKS` lists those, and `layout_of` joins the two into a `Layout`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from metricsync.compat import torchmetrics_names as tm
from metricsync.state.reductions import Reduction, Sum, reduction_for
from metricsync.tensors import CPU, no_half_precision_default, same_numbers

States = dict[str, Tensor]


class Quirks(NamedTuple):
    """What a metric needs beyond its declared states and reductions.

    The names are those of states, or of plain attributes where the comment says so.
    """

    lists: tuple[str, ...] = ()  # declared 'cat', but `compute` needs the list
    vectors: tuple[str, ...] = ()  # of length one or more, though an update may leave them with no dimension
    pool: Callable[[States], States] | None = None  # turns rows stacked by rank into one process's state
    set_by_update: tuple[str, ...] = ()  # attributes that `compute` needs, and that an idle rank lacks
    set_by_compute: tuple[str, ...] = ()  # attributes that one `compute` leaves for the next
    only_saved: tuple[str, ...] = ()  # further attributes that a checkpoint needs
    refused_if: tuple[str, str] | None = None  # an attribute that rules out a right value, and why

    @property
    def attributes(self) -> tuple[str, ...]:
        """All that the metric accumulates outside its states. A later release may declare some as states."""
        return self.set_by_update + self.set_by_compute + self.only_saved

    def as_sent(self, name: str, value: object) -> object:
        return value.reshape(-1) if name in self.vectors and isinstance(value, Tensor) else value


def _pool_means(means: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of all the samples, and each rank's distance from it."""
    pooled = (means * (counts / counts.sum(0).clamp(min=1))).sum(0)
    # Equal means must pool to themselves exactly, or constant data would seem to vary.
    low = means.masked_fill(counts == 0, torch.inf).amin(0)
    high = means.masked_fill(counts == 0, -torch.inf).amax(0)
    pooled = torch.where(low == high, pooled + (low - pooled).detach(), pooled)
    return pooled, (means - pooled).masked_fill(counts == 0, 0)


def _pool_correlation(rows: States) -> States:
    counts = rows["n_total"]
    pooled, offsets = {"n_total": counts.sum(0)}, {}
    for axis in "xy":
        pooled[f"mean_{axis}"], offsets[axis] = _pool_means(rows[f"mean_{axis}"], counts)
        pooled[f"var_{axis}"] = (rows[f"var_{axis}"] + counts * offsets[axis] ** 2).sum(0)
        if (deviation := f"max_abs_dev_{axis}") in rows:
            pooled[deviation] = torch.maximum(rows[deviation], offsets[axis].abs()).amax(0)
    pooled["corr_xy"] = (rows["corr_xy"] + counts * offsets["x"] * offsets["y"]).sum(0)
    return pooled


def _pool_target_statistics(rows: States) -> States:
    counts = rows["total"]
    mean, offsets = _pool_means(rows["mean_val"], counts)
    return {
        "total": counts.sum(0),
        "mean_val": mean,
        "var_val": (rows["var_val"] + counts * offsets**2).sum(0),
        "min_val": rows["min_val"].amin(0),
        "max_val": rows["max_val"].amax(0),
        "target_squared": rows["target_squared"].sum(0),
    }


QUIRKS = {
    "CHRFScore": Quirks(lists=("sentence_chrf_score",)),
    "TranslationEditRate": Quirks(lists=("sentence_ter",)),
    "ExtendedEditDistance": Quirks(lists=("sentence_eed",)),
    "StructuralSimilarityIndexMeasure": Quirks(lists=("image_return",)),
    "FrechetInceptionDistance": Quirks(set_by_update=("orig_dtype",)),
    "MemorizationInformedFrechetInceptionDistance": Quirks(set_by_update=("orig_dtype",)),
    "RootMeanSquaredErrorUsingSlidingWindow": Quirks(set_by_update=("rmse_map",)),
    "MeanIoU": Quirks(only_saved=("num_classes",)),
    "MinMaxMetric": Quirks(set_by_compute=("min_val", "max_val")),
    # Its own merge takes the first and the last rank only.
    "NormalizedRootMeanSquaredError": Quirks(pool=_pool_target_statistics),
    # Its own merge gives nan when no rank's own data varies. ConcordanceCorrCoef is a subclass.
    "PearsonCorrCoef": Quirks(vectors=("mean_x", "mean_y"), pool=_pool_correlation),
    "BERTScore": Quirks(
        only_saved=("ref_group_boundaries",),
        refused_if=(
            "ref_group_boundaries",
            "was given several references for a sentence, and remembers only how its last batch was grouped. "
            "Give it one reference for each sentence, or pass sync_on_compute=False.",
        ),
    ),
}


def quirks_of(metric: Metric) -> Quirks:
    """The metric's row of `QUIRKS`, without whatever the installed torchmetrics no longer needs."""
    if isinstance(own := getattr(type(metric), "quirks", None), Quirks):  # a class of metricsync's
        return own
    # By name, because some of these classes can be imported only with optional packages.
    bases = (cls for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics."))
    if (base := next((cls for cls in bases if cls.__name__ in QUIRKS), None)) is None:
        return Quirks()
    row, declared = QUIRKS[base.__name__], tm.declared(metric)
    return row._replace(
        lists=tuple(name for name in row.lists if tm.rule_of(declared.get(name)) == "cat"),
        pool=row.pool if row.pool and _pools_as_one_process(base, row) else None,
        set_by_update=tuple(name for name in row.set_by_update if name not in declared),
    )


@functools.cache
@no_half_precision_default()
def _pools_as_one_process(cls: type[Metric], row: Quirks) -> bool:
    """Tries the row's `pool` on three small batches, since a release may change what the states mean."""
    assert row.pool
    with CPU:
        batches = (torch.arange(24.0).square() % 17).view(3, 2, 4)
        *ranks, whole = (cls() for _ in range(4))
    for metric, batch in zip(ranks, batches):
        metric.update(*batch)
        whole.update(*batch)
    stacked = [name for name, rule in tm.declared(whole).items() if rule is None]
    try:
        pooled = row.pool({n: torch.stack([getattr(m, n).reshape(-1) for m in ranks]) for n in stacked})
        return bool(stacked) and all(
            # The largest deviation depends on the order of the batches, even in one process.
            name.startswith("max_abs_dev") or pooled[name].double().allclose(whole_value.double(), rtol=1e-3)
            for name, whole_value in ((name, getattr(whole, name)) for name in stacked)
        )
    except (KeyError, AttributeError):
        return False


class Kind(enum.Enum):
    """How `states` describes a state to users. Its `Reduction` decides how it merges."""

    SCALAR = "a tensor of fixed shape"
    LIST = "a list whose items keep their boundaries"
    CAT = "rows of any number, joined along dim 0"


@dataclass(frozen=True)
class SyncableState:
    """One state of a metric. `reduction` is 'sum', 'mean', 'min', 'max', 'cat', a function or None."""

    name: str
    kind: Kind
    reduction: str | Callable[..., object] | None


def states(metric: Metric) -> dict[str, SyncableState]:
    """Each of the metric's own states, by name: its kind, and how the ranks' values merge."""
    if not isinstance(metric, Metric):
        raise TypeError(
            f"states() got a {type(metric).__name__}. Pass one torchmetrics Metric; for a collection, each "
            "member in turn."
        )
    tm.verify()
    found, lists = {}, quirks_of(metric).lists
    for name, reduction in tm.declared(metric).items():
        rule = None if name in lists else tm.rule_of(reduction)
        if rule == "cat":
            kind = Kind.CAT
        else:
            kind = Kind.SCALAR if isinstance(tm.defaults(metric).get(name), Tensor) else Kind.LIST
        found[name] = SyncableState(name, kind, rule)
    return found


class Layout(NamedTuple):
    """All that merging a metric's states needs to know about it, apart from their values."""

    reductions: Mapping[str, Reduction] = {}  # by the state's name, sorted
    text: str = ""  # the names and reductions, which ranks compare
    quirks: Quirks = Quirks()
    is_elementwise: bool = False  # every reduction has an `elementwise`, and there is nothing more to do


def layout_of(
    metric: Metric, local: Collection[str] = (), starts: Mapping[str, Tensor | None] | None = None
) -> Layout:
    """The metric's layout, without the states named in `local`.

    `starts` holds earlier results of `start_of`, by state, so that an accelerator is not waited for again.
    """
    reductions: dict[str, Reduction] = {}
    for name, state in sorted(states(metric).items()):
        if name in local:
            continue
        if state.reduction != "sum":
            reductions[name] = reduction_for(state.reduction)
        else:
            reductions[name] = Sum(starts[name] if starts and name in starts else start_of(metric, name))
    quirks = quirks_of(metric)
    text = ", ".join(f"{name} ({reduction.name})" for name, reduction in reductions.items())
    has_more_to_do = quirks.set_by_update or quirks.refused_if
    is_elementwise = all(reduction.elementwise for reduction in reductions.values()) and not has_more_to_do
    return Layout(reductions, text, quirks, bool(reductions) and is_elementwise)


def start_of(metric: Metric, name: str) -> Tensor | None:
    """What a sum starts from, on the CPU, or None if that is zero. This waits for an accelerator."""
    default = tm.defaults(metric).get(name)
    if not isinstance(default, Tensor) or default.is_meta or default.layout is not torch.strided:
        return None
    if tm.rule_of(tm.declared(metric).get(name)) != "sum" or not default.any():
        return None
    start = default.detach().cpu()
    return start.where(start.isfinite(), torch.zeros_like(start))  # inf and nan cannot be taken out again


def holds_no_data(values: Iterable[tuple[str, object]], defaults: Mapping[str, object]) -> bool:
    """Whether these states equal their defaults. `load_state_dict` brings data without counting an update."""
    return all(_is_default(value, defaults.get(name)) for name, value in values)


def _is_default(value: object, default: object) -> bool:
    if not isinstance(value, Tensor):
        return not value
    if not isinstance(default, Tensor) or value.shape != default.shape:
        return False
    return same_numbers(value, default.to(value.device))
