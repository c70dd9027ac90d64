"""A store and a clock for simulated ranks. Each rank is a greenlet, which yields at every store operation."""

import collections

from greenlet import GreenletExit, greenlet

from metricsync.comm import channel
from metricsync.comm.rollcall import RollCall
from metricsync.comm.store import JobStore, RunId
from metricsync.comm.watchdog import Watchdog
from metricsync.matching.registry import Registry
from metricsync.tensors import CPU

TIMEOUT = 1.5  # long enough for a waiting rank to probe for dead ones


class Violation(AssertionError):
    pass


class Connection:
    """What torch's Store offers, with delays, interrupts and the loss of its host."""

    def __init__(self, rank):
        self.rank = rank

    def operate(self, action):
        rank, world = self.rank, self.rank.world
        delay = 0.0
        if world.rng.random() < world.delay_rate:
            delay = world.rng.choice((0.1, 0.5, 0.95, 1.0, 1.05, 2.5, 7)) * TIMEOUT
        rank.delayed += delay
        rank.sleep(delay)
        if world.store_gone:
            raise RuntimeError("connection reset")
        result = action(world.data)
        rank.handle_signals()  # Python runs a signal's handler once the call has returned
        return result

    def set(self, key, value):
        if key.endswith("/verdict") and self.rank.world.results.setdefault(key, value) != value:
            raise Violation(f"disagreement on {key}")
        self.operate(lambda data: data.update({key: value}))

    def append(self, key, value):
        self.operate(lambda data: data.update({key: data.get(key, b"") + value}))

    def add(self, key, amount):
        def add(data):
            data[key] = b"%d" % (int(data.get(key, 0)) + amount)
            return int(data[key])

        return self.operate(add)

    def compare_set(self, key, expected, desired):
        def swap(data):
            if data.get(key, b"") == expected.encode():
                data[key] = desired.encode()
            return data.get(key, expected.encode())

        return self.operate(swap)

    def delete_key(self, key):
        self.operate(lambda data: data.pop(key, None))


class VirtualStore(JobStore):
    def __init__(self, rank):
        super().__init__(Connection(rank))
        self.rank = rank

    def now(self):
        return self.rank.world.now

    def sleep(self, seconds):
        self.rank.sleep(seconds)

    def wait(self, key, seconds):
        self.rank.sleep(seconds, key)
        self.rank.handle_signals()
        if self.rank.world.store_gone:
            raise RuntimeError("connection reset")
        return key in self.rank.world.data


class TimedRollCall(RollCall):
    def call(self, *arguments):
        rank = self.store.rank
        start, delayed = rank.world.now, rank.delayed
        try:
            return super().call(*arguments)
        finally:
            took = rank.world.now - start - (rank.delayed - delayed)
            # The host may stay for a dead reader in each of a first call's three rounds.
            if took > TIMEOUT + 5 and not rank.world.stopping:
                raise Violation(f"blocked: a roll call took {took:.2f} s")


class Rank:
    """One simulated process. It also stands in for its process group, and for what we know of that."""

    can_probe = True

    def __init__(self, world, rank, program, owner=None):
        """With an `owner`, this is that process's worker thread, and has the background channel."""
        self.world, self.rank, self.ranks, self.owner = world, rank, list(range(world.size)), owner
        self.registry = owner.registry if owner else Registry()
        self.calls = collections.deque()  # that the worker has yet to finish; None ends it
        self.wakes_at, self.waits_for = 0.0, None
        self.delayed, self.operations_to_interrupt = 0.0, None
        self.task = greenlet(lambda: program(self))
        store = VirtualStore(self)
        run_id = RunId(store, store.root, rank, self.ranks, "background/" if owner else "")
        roll_call = TimedRollCall(store, run_id, Watchdog(store, run_id, self), rank, world.host)
        self.channel = channel.blocking_channels[self] = channel.Channel(self, roll_call, (self.ranks, ""))
        self.channel.in_background = roll_call.waits_only_once = owner is not None

    def sleep(self, seconds, key=None):
        if self.world.stopping:  # a killed process runs no handler
            raise GreenletExit
        self.wakes_at, self.waits_for = self.world.now + seconds, key
        self.world.scheduler.switch()

    def handle_signals(self):
        if self.operations_to_interrupt is not None:
            self.operations_to_interrupt -= 1
            if self.operations_to_interrupt == -1:
                raise KeyboardInterrupt

    def is_runnable(self):
        world = self.world
        is_woken = self.waits_for is not None and (world.store_gone or self.waits_for in world.data)
        return is_woken or self.wakes_at <= world.now

    def timeout(self):
        return TIMEOUT

    def wait_for_room(self):
        pass

    def submit(self, call, channels):
        self.calls.append([call])

    def is_connected_to(self, rank):
        return not self.world.sees_deaths or any(other.rank == rank for other in self.world.alive)

    def note_device(self, device):
        pass

    def collective_device(self, any_on_accelerator):
        return CPU
