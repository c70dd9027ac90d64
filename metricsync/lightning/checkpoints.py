"""Metrics in Lightning's checkpoints: every rank's states on request, and never a class of ours."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from metricsync import settings
from metricsync.adapter import without_bindings
from metricsync.checkpoint import StagedLoad, save_states
from metricsync.compat import lightning_names
from metricsync.errors import StateError, SyncError, name_some
from metricsync.lightning.discovery import holders_of
from metricsync.search import find_metrics, metrics_in

STATES_KEY = "metric_states"
# A save cannot know whether the other ranks are making it too, so it waits only so many seconds for them.
_PATIENCE_AFTER_AN_EXCEPTION = 3.0
_PATIENCE_OF_THE_WRITER = 10.0


def keep_bindings_out_of_checkpoints(trainer: Any) -> None:
    """A metric among the hyperparameters is pickled whole, and must load where metricsync is not installed.

    This outlasts the run, as the bindings do. A callback's hook would miss saves with weights_only=True.
    """
    connector = lightning_names.checkpoint_connector(trainer)
    dump = getattr(connector, lightning_names.DUMP_CHECKPOINT)
    if getattr(dump, "func", None) is not _dump_without_bindings:
        vars(connector)[lightning_names.DUMP_CHECKPOINT] = functools.partial(_dump_without_bindings, dump)


def _dump_without_bindings(dump: Any, /, *args: Any, **kwargs: Any) -> Any:
    return without_bindings(dump(*args, **kwargs))


def add_states(trainer: Any, checkpoint: dict[str, Any], timeout: float | None) -> None:
    """Add every rank's states or, if some rank does not come, warn and let the save go on without them."""
    # Lightning saves before it resets the logged metrics of a finished epoch, and not again on resuming.
    finished = lightning_names.metrics_about_to_be_reset(trainer)
    as_if_reset = {id(inner) for metric in finished for inner in metrics_in(metric)}
    configured = settings.current.timeout
    settings.configure(timeout=_patience(trainer, timeout))
    try:
        checkpoint[STATES_KEY] = save_states(find_metrics(holders_of(trainer)), as_if_reset)
    except SyncError as error:
        if isinstance(error, StateError) and not trainer.interrupted:  # every rank came, and raises this
            raise
        warnings.warn(
            "This checkpoint is saved without the metrics' states, because not every rank could add its "
            f"own: {str(error).splitlines()[0]}",
            stacklevel=2,
        )
    finally:
        settings.configure(timeout=configured)


def _patience(trainer: Any, timeout: float | None) -> float | None:
    configured = settings.current.timeout
    if trainer.interrupted:
        return min(_PATIENCE_AFTER_AN_EXCEPTION, timeout or configured or _PATIENCE_AFTER_AN_EXCEPTION)
    if trainer.is_global_zero:
        return timeout or min(_PATIENCE_OF_THE_WRITER, configured or _PATIENCE_OF_THE_WRITER)
    return timeout or configured  # these ranks would wait for the writer in Lightning's barrier anyway


def start_loading(trainer: Any, checkpoint: dict[str, Any]) -> StagedLoad | None:
    """Load the states of the metrics that exist by now. The others' are kept for when they are made."""
    if STATES_KEY not in checkpoint:
        warnings.warn(
            "The checkpoint has no metric states, so the metrics start from what they hold now. It was saved "
            "without save_states=True, or by one rank alone.",
            stacklevel=2,
        )
        return None
    load = StagedLoad(checkpoint[STATES_KEY])
    load.load_into(holders_of(trainer))
    return load


def finish_loading(trainer: Any, load: StagedLoad) -> None:
    holders = holders_of(trainer)
    load.load_into(holders)
    facts = []
    if unclaimed := load.unclaimed():
        facts.append(f"its states of {name_some(unclaimed)} are dropped, as no such metric exists yet")
    if unsaved := load.unsaved(holders):
        facts.append(f"it has no state for {name_some(unsaved)}")
    if facts:
        warnings.warn(f"The checkpoint is of other metrics: {', and '.join(facts)}.", stacklevel=2)
