"""`ByKey`: one metric's value for each slice of the data, where ranks may see different slices.

`rows.py` splits a batch, `slices.py` updates and computes each key's state, `columns.py` stacks the states to
send them and merges them, and `sharding.py` gives each key to one rank when the states are large.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric, MetricCollection

from metricsync.adapter.wrapping import bind_new
from metricsync.compat import torchmetrics_names as tm
from metricsync.compat.torchmetrics_names.states import MovesItsOwnStates
from metricsync.keyed import sharding
from metricsync.keyed.columns import MOST_KEYS, TOO_MANY_KEYS, Slices, SliceUnion
from metricsync.keyed.rows import Call, split_by_key, type_of_key
from metricsync.keyed.slices import Slice, Worker, make_template
from metricsync.search import metrics_in
from metricsync.state import Quirks
from metricsync.state.keyed import Key, Keyed, keys_in
from metricsync.wire import copy_value


class Template(NamedTuple):
    """Hides the metric from the search, which would have it bound and saved by itself. Pickles store this."""

    metric: Metric | MetricCollection


class ByKey(MovesItsOwnStates):
    """For each key, what the metric gives in one process on that key's rows.

    >>> by_country = ByKey(BinaryAUROC())
    >>> by_country.update(countries, scores, labels)
    >>> by_country.compute()  # on every rank
    {'de': tensor(0.91), 'fr': tensor(0.88)}

    It is bound from the start, and takes the keyword arguments of any Metric.

    Args:
        metric: A Metric or a MetricCollection. ByKey works on a copy without data, and leaves it as it is.
    """

    full_state_update = True
    sharded_algorithm = sharding.ALGORITHM
    quirks = Quirks(set_by_compute=("left_by_compute",))
    # Updates go to the last item. Any before it are other ranks' blocks, from a sync or a checkpoint.
    slices: list[Keyed | Slices]

    def __init__(self, metric: Metric | MetricCollection, **kwargs: Any) -> None:
        if not (isinstance(metric, (Metric, MetricCollection)) and (members := metrics_in(metric))):
            raise TypeError(
                f"ByKey got {metric!r}. Pass a Metric or a MetricCollection, such as BinaryAUROC()."
            )
        inherited = {
            "process_group": next(filter(None, (member.process_group for member in members)), None),
            "sync_on_compute": all(member.sync_on_compute for member in members),
        }
        super().__init__(**inherited | kwargs)
        self._template = Template(make_template(metric))
        if self.compute_on_cpu:
            for member in metrics_in(self.template):
                member.compute_on_cpu = True
        self.compute_on_cpu = False
        self.add_state("slices", [], SliceUnion(self.template))
        self.left_by_compute: dict[Key, Slice] = {}
        self.to(members[-1].device)
        bind_new(self)

    @property
    def template(self) -> Metric | MetricCollection:
        return self._template.metric

    @property
    def union(self) -> SliceUnion:
        union: SliceUnion = tm.declared(self)["slices"]
        return union

    def update(self, keys: Any, *args: Any, **kwargs: Any) -> None:
        """Update each key's metric with that key's rows of the arguments. If this raises, no key changes.

        Args:
            keys: A tensor, array or list with a key for each row, or one key for the whole batch. A key is an
                integer, a string or a tuple of those.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ByKey.update)(self, keys, *args, **kwargs)  # type: ignore[no-any-return]
        calls = split_by_key(keys, whole := Call(args, kwargs))
        others = [item for item in self.slices if isinstance(item, Keyed)]
        own = {
            key: one for item in self.slices if isinstance(item, Slices) for key, one in item.by_key.items()
        }
        new = [key for key in calls if key not in own]
        examples = [*list(own)[:1], *(keys_in(block.keys)[0] for block in others), *new]
        if len(by_type := {type_of_key(key): key for key in examples}) > 1:
            raise TypeError(f"ByKey got keys of mixed types, such as {list(by_type.values())}. Use one type.")
        if len(own) + len(new) > MOST_KEYS:
            raise ValueError(f"This update would make {len(own) + len(new):,} keys. {TOO_MANY_KEYS}")
        vars(self)["slices"] = [*others, Slices(own | Worker(self.template).update(own, calls, whole))]

    def forward(self, keys: Any, *args: Any, **kwargs: Any) -> dict[Key, Any]:
        """Update, and return the values of this batch alone."""
        if self.dist_sync_on_step:
            return super().forward(keys, *args, **kwargs)  # type: ignore[no-any-return]
        # torchmetrics' own would copy every slice, and lose them all if one raised.
        self.update(keys, *args, **kwargs)
        worker, whole = Worker(self.template), Call(args, kwargs)
        batch = worker.update({}, split_by_key(keys, whole), whole)
        return {key: worker.compute(key, batch[key]) for key in sorted(batch)}

    def compute(self) -> dict[Key, Any]:
        """Each key's value, sorted by key."""
        worker, values, left = Worker(self.template), {}, {}
        for key, one in self._merged().items():
            if earlier := self.left_by_compute.get(key):
                one = [member | attributes for member, attributes in zip(one, earlier)]
            values[key] = worker.compute(key, one)
            if any(attributes := worker.left_by_compute()):
                left[key] = attributes
        self.left_by_compute = left
        return values

    def reset(self) -> None:
        super().reset()
        vars(self)["left_by_compute"] = {}

    def move_states(self) -> None:
        self.template.to(self.device)
        self.slices = [
            Slices(copy_value(item.by_key, self.device)) if isinstance(item, Slices) else item
            for item in self.slices
        ]

    def extra_repr(self) -> str:
        return repr(self.template)

    def _merged(self) -> Mapping[Key, Slice]:
        match self.slices:
            case [Slices(by_key)]:
                return {key: by_key[key] for key in sorted(by_key)}
            case items:
                return self.union.unpack(self.union.encode(items), self.device)
