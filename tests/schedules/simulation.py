"""The real roll call, plan and loans, under a seeded scheduler that switches ranks at each store operation.

    python tests/schedules/simulation.py 100000 [FIRST_SEED]

Time is virtual. Each schedule picks its ranks, metrics, orders and faults from its seed.
"""

import collections
import contextlib
import gc
import logging
import random
import sys
import warnings
from unittest import mock

import torch
from greenlet import getcurrent, greenlet
from torchmetrics import CatMetric, SumMetric

import metricsync
from metricsync.comm import channel
from metricsync.comm.rollcall import RollCall
from metricsync.matching import live_metrics, negotiation, registry

TIMEOUT = 0.3
MOST_STEPS = 200_000
FAULTS = ("none", "delays", "delays", "death", "restart", "late updates")


class Violation(AssertionError):
    pass


class Rank:
    """A rank's clock, its connection to the store, and its process group."""

    def __init__(self, world, index, program):
        self.world, self.index = world, index
        self.register = registry.Registry()
        self.wakes_at, self.waits_for = 0.0, None
        self.delayed = 0.0
        self.task = greenlet(lambda: program(self))

    def monotonic(self):
        return self.world.now

    def sleep(self, seconds, keys=None):
        self.wakes_at, self.waits_for = self.world.now + seconds, keys
        self.world.scheduler.switch()

    def is_runnable(self):
        world = self.world
        if self.waits_for is not None and (world.store_gone or all(k in world.data for k in self.waits_for)):
            return True
        return self.wakes_at <= world.now

    def reach_store(self):
        world, delay = self.world, 0.0
        if world.rng.random() < world.delay_rate:
            delay = world.rng.choice((0.1, 0.5, 0.95, 1.0, 1.05, 2.5, 7)) * TIMEOUT
        self.delayed += delay
        self.sleep(delay)
        if world.store_gone:
            raise RuntimeError("connection reset")
        return world.data

    def set(self, key, value):
        self.reach_store()[key] = value.encode()

    def append(self, key, value):
        data = self.reach_store()
        data[key] = data.get(key, b"") + value

    def add(self, key, amount):
        data = self.reach_store()
        data[key] = b"%d" % (int(data.get(key, 0)) + amount)
        return int(data[key])

    def compare_set(self, key, expected, desired):
        data = self.reach_store()
        if data.get(key, b"") == expected.encode():
            data[key] = desired.encode()
        return data.get(key, expected.encode())

    def check(self, keys):
        return all(key in self.reach_store() for key in keys)

    def delete_key(self, key):
        self.reach_store().pop(key, None)

    def wait(self, keys, timeout):
        data = self.reach_store()
        self.sleep(timeout.total_seconds(), keys)
        if self.world.store_gone or not all(key in data for key in keys):
            raise RuntimeError("timeout")


class RecordedRollCall(RollCall):
    def call(self, request, record, timeout):
        rank = self._store
        start, delayed = rank.monotonic(), rank.delayed
        try:
            return super().call(request, record, timeout)
        finally:
            took = rank.monotonic() - start - (rank.delayed - delayed)
            if took > TIMEOUT + 2 and not rank.world.stopping:
                raise Violation(f"blocked: a roll call took {took:.2f} s")

    def _leave_committed(self, this, records):
        self._compare(this, None, records)
        super()._leave_committed(this, records)

    def _leave_aborted(self, this, log, request):
        self._compare(this, log.abort, log.records)
        super()._leave_aborted(this, log, request)

    def _compare(self, this, *verdict):
        if self._store.world.verdicts.setdefault(this, verdict) != verdict:
            raise Violation(f"disagreement on round {this}")


class GroupInfo:
    inlines_bodies, inline_limit, timeout = True, 2**20, TIMEOUT

    def __init__(self, rank, size):
        self.rank, self.ranks = rank.index, list(range(size))

    def device(self, any_on_accelerator):
        return torch.device("cpu")


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.fault = rng.choice(FAULTS)
        self.size, self.epochs = rng.randint(2, 4), rng.choice((1, 1, 2, 2, 3, 3, 9))
        self.classes = [rng.choice((SumMetric, SumMetric, CatMetric)) for _ in range(rng.randint(1, 3))]
        self.same_order = rng.random() < 0.3
        self.after_error = "stop" if self.fault == "late updates" else rng.choice(("retry", "go on", "stop"))
        self.host = None if self.fault == "restart" else rng.choice((0, None))
        faulty = self.fault in ("delays", "death", "restart")
        self.delay_rate = rng.choice((0.003, 0.01, 0.04)) if faulty else 0
        self.data, self.verdicts = {}, {}
        self.now, self.store_gone, self.stopping = 0.0, False, False
        self.scheduler = getcurrent()
        self.counts = collections.Counter({self.fault: 1})

    def run(self):
        lives = self.rng.randint(2, 3) if self.fault == "restart" else 1
        for life in range(lives):
            self.live(life, cut_short=life < lives - 1)
        aborted = sum(abort is not None for abort, _ in self.verdicts.values())
        self.counts.update(rounds=len(self.verdicts), aborted=aborted)
        if len(self.data) > lives * (4 * self.size + 6) + aborted * (self.size + 2):
            raise Violation(f"unbounded: {len(self.data)} keys after {len(self.verdicts)} rounds")
        return self.counts

    def live(self, life, cut_short):
        rng = self.rng
        self.batches = {
            (epoch, index, rank): [
                float(rng.randrange(1, 2**18))
                for _ in range(rng.randint(1, 3) if self.fault == "late updates" else batches)
            ]
            for epoch in range(self.epochs)
            for rank in range(self.size)
            for batches in [rng.randint(0, 2)]
            for index in range(len(self.classes))
        }
        self.errors, self.wrong = [], []
        ranks = [Rank(self, index, self.program) for index in range(self.size)]
        victim = rng.choice(ranks) if self.fault in ("death", "restart") else None
        death = rng.randrange(rng.choice((12, 60, 300)))
        end = death + rng.randrange(rng.choice((5, 200))) if cut_short else None
        try:
            for step in range(MOST_STEPS):
                if step == death and victim in ranks and (cut_short or self.fault == "death"):
                    self.end(victim, ranks)
                if not ranks or step == end:
                    break
                if not (runnable := [rank for rank in ranks if rank.is_runnable()]):
                    self.now = min(rank.wakes_at for rank in ranks)
                    continue
                rank = rng.choice(runnable)
                vars(live_metrics).update(vars(rank.register))
                rank.task.switch()
                if rank.task.dead:
                    self.end(rank, ranks)
            else:
                raise Violation("blocked: the schedule does not end")
        finally:
            for rank in list(ranks):
                self.end(rank, ranks)
        self.counts.update(errors=len(self.errors))
        # A rank that updates after lending has already given the asker too little; it must then say so.
        if self.wrong and not (self.fault == "late updates" and self.errors):
            raise Violation(f"wrong value in life {life}: {self.wrong[0]}")
        if self.errors and self.fault == "none":
            raise Violation(f"needless error: {self.errors[0]}")

    def end(self, rank, ranks):
        ranks.remove(rank)
        self.store_gone |= rank.index == self.host
        self.stopping = True
        rank.task.throw()
        self.stopping = False

    def program(self, rank):
        roll_call = RecordedRollCall(rank, rank.index, range(self.size), self.host, clock=rank)
        channel._channels[rank] = channel.Channel(GroupInfo(rank, self.size), roll_call)
        options = {"dist_sync_fn": metricsync.dist_sync_fn, "distributed_available_fn": lambda: True}
        metrics = [cls(process_group=rank, nan_strategy="ignore", **options) for cls in self.classes]
        for epoch in range(self.epochs):
            held_back = self.fault == "late updates"
            for index, metric in enumerate(metrics):
                for value in self.batches[epoch, index, rank.index][: -1 if held_back else None]:
                    metric.update(value)
            order = list(range(len(metrics)))
            if not self.same_order:
                self.rng.shuffle(order)
            for index in order:
                if held_back:
                    metrics[index].update(self.batches[epoch, index, rank.index][-1])
                if not self.compute(metrics[index], epoch, index) and self.after_error != "go on":
                    return
            for metric in metrics:
                metric.reset()

    def compute(self, metric, epoch, index):
        values = [value for rank in range(self.size) for value in self.batches[epoch, index, rank]]
        expected = [sum(values)] if isinstance(metric, SumMetric) else values
        for _ in range(4 if self.after_error == "retry" else 1):
            try:
                found = metric.compute().reshape(-1).tolist()
            except metricsync.SyncError as error:
                self.errors.append(str(error))
            else:
                self.counts.update(values=1)
                if found != expected:
                    self.wrong.append(f"{found} for {expected}")
                return True
        return False


@contextlib.contextmanager
def simulated():
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(channel, "resolve_group", lambda group: group))
        stack.enter_context(mock.patch.dict(vars(live_metrics)))
        stack.enter_context(mock.patch.object(negotiation, "gc"))  # no metric is discarded here
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        yield


def run(seeds):
    """Counts of what happened. Raises `Violation` at the first schedule that breaks an invariant."""
    counts = collections.Counter()
    with simulated():
        for seed in seeds:
            try:
                counts += World(seed).run()
            except Violation as violation:
                raise Violation(f"seed {seed}: {violation}") from None
    return counts


if __name__ == "__main__":
    gc.freeze()
    torch.set_num_threads(1)
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    print(dict(run(range(first, first + int(sys.argv[1])))))
