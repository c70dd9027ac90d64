"""What a metric's states are, and how several ranks' values of one state become one. No communication.

A new kind of state is a subclass of `Reduction`, as in `reductions.py`.
"""

from metricsync.state.compact import LARGE, CompactTensor, Form, JoinedList, Received, Shape, read
from metricsync.state.draws import (
    Replica,
    draws_in_compute,
    order_of_replicas,
    reorder_replicas,
    shared_draws,
    shuffle_replicas,
)
from metricsync.state.keyed import Keyed
from metricsync.state.layout import (
    Kind,
    Layout,
    Quirks,
    SyncableState,
    holds_no_data,
    layout_of,
    quirks_of,
    start_of,
    states,
)
from metricsync.state.reductions import Cat, RankValue, Reduction, Sum, holds_plain_items, reduction_for
