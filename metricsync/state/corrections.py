"""Built-in metrics that are wrong even after a perfect sync, and what puts each one right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

States = dict[str, Tensor]


@dataclass(frozen=True)
class Correction:
    lists: tuple[str, ...] = ()  # declared 'cat', but `compute` needs the list
    carried: tuple[str, ...] = ()  # plain attributes that `update` sets, so an idle rank lacks them
    vectors: tuple[str, ...] = ()  # of length one or more, though an update may leave them with no dimension
    pool: Callable[[States], States] | None = None  # turns rows stacked by rank into one process's state
    inexact_if: str = ""  # an attribute that, when set, means that no merge equals one process
    reason: str = ""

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


_TABLE = {
    "CHRFScore": Correction(lists=("sentence_chrf_score",)),
    "TranslationEditRate": Correction(lists=("sentence_ter",)),
    "ExtendedEditDistance": Correction(lists=("sentence_eed",)),
    "StructuralSimilarityIndexMeasure": Correction(lists=("image_return",)),
    "FrechetInceptionDistance": Correction(carried=("orig_dtype",)),
    "MemorizationInformedFrechetInceptionDistance": Correction(carried=("orig_dtype",)),
    "RootMeanSquaredErrorUsingSlidingWindow": Correction(carried=("rmse_map",)),
    # Its own merge takes the first and the last rank only.
    "NormalizedRootMeanSquaredError": Correction(pool=_pool_target_statistics),
    # Its own merge gives nan when no rank's own data varies. ConcordanceCorrCoef is a subclass.
    "PearsonCorrCoef": Correction(vectors=("mean_x", "mean_y"), pool=_pool_correlation),
    "BERTScore": Correction(
        inexact_if="ref_group_boundaries",
        reason="with several references it remembers only how its last batch was grouped",
    ),
}
_NONE = Correction()


def correction_for(cls: type) -> Correction:
    # By name, because some of these classes can be imported only with optional packages.
    for base in cls.__mro__:
        if base.__module__.startswith("torchmetrics.") and base.__name__ in _TABLE:
            return _TABLE[base.__name__]
    return _NONE
