"""`Resumable`: every rank's metric state in a checkpoint, to be resumed on any number of ranks.

>>> state = Resumable(metrics).state_dict()  # on every rank; any one of them can then save it
>>> Resumable(metrics).load_state_dict(torch.load(path, weights_only=True))

A checkpoint has one part for each rank that saved it (`save.py`), under each metric's path (`format.py`).
`load.py` checks that it is of these metrics, and works out this rank's share.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from metricsync.checkpoint.load import StagedLoad
from metricsync.checkpoint.save import save_states


class Resumable:
    """Saves and restores the state of every metric in a module.

    It has the two methods that `torch.distributed.checkpoint` and Accelerate's `register_for_checkpointing`
    look for. It holds nothing but the metrics: save the module's parameters as you do now.

    Args:
        module: A Metric, a MetricCollection, any module that holds metrics, or a dict of those.
    """

    def __init__(self, module: nn.Module | dict[Any, nn.Module]) -> None:
        if not isinstance(module, (nn.Module, dict)):
            raise TypeError(
                f"Resumable got a {type(module).__name__}. Pass a Metric, a MetricCollection, an nn.Module "
                "or a dict of those."
            )
        self._containers = {"": module}

    def state_dict(self) -> dict[str, Any]:
        """Every rank's states, as plain data that is the same on all ranks. Every rank must call this."""
        return save_states(self._containers)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Replace the metrics' states with this rank's share of the checkpoint.

        Every rank must load the same checkpoint, though none waits for another. A checkpoint that is
        refused raises a SyncError and changes nothing.
        """
        StagedLoad(state_dict).load_all(self._containers)
