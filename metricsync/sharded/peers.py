"""The ways in which the ranks of a sharded compute talk. No other file here uses the comm layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from metricsync import settings
from metricsync.comm import Channel, Label, all_to_all, make_topic
from metricsync.errors import SyncError
from metricsync.matching import share
from metricsync.tensors import allocate, as_bytes

_T = TypeVar("_T")
_MOST_HOST_CHUNK_BYTES = 2 * 2**20  # on gloo, larger chunks cost memory and are no faster


class Peers:
    """The ranks of a channel, within an exchange that all of them have opened.

    `dst` is the position in the group of the one rank that needs the values, if not all do.
    """

    def __init__(self, channel: Channel, label: Label, dst: int | None = None) -> None:
        self._channel, self._label, self.dst = channel, label, dst
        self.rank, self.global_ranks = channel.info.rank, channel.info.ranks
        self.world = len(self.global_ranks)

    def run_together(self, work: Callable[[], _T]) -> _T:
        """Run code that talks through this object. If it fails on one rank, raise a SyncError on all.

        Every step starts with a round in which a rank can report a failure, and one more such round ends the
        work. So wherever a rank fails, the others' next round is the one in which it reports.
        """
        try:
            result = work()
        except SyncError:  # every rank has it already
            raise
        except Exception:
            with self._channel.before_follow_up(self._label):
                raise
        self._channel.follow_up(make_topic("shards done", self._label))
        return result

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's nested value. Other ranks' tensors may arrive on any device."""
        return list(share(self._channel, "shards", lambda: value).values())

    def all_to_all(self, columns: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Send each column's first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.

        Returns the rows that came, in rank order and on the columns' device.
        """
        reports = self.all_gather((list(counts), not columns[0].is_cpu, settings.current.chunk_bytes))
        all_counts, on_accelerator, chunk_sizes = zip(*reports)
        incoming, most_rows = [sent[self.rank] for sent in all_counts], max(map(max, all_counts))
        widths = [column.shape[1:].numel() * column.itemsize for column in columns]

        with self._channel.confirming(self._label):
            device = self._channel.info.collective_device(any(on_accelerator))
            chunk = min(*chunk_sizes, _MOST_HOST_CHUNK_BYTES) if device.type == "cpu" else min(chunk_sizes)
            step = max(1, min(chunk // self.world, most_rows * max(widths)))  # bytes between two ranks
            with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
                outbox, inbox = allocate((2, step * self.world), torch.uint8, device)
            results = [allocate((sum(incoming), *one.shape[1:]), one.dtype, one.device) for one in columns]
            sources = list(map(as_bytes, columns))

        for source, result, width in zip(sources, results, widths):
            sends = list(source.split([count * width for count in counts]))
            receives = list(as_bytes(result).split([count * width for count in incoming]))
            receives[self.rank].copy_(sends[self.rank])
            sends[self.rank] = receives[self.rank] = source[:0]
            for offset in range(0, most_rows * width, step):
                window = slice(offset, offset + step)
                self._trade([one[window] for one in sends], [one[window] for one in receives], outbox, inbox)
        return results

    def _trade(self, sends: list[Tensor], receives: list[Tensor], outbox: Tensor, inbox: Tensor) -> None:
        """One collective, which sends `sends[r]` to rank r and fills `receives[r]` from it."""
        send_sizes, receive_sizes = list(map(len, sends)), list(map(len, receives))
        outbox, inbox = outbox[: sum(send_sizes)], inbox[: sum(receive_sizes)]
        for slot, piece in zip(outbox.split(send_sizes), sends):
            slot.copy_(piece)
        all_to_all(self._channel, self._label, inbox, outbox, receive_sizes, send_sizes)
        for slot, piece in zip(inbox.split(receive_sizes), receives):
            piece.copy_(slot)
