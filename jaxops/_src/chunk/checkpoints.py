"""Chooses the stretches of a plan that the backward pass computes again."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxops._src.chunk.memory import Timeline, total_bytes

_MOST_SEGMENTS = 4096


class Checkpoints(NamedTuple):
    """Some segments of a plan, each of which runs under `jax.checkpoint`."""

    segments: list[range]
    peak: int
    """The estimate with them."""
    residuals: int
    """The bytes that are left for the backward pass."""
    recomputed: int
    """The bytes of the residuals that are computed again, which stand for the work."""


def _segments(timeline: Timeline, size: float, pinned: Collection[int]) -> Iterator[range]:
    """Each ends where the fewest bytes cross, between half and twice this size of residuals."""
    count, start = len(timeline.residuals), 0
    total = [0, *itertools.accumulate(timeline.residuals)]
    while start < count:
        ends: list[int] = []
        for stop in range(start + 1, count + 1):
            is_last = stop == count or stop in pinned or start in pinned
            if total[stop] - total[start] > 2 * size and ends:
                break
            if total[stop] - total[start] >= size / 2 or is_last:
                ends.append(stop)
            if is_last:
                break
        stop = min(ends, key=lambda stop: timeline.crossing[stop])
        yield range(start, stop)
        start = stop


def _with_the_first(
    timeline: Timeline, segments: list[range], pinned: Collection[int]
) -> Iterator[Checkpoints]:
    """With more and more segments, from the first. The last are the first to be freed anyway."""
    handed_on = [0] * len(segments)
    places = {i: k for k, segment in enumerate(segments) for i in segment}
    for y, last in timeline.last_read.items():
        if last >= segments[k := places[timeline.made[y]]].stop:
            handed_on[k] += total_bytes([y])
    own = [sum(timeline.residuals[x.start : x.stop]) for x in segments]
    peaks = [timeline.peak(x.start, x.stop) for x in segments]
    rest = [0] * (len(segments) + 1)  # the peak of the segments from each on, without checkpoints
    for k in reversed(range(len(segments))):
        rest[k] = max(peaks[k], own[k] + rest[k + 1])

    chosen, held, peak, recomputed = list[range](), 0, 0, 0
    for k, segment in enumerate(segments):
        peak = max(peak, held + peaks[k])
        if segment.start in pinned or own[k] <= 1.5 * handed_on[k]:
            held += own[k]
            continue
        chosen.append(segment)
        held, recomputed = held + handed_on[k], recomputed + own[k]
        yield Checkpoints(
            list(chosen), max(peak, held + rest[k + 1]), held + sum(own[k + 1 :]), recomputed
        )


def choose(timeline: Timeline, budget: int, pinned: Collection[int]) -> Checkpoints:
    """The least work that fits a budget, or else about the least memory.

    The units in the `pinned` places must run just once.
    """
    total = sum(timeline.residuals)
    choices = [Checkpoints([], timeline.peak(), total, 0)]
    count = 2
    while choices[0].peak > budget and count <= min(_MOST_SEGMENTS, 2 * len(timeline.residuals)):
        choices += _with_the_first(
            timeline, list(_segments(timeline, total / count, pinned)), pinned
        )
        count *= 2
    leanest = min(x.peak for x in choices)
    limit = budget if leanest <= budget else 1.02 * leanest
    return min((x for x in choices if x.peak <= limit), key=lambda x: (x.recomputed, x.peak))
