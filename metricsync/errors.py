"""The errors we raise, and the way their messages name ranks."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_RANGES = 12
_MOST_LINES = 8


class SyncError(RuntimeError):
    """Base of every error from an exchange. Local state is as it was before the call."""


class SyncTimeoutError(SyncError):
    """A rank did not arrive: it was late, has died, or was interrupted."""


class StateError(SyncError):
    """A rank holds something that cannot be sent."""


class MismatchError(SyncError):
    """The ranks' values cannot be merged: their shapes, states or epochs differ."""


class OrderError(SyncError):
    """The ranks asked for different things, and no answer is certain to be right."""


class TransportError(SyncError):
    """The store, the process group or a rank's memory gave out."""


class VersionError(SyncError):
    """An installed library lacks something that metricsync relies on, or ranks run different releases."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', or 'ranks 0-510, 512'."""
    ordered = sorted(set(ranks))
    if len(ordered) < 2:
        return f"rank {ordered[0]}" if ordered else "no rank"
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    shown = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans[:_MOST_RANGES])
    return f"ranks {shown}" + (f", ... ({len(ordered)} in all)" if len(spans) > _MOST_RANGES else "")


def by_rank(facts: Iterable[tuple[int, str]]) -> str:
    """One indented line for each distinct fact, behind the ranks that it holds for."""
    ranks_by_fact: dict[str, list[int]] = {}
    for rank, fact in facts:
        ranks_by_fact.setdefault(fact, []).append(rank)
    groups = list(ranks_by_fact.items())
    lines = [f"  {name_ranks(ranks)}: {fact}" for fact, ranks in groups[:_MOST_LINES]]
    if rest := [rank for _, ranks in groups[_MOST_LINES:] for rank in ranks]:
        lines.append(f"  {name_ranks(rest)}: {len(groups) - _MOST_LINES} more, not shown")
    return "\n".join(lines)


def name_some(labels: list[str]) -> str:
    """The first few labels, and a count of the rest."""
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
