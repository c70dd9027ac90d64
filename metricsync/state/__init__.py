"""What a metric's states are, and how several ranks' values of one state merge. No communication."""

from metricsync.state.compact import (
    LARGE,
    CompactTensor,
    Form,
    JoinedList,
    describe_only,
    read,
    travels_apart,
)
from metricsync.state.corrections import correction_for
from metricsync.state.merging import RankValue, encode, find_conflict, holds_plain_items, merge
from metricsync.state.reader import StateReader
from metricsync.state.syncable import Kind, SyncableState, states
