"""One message from every rank to every rank, or one rank's error on all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from metricsync.comm import Group, channel_for, own_rank
from metricsync.errors import StateError, by_rank
from metricsync.matching import gather_in_call_order


def tell_all(label: str, group: Group, make_message: Callable[[], object]) -> dict[int, Any]:
    """Each rank's message, by global rank. Every rank must come with the same label.

    A rank on which `make_message` fails raises that error, and the others raise a StateError that quotes it.
    """
    channel = channel_for(group)
    if channel is None:
        return {own_rank(): make_message()}
    try:
        message = make_message()
    except Exception as error:
        gather_in_call_order(channel, label, (f"{type(error).__name__}: {error}", None))
        raise
    told = dict(zip(channel.info.ranks, gather_in_call_order(channel, label, (None, message))))
    if failures := [(rank, failure) for rank, (failure, _) in told.items() if failure is not None]:
        raise StateError(f"An error on another rank stopped {label}:\n{by_rank(failures)}")
    return {rank: message for rank, (_, message) in told.items()}
