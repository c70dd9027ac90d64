"""`async_compute`: a compute that the training loop does not wait for.

>>> future = async_compute({"loss": loss, "auroc": auroc}, reset=True)
>>> future.add_done_callback(lambda done: print(done.result()))

The caller copies the states and returns. One worker thread exchanges and computes the copies, in the order of
the calls, on a channel that never touches the job's process group.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from metricsync.adapter import MetricsSnapshot, as_dict, compute_dict
from metricsync.callsite import stack
from metricsync.comm import Channel, WorkerThread, background_channel_for, current_job, member_index, own_rank
from metricsync.errors import StateError, SyncTimeoutError, name_some
from metricsync.search import is_built_in

logger = logging.getLogger(__name__)

MOST_PENDING = 32
_GRACE_SECONDS = 2.0  # for a call that has just timed out to say why, or that is nearly done to finish
_RANDOM_FUNCTIONS = frozenset({
    "bernoulli", "bernoulli_", "exponential_", "multinomial", "normal", "normal_", "poisson", "rand",
    "randint", "randn", "random_", "randperm", "uniform_",
})  # fmt: skip
_TRAINER_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
# Lightning's precision plugins that make another dtype torch's default during each step.
_DTYPE_SWITCHING_PLUGINS = frozenset({
    "BitsandbytesPrecision", "DoublePrecision", "HalfPrecision", "TransformerEnginePrecision",
})  # fmt: skip
# The computes in these modules do not depend on the default dtype. Our own name their dtypes.
_DTYPE_SAFE_MODULES = ("metricsync.", "torchmetrics.aggregation")


class _ThisThread(threading.local):
    in_callback = False


_this_thread = _ThisThread()


def _is_worker_thread() -> bool:
    return isinstance(threading.current_thread(), WorkerThread)


def async_compute(
    metrics: Mapping[Any, nn.Module] | nn.Module, *, dst: int | None = None, reset: bool = False
) -> futures.Future[Any]:
    """A future of what `metricsync.compute` would return now, with its tensors on the CPU.

    Every rank must make the same calls in the same order, so a future's callback may not make one. The call
    waits only if `MOST_PENDING` earlier ones have yet to finish.

    Args:
        metrics: A metric, a collection, or a dict of those.
        dst: The one global rank that computes. The other ranks' futures give None.
        reset: Reset the metrics at the same moment, so that each update counts in exactly one future.
    """
    if _is_worker_thread() or _this_thread.in_callback:
        raise StateError(
            "async_compute was called from a future's callback, or from a compute() in the background, where "
            "its order among the other calls would differ between ranks. Make the call in the training loop."
        )
    named = as_dict(metrics)
    channel = background_channel_for(None)
    member_index(channel, dst)
    worker = current_job().worker(_Worker)
    worker.wait_for_room()
    snapshot = MetricsSnapshot(named)
    if (classes := _classes_that_use_the_default_dtype(snapshot)) and _trainer_switches_dtype():
        raise _default_dtype_error(classes, "this Trainer's precision changes that in every step")
    try:  # the worker starts last, or it would take the interpreter lock from the reset
        for module in named.values() if reset else ():
            module.reset()
    finally:
        call = functools.partial(_compute, snapshot, channel, dst, own_rank(), torch.get_default_dtype())
        future = worker.submit(call, [channel, *snapshot.channels] if channel else [])
    return future


def _compute(
    snapshot: MetricsSnapshot, channel: Channel | None, dst: int | None, rank: int, dtype: torch.dtype
) -> object:
    isolation = (
        _Isolation(snapshot) if any(map(_needs_isolation, snapshot.metrics)) else contextlib.nullcontext()
    )
    with torch.no_grad(), snapshot.ready_to_compute() as named, isolation:
        dtype_at_start = torch.get_default_dtype()
        values = compute_dict(named, channel, dst, rank)
    has_changed = {dtype_at_start, torch.get_default_dtype()} != {dtype}  # Fabric does so without notice
    if has_changed and (classes := _classes_that_use_the_default_dtype(snapshot)):
        raise _default_dtype_error(classes, "the program changed that while the call was pending")
    return values


def _trainer_switches_dtype() -> bool:
    """Whether the call comes from a Lightning Trainer with a precision such as "bf16-true"."""
    for frame in stack():
        if frame.f_globals.get("__name__") in _TRAINER_MODULES:
            plugin = getattr(frame.f_locals.get("self"), "precision_plugin", None)
            names = {cls.__name__ for cls in type(plugin).__mro__}
            if "FSDPPrecision" in names:
                return getattr(plugin, "precision", None) in ("16-true", "bf16-true")
            return bool(names & _DTYPE_SWITCHING_PLUGINS)
    return False


def _classes_that_use_the_default_dtype(snapshot: MetricsSnapshot) -> list[str]:
    classes = dict.fromkeys(type(metric) for metric in snapshot.metrics)
    return [cls.__name__ for cls in classes if not cls.compute.__module__.startswith(_DTYPE_SAFE_MODULES)]


def _default_dtype_error(classes: list[str], cause: str) -> StateError:
    """The default dtype belongs to the process, so the worker cannot keep the one that the call saw."""
    return StateError(
        f"The compute() of {name_some(classes)} may round to torch's default dtype, and {cause}. In the "
        "background, the value would depend on the moment. Use metricsync.compute for it, or a mixed "
        "precision such as 'bf16-mixed'."
    )


def _needs_isolation(metric: nn.Module) -> bool:
    """Of the built-in classes, only some for images draw random numbers in `compute`."""
    return not is_built_in(metric) or ".image." in type(metric).__module__


class _Isolation(TorchFunctionMode):
    """Keeps the code on this thread away from the training's process groups and random numbers."""

    def __init__(self, snapshot: MetricsSnapshot) -> None:
        super().__init__()
        self._classes = [type(metric).__name__ for metric in filter(_needs_isolation, snapshot.metrics)]
        self._generator = torch.Generator().manual_seed(0)
        if snapshot.generator_state is not None:
            self._generator.set_state(snapshot.generator_state)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if str(getattr(func, "__module__", "")).startswith("torch.distributed."):
            raise StateError(
                f"The compute() of {name_some(list(dict.fromkeys(self._classes)))} calls "
                f"torch.distributed.{name}, which cannot be done in the background. Use metricsync.compute."
            )
        if name in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


class _Future(futures.Future[object]):
    """It logs an error that nobody has read, once it is dropped or the job ends."""

    def __init__(self) -> None:
        super().__init__()
        self.report: weakref.finalize[..., _Future] | None = None
        self.set_running_or_notify_cancel()  # the other ranks count on this call, so it cannot be cancelled

    def add_done_callback(self, fn: Callable[[futures.Future[object]], object]) -> None:
        """If the future is done, the callback runs on this thread. It must be refused the same calls here."""
        outer, _this_thread.in_callback = _this_thread.in_callback, True
        try:
            super().add_done_callback(fn)
        finally:
            _this_thread.in_callback = outer

    def result(self, timeout: float | None = None) -> object:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if _is_worker_thread() and timeout is None and not self.done():
            raise StateError(
                "A future's callback waited for a later async_compute, which cannot start until the callback "
                "returns. Give the later future a callback of its own."
            )
        error = super().exception(timeout)
        if self.report:
            self.report.detach()
        return error

    def fail(self, error: BaseException) -> None:
        text = "Nobody read the error of an async_compute. %s: %s"
        self.report = weakref.finalize(self, logger.error, text, type(error).__name__, str(error))
        _failed.add(self)
        self.set_exception(error)


_failed: weakref.WeakSet[_Future] = weakref.WeakSet()


class _Worker:
    """Runs the calls one after another. The job starts it for the first call, and finishes it at its end."""

    def __init__(self) -> None:
        self._has_ended = False
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], _Future] | None] = queue.SimpleQueue()
        self._pending: deque[tuple[_Future, list[Channel]]] = deque()
        self._progress = threading.Condition()
        self._thread = WorkerThread("compute", self._run)
        self._thread.start()

    def wait_for_room(self) -> None:
        with self._progress:
            self._progress.wait_for(lambda: len(self._pending) < MOST_PENDING)

    def submit(self, call: Callable[[], object], channels: list[Channel]) -> _Future:
        self._pending.append((future := _Future(), channels))
        self._calls.put((call, future))
        return future

    def finish(self) -> None:
        """Wait for the pending calls, for one timeout at most, and fail those that are left.

        A rank that is failing waits only a moment. The others may be in a collective that ends only when this
        process does, and then they never make the calls.
        """
        if self._has_ended:
            return
        self._calls.put(None)
        channels = {channel for _, used in list(self._pending) for channel in used}
        try:
            timeout = 0 if _is_failing() else max((channel.timeout() for channel in channels), default=None)
            self._thread.join(None if timeout is None else timeout + _GRACE_SECONDS)
        finally:
            self._has_ended = True
            for future, _ in list(self._pending):
                with contextlib.suppress(futures.InvalidStateError):
                    future.fail(SyncTimeoutError("The job ended before this async_compute had finished."))
            for future in list(_failed):
                future.report and future.report()
            if self._thread.is_alive():
                for channel in channels:
                    channel.roll_call.leave()
                self._thread.join(_GRACE_SECONDS / 4)

    def _run(self) -> None:
        while not self._has_ended and (item := self._calls.get()):
            value, error = _outcome_of(item[0])
            with contextlib.suppress(futures.InvalidStateError):  # `finish` has given up on it
                item[1].set_result(value) if error is None else item[1].fail(error)
            del item, value, error  # now, so that a future that the caller has dropped reports its error
            with self._progress:
                self._pending.popleft()
                self._progress.notify_all()


def _outcome_of(call: Callable[[], object]) -> tuple[object, BaseException | None]:
    try:
        return call(), None
    except BaseException as error:  # SystemExit too, which would end the thread and leave later calls pending
        del call
        traceback.clear_frames(error.__traceback__)  # they hold the states
        return None, error


def _is_failing() -> bool:
    """Whether an exception, such as Ctrl-C, is what ends the job on this rank."""
    uncaught = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or uncaught
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, (GeneratorExit, StopIteration))
