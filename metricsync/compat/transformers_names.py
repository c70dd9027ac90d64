"""What `attach` relies on in transformers' Trainer, and in the libraries that run inside its evaluation."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchmetrics import Metric, MetricCollection
from transformers import Trainer
from transformers import trainer as trainer_module
from transformers.trainer_pt_utils import EvalLoopContainer, nested_concat

from metricsync.compat import require
from metricsync.compat.python_names import Patches, replaced

# torchmetrics reads this attribute once in each update, before the class's own code, and nowhere else.
_READ_BY_UPDATE = "_enable_grad"


def verify(trainer: Trainer) -> None:
    names = ["evaluation_loop", "prediction_step", "gather_function", "callback_handler", "get_tp_size"]
    require(trainer, names, "transformers")
    require(trainer.args, ["average_tokens_across_devices", "include_for_metrics"], "transformers")


def ranks_sharing_a_batch(trainer: Trainer) -> int:
    """More than one under tensor, context or sequence parallelism."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    return max(trainer.get_tp_size(), parallelism.non_data_parallel_size if parallelism else 1)


def uses_legacy_loop(trainer: Trainer) -> bool:
    """transformers 4 has a second loop, which does not go through `evaluation_loop`."""
    return getattr(trainer.args, "use_legacy_prediction_loop", False)


class _Container(EvalLoopContainer):
    """Joins batches as a merge sort does.

    The base class copies all earlier rows for each new batch, and `attach` gives it every rank's batches.
    """

    def __init__(self, finish: Callable[[Any], Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._finish = finish
        self._runs: list[tuple[int, Any]] = []  # how many batches each has joined, and their tensors

    def add(self, tensors: Any) -> None:
        batches = 1
        while self.do_nested_concat and self._runs and self._runs[-1][0] == batches:
            batches, tensors = 2 * batches, nested_concat(self._runs.pop()[1], tensors, self.padding_index)
        self._runs.append((batches, tensors))

    def to_cpu_and_numpy(self) -> None:
        while self._runs:
            super().add(self._runs.pop(0)[1])
        super().to_cpu_and_numpy()

    def get_arrays(self) -> Any:
        self.to_cpu_and_numpy()
        return self._finish(self.arrays)


def finishing_arrays(finish: Callable[[Any], Any]) -> Patches:
    """Have the Trainer's loop pass each thing that it has collected through `finish`, before any use."""
    require(trainer_module, ["EvalLoopContainer"], "transformers")
    return replaced(trainer_module, EvalLoopContainer=functools.partial(_Container, finish))


def dispatching_whole_batches(dispatcher: object) -> Patches:
    """Have Accelerate's dispatcher give every rank each batch of rank 0's loader, unjoined and unpadded."""
    require(dispatcher, ["split_batches", "slice_fn", "_drop_last"], "accelerate")
    return replaced(dispatcher, split_batches=True, _drop_last=True, slice_fn=lambda batch, *_, **__: batch)


class _Mark:
    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


def mark_until_reset(metric: Metric) -> None:
    """Leave a mark that `reset` removes and a pickle lacks. Its place holds the last value of `forward`."""
    vars(metric)["_forward_cache"] = _Mark()


def is_marked(metric: Metric) -> bool:
    return isinstance(vars(metric)["_forward_cache"], _Mark)


@contextlib.contextmanager
def watching_updates(notice: Callable[[Metric | MetricCollection], None]) -> Iterator[None]:
    """Call `notice` before any metric or collection takes data on this thread, whether it is bound or not.

    Each instance has its own `update`, made when it was built, so patching that on the class would miss it.
    """
    thread = threading.get_ident()

    def noticing(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(module: Metric | MetricCollection, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                notice(module)
            return method(module, *args, **kwargs)

        return run

    read = noticing(lambda metric: vars(metric)[_READ_BY_UPDATE])
    hook = property(read, lambda metric, value: vars(metric).update({_READ_BY_UPDATE: value}))
    with Patches() as patches:
        if _READ_BY_UPDATE not in vars(Metric):
            setattr(Metric, _READ_BY_UPDATE, None)
            patches.callback(delattr, Metric, _READ_BY_UPDATE)
        patches.replace(Metric, _READ_BY_UPDATE, hook)
        # `forward` resets the states before it updates, and a collection updates only its groups' leaders.
        patches.replace(Metric, "forward", noticing(Metric.forward))
        patches.replace(MetricCollection, "update", noticing(MetricCollection.update))
        yield
