"""Boxes and masks: their areas, and how much chosen pairs of them overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_RUNS_AT_ONCE = 2**13  # so that the arrays stay in the cache


def blocks(costs: Integers, budget: int) -> Iterator[slice]:
    """Cut items into runs that cost about the budget each. An item is never cut."""
    spent_before = costs.cumsum() - costs
    starts = np.flatnonzero(np.diff(spent_before // budget, prepend=-1))
    return (slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(costs)]))


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each start and length, end to end."""
    numbers: Integers = (starts - lengths.cumsum() + lengths).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers


class Boxes:
    """Rows of left, top, width and height. The arithmetic is pycocotools', so that IoUs round alike."""

    def __init__(self, rows: Floats) -> None:
        left, top, width, height = np.ascontiguousarray(rows.T)
        self.areas: Floats = width * height
        self._axes = (left, left + width), (top, top + height)

    def ious(
        self, detections: Integers, counts: Integers, objects: Integers, is_crowd: Flags, least: float
    ) -> Floats:
        """Each detection's IoU with its `count` objects, end to end. One under `least` may come out as 0."""
        common = np.ones(len(objects))
        for low, high in self._axes:
            overlap = np.minimum(high[detections].repeat(counts), high.take(objects))
            overlap -= np.maximum(low[detections].repeat(counts), low.take(objects))
            common *= overlap.clip(0, out=overlap)
        return _over_union(common, self.areas[detections].repeat(counts), self.areas.take(objects), is_crowd)


def _over_union(common: Floats, own: Floats, other: Floats, is_crowd: Flags) -> Floats:
    """A crowd may be of any size, so only the detection's own area counts as the union with one."""
    union = np.where(is_crowd, own, own + other - common)
    ious: Floats = np.divide(common, union, out=common, where=common > 0)
    return ious


class Masks:
    """Masks in COCO's run-length code, which are never turned back into pixels.

    A mask's pixels, column after column, are a line on which some runs are set. The masks' lines are laid
    end to end, so that one function gives the number of set pixels before any point of any mask.
    """

    def __init__(self, codes: Sequence[bytes]) -> None:
        gaps, runs, self._run_counts = _read_runs(codes)
        # Each run has two edges, where it starts and where it stops. Edge 0 is the start of the line.
        self._edges, self._set_before = np.zeros((2, 2 * len(runs) + 1))
        self._edges[2::2] = np.cumsum(gaps + runs)
        self._edges[1::2] = self._edges[2::2] - runs
        self._set_before[2::2] = np.cumsum(runs)
        self._set_before[1::2] = self._set_before[:-1:2]
        last_runs = self._run_counts.cumsum() - 1
        self._first_edges = 2 * (last_runs - self._run_counts) + 3
        ends_with_gap = (runs[last_runs] == 0) & (self._run_counts > 1)
        self._last_edges = 2 * (last_runs - ends_with_gap) + 2
        self._origins = self._edges[self._first_edges - 1]
        self.areas: Floats = self._set_before[self._last_edges] - self._set_before[self._first_edges]

    def ious(
        self, detections: Integers, counts: Integers, objects: Integers, is_crowd: Flags, least: float
    ) -> Floats:
        """As for boxes."""
        detections = detections.repeat(counts)
        own, other = self.areas[detections], self.areas[objects]
        common = self.intersections(detections, objects, least * np.maximum(own, other * ~is_crowd))
        return _over_union(common, own, other, is_crowd)

    def intersections(self, first: Integers, second: Integers, least: Floats) -> Floats:
        """The pixels that each pair has in common. Where they are fewer than `least`, the result may be 0.

        The masks of a pair must be of one size.
        """
        most = np.minimum(self._within_span(first, second), self._within_span(second, first))
        (promising,) = (most + 1 >= least).nonzero()  # one pixel to spare, as `least` is rounded
        common = np.zeros(len(first))
        for block in blocks(self._run_counts[first[promising]], _RUNS_AT_ONCE):
            pairs = promising[block]
            common[pairs] = self._within_runs(first[pairs], second[pairs])
        return common

    def _within_span(self, first: Integers, second: Integers) -> Floats:
        """The second mask's pixels that lie between the first mask's first pixel and its last."""
        span = np.column_stack([self._first_edges[first], self._last_edges[first]])
        shifts = self._origins[second] - self._origins[first]
        before = np.interp(self._edges[span] + shifts[:, None], self._edges, self._set_before)
        return np.asarray(before[:, 1] - before[:, 0])

    def _within_runs(self, first: Integers, second: Integers) -> Floats:
        """The second mask's pixels that lie in the first mask's runs."""
        runs = self._run_counts[first]
        points = self._edges[ranges(self._first_edges[first], 2 * runs)]
        points += (self._origins[second] - self._origins[first]).repeat(2 * runs)
        before = np.interp(points, self._edges, self._set_before)
        return np.add.reduceat(before[1::2] - before[::2], runs.cumsum() - runs)


def _read_runs(codes: Sequence[bytes]) -> tuple[Integers, Integers, Integers]:
    """The gap before each run of set pixels, that run's length, and how many runs each mask has.

    A code lists the lengths of gaps and runs in turn. From the fourth on, it gives each as the change from
    the last of its kind. A mask that ends with a gap gets an empty run after it.
    """
    numbers, counts = _read_numbers(codes)
    ends_with_gap = counts % 2 == 1
    numbers = np.insert(numbers, counts.cumsum()[ends_with_gap], 0)
    run_counts = (counts + 1) // 2
    first_runs = run_counts.cumsum() - run_counts
    whole_gaps = np.sort(np.concatenate([first_runs, first_runs[run_counts > 1] + 1]))
    gaps, runs = _add_up(numbers[::2], whole_gaps), _add_up(numbers[1::2], first_runs)
    runs[(first_runs + run_counts - 1)[ends_with_gap]] = 0
    return gaps, runs, run_counts


def _read_numbers(codes: Sequence[bytes]) -> tuple[NDArray[np.int32], Integers]:
    """The numbers in the codes, and how many each code has.

    A character is 48, plus five bits of a signed number, lowest first, plus 32 if the number goes on.
    """
    digits = np.frombuffer(b"".join(codes), np.int8) - 48
    goes_on = digits >= 32
    numbers = ((digits[~goes_on] ^ 16) - 16).astype(np.int32)  # each one's highest digit, which has the sign
    (lower,) = goes_on.nonzero()
    owners = lower - np.arange(len(lower))
    below_highest = owners.searchsorted(owners, "right") - np.arange(len(lower))
    for depth in range(1, below_highest.max(initial=0) + 1):
        (now,) = (below_highest == depth).nonzero()
        numbers[owners[now]] = 32 * numbers[owners[now]] + (digits[lower[now]] & 31)
    code_ends = np.fromiter(map(len, codes), np.int64).cumsum()
    return numbers, np.diff(code_ends - lower.searchsorted(code_ends), prepend=0)


def _add_up(changes: NDArray[np.int32], restarts: Integers) -> Integers:
    """Running sums, which start anew at the given places."""
    sums = changes.astype(np.int64)
    sums[restarts[1:]] -= np.add.reduceat(sums, restarts)[:-1]
    return sums.cumsum(out=sums)
