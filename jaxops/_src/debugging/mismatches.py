"""Compares autodiff with differences, for each step of a tape.

A step's mismatch is the change of its results less that of its operands, each times its cotangent.
By the chain rule, these shares add up to the mismatch of the whole function.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.checking.ulp import Floats
from jaxops._src.debugging.tape import Node, Step

#: The nearby points, in steps along a direction: a near and a far one on each side.
OFFSETS = np.array([1.0, 8.0, -1.0, -8.0])
#: A smaller share of a derivative is no mismatch. Rules often approximate that closely.
TOLERANCE = 1e-3

Cotangents = dict[Node, Any]


class Verdict(Enum):
    """What differences say of a derivative."""

    RIGHT = auto()
    VANISHING = auto()
    """The mismatch shrinks with the step, but the step is too long to say more."""
    WRONG = auto()
    KINK = auto()
    """The slopes on the two sides differ, so there is no derivative to get wrong."""
    UNDEFINED = auto()
    """The nearby points lie outside the domain."""
    UNSETTLED = auto()
    """The differences depend on the step, as at a jump or in noise."""


class Change(NamedTuple):
    """How some arrays, times their cotangents, differ at each nearby point, for each unit step."""

    slopes: Floats
    sizes: Floats
    """The 2-norms of the terms of those sums."""
    level: float
    """That of the arrays themselves for each unit step, which says how much may be rounding."""


def moves(x: Node) -> Any:
    """The differences to each nearby point. An entry that stays NaN or infinite does not move."""
    here, there = np.asarray(x.array), np.array(x.nearby)
    return np.where((there == here) | (np.isnan(there) & np.isnan(here)), 0, there - here)


def change(cotangents: Sequence[tuple[Node, Any]], step: float) -> Change:
    """Of these arrays. What has no cotangent does not count, even if it is not finite."""
    slopes, squares, level = np.zeros(len(OFFSETS)), np.zeros(len(OFFSETS)), 0.0
    for x, g in cotangents:
        g = np.nan_to_num(np.asarray(g), posinf=0, neginf=0)
        terms = np.where(g == 0, 0, g * moves(x)).real.reshape(len(OFFSETS), -1)
        slopes, squares = slopes + terms.sum(1), squares + (terms**2).sum(1)
        level += (np.abs(g * np.nan_to_num(np.asarray(x.array), posinf=0, neginf=0)) ** 2).sum()
    steps = step * OFFSETS
    return Change(slopes / steps, np.sqrt(squares) / np.abs(steps), level**0.5 / step)


class Mismatch(NamedTuple):
    """Of one step, or of the whole function."""

    results: Change
    operands: Change
    rounding: float

    @property
    def gaps(self) -> Floats:
        """Differences less autodiff, at each nearby point."""
        return self.results.slopes - self.operands.slopes

    @property
    def limits(self) -> Floats:
        """Those of the two sides, for a step of 0."""
        return (OFFSETS[1] * self.gaps[::2] - self.gaps[1::2]) / (OFFSETS[1] - 1)

    @property
    def gap(self) -> float:
        """Their mean, over the sides that lie in the domain."""
        defined = self.limits[np.isfinite(self.limits)]
        return float(defined.mean()) if defined.size else 0.0

    @property
    def size(self) -> float:
        """That of a derivative like this one, if its terms do not happen to cancel."""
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
        """From both sides, or from the one that lies in the domain."""
        sides = {self._side(0), self._side(1)} - {Verdict.UNDEFINED}
        if not sides or Verdict.UNSETTLED in sides:
            return Verdict.UNSETTLED
        if Verdict.WRONG not in sides:
            return Verdict.VANISHING if Verdict.VANISHING in sides else Verdict.RIGHT
        differ = len(sides) > 1 or abs(self.limits[0] - self.limits[1]) > 0.01 * abs(self.gap)
        return Verdict.KINK if differ else Verdict.WRONG


class Backward(NamedTuple):
    """A backward pass over a tape."""

    gradient: Cotangents
    shares: list[tuple[Step, Mismatch]]
    spoiled_by: dict[Node, Step]
    """For each cotangent that is not finite, the step where that began."""


def pull_back(
    steps: Sequence[Step], seeds: Cotangents, step_size: float | None, *, finite: bool = False
) -> Backward:
    """From the cotangents of some arrays. With `finite`, one that is not finite counts as 0.

    Without a step size, there are no shares.
    """
    cotangents, shares, spoiled_by = found = Backward(dict(seeds), [], {})
    for step in reversed(steps):
        used = {i: cotangents.pop(y) for i, y in enumerate(step.results) if y in cotangents}
        if not used:
            continue
        moving = [i for i, x in enumerate(step.operands) if x.has_tangent]
        pulled = step.pull_back(moving, used) if moving else []
        given = [
            (step.operands[i], jnp.nan_to_num(g, posinf=0, neginf=0) if finite else g)
            for i, g in zip(moving, pulled, strict=True)
            if g is not None
        ]
        for x, g in given:
            cotangents[x] = cotangents[x] + g if x in cotangents else g
            if not np.isfinite(np.asarray(g)).all():
                spoiled_by[x] = next((spoiled_by[y] for y in step.results if y in spoiled_by), step)
        if step_size is None:
            continue
        results = change([(step.results[i], g) for i, g in used.items()], step_size)
        operands = change(given, step_size)
        rounding = 8 * step.epsilon * (results.level + operands.level)
        shares.append((step, Mismatch(results, operands, rounding)))
    return found
