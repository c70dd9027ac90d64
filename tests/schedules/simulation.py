"""The real protocol, from `compute` down to the store's keys, under a seeded scheduler.

    python tests/schedules/simulation.py 100000 [FIRST_SEED]

Time is virtual, and every message rides in the roll call. A seed picks the ranks, the metrics, the ways and
orders of computing them, and the faults.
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
from greenlet import getcurrent
from scheduler import Rank, Violation
from torchmetrics import Metric, MetricCollection

import metricsync
from metricsync import background, settings
from metricsync.adapter import api, snapshot
from metricsync.comm import channel, job
from metricsync.comm.rollcall import parse_result
from metricsync.comm.store import intervals
from metricsync.matching import live_metrics, negotiation

MOST_STEPS = 200_000
FAULTS = ("none", "delays", "delays", "death", "restart", "late updates", "interrupt")
WAYS = ("one by one", "one by one", "one by one", "collection", "synced", "dst", "async", "async")


class Total(Metric):
    """As cheap as a metric can be, since most of a schedule's time would otherwise go to torchmetrics."""

    __setattr__ = object.__setattr__

    def __init__(self):
        super().__init__(distributed_available_fn=lambda: True)
        self.add_state("value", *self.declaration())

    def declaration(self):
        return torch.zeros(1), "sum"

    def update(self, value):
        self.value += value

    def compute(self):
        return self.value


class Rows(Total):
    def declaration(self):
        return [], "cat"

    def update(self, value):
        self.value.append(torch.tensor([value]))


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.fault = rng.choice(FAULTS)
        holds_back = self.fault == "late updates"
        self.size, self.epochs = rng.choice((2, 2, 2, 3, 3, 4)), rng.choice((1, 1, 1, 1, 2, 2, 2, 2, 3, 6))
        self.steps = (
            1 if holds_back or self.epochs > 2 else rng.choice((1, 1, 1, 2, 3))
        )  # readings between resets
        self.classes = [rng.choice((Total, Total, Rows)) for _ in range(rng.randint(1, 3))]
        self.ways = ["one by one" if holds_back else rng.choice(WAYS) for _ in range(self.epochs)]
        self.same_order = rng.random() < 0.3
        self.is_keyed = (
            rng.random() < 0.3
        )  # the metrics are in a dict, which each rank fills in its own order
        self.counts_differ = rng.random() < 0.3  # a rank's metrics get different numbers of batches
        # Without a reset in between, a rank that goes on after an error cannot be told from one that retries.
        reactions = ("stop",) if holds_back else ("retry", "stop", "go on")[: 3 if self.steps == 1 else 2]
        self.after_error = rng.choice(reactions)
        self.host = None if self.fault == "restart" else rng.choice((0, None))
        self.sees_deaths = rng.random() < 0.5
        faulty = self.fault in ("delays", "death", "restart")
        self.delay_rate = rng.choice((0.003, 0.01, 0.04)) if faulty else 0
        self.data, self.results = {}, {}
        self.now, self.store_gone, self.stopping = 0.0, False, False
        self.scheduler = getcurrent()
        self.counts = collections.Counter(
            {self.fault: 1, "keyed": self.is_keyed, "apart": self.counts_differ}
        )

    def run(self):
        lives = self.rng.randint(2, 3) if self.fault == "restart" else 1
        for life in range(lives):
            self.live(life, cut_short=life < lives - 1)
        aborted = sum(parse_result(result).abort is not None for result in self.results.values())
        self.counts.update(rounds=len(self.results), aborted=aborted)
        if len(self.data) > lives * (9 * self.size + 14) * (1 + ("async" in self.ways)) + 5 * aborted:
            raise Violation(f"unbounded: {len(self.data)} keys after {len(self.results)} rounds")
        return self.counts

    def live(self, life, cut_short):
        rng = self.rng
        self.batches = {
            (epoch, step, index, rank): [
                float(rng.randrange(1, 2**17))
                for _ in range(rng.randint(1, 3) if self.fault == "late updates" else batches)
            ]
            for epoch in range(self.epochs)
            for step in range(self.steps)
            for rank in range(self.size)
            for common in [rng.randint(0, 2)]
            for index in range(len(self.classes))
            for batches in [rng.randint(0, 3) if self.counts_differ else common]
        }
        self.errors, self.wrong = [], []
        self.is_healthy = self.fault == "none" or (life > 0 and not cut_short and rng.random() < 0.7)
        self.delay_rate *= not self.is_healthy
        self.alive = ranks = [Rank(self, index, self.program) for index in range(self.size)]
        victim, moment = rng.choice(ranks), rng.randrange(rng.choice((15, 40, 150, 400)))
        for rank in list(ranks) if "async" in self.ways else ():
            rank.worker = Rank(self, rank.rank, self.work, owner=rank)
            ranks.append(rank.worker)
        if self.fault == "interrupt":
            victim.operations_to_interrupt = moment // 3
        end = moment + rng.randrange(rng.choice((5, 200))) if cut_short else None
        try:
            for step in range(MOST_STEPS):
                if step == moment and victim in ranks and (cut_short or self.fault == "death"):
                    self.end(victim)
                if not ranks or step == end:
                    break
                if not (runnable := [rank for rank in ranks if rank.is_runnable()]):
                    self.now = min(rank.wakes_at for rank in ranks)
                    continue
                rank = rng.choice(runnable)
                vars(live_metrics).update(vars(rank.registry))
                self.running = rank
                rank.task.switch()
                if rank.task.dead:
                    self.end(rank)
            else:
                raise Violation("blocked: the schedule does not end")
        finally:
            for rank in list(ranks):
                self.end(rank)
        self.judge(life)

    def judge(self, life):
        self.counts.update(errors=len(self.errors))
        # A rank that updates after lending has already given the asker too little; it must then say so.
        if self.wrong and not (self.fault == "late updates" and self.errors):
            raise Violation(f"wrong value in life {life}: {self.wrong[0]}")
        # In different orders, a rank with no new data cannot know whether more is still to come.
        # Nor can one whose metrics have had different numbers of updates.
        doubts = ["may have more to add"] + ["may not have finished"] * self.counts_differ
        if self.errors and self.is_healthy and not any(doubt in self.errors[0] for doubt in doubts):
            raise Violation(f"needless error: {self.errors[0]}")

    def end(self, rank):
        if rank not in self.alive:
            return
        self.alive.remove(rank)
        if rank.owner is None:
            self.store_gone |= rank.rank == self.host
            self.end(getattr(rank, "worker", None))
        self.stopping = True
        rank.task.throw()
        self.stopping = False
        del channel.blocking_channels[rank]

    def work(self, worker):
        """The worker thread of `async_compute`."""
        while not worker.calls or worker.calls[0] is not None:
            if not worker.calls:
                worker.sleep(0.2)
                continue
            call, epoch, step = worker.calls[0]
            try:
                for index, value in (call() or {}).items():
                    self.check(value, epoch, step, index)
            except metricsync.SyncError as error:
                self.errors.append(str(error))
            worker.calls.popleft()

    def program(self, rank):
        self.compute_in_turn(rank)
        if worker := getattr(rank, "worker", None):
            worker.calls.append(None)
            while worker in self.alive:
                rank.sleep(0.2)

    def compute_in_turn(self, rank):
        order = self.rng.sample(range(len(self.classes)), len(self.classes))
        needs_names = not (self.is_keyed or self.same_order)  # a list cannot be read in different orders
        made = {
            index: metricsync.wrap(self.classes[index](), name=f"metric {index}" if needs_names else None)
            for index in (order if self.is_keyed else sorted(order))
        }
        metrics = made if self.is_keyed else [made.pop(index) for index in sorted(order)]
        whole = None
        if "collection" in self.ways:
            whole = metricsync.wrap(
                MetricCollection({str(i): metrics[i] for i in sorted(order)}, compute_groups=False)
            )
        for epoch, way in enumerate(self.ways):
            for step in range(self.steps):
                for calls in self.calls(rank, metrics, whole, way, epoch, step):
                    if not self.attempt(*calls, epoch, step) and self.after_error != "go on":
                        return
            for index in order:
                metrics[index].reset()

    def calls(self, rank, metrics, whole, way, epoch, step):
        """Feed the metrics, and yield the functions that read them.

        Each gives values by the metric's index.
        """
        holds_back = self.fault == "late updates"
        batches = [self.batches[epoch, step, index, rank.rank] for index in range(len(metrics))]
        for index, values in enumerate(batches):
            for value in values[: -1 if holds_back else None]:
                metrics[index].update(value)
        self.counts.update({way: 1, "idle steps": step > 0 and not batches[0]})
        order = list(range(len(metrics)))
        if not self.same_order:
            self.rng.shuffle(order)

        def inside_synced():
            with metricsync.synced(*[metrics[index] for index in order]):
                return {index: metrics[index].compute() for index in order if self.rng.random() < 0.5}

        if way == "collection":
            yield lambda: {int(key): value for key, value in whole.compute().items()}, metrics
        elif way == "synced":
            yield inside_synced, metrics
        elif way == "async":
            metricsync.async_compute({i: metrics[i] for i in order}, dst=self.size - 1 if epoch % 2 else None)
            rank.worker.calls[-1] += epoch, step
        elif way == "dst":
            yield (
                lambda: metricsync.compute({i: metrics[i] for i in order}, dst=epoch % self.size) or {},
                metrics,
            )
        else:
            for index in order:
                if holds_back:
                    metrics[index].update(batches[index][-1])
                yield lambda index=index: {index: metrics[index].compute()}, metrics

    def attempt(self, read, metrics, epoch, step):
        for _ in range(3 if self.after_error == "retry" else 1):
            try:
                found = read()
            except (metricsync.SyncError, KeyboardInterrupt) as error:
                self.errors.append(str(error))
                if "one call ahead" in str(error) and self.steps > 1:  # it says that a retry will not do
                    break
                continue
            for index, value in found.items():
                self.check(value, epoch, step, index)
                if self.rng.random() < 0.2:  # as `plot()` on one rank does
                    self.counts.update(["cached reads"])
                    self.check(metrics[index].compute(), epoch, step, index)
            return True
        return False

    def check(self, value, epoch, step, index):
        seen = [self.batches[epoch, s, index, rank] for rank in range(self.size) for s in range(step + 1)]
        values = [value for batch in seen for value in batch]
        expected = [sum(values)] if self.classes[index] is Total else values
        self.counts.update(values=1)
        if (found := torch.as_tensor(value).reshape(-1).tolist()) != expected:
            self.wrong.append(f"{found} for {expected}")


def run(seeds):
    """Counts of what happened. Raises `Violation` at the first schedule that breaks an invariant."""
    counts, world = collections.Counter(), None
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.object(job, "resolve_group", lambda group: world.running),
            mock.patch.object(api, "own_rank", lambda: world.running.rank),
            mock.patch.object(background, "own_rank", lambda: world.running.rank),
            mock.patch.object(job.Job, "worker", lambda *_: world.running.worker),
            mock.patch.object(background, "background_channel_for", lambda _: world.running.worker.channel),
            mock.patch.object(snapshot, "background_channel_for", lambda _: world.running.worker.channel),
            # These two belong to a thread, and the simulated threads share one.
            mock.patch.object(background, "_Isolation", contextlib.nullcontext),
            torch.no_grad(),
            mock.patch.object(intervals, "tick", 0.5),
            mock.patch.dict(vars(live_metrics)),
            mock.patch.object(negotiation, "gc"),  # no metric is discarded here
            mock.patch.object(settings.current, "stacks", False),
            warnings.catch_warnings(),
        ):
            stack.enter_context(patch)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        stack.callback(gc.unfreeze)
        for seed in seeds:
            gc.freeze()  # or each search for keys would go through all that earlier schedules have left
            try:
                counts += (world := World(seed)).run()
            except Violation as violation:
                raise Violation(f"seed {seed}: {violation}") from None
    return counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    print(dict(run(range(first, first + int(sys.argv[1])))))
