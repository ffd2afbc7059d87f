"""Compares autodiff with differences, for each record of a tape.

A record's mismatch is the change of its results less that of its operands, each times its
cotangent. By the chain rule, these shares add up to the mismatch of the whole function.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.checking.ulp import Floats
from jaxops._src.debugging.tape import Record, TapeArray

#: The nearby points, in steps along a direction: a near and a far one on each side.
OFFSETS = np.array([1.0, 8.0, -1.0, -8.0])
#: A smaller share of a derivative is no mismatch. Rules often approximate that closely.
TOLERANCE = 1e-3

Cotangents = dict[TapeArray, Any]


class Verdict(Enum):
    """What differences say of a derivative."""

    RIGHT = auto()
    VANISHING = auto()
    """The mismatch shrinks with the step, but the step is too long to say more."""
    WRONG = auto()
    KINK = auto()
    """The derivatives on the two sides differ, so there is no derivative to get wrong."""
    UNDEFINED = auto()
    """The nearby points lie outside the domain."""
    UNSETTLED = auto()
    """The differences depend on the step, as at a jump or in noise."""


class Change(NamedTuple):
    """How the sum of some arrays, times their cotangents, changes towards each nearby point."""

    quotients: Floats
    """The difference quotients of that sum."""
    sizes: Floats
    """The 2-norms of the terms of those sums."""
    level: float
    """The 2-norm of the terms themselves over the step, which says how much may be rounding."""


def displacements(x: TapeArray) -> Any:
    """The differences to each nearby point. They are 0 for an entry that stays NaN or infinite."""
    here, there = np.asarray(x.array), np.array(x.nearby)
    return np.where((there == here) | (np.isnan(there) & np.isnan(here)), 0, there - here)


def change(cotangents: Sequence[tuple[TapeArray, Any]], step: float) -> Change:
    """The change of these arrays. An entry without a cotangent does not count, even a NaN."""
    quotients, squares, level = np.zeros(len(OFFSETS)), np.zeros(len(OFFSETS)), 0.0
    for x, g in cotangents:
        g = np.nan_to_num(np.asarray(g), posinf=0, neginf=0)
        terms = np.where(g == 0, 0, g * displacements(x)).real.reshape(len(OFFSETS), -1)
        quotients, squares = quotients + terms.sum(1), squares + (terms**2).sum(1)
        level += (np.abs(g * np.nan_to_num(np.asarray(x.array), posinf=0, neginf=0)) ** 2).sum()
    steps = step * OFFSETS
    return Change(quotients / steps, np.sqrt(squares) / np.abs(steps), level**0.5 / step)


class Mismatch(NamedTuple):
    """Autodiff against differences, for one record or for the whole function."""

    results: Change
    operands: Change
    rounding: float

    @property
    def gaps(self) -> Floats:
        """Differences less autodiff, at each nearby point."""
        return self.results.quotients - self.operands.quotients

    @property
    def limits(self) -> Floats:
        """The gaps on the two sides, extrapolated to a step of 0."""
        return (OFFSETS[1] * self.gaps[::2] - self.gaps[1::2]) / (OFFSETS[1] - 1)

    @property
    def gap(self) -> float:
        """The mean of the limits, over the sides that lie in the domain."""
        defined = self.limits[np.isfinite(self.limits)]
        return float(defined.mean()) if defined.size else 0.0

    @property
    def size(self) -> float:
        """The size of a derivative like this one, if its terms do not happen to cancel."""
        found = np.array([x[::2] for each in self[:2] for x in each[:2]])
        return float(np.abs(found[np.isfinite(found)]).max(initial=0))

    def _side(self, k: int) -> Verdict:
        near, far = self.gaps[2 * k : 2 * k + 2]
        if np.isnan([near, far]).any():
            return Verdict.UNDEFINED
        if min(abs(near), abs(self.limits[k])) <= TOLERANCE * self.size + self.rounding:
            return Verdict.RIGHT
        if far / near > 2:
            return Verdict.VANISHING
        jumps = self.results.sizes[2 * k + 1] < 0.7 * self.results.sizes[2 * k] - self.rounding
        return Verdict.WRONG if abs(far / near - 1) < 0.1 and not jumps else Verdict.UNSETTLED

    @property
    def verdict(self) -> Verdict:
        """The verdict from both sides, or from the one that lies in the domain."""
        sides = {self._side(0), self._side(1)} - {Verdict.UNDEFINED}
        if not sides or Verdict.UNSETTLED in sides:
            return Verdict.UNSETTLED
        if Verdict.WRONG not in sides:
            return Verdict.VANISHING if Verdict.VANISHING in sides else Verdict.RIGHT
        differ = len(sides) > 1 or abs(self.limits[0] - self.limits[1]) > 0.01 * abs(self.gap)
        return Verdict.KINK if differ else Verdict.WRONG


class BackwardPass(NamedTuple):
    """A backward pass over a tape."""

    gradient: Cotangents
    shares: list[tuple[Record, Mismatch]]
    spoiled_by: dict[TapeArray, Record]
    """For each cotangent that is not finite, the record where that began."""


def pull_back(
    records: Sequence[Record], seeds: Cotangents, step_size: float | None, *, finite: bool = False
) -> BackwardPass:
    """Runs the backward pass from the cotangents of some arrays.

    With `finite`, a cotangent that is not finite counts as 0. Without a step size, no shares of the
    mismatch are computed.
    """
    cotangents, shares, spoiled_by = found = BackwardPass(dict(seeds), [], {})
    for record in reversed(records):
        used = {i: cotangents.pop(y) for i, y in enumerate(record.results) if y in cotangents}
        if not used:
            continue
        differentiated = [i for i, x in enumerate(record.operands) if x.has_tangent]
        pulled = record.pull_back(differentiated, used) if differentiated else []
        given = [
            (record.operands[i], jnp.nan_to_num(g, posinf=0, neginf=0) if finite else g)
            for i, g in zip(differentiated, pulled, strict=True)
            if g is not None
        ]
        for x, g in given:
            cotangents[x] = cotangents[x] + g if x in cotangents else g
            if not np.isfinite(np.asarray(g)).all():
                earlier = (spoiled_by[y] for y in record.results if y in spoiled_by)
                spoiled_by[x] = next(earlier, record)
        if step_size is None:
            continue
        results = change([(record.results[i], g) for i, g in used.items()], step_size)
        operands = change(given, step_size)
        rounding = 8 * record.epsilon * (results.level + operands.level)
        shares.append((record, Mismatch(results, operands, rounding)))
    return found
