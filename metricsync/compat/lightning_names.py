"""Lightning's private names. They are reached through the Trainer, so both of its packages work."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from metricsync.compat import require
from metricsync.compat.python_names import Patches, copy_with, replaced

Trainer: TypeAlias = Any  # of either package
_Loader = TypeVar("_Loader")

PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")

# Methods of the logger connector.
BATCH_END = "on_batch_end"  # reads a step's values, after the last of its hooks
EPOCH_END_REACHED = "epoch_end_reached"  # before any hook of an epoch's end
EPOCH_END = "on_epoch_end"  # computes whatever the hooks have logged
# Methods of a loop's results.
LOG = "log"  # takes the options of `self.log` as keywords
ADD_VALUE = "update_metrics"  # called by `log`, once the key has an entry
READ_VALUES = "metrics"  # behind `trainer.callback_metrics`, the progress bar and the loggers
# Methods of an evaluation or prediction loop, in the order in which it calls them.
SET_UP_LOADERS = "setup_data"  # every rank calls it, and it returns early if the loaders are set up already
OPEN_LOADERS = "reset"  # this and the rest are skipped on a rank whose loaders are all empty
START_PASS = "on_run_start"
STEP = "_evaluation_step"
STORE_OUTPUTS = "_store_dataloader_outputs"  # computes one dataloader's entries
END_PASS = "on_run_end"
LIMITS = "_max_batches"  # an attribute of an evaluation loop
# Methods of the checkpoint connector.
DUMP_CHECKPOINT = "dump_checkpoint"
RESTORE_WEIGHTS = "restore_model"  # callbacks are given a checkpoint only in `fit`
# An attribute of the module.
ALLOW_EMPTY_LOADERS = "allow_zero_length_dataloader_with_multiple_devices"
# A method of the data connector.
ADD_SAMPLER = "_prepare_dataloader"


class LogOptions(NamedTuple):
    """How a key was logged. All but the last two fields are those of Lightning's `_Metadata`."""

    fx: str
    name: str
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    enable_graph: bool
    add_dataloader_idx: bool
    dataloader_idx: int | None
    metric_attribute: str | None
    reduce_fx: str
    sync_dist: bool
    is_tensor: bool  # or else a Metric


_METADATA_FIELDS = LogOptions._fields[:-2]
_EVALUATION_STEP_HOOKS = {
    hook.format(stage)
    for stage in ("validation", "test")
    for hook in ("{}_step", "on_{}_batch_start", "on_{}_batch_end")
}


def _package(trainer: Trainer) -> str:
    """'lightning.pytorch' or 'pytorch_lightning'."""
    module = next(cls for cls in type(trainer).__mro__[::-1] if cls.__name__ == "Trainer").__module__
    return module.partition(".trainer")[0]


def _require(trainer: Trainer, owner: object, *names: str) -> None:
    require(owner, names, _package(trainer).partition(".")[0])


def _imported(trainer: Trainer, module: str, name: str) -> Any:
    """A name as one of Lightning's modules sees it."""
    owner = sys.modules[f"{_package(trainer)}.{module}"]
    _require(trainer, owner, name)
    return getattr(owner, name)


def _result_class(trainer: Trainer, name: str) -> Any:
    return _imported(trainer, "trainer.connectors.logger_connector.result", name)


def checkpoint_connector(trainer: Trainer) -> object:
    _require(trainer, trainer, "_checkpoint_connector")
    _require(trainer, trainer._checkpoint_connector, DUMP_CHECKPOINT, RESTORE_WEIGHTS, "_loaded_checkpoint")
    return trainer._checkpoint_connector


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Empty unless a checkpoint is being restored."""
    return dict(trainer._checkpoint_connector._loaded_checkpoint)


def logger_connector(trainer: Trainer) -> object:
    _require(trainer, type(trainer), "_results")
    _require(trainer, trainer, "_logger_connector")
    _require(trainer, trainer._logger_connector, BATCH_END, EPOCH_END_REACHED, EPOCH_END)
    _require(trainer, _result_class(trainer, "_ResultCollection"), LOG, ADD_VALUE, READ_VALUES)
    for name in ("_Metadata", "_ResultMetric", "_Sync"):
        _result_class(trainer, name)
    return trainer._logger_connector


def data_parallel_group(trainer: Trainer) -> ProcessGroup | None:
    """The ranks across which the data differs, or None if that is all of them."""
    mesh = getattr(trainer.strategy, "device_mesh", None)  # that of ModelParallelStrategy
    if mesh is None or "data_parallel" not in (mesh.mesh_dim_names or ()):
        return None
    group: ProcessGroup = mesh.get_group("data_parallel")
    return group if group.size() < trainer.world_size else None


def containers_of(trainer: Trainer) -> dict[str, object]:
    """Everything that may hold metrics, under names that are equal on all ranks and from run to run."""
    containers, counts = {"": trainer.lightning_module}, Counter[str]()
    for container in (trainer.datamodule, *trainer.callbacks):
        if container is not None:
            name = type(container).__name__
            containers[f"{name}[{counts[name]}]" if counts[name] else name] = container
            counts[name] += 1
    return containers


def user_callbacks(trainer: Trainer) -> list[object]:
    """Those that may keep something from a step: all but progress bars, Lightning's own, and ours."""
    bar = _imported(trainer, "callbacks", "ProgressBar")
    return [
        callback
        for callback in trainer.callbacks
        if not isinstance(callback, bar)
        and not any(base.__module__.startswith("metricsync.") for base in type(callback).__mro__)
        and type(callback).__module__.partition(".")[0] not in PACKAGES
    ]


def watch_hooks(
    trainer: Trainer,
    patches: Patches,
    hook: str,
    before: Callable[[str | None], None] = lambda key: None,
    after: Callable[[str | None], None] = lambda key: None,
) -> None:
    """Have functions called around every call of a hook, with the callback's `state_key`, or None.

    None stands for the module. Lightning runs each hook inside `profiler.profile`, under a name that says
    whose it is. So patching that leaves the user's objects as they are, to be copied and pickled.
    """

    @contextlib.contextmanager
    def watched(profiling: contextlib.AbstractContextManager[object], owner: str) -> Iterator[object]:
        key = owner.removeprefix("[Callback]") if owner.startswith("[Callback]") else None
        before(key)
        with profiling as action:
            yield action
        after(key)

    def profile(
        method: Callable[[str], contextlib.AbstractContextManager[object]], action_name: str
    ) -> object:
        owner, _, name = action_name.rpartition(".")
        is_watched = name == hook and owner.startswith(("[Callback]", "[LightningModule]"))
        return watched(method(action_name), owner) if is_watched else method(action_name)

    patches.around(trainer.profiler, "profile", profile)


def callbacks_with_hook(trainer: Trainer, hook: str) -> list[str]:
    """The `state_key` of each callback that defines the hook."""
    return [
        callback.state_key
        for callback in trainer.callbacks
        if getattr(getattr(callback, hook), "__qualname__", None) != f"Callback.{hook}"
    ]


def module_class(trainer: Trainer) -> Any:
    return _imported(trainer, "core.module", "LightningModule")


def is_run_by(module: object, trainer: Trainer) -> bool:
    return getattr(module, "_trainer", None) is trainer


def as_tensors(trainer: Trainer, data: object) -> object:
    """The first half of `LightningModule.all_gather`: numbers and arrays become tensors on its device."""
    return _imported(trainer, "core.module", "convert_to_tensors")(data, trainer.lightning_module.device)


class Results:
    """The values that a loop has logged. By default, those of the running loop."""

    def __init__(self, trainer: Trainer, loop: Any = None) -> None:
        self.trainer, self.raw = trainer, (trainer if loop is None else loop)._results

    @property
    def dataloader(self) -> int | None:
        """The loader whose entries are read. None stands for the only one, and for the hooks' entries."""
        return self.raw.dataloader_idx  # type: ignore[no-any-return]

    @dataloader.setter
    def dataloader(self, index: int | None) -> None:
        self.raw.dataloader_idx = index

    def has_values(self) -> bool:
        return any(True for _ in self.raw.valid_items())

    def options(self, key: str) -> LogOptions:
        entry = self.raw[key]
        fields = {name: getattr(entry.meta, name) for name in _METADATA_FIELDS}
        fields["reduce_fx"] = entry.meta.reduce_fx.__name__
        return LogOptions(**fields, sync_dist=bool(entry.meta.sync.should), is_tensor=entry.is_tensor)

    def is_synced_tensor(self, key: str) -> bool:
        entry = self.raw[key]
        return bool(entry.is_tensor and entry.meta.sync.should and not entry.meta.sync.rank_zero_only)

    def is_synced_unasked(self, key: str) -> bool:
        """Whether this is a mean, minimum or maximum that evaluation steps log for the epoch.

        Those are synced without `sync_dist=True`, since that leaves a value that is already global as it is.
        A sum would be multiplied.
        """
        entry = self.raw[key]
        meta = entry.meta
        if not entry.is_tensor or meta.sync.should or meta.sync.rank_zero_only or meta.is_sum_reduction:
            return False
        return meta.on_epoch and meta.fx.partition(".")[0] in _EVALUATION_STEP_HOOKS

    def is_logged_on_step(self, key: str) -> bool:
        return bool(self.raw[key].meta.on_step)

    def group(self, key: str) -> ProcessGroup | None:
        """The key's `sync_dist_group`."""
        group: ProcessGroup | None = self.raw[key].meta.sync.group
        return group

    def has_data(self, key: str) -> bool:
        return bool(self.raw[key].update_count)

    def hide(self, key: str) -> None:
        """Keep an entry from being read until it gets a value."""
        self.raw[key].has_reset = True

    def add_unsynced(
        self, add_value: Callable[..., None], key: str, value: Tensor, batch_size: int
    ) -> Tensor:
        """Call ADD_VALUE without its all-reduce, and return this rank's value for the step."""
        entry = self.raw[key]
        sync = entry.meta.sync
        reduce, sync._fn = sync._fn, sync.no_op
        try:
            add_value(key, value, batch_size)
        finally:
            sync._fn = reduce
        return entry._forward_cache  # type: ignore[no-any-return]

    def synced_for_the_epoch(self) -> dict[str, ProcessGroup | None]:
        """The entries whose value for the epoch covers more than this rank, each with its own group."""
        found = {}
        for key, entry in self.raw.valid_items():
            if not entry.meta.on_epoch or entry.meta.sync.rank_zero_only:
                continue
            if self.is_synced_tensor(key):
                found[key] = self.group(key)
            elif self.is_synced_unasked(key) or (not entry.is_tensor and entry.value.sync_on_compute):
                found[key] = None
        return found

    def is_pending(self, key: str) -> bool:
        return self.raw[key]._computed is None

    def epoch_value(self, key: str) -> tuple[float, float]:
        """This rank's own value of a logged tensor, and its weight in a mean."""
        entry = self.raw[key]
        if not entry.meta.is_mean_reduction:
            return entry.value.item(), 1
        weight = entry.cumulated_batch_size.item()
        return entry.value.item() / (weight or 1), weight

    def metric(self, key: str, options: LogOptions) -> Metric:
        """The Metric behind a key that this rank may not have logged."""
        if key in self.raw and not self.raw[key].is_tensor:
            found: Metric = self.raw[key].value
            return found
        return self.trainer.lightning_module.get_submodule(options.metric_attribute)  # type: ignore[no-any-return]

    def set_epoch_value(
        self, key: str, options: LogOptions, value: float | Metric, compute: Callable[[Metric], object]
    ) -> None:
        """Give the key its final value, so that reading it needs no other rank."""
        entry = self._entry(key, options, value, None)
        is_shared = self.is_synced_tensor(key) or self.is_synced_unasked(key) or not entry.is_tensor
        if is_shared and not entry.meta.sync.rank_zero_only:
            entry.has_reset = False
            entry._computed = compute(value) if isinstance(value, Metric) else entry.value.new_tensor(value)

    @contextlib.contextmanager
    def split_values(
        self,
        cls: type[Metric],
        on_step: bool,
        compute: Callable[[Metric], object],
        split: Callable[[object], dict[str, object]],
    ) -> Iterator[None]:
        """Lightning reads one tensor for each key. In the block, a metric of this class has several keys.

        `split` takes the metric's value, and gives each key's tensor under a suffix for the logged name.
        """
        field, parts = "_forward_cache" if on_step else "_computed", {}
        for key, entry in self.raw.valid_items():
            meta = entry.meta
            if isinstance(entry.value, cls) and (meta.on_step if on_step else meta.on_epoch):
                if not on_step and entry._computed is None:
                    entry._computed = compute(entry.value)
                for suffix, part in split(getattr(entry, field)).items():
                    renamed = copy_with(meta, name=meta.name + suffix)
                    parts[key + suffix] = copy_with(entry, meta=renamed, **{field: part})
        originals = {key: self.raw[key] for key in parts if key in self.raw}
        self.raw.update(parts)
        try:
            yield
        finally:
            for key in parts.keys() - originals.keys():
                del self.raw[key]
            self.raw.update(originals)

    def set_step_value(self, key: str, options: LogOptions, value: float, group: object) -> None:
        entry = self._entry(key, options, value, group)
        if self.is_synced_tensor(key):
            entry.has_reset = False
            entry._forward_cache = entry.value.new_tensor(value)

    def _entry(self, key: str, options: LogOptions, value: float | Metric, group: object) -> Any:
        """The key's entry, which is made if only other ranks logged it."""
        if key not in self.raw:
            # Equal to what `log` would build, which refuses a key that comes again with other options.
            trainer, fields = self.trainer, {name: getattr(options, name) for name in _METADATA_FIELDS}
            meta = _result_class(trainer, "_Metadata")(**fields)
            meta.sync = _result_class(trainer, "_Sync")(
                trainer.strategy.reduce, options.sync_dist, _group=group
            )
            entry = _result_class(trainer, "_ResultMetric")(meta, options.is_tensor)
            self.raw[key] = entry.to(trainer.strategy.root_device)
            if isinstance(value, Metric):
                entry.value = value
        return self.raw[key]


class _Loop:
    def __init__(self, loop: Any, *names: str) -> None:
        _require(loop.trainer, loop, SET_UP_LOADERS, OPEN_LOADERS, START_PASS, "_combined_loader", *names)
        self.raw, self._trainer = loop, loop.trainer

    @property
    def loaders(self) -> list[Iterable[object]]:
        return list(self.raw._combined_loader.flattened)

    def _takes_iterator(self, step: str) -> bool:
        return (
            "dataloader_iter" in inspect.signature(getattr(self._trainer.lightning_module, step)).parameters
        )

    def reading(self, loaders: Sequence[Iterable[object]]) -> Patches:
        """An iterator made in the block keeps these loaders, while `trainer.val_dataloaders` is unchanged."""
        return replaced(self.raw._combined_loader, _flattened=loaders)


class EvaluationLoop(_Loop):
    """Lightning's loop for validation or for test."""

    def __init__(self, trainer: Trainer, stage: str) -> None:
        loops = {
            "fit": trainer.fit_loop.epoch_loop.val_loop,
            "validate": trainer.validate_loop,
            "test": trainer.test_loop,
        }
        super().__init__(loops[stage], STEP, STORE_OUTPUTS, END_PASS, LIMITS, "_results")
        _require(trainer, self.raw, "_seen_batches_per_dataloader")
        _require(trainer, trainer._logger_connector, "update_eval_step_metrics")
        self.name = "test" if stage == "test" else "validation"  # as in the names of its hooks

    @property
    def limits(self) -> list[float]:
        """How many batches the loop takes from each loader. Setting up the loaders makes a new list."""
        return self.raw._max_batches  # type: ignore[no-any-return]

    @limits.setter
    def limits(self, limits: list[float]) -> None:
        self.raw._max_batches = limits

    @property
    def mode(self) -> str:
        """That of its CombinedLoader."""
        return str(self.raw._combined_loader._mode)

    def count_passes(self) -> int:
        """How many loaders the loop reads one after another. Other modes read them all at once."""
        return len(self.loaders) if self.mode == "sequential" else 1

    def takes_iterator(self) -> bool:
        return self._takes_iterator(f"{self.name}_step")

    @contextlib.contextmanager
    def step_not_recorded(self) -> Iterator[None]:
        """A step in the block writes nothing to the loggers, and the loop does not count it."""
        progress, seen = self.raw.batch_progress.state_dict(), self.raw._seen_batches_per_dataloader.copy()
        with (
            replaced(self._trainer._logger_connector, update_eval_step_metrics=lambda step: None),
            replaced(self.raw, _seen_batches_per_dataloader=seen),
        ):
            yield
        self.raw.batch_progress.load_state_dict(progress)

    def mark_last_step(self) -> None:
        self.raw.batch_progress.is_last_batch = True


class PredictionLoop(_Loop):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.predict_loop, "_predict_step", "_predictions", "max_batches")
        _require(trainer, trainer._data_connector, ADD_SAMPLER)
        self.data_connector: object = trainer._data_connector

    def runs_in_other_processes(self) -> bool:
        launcher = _imported(self._trainer, "loops.prediction_loop", "_MultiProcessingLauncher")
        return isinstance(self._trainer.strategy.launcher, launcher)

    def has_writer(self) -> bool:
        writer = _imported(self._trainer, "callbacks", "BasePredictionWriter")
        return any(isinstance(callback, writer) for callback in self._trainer.callbacks)

    def takes_iterator(self) -> bool:
        return self._takes_iterator("predict_step")

    def step(self, batch: object, index: int) -> object:
        """Run one step with its hooks, and take its output out of the loop's list."""
        self.raw._predict_step(batch, index, 0, None)
        return self.raw._predictions[0].pop()


def broadcast_buffers_now(trainer: Trainer) -> None:
    """Make the broadcast with which DDP starts its first forward pass after training, if one is due."""
    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        require(model, ["_sync_buffers", "require_forward_param_sync"], "torch")
        model._sync_buffers()
        model.require_forward_param_sync = False


def metrics_about_to_be_reset(trainer: Trainer) -> list[Metric]:
    """The logged metrics whose epoch a resumed run will not continue."""
    loops = [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    loops += [trainer.fit_loop.epoch_loop] if trainer.is_last_batch else []
    entries = (entry for loop in loops for entry in loop._results.values())
    return [entry.value for entry in entries if not (entry.is_tensor or entry.has_reset)]


def _is_lightnings(value: object, name: str) -> bool:
    cls = type(value)
    return cls.__name__ == name and cls.__module__.partition(".")[0] in PACKAGES


def is_lightning_sampler(sampler: object) -> bool:
    """Whether Lightning made this DistributedSampler out of a user's sampler."""
    names = ("DistributedSamplerWrapper", "UnrepeatedDistributedSamplerWrapper")
    return any(_is_lightnings(sampler, name) for name in names)


def keys_to_shard(sampler: Any) -> tuple[str, list[object]]:
    """The name of the user's sampler inside Lightning's, and the keys that it gave in this epoch."""
    require(sampler.dataset, ["_sampler", "_sampler_list"], type(sampler).__module__.partition(".")[0])
    return type(sampler.dataset._sampler).__name__, sampler.dataset._sampler_list or []


def is_fabric_loader(loader: object) -> bool:
    return _is_lightnings(loader, "_FabricDataLoader")


def inside_fabric_loader(loader: Any) -> object:
    require(loader, ["_dataloader", "_num_iter_calls"], type(loader).__module__.partition(".")[0])
    return loader._dataloader


def fabric_loader_around(loader: _Loader, inner: object) -> _Loader:
    return copy_with(loader, _dataloader=inner)
