"""The ways in which the ranks of a sharded compute talk. No other file here uses the comm layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from metricsync import settings
from metricsync.channel import Channel
from metricsync.errors import SyncError
from metricsync.memory import allocate, as_bytes
from metricsync.transport import collective_failed, step_bytes

_T = TypeVar("_T")
_STAGING_BYTES = 4 * 2**20


class Peers:
    """The ranks of a channel, within an exchange that all of them have opened."""

    def __init__(self, channel: Channel, label: Callable[[], str]) -> None:
        self._channel, self._label = channel, label
        self.rank: int = channel.link.rank
        self.global_ranks: list[int] = channel.link.ranks
        self.world = len(self.global_ranks)

    def run_together(self, work: Callable[[], _T]) -> _T:
        """Run code that talks through this object. If it fails on one rank, raise a SyncError on all.

        Every step starts with a round in which ranks report failures, and one more such round ends the work.
        So wherever a rank fails, the others' next round is the one in which it reports.
        """
        try:
            result = work()
        except SyncError:  # every rank has it already
            raise
        except Exception as error:
            failure = error

            def fail() -> _T:
                raise failure

            return self._channel.confirm(self._label, fail)
        return self._channel.confirm(self._label, lambda: result)

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's nested value. Other ranks' tensors may arrive on any device."""
        return self._channel.share("shards", self._label, lambda: value)

    def all_to_all(self, columns: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Send the first `counts[0]` rows of each column to rank 0, the next `counts[1]` to rank 1, and so on.

        Returns the rows that came, in rank order and on the columns' device.
        """
        reports = self.all_gather((list(counts), not columns[0].is_cpu, settings.current.chunk_bytes))
        incoming = [sent[self.rank] for sent, _, _ in reports]
        most_rows = max(max(sent) for sent, _, _ in reports)
        device = self._channel.link.device(any(on_accelerator for _, on_accelerator, _ in reports))
        step = step_bytes(min(_STAGING_BYTES, *(chunk for _, _, chunk in reports)), self.world)

        def prepare() -> Any:
            with torch.inference_mode(False):
                boxes = [allocate((step * self.world,), torch.uint8, device) for _ in range(2)]
            results = [allocate((sum(incoming), *one.shape[1:]), one.dtype, one.device) for one in columns]
            return boxes, results, [as_bytes(one) for one in columns]

        (outbox, inbox), results, sources = self._channel.confirm(self._label, prepare)
        for source, result in zip(sources, results):
            width = result.shape[1:].numel() * result.itemsize
            sends = list(source.split([count * width for count in counts]))
            receives = list(as_bytes(result).split([count * width for count in incoming]))
            receives[self.rank].copy_(sends[self.rank])
            sends[self.rank] = receives[self.rank] = source[:0]
            for offset in range(0, most_rows * width, step):
                out, into = ([one[offset : offset + step] for one in side] for side in (sends, receives))
                sizes_out, sizes_in = [len(one) for one in out], [len(one) for one in into]
                for box, one in zip(outbox[: sum(sizes_out)].split(sizes_out), out):
                    box.copy_(one)
                try:
                    dist.all_to_all_single(
                        inbox[: sum(sizes_in)],
                        outbox[: sum(sizes_out)],
                        sizes_in,
                        sizes_out,
                        group=self._channel.link.group,
                    )
                except RuntimeError as error:
                    raise collective_failed(self._label()) from error
                for box, one in zip(inbox[: sum(sizes_in)].split(sizes_in), into):
                    one.copy_(box)
        return results
