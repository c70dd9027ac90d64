"""Finds the cases in which no merge equals one process, so that the user can be warned."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from metricsync.offer import IDLE, Result


def reasons(result: Result, window: int | None) -> Iterator[str]:
    """`window` is how many batches a Running parent keeps, if the metric has one."""
    active = [own for own in result.offers if not own.flags & IDLE]
    if window is not None and len(active) > 1 and sum(own.updates or 0 for own in active) > window:
        yield "Running keeps each rank's own last batches, which have no common order"
    if len({own.updates for own in active}) > 1:
        for index, state in enumerate(result.states):
            forms = [own.forms[index] for own in active] if state.reduction == "mean" else []
            if any(isinstance(form, Tensor) and not form.cpu().equal(forms[0].cpu()) for form in forms):
                yield (
                    f"state {state.name!r} is a mean of the ranks' means, and the ranks saw different "
                    "numbers of batches. Keep a sum and a count instead"
                )
