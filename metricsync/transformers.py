"""`attach`: the Hugging Face Trainer's `evaluate` and `predict` give the numbers of one process.

>>> metricsync.transformers.attach(trainer)
>>> trainer.evaluate()

The Trainer's own evaluation loop still runs, since it prepares FSDP and DeepSpeed. In each step every rank
runs the model on its own batch, and the ranks exchange the outputs. The loop is then handed those outputs one
batch at a time. So it sees what it would see in one process, and has nothing left to pad, gather or trim.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import BootStrapper
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from metricsync.adapter import bound_of, compute, uncounted, wrap
from metricsync.callsite import stack
from metricsync.comm import channel_for, rank_and_size
from metricsync.compat import accelerate_names, transformers_names
from metricsync.compat.python_names import Patches, replaced
from metricsync.compat.torch_names import pytree
from metricsync.compat.torchmetrics_names import updates_undone
from metricsync.data import Epoch, ShardSampler, Step
from metricsync.errors import MismatchError, name_ranks
from metricsync.gather import all_cat, all_gather
from metricsync.keyed import Estimate
from metricsync.matching import share
from metricsync.search import metrics_in
from metricsync.wire import record

__all__ = ["attach"]

_Trainer = TypeVar("_Trainer", bound=Trainer)
_Metrics = Metric | MetricCollection | nn.ModuleDict | Mapping[str, Metric | MetricCollection]
_Update = Callable[[Any, Any, Any, Any], object]
_MOST_LOGGED_ELEMENTS = 100  # of one tensor: enough for a value per class, and too few for a curve
_GIVE_IT_EVERYTHING = (
    "Every rank has all the predictions there, and after attach its metrics do not sync. Update them with "
    "all the rows, as in one process."
)


def attach(trainer: _Trainer, metrics: _Metrics | None = None, update: _Update | None = None) -> _Trainer:
    """Make a Trainer's `evaluate` and `predict` count each sample once, on any number of ranks.

    >>> def update(metrics, inputs, logits, labels):
    ...     metrics.update(logits[:, :-1], labels[:, 1:])
    >>> attach(trainer, MetricCollection({"perplexity": Perplexity(ignore_index=-100)}), update)
    >>> trainer.evaluate()["eval_perplexity"]

    Every rank must call this. It changes the Trainer in place and returns it. Training is not affected, and a
    pickle or a copy of the Trainer is not attached. A second call replaces the metrics, if it gives any.

    Args:
        metrics: A Metric, a MetricCollection or a dict of them. They are moved to the Trainer's device and
            reset when an evaluation starts, and their values are logged beside the loss.
        update: Called as `update(metrics, inputs, logits, labels)` with each of this rank's own batches. The
            logits have been through the Trainer's `preprocess_logits_for_metrics`, if it has one.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach got a {type(trainer).__name__}. Pass a transformers.Trainer.")
    if (metrics is None) != (update is None) or not (update is None or callable(update)):
        raise TypeError("Give attach both metrics and update(metrics, inputs, logits, labels), or neither.")
    transformers_names.verify(trainer)
    _require_data_parallel(trainer)
    for module in _by_name(metrics).values():
        wrap(module)
    earlier = vars(trainer).get("evaluation_loop")
    attachment = earlier.attachment if isinstance(earlier, _Override) else _Attachment(trainer)
    if metrics is not None:
        attachment.metrics, attachment.update = metrics, update
    return trainer


def _require_data_parallel(trainer: Trainer) -> None:
    if transformers_names.ranks_sharing_a_batch(trainer) > 1:
        raise ValueError(
            "attach needs each rank to run its own batches, and under tensor, context or sequence "
            "parallelism several ranks share one. Evaluate with metricsync.lockstep on the data-parallel "
            "group instead."
        )
    if transformers_names.uses_legacy_loop(trainer):
        raise ValueError("attach does not work with use_legacy_prediction_loop=True. Remove that argument.")
    if trainer.args.world_size != (ranks := rank_and_size(None)[1]):
        raise ValueError(
            f"The Trainer has a world size of {trainer.args.world_size}, and torch.distributed has {ranks}. "
            "Launch the job with torchrun or accelerate launch, on gloo or NCCL."
        )


def _by_name(metrics: _Metrics | None) -> dict[str, Any]:
    """A collection names its own values, so its name is empty."""
    if isinstance(metrics, (Metric, MetricCollection)):
        return {"": metrics}
    members = metrics.values() if isinstance(metrics, (Mapping, nn.ModuleDict)) else [metrics]
    if metrics is not None and not all(isinstance(member, (Metric, MetricCollection)) for member in members):
        raise TypeError(
            f"attach got a {type(metrics).__name__} as metrics. Pass a Metric, a MetricCollection or a dict "
            "that holds only those. A compute_metrics function goes to the Trainer itself."
        )
    return {} if metrics is None else dict(metrics.items())


class _Override:
    """Calls `ours(method, ...)` in the place of a Trainer's method, and is pickled as the method itself."""

    def __init__(self, attachment: _Attachment, ours: Callable[..., Any], method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self.attachment, self._ours, self.method = attachment, ours, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(self.method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)  # `compute_metrics` may be an object with state

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.method.__reduce__()


class _Attachment:
    """Overrides the Trainer's three ways into an evaluation. All other changes last for one call."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.metrics: _Metrics | None = None
        self.update: _Update | None = None
        self._on_all_data: _MetricsOnAllData | None = None  # while a call is running
        self._loop: _Loop | None = None
        overrides = {"evaluate": self._run, "predict": self._run, "evaluation_loop": self._run_loop}
        for name, ours in overrides.items():
            setattr(trainer, name, _Override(self, ours, getattr(trainer, name)))

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[_MetricsOnAllData]:
        """It spans more than the loop, because a subclass may call `compute_metrics` after that."""
        trainer = self.trainer
        with Patches() as patches:
            if self._on_all_data is None:  # else this is an inner call, as for one of several data sets
                patches.replace(self, "_on_all_data", _MetricsOnAllData(patches))
                for name in ("get_eval_dataloader", "get_test_dataloader"):
                    patches.around(trainer, name, self._make_loader)
            if not (trainer.compute_metrics is None or isinstance(trainer.compute_metrics, _Override)):
                trainer.compute_metrics = _Override(self, self._compute_metrics, trainer.compute_metrics)
                patches.callback(self._restore_compute_metrics)
            assert self._on_all_data is not None
            yield self._on_all_data

    def _restore_compute_metrics(self) -> None:
        if isinstance(self.trainer.compute_metrics, _Override):  # else a callback has assigned another
            self.trainer.compute_metrics = self.trainer.compute_metrics.method

    def _make_loader(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The Trainer uses its training's settings here, and these two would drop or reorder samples.
        with replaced(self.trainer.args, dataloader_drop_last=False, dataloader_in_order=True):
            return method(*args, **kwargs)

    def _compute_metrics(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._loop is not None and "compute_result" in kwargs:
            kwargs["compute_result"] = self._loop.is_at_last_batch
        with self._on_all_data.watching() if self._on_all_data else contextlib.nullcontext():
            return function(*args, **kwargs)

    def _run_loop(self, method: Callable[..., Any], /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        positional = ("description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")
        options = dict(zip(positional, args)) | kwargs
        named = _by_name(self.metrics)
        for module in named.values():
            module.to(self.trainer.args.device).reset()
        update = self.update and functools.partial(self.update, self.metrics)
        loop = _Loop(self.trainer, dataloader, update, options.get("description") == "Prediction")
        with self._evaluating() as on_all_data, replaced(self, _loop=loop), loop.installed():
            output: EvalLoopOutput = method(loop, *args, **kwargs)
            on_all_data.require_equal_states()
        if output.num_samples and not loop.samples:
            raise TypeError(
                f"{type(self.trainer).__name__}.evaluation_loop did not call prediction_step on the batches "
                "of its loader, so attach cannot count them. Use metricsync.lockstep in that loop instead."
            )
        if loop.has_updated:
            values = compute(named)
            if isinstance(self.metrics, Metric) and not isinstance(values[""], Mapping):
                values = {type(self.metrics).__name__: values[""]}
            prefix = options.get("metric_key_prefix", "eval")
            output = output._replace(metrics=_with_values(output.metrics or {}, values, prefix))
        return output._replace(num_samples=loop.samples)


@record
class _BatchOutput(NamedTuple):
    """What a rank tells the others about a real batch. It has only what the Trainer's loop would collect."""

    samples: int
    loss: Tensor | None
    was_updated: bool
    logits: Any = None
    labels: Any = None
    inputs: Any = None
    indices: list[int] | None = None


class _Loop:
    """One evaluation. It is the loader that the Trainer's loop reads, and has the real one's attributes.

    It yields once for each real batch of any rank. In a step's first call of `prediction_step` all ranks run
    the model and exchange their outputs. That call and the following ones each return one rank's.
    """

    def __init__(
        self, trainer: Trainer, loader: Any, update: Callable[..., object] | None, is_prediction: bool
    ) -> None:
        self._trainer, self._loader, self._update = trainer, loader, update
        self._is_prediction, self._preprocess = is_prediction, trainer.preprocess_logits_for_metrics
        self._step, self._is_last_step = Step(None), False
        self._outputs: deque[_BatchOutput] = deque()  # of this step, from the one that the loop is handling
        self._losses: Tensor | None = None  # one for each sample of that batch, until the loop gathers them
        self._indices: list[int] = []
        self._iterators = contextlib.ExitStack()
        self.samples, self.has_updated = 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._trainer.callback_handler.eval_dataloader = self._loader
        self._iterators.close()  # a subclass may have looked at a first batch
        return self._iterators.enter_context(contextlib.closing(self._batches()))

    @property
    def is_at_last_batch(self) -> bool:
        return self._is_last_step and len(self._outputs) <= 1

    @property
    def _has_all_rows(self) -> bool:
        """Whether a gather has nothing to add: all ranks hold the same batch, or there is only one rank."""
        return bool(self._outputs) or self._trainer.args.world_size == 1

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with Patches() as patches, self._iterators:
            patches.around(trainer, "prediction_step", self._prediction_step)
            patches.replace(trainer, "preprocess_logits_for_metrics", None)  # it runs before the exchange
            patches.replace(trainer, "gather_function", self._gather_real_rows)
            patches.around(trainer.callback_handler, "on_prediction_step", self._on_prediction_step)
            patches.enter_context(transformers_names.finishing_arrays(self._in_data_set_order))
            yield

    def _in_data_set_order(self, collected: Any) -> Any:
        """Undo a sampler's shuffling or grouping by length, in each array with a row for each sample."""
        indices = np.array(self._indices)
        if not self._trainer.args.eval_do_concat_batches or (np.diff(indices) >= 0).all():
            return collected
        order = np.argsort(indices, kind="stable")
        return pytree.tree_map_only(
            np.ndarray, lambda rows: rows[order] if rows.shape[:1] == order.shape else rows, collected
        )

    def _batches(self) -> Generator[Any, None, None]:
        accelerator = self._trainer.accelerator
        with Patches() as patches, contextlib.closing(_steps(self._loader)) as steps:
            # Accelerate's gathers need equal shapes on all ranks, which the last step does not have.
            patches.replace(accelerator, "gather_for_metrics", self._gather_real_rows)
            patches.replace(accelerator, "gather", self._gather)
            patches.around(accelerator, "pad_across_processes", self._pad_across_processes)
            step = next(steps, None)
            while step is not None:
                self._step, step = step, next(steps, None)
                self._is_last_step = step is None
                self._outputs, self._losses = deque(), None
                yield copy.copy(self._step.batch)
                while len(self._outputs) > 1:
                    self._outputs.popleft()
                    yield copy.copy(self._step.batch)
            self._outputs.clear()

    def _prediction_step(
        self,
        method: Callable[..., Any],
        /,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        if not self._outputs:
            with self._running_model():
                loss_only = prediction_loss_only and self._update is None
                loss, logits, labels = method(model, copy.copy(inputs), loss_only, *args, **kwargs)
            is_collected = not prediction_loss_only
            finish = functools.partial(self._finish_own_batch, inputs, loss, logits, labels, is_collected)
            by_rank = share(channel_for(None), "the Trainer's evaluation step", finish)
            self._outputs.extend(output for output in by_rank.values() if output is not None)
        output = self._outputs[0]
        self.samples += output.samples
        self.has_updated |= output.was_updated
        self._indices += output.indices or ()
        self._losses = None if output.loss is None else output.loss.repeat(output.samples)
        if output.inputs is not None:
            inputs.update(output.inputs)  # the loop reads them again after this call
        return output.loss, output.logits, output.labels

    @contextlib.contextmanager
    def _running_model(self) -> Iterator[None]:
        arguments = self._trainer.args
        with Patches() as patches:
            if arguments.world_size > 1:  # it would divide this batch's loss by all ranks' tokens
                patches.replace(arguments, "average_tokens_across_devices", False)
            if self._update is not None:
                patches.replace(arguments, "prediction_loss_only", False)
            if not self._step.real:
                patches.enter_context(uncounted())
                patches.enter_context(_unbound_updates_undone())
            yield

    @torch.no_grad()
    def _finish_own_batch(
        self, inputs: Any, loss: Tensor | None, logits: Any, labels: Any, is_collected: bool
    ) -> _BatchOutput | None:
        step, arguments = self._step, self._trainer.args
        if logits is not None and self._preprocess is not None:
            with uncounted(not step.real):  # fillers too, in case it holds a collective
                logits = self._preprocess(logits, labels)
        if not step.real:
            return None
        update = None if self._is_prediction and labels is None else self._update
        if update is not None:
            update(inputs, logits, labels)
        samples = len(step.keys) if step.has_key_for_each_sample else find_batch_size(inputs) or 1
        output = _BatchOutput(samples, loss, update is not None)
        if not is_collected:
            return output
        indices = [key for key in step.keys if isinstance(key, int) and step.has_key_for_each_sample]
        return output._replace(
            logits=logits,
            labels=labels,
            inputs=inputs if "inputs" in arguments.include_for_metrics else None,
            indices=indices,
        )

    def _gather(self, tensor: Any) -> Any:
        return tensor if self._has_all_rows else all_cat(tensor)

    def _gather_real_rows(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._has_all_rows:
            # The loop first gathers a batch's loss, which it has repeated as often as a full batch has rows.
            losses, self._losses = self._losses, None
            return input_data if losses is None else losses
        # A subclass is gathering something of its own, while each rank runs its own batch.
        own = input_data if self._step.real else None
        if use_gather_object:
            return [item for items in all_gather(own) for item in items or ()]
        return all_cat(own)

    def _pad_across_processes(
        self, method: Callable[..., Any], /, tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return tensor if self._has_all_rows else method(tensor, *args, **kwargs)

    def _on_prediction_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Callbacks hear of each step once, so that a progress bar ends at the loader's length."""
        return self._trainer.control if len(self._outputs) > 1 else method(*args, **kwargs)


def _steps(loader: Any) -> Generator[Step, None, None]:
    """This rank's steps. By step and then by rank, the real ones are the batches of one process."""
    if not accelerate_names.is_dispatcher(loader) or loader.split_batches:
        epoch = Epoch(loader, ordered=True)
        yield from (step._replace(real=False) if epoch.repeats_an_earlier_rank else step for step in epoch)
        return
    # A dispatcher joins a batch for each rank and cuts them anew. That fails if their widths differ, and the
    # last ones come out at other sizes, which changes a loss that is a mean over tokens.
    rank, ranks = rank_and_size(None)
    with transformers_names.dispatching_whole_batches(loader):
        batches = (step.batch for step in Epoch(loader))
        while turn := list(itertools.islice(batches, ranks)):
            yield Step(turn[rank]) if rank < len(turn) else Step(turn[0], real=False)


@contextlib.contextmanager
def _unbound_updates_undone() -> Iterator[None]:
    """`uncounted` reaches only bound metrics, but a plain one would sync a filler's rows too."""

    def undo_later(module: Metric | MetricCollection) -> None:
        undo.enter_context(updates_undone([metric for metric in metrics_in(module) if not bound_of(metric)]))

    with contextlib.ExitStack() as undo, transformers_names.watching_updates(undo_later):
        yield


class _MetricsOnAllData:
    """Keeps the metrics that `compute_metrics` updates from syncing, since each rank gives them all the data.

    A metric that it only computes was updated elsewhere with this rank's share, and syncs as usual.
    """

    def __init__(self, evaluation: contextlib.ExitStack) -> None:
        self._evaluation = evaluation
        self._updated: set[int] = set()  # ids, since `==` on a Metric builds another
        # By id and state: the state's full name, and its checksum when the metric would last have synced.
        self._checksums: dict[tuple[int, str], tuple[str, float]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run `compute_metrics` in this block."""
        with Patches() as patches:
            if channel_for(None) is not None:
                patches.enter_context(transformers_names.watching_updates(self._note_update))
                patches.replace(ShardSampler, "__iter__", _refuse_shard_sampler)
            yield

    def require_equal_states(self) -> None:
        """Refuse a `compute_metrics` that shards the rows itself, and counts on its metrics to sync."""
        own, self._checksums = list(self._checksums.values()), {}
        by_rank = share(channel_for(None), "the check of compute_metrics", lambda: own)
        for rank, checksums in by_rank.items():
            if [name for name, _ in checksums] != [name for name, _ in by_rank[0]]:
                continue  # some ranks compute more than others, as for a plot on rank 0
            for (name, checksum), (_, first) in zip(checksums, by_rank[0]):
                # Accelerators add in no fixed order, so equal data gives only nearly equal sums.
                if not np.isclose(checksum, first, rtol=1e-4, equal_nan=True):
                    raise MismatchError(
                        f"compute_metrics left different values in {name} on {name_ranks([0, rank])}. "
                        f"{_GIVE_IT_EVERYTHING}"
                    )

    def _note_update(self, module: Metric | MetricCollection) -> None:
        members = metrics_in(module)
        # A BootStrapper draws at random for its members, and updates them without an update of its own.
        callers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "update")
        is_random = any(isinstance(metric, BootStrapper) for metric in [*members, *callers])
        for metric in members:
            transformers_names.mark_until_reset(metric)
            if id(metric) not in self._updated:
                self._updated.add(id(metric))
                self._evaluation.callback(_NoSync(metric, bool if is_random else self._note_states).release)

    def _note_states(self, metric: Metric) -> None:
        for name, state in metric.metric_state.items() if metric.sync_on_compute else ():
            self._checksums[id(metric), name] = f"{type(metric).__name__}.{name}", _checksum(state)


class _NoSync:
    """A metric's `distributed_available_fn` while it holds all the data. It is pickled as the original.

    That is for the rest of the evaluation, and afterwards until the metric is reset.
    """

    def __init__(self, metric: Metric, instead_of_sync: Callable[[Metric], object]) -> None:
        original = metric.distributed_available_fn
        self._original: Callable[[], bool] = original._original if isinstance(original, _NoSync) else original
        self._metric = metric
        self._instead_of_sync: Callable[[Metric], object] | None = instead_of_sync
        metric.distributed_available_fn = self

    def __call__(self) -> bool:
        if self._instead_of_sync is not None:
            if self._original():
                self._instead_of_sync(self._metric)
            return False
        if transformers_names.is_marked(self._metric):
            return False
        self._metric.distributed_available_fn = self._original
        return self._original()

    def release(self) -> None:
        self._instead_of_sync = None
        if self._metric.update_called:  # `forward` has overwritten the mark
            transformers_names.mark_until_reset(self._metric)
        self()

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (self._original,)


def _checksum(state: object) -> float:
    """The weights vary in sign, or else two large shards of one data set would have nearly the same sum."""
    tensors = (leaf.detach().flatten() for leaf in pytree.tree_leaves(state) if isinstance(leaf, Tensor))
    rows = (tensor.cpu().double().nan_to_num(0, 0, 0).numpy() for tensor in tensors)
    return float(sum(row @ np.cos(np.arange(len(row))) for row in rows))


def _refuse_shard_sampler(sampler: ShardSampler) -> NoReturn:
    raise MismatchError(f"compute_metrics reads a ShardSampler. {_GIVE_IT_EVERYTHING}")


def _with_values(log: dict[str, float], values: dict[str, Any], prefix: str) -> dict[str, float]:
    for name, number in _flatten("", values):
        key = name if name.startswith(f"{prefix}_") else f"{prefix}_{name}"
        if key in log:
            raise ValueError(f"Two values would be logged as {key!r}. Give the attached metric another name.")
        log[key] = number
    return log


def _flatten(name: str, value: object) -> Iterator[tuple[str, float]]:
    """A value as named numbers, which is all that the Trainer's loggers take: `f1_0`, `f1_1` and so on."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        if math.prod(value.shape) > _MOST_LOGGED_ELEMENTS:
            warnings.warn(
                f"{name!r} has more than {_MOST_LOGGED_ELEMENTS} elements, so it is not logged. Read it with "
                "compute() on every rank after the evaluation.",
                stacklevel=2,
            )
            return
        value = value.tolist()
    if isinstance(value, (Mapping, list, tuple)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}_{key}" if name else str(key), part)
    elif isinstance(value, Estimate):
        yield from _flatten(name, value.value)
        yield from _flatten(f"{name}_stderr", value.stderr)
    elif isinstance(value, (int, float)):
        yield name, value
