"""`ErrorBars`: a standard error for any metric, and paired comparisons between two of them.

Each id is hashed to one of a few groups, and the metric keeps a state for each group, as it does for each key
of a `ByKey`. A compute merges all the groups for the value, and then all but one, for each group in turn. How
much those replicates differ gives the standard error. That is the delete-a-group jackknife. It draws nothing
at random, so the result does not depend on the ranks, the batches or their order.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import BootStrapper, MinMaxMetric, Running

from metricsync import sharded
from metricsync.adapter import bind_new
from metricsync.compat import torchmetrics_names as tm
from metricsync.errors import VersionError
from metricsync.keyed.by_key import SlicedMetric, count_rows
from metricsync.keyed.sharding import share_values
from metricsync.keyed.slices import Arguments, SliceRunner, SliceUpdater, all_metrics_in, to_device
from metricsync.search import metrics_in
from metricsync.sharded import Computed, Peers, Rounds, SharedStates
from metricsync.state import Keyed, draws_in_compute, states
from metricsync.state.keyed import Key, keys_as_text, keys_in
from metricsync.tensors import CPU

FEWEST_IDS, MOST_GROUPS = 16, 1024
_BUCKETS = 256  # the ids' hashes are summed in so many, which both counts the ids and identifies them
_NO_GROUP = -1  # stands for the compute that leaves out no group
_ESTIMATE_FORMAT = 1
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,19}")


class Estimate:
    """A metric's value with its standard error. For a vector, each element has its own.

    >>> print(new, old, new - old, sep=", ")
    0.912 ± 0.004, 0.905 ± 0.004, 0.007 ± 0.002
    >>> (new - old).interval(0.95), (new - old).p_value

    `a - b` and `a / b` are paired: what the two have in common, such as hard samples, cancels out.

    Attributes:
        value: What the plain metric gives.
    """

    def __init__(self, value: Tensor, replicates: Tensor, ids_digest: str, null: float | None = None) -> None:
        self.value = value
        self._replicates = replicates  # float64 on the CPU, with a row for each group that has data
        self._ids_digest = ids_digest
        self._null = null  # for a comparison, its value if the two sides were equal

    @property
    def stderr(self) -> Tensor:
        """It is nan where the data shows no variation to measure, as for a perfect score."""
        return self._like_value(self._stderr())

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The ends of the confidence interval, from Student's t. They are infinite where `stderr` is nan."""
        if not 0 < level < 1:
            raise ValueError(f"interval got level={level!r}. Give a number between 0 and 1, such as 0.95.")
        margin = _t_quantile(1 - float(level), self._degrees_of_freedom()) * self._stderr()
        value, margin = _on_host(self.value), margin.nan_to_num(math.inf, math.inf)
        return self._like_value(value - margin), self._like_value(value + margin)

    @property
    def p_value(self) -> Tensor:
        """For `a - b` or `a / b`: the two-sided p-value of the hypothesis that `a` and `b` are equal."""
        if self._null is None:
            raise AttributeError(
                "Only a comparison has a p_value, such as (a - b).p_value or (a - 0.5).p_value."
            )
        distance = (_on_host(self.value) - self._null).abs()
        t = torch.where(distance == 0, 0, distance / self._stderr())
        return self._like_value(torch.as_tensor(_t_tails(t.numpy(), self._degrees_of_freedom()), device=CPU))

    def to_dict(self) -> dict[str, Any]:
        """Numbers, strings and lists, for JSON or a checkpoint. `from_dict` gives the estimate back."""
        return {
            "format": _ESTIMATE_FORMAT,
            "value": self.value.tolist(),
            "dtype": str(self.value.dtype).removeprefix("torch."),
            "replicates": self._replicates.tolist(),
            "ids": self._ids_digest,
            "null": self._null,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Estimate:
        """The estimate that `to_dict` saved, on the CPU. It pairs with any later run's on the same ids."""
        try:
            if data["format"] > _ESTIMATE_FORMAT:
                raise VersionError(
                    f"This Estimate was saved by a newer metricsync (format {data['format']}). "
                    "Upgrade metricsync."
                )
            value = torch.tensor(data["value"], dtype=getattr(torch, data["dtype"]), device=CPU)
            replicates = torch.tensor(data["replicates"], dtype=torch.float64, device=CPU)
            return cls(value, replicates.view(len(replicates), *value.shape), data["ids"], data["null"])
        except VersionError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"Estimate.from_dict needs what to_dict() returned, and met {error!r}."
            ) from None

    def __reduce__(self) -> tuple[object, ...]:
        return Estimate.from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: dict[int, object]) -> Estimate:
        return Estimate(self.value.clone(), self._replicates, self._ids_digest, self._null)  # on its device

    def __sub__(self, other: Estimate | float) -> Estimate:
        return self._compare(operator.sub, other, null=0)

    def __truediv__(self, other: Estimate | float) -> Estimate:
        """A difference stays one, as in the relative gain `(a - b) / b`."""
        return self._compare(operator.truediv, other, null=0 if self._null == 0 else 1)

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return _describe(self.value.tolist(), self._stderr().tolist(), spec)

    def __repr__(self) -> str:
        return format(self)

    def _compare(self, operation: Callable[[Any, Any], Tensor], other: object, null: float) -> Estimate:
        if isinstance(other, (int, float)):
            value, replicates = operation(self.value, other), operation(self._replicates, other)
            return Estimate(value, replicates, self._ids_digest, null)
        if not isinstance(other, Estimate):
            raise TypeError(
                f"An Estimate can be compared with another or a number, not a {type(other).__name__}."
            )
        if other._ids_digest != self._ids_digest:
            raise ValueError(
                "These estimates cannot be paired, because they did not see the same ids. Give both the same "
                "ids, each on as many rows, and use the same number of groups."
            )
        if other.value.shape != self.value.shape:
            shapes = tuple(self.value.shape), tuple(other.value.shape)
            raise ValueError(
                f"These estimates cannot be paired, because their values have the shapes {shapes}."
            )
        left, right = self._replicates, other._replicates
        replicates = operation(left, right)
        # Two runs of one model differ by rounding, and the result would pass that off as a tiny error bar.
        rounding = (operation(left + _rounding(self.value), right) - replicates).abs()
        rounding += (operation(left, right + _rounding(other.value)) - replicates).abs()
        if len(replicates):  # those of `forward` have none
            replicates = torch.where(_spread(replicates) <= rounding.amax(0), replicates[0], replicates)
        value = operation(self.value, other.value.to(self.value.device))
        return Estimate(value, replicates, self._ids_digest, null)

    def _stderr(self) -> Tensor:
        replicates, value, count = self._replicates, _on_host(self.value), len(self._replicates)
        if count < 2:
            return torch.full_like(value, math.nan)
        stderr = (replicates.var(0, correction=0) * (count - 1)).sqrt()
        # If at most one group matters, the value is an extreme or a single event, whose error is unknown.
        varies = (_spread(replicates) > _rounding(self.value)) & ((replicates != value).sum(0) > 1)
        return torch.where(varies, stderr, math.nan)

    def _degrees_of_freedom(self) -> int:
        return max(len(self._replicates) - 1, 1)

    def _like_value(self, numbers: Tensor) -> Tensor:
        dtype = torch.float64 if self.value.dtype == torch.float64 else torch.float32
        return numbers.to(dtype).to(self.value.device)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to(CPU).double()


def _spread(replicates: Tensor) -> Tensor:
    return replicates.amax(0) - replicates.amin(0)


def _rounding(value: Tensor) -> Tensor:
    """By how much two computes of this value may differ through the order of their sums alone."""
    return _on_host(value).abs() * (4 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0)


def _describe(value: Any, stderr: Any, spec: str) -> str:
    """By default, down to the error's first digit, or to its second if the first is a 1."""
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value, stderr, itertools.repeat(spec)))}]"
    if not spec:
        spec = f".{max(0, -math.floor(math.log10(stderr / 1.95)))}f" if 0 < stderr < math.inf else ".4g"
    return f"{value:{spec}} ± {stderr:{spec.lstrip('+')}}"


_quadrature = functools.cache(functools.partial(np.polynomial.legendre.leggauss, 128))


def _t_tails(t: NDArray[np.float64], degrees: int) -> NDArray[np.float64]:
    """The chance that Student's t is further from zero than `t`.

    With t = sqrt(degrees) / tan(angle), the density is proportional to sin(angle) ** (degrees - 1). That is
    smooth, so Gauss-Legendre quadrature gives its integral to about twelve digits, even far in the tails.
    """

    def integral(end: NDArray[np.float64]) -> NDArray[np.float64]:
        area = sum(
            weight * np.sin(end * (node + 1) / 2) ** (degrees - 1) for node, weight in zip(*_quadrature())
        )
        return np.asarray(end * area)

    return integral(np.arctan2(math.sqrt(degrees), t)) / integral(np.array(math.pi / 2))


@functools.lru_cache(maxsize=256)
def _t_quantile(tails: float, degrees: int) -> float:
    """The inverse of `_t_tails`. Each round narrows the range of the angle a hundredfold."""
    low, high = 0.0, math.pi / 2
    for _ in range(8):
        angles = np.linspace(low, high, 101)[1:]
        too_small = int((_t_tails(math.sqrt(degrees) / np.tan(angles[:-1]), degrees) < tails).sum())
        high = float(angles[too_small])
        low = max(high - (angles[1] - angles[0]), 0.0)
    return math.sqrt(degrees) / math.tan(high)


def _compute_across_ranks(peers: Peers, shared: SharedStates) -> Rounds[list[Computed]]:
    results = []
    for metric in shared.metrics:
        results.append((yield from _divide_computes(peers, metric)))
    return results


def _divide_computes(peers: Peers, metric: ErrorBars) -> Rounds[Computed]:
    """Every rank gets all the groups' states, and takes its share of the computes."""
    by_rank = yield from peers.all_gather((metric.union.encode(metric.slices), metric.id_sums))
    blocks = [block for own, _ in by_rank for block in own]
    id_sums = torch.stack([own.to(CPU) for _, own in by_rank]).sum(0)
    jackknife = _Jackknife(metric, blocks, id_sums)
    own_share = jackknife.left_out[peers.rank :: peers.world]
    shared = yield from share_values(peers, lambda: jackknife.compute(own_share), metric.device)
    compute: Callable[[], Any] = shared.finish if shared else lambda: jackknife.compute(jackknife.left_out)
    return Computed(lambda: jackknife.estimates(compute()))


class ErrorBars(SlicedMetric):
    """Gives an `Estimate`, a value with its standard error, in place of each of the metric's values.

    >>> bars = ErrorBars(BinaryAUROC())
    >>> bars.update(scores, labels, ids=batch["index"])
    >>> bars.compute()  # on every rank
    0.912 ± 0.004

    It is bound from the start, and takes the keyword arguments of any Metric.

    Args:
        metric: A Metric or a MetricCollection. ErrorBars works on a copy without data.
        groups: More give a steadier standard error, and each costs a state and a compute.
    """

    sharded_algorithm = sharded.Algorithm(
        options={"ErrorBars": ()},
        compute=_compute_across_ranks,
        break_even_bytes=0,  # the ranks divide the computes, whose cost the size of the states does not show
        item_states=("slices",),
        item_bytes=lambda metric: len(metric.slices),
        shuffle_key=lambda metric: metric.union.name,
    )
    _names_keys = False
    groups: int
    id_sums: Tensor

    def __init__(self, metric: Metric | MetricCollection, groups: int = 32, **kwargs: Any) -> None:
        if not (isinstance(groups, numbers.Integral) and 2 <= int(groups) <= MOST_GROUPS):
            raise ValueError(f"ErrorBars got groups={groups!r}. Give an integer from 2 to {MOST_GROUPS}.")
        super().__init__(metric, f"{groups} groups", **kwargs)
        for member in all_metrics_in(self.template):
            if reason := _why_no_error_bars(member):
                raise TypeError(f"ErrorBars cannot take {type(member).__name__}, because {reason}.")
        self.groups = int(groups)
        self.add_state("id_sums", torch.zeros(_BUCKETS, dtype=torch.int64, device=self.device), "sum")
        bind_new(self)

    def update(self, *args: Any, ids: Any = None, **kwargs: Any) -> None:
        """Add a batch, with the arguments that the metric takes. If this raises, nothing changes.

        Args:
            ids: A tensor, array, list or tuple with an integer or a string for each row, or one for the whole
                batch. Rows with one id vary together, as a patient's scans or a query's documents do. For
                independent samples, use each one's index in the data set.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ErrorBars.update)(self, *args, ids=ids, **kwargs)  # type: ignore[no-any-return]
        call = Arguments(args, kwargs)
        hashes, rows = _hash_ids(ids), count_rows(call)
        if hashes.ndim and len(hashes) != rows:
            seen = "no argument with rows" if rows is None else f"{rows} rows"
            raise ValueError(
                f"ErrorBars got {len(hashes)} ids and {seen}. Pass one id for each row, or one for all."
            )
        if rows == 0:
            return
        # The low half of a hash picks the group, and the high half goes into the sums.
        groups, high = (hashes & 0xFFFFFFFF) % self.groups, hashes.reshape(-1) >> 32 & 0xFFFFFFFF
        self._add(groups.tolist(), call)
        sums = np.zeros(_BUCKETS, np.int64)
        np.add.at(sums, high % _BUCKETS, (high + 1) * (1 if hashes.ndim else rows or 1))
        vars(self)["id_sums"] = self.id_sums + to_device(torch.from_numpy(sums), self.id_sums.device)

    def forward(self, *args: Any, ids: Any = None, **kwargs: Any) -> Any:
        """Update, and return the values of this batch alone. They have no error bars: `stderr` is nan."""
        if self.dist_sync_on_step:
            return super().forward(*args, ids=ids, **kwargs)
        self.update(*args, ids=ids, **kwargs)
        call = Arguments(args, kwargs)
        batch = SliceUpdater(self.template, names_keys=False).update({}, {0: call}, call)[0]
        value = SliceRunner(self.template, names_keys=False).compute_batch(0, batch)
        tm.set_forward_value(self, estimates := _estimates([value], ids_digest=""))
        return estimates

    def compute(self) -> Any:
        """What the metric returns, with an `Estimate` in place of each tensor."""
        jackknife = _Jackknife(self, self.union.encode(self.slices), self.id_sums.to(CPU))
        return jackknife.estimates(jackknife.compute(jackknife.left_out))


def _why_no_error_bars(metric: Metric) -> str | None:
    options = vars(metric)
    has_extreme_state = any(state.reduction in ("min", "max") for state in states(metric).values())
    takes_extreme = any(
        isinstance(rule := options.get(name), str) and rule in ("min", "max")
        for name in ("aggregation", "norm")
    )
    if "data_range" in options and metric.data_range is None:
        return "it infers data_range from the extremes of the data. Give it a data_range"
    if has_extreme_state or takes_extreme or isinstance(metric, MinMaxMetric):
        return "it takes a minimum or a maximum, for which the interval would be far too narrow"
    if isinstance(metric, (Running, BootStrapper, ErrorBars)):
        return "its value is not a function of the rows alone. Pass the metric that is inside it"
    if draws_in_compute(metric):
        return "its compute draws random numbers, which would be taken for variation in the data"
    return None


def _hash_ids(ids: Any) -> NDArray[np.int64]:
    """Equal for one id in any form and any process. It has no dimension if there is one id for all rows."""
    if isinstance(ids, Tensor) and not (ids.is_floating_point() or ids.is_complex()):
        ids = ids.numpy(force=True)
    elif hasattr(ids, "to_numpy"):
        ids = ids.to_numpy()
    if isinstance(ids, np.ndarray) and ids.ndim == 2 and ids.shape[1] == 1:
        ids = ids[:, 0]
    if getattr(ids, "ndim", 1) > 1:
        raise ValueError(
            f"ErrorBars got ids of shape {tuple(ids.shape)}. Pass one id for each row, along dim 0."
        )
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        words = ids.astype(np.uint64)
    elif isinstance(ids, (list, tuple, range)) or getattr(ids, "ndim", None) == 1:
        words = np.fromiter(map(_as_word, ids), np.uint64, len(ids))
    else:
        words = np.array(_as_word(ids), np.uint64)
    # SplitMix64, so that ids with any pattern spread evenly. Changing it would unpair all saved estimates.
    mixed = words.reshape(-1) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(mixed ^ mixed >> np.uint64(31)).view(np.int64).reshape(words.shape)


def _as_word(id_: object) -> int:
    """An id as 64 bits. The string "7" is the id 7, as it would be if it were read from a text file."""
    if isinstance(id_, (Tensor, np.ndarray, np.generic)) and not id_.ndim:
        id_ = id_.item()
    if isinstance(id_, bytes):
        id_ = id_.decode(errors="surrogateescape")
    if isinstance(id_, bool) or not isinstance(id_, (int, str)):
        raise TypeError(
            f"ErrorBars needs ids that are integers or strings, and got {type(id_).__name__}. For "
            "independent samples, pass each one's index in the data set, as in ids=batch['index']."
        )
    if (isinstance(id_, int) or _DECIMAL.fullmatch(id_)) and -(2**63) <= int(id_) < 2**64:
        return int(id_) % 2**64
    text = str.__str__(id_) if isinstance(id_, str) else str(int(id_))
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )


class _Jackknife:
    """The computes of one ErrorBars, on the blocks and the sums of ids from all ranks."""

    def __init__(self, metric: ErrorBars, blocks: list[Keyed], id_sums: Tensor) -> None:
        self._metric, self._blocks, self._id_sums = metric, blocks, id_sums
        self._is_one_batch = tm.in_forward(metric)
        groups = sorted({group for block in blocks for group in keys_in(block.keys)})
        self.left_out: list[Key] = [_NO_GROUP] if self._is_one_batch else [_NO_GROUP, *groups]

    def compute(self, left_out: Sequence[Key]) -> dict[Key, Any]:
        """The metric's value without each of these groups."""
        metric, values = self._metric, dict[Key, Any]()
        runner = SliceRunner(metric.template, names_keys=False)
        if not self._is_one_batch:
            self._require_enough_ids()
            if _NO_GROUP in left_out:
                self._require_whole_queries()
        for group in left_out:
            # Slices with equal keys are merged, so give one key to all the groups that are kept.
            blocks = [
                block._replace(keys=keys_as_text(tuple(int(key == group) for key in keys_in(block.keys))))
                for block in self._blocks
            ]
            kept = metric.union.unpack(blocks, metric.device).get(0, [{} for _ in runner.members])
            values[group] = runner.compute(group, kept)
            if len(values) == 2:  # a curve is refused now, and not after all its replicates fill the memory
                _estimates(list(values.values()), ids_digest="")
        return values

    def estimates(self, values: Mapping[Key, Any]) -> Any:
        described = repr([self._metric.groups, self._id_sums.tolist()]).encode()
        digest = "" if self._is_one_batch else hashlib.blake2b(described, digest_size=16).hexdigest()
        return _estimates([values[group] for group in self.left_out], digest)

    def _require_enough_ids(self) -> None:
        if (count := int(self._id_sums.count_nonzero())) < FEWEST_IDS or len(self.left_out) < 3:
            raise ValueError(
                f"ErrorBars saw about {count} distinct ids, which is too few for a standard error. It needs "
                f"{FEWEST_IDS}, and better 100 or more. For independent samples, give each an id of its own."
            )

    def _require_whole_queries(self) -> None:
        """Without one of its documents a query is another query, so the replicates would be biased."""
        metric = self._metric
        retrievers = [
            index for index, member in enumerate(metrics_in(metric.template)) if _has_queries(member)
        ]
        slices = metric.union.unpack(self._blocks, metric.device).values() if retrievers else ()
        for index in retrievers:
            batches = filter(None, (slice_[index].get("indexes") for slice_ in slices))
            by_group = [torch.cat(indexes).unique() for indexes in batches]
            queries, counts = torch.cat(by_group).unique(return_counts=True)
            if len(split := queries[counts > 1]):
                raise ValueError(
                    f"ErrorBars got different ids for the rows of query {int(split[0])}. A retrieval metric "
                    "scores each query as a whole, so pass ids=indexes, or an id that covers whole queries."
                )


def _has_queries(metric: Metric) -> bool:
    is_retrieval = any(base.__module__.startswith("torchmetrics.retrieval.") for base in type(metric).__mro__)
    return is_retrieval and "indexes" in tm.state_names(metric)


def _estimates(values: list[Any], ids_digest: str, name: str = "the metric's value") -> Any:
    """The first value, with an Estimate in place of each tensor or number. The others are its replicates."""
    value = values[0]
    if name.endswith("classes'") and isinstance(value, Tensor) and not value.is_floating_point():
        return value  # the labels that a detection metric has met, which measure nothing
    if any(_shape_of(replicate) != _shape_of(value) for replicate in values):
        raise ValueError(
            f"ErrorBars cannot give an error bar for {name}, because its shape depends on the data. For a "
            "curve, fix the points with thresholds=."
        )
    if isinstance(value, Mapping):
        return {key: _estimates([each[key] for each in values], ids_digest, repr(key)) for key in value}
    if isinstance(value, (list, tuple)):
        build: Callable[[Iterable[object]], object] = getattr(value, "_make", type(value))
        return build(_estimates(list(items), ids_digest, name) for items in zip(*values))
    if not isinstance(value, (Tensor, np.ndarray, np.number, int, float)) or _as_tensor(value).is_complex():
        raise TypeError(f"ErrorBars cannot give an error bar for {name}, which is not made of real numbers.")
    tensors = list(map(_as_tensor, values))
    return Estimate(tensors[0], _on_host(torch.stack(tensors))[1:], ids_digest)


def _shape_of(value: Any) -> object:
    if isinstance(value, Mapping):
        return set(value)
    return len(value) if isinstance(value, (list, tuple)) else getattr(value, "shape", ())


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
