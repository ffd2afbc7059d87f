"""Finite differences that find their own step, and know their own error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxops._src.checking.ulp import Floats

#: The first step, and the largest, as shares of the scale on which a function is taken to change.
_FIRST, _LARGEST = 2.0**-20, 2.0**-4
_RATIO = 16
_ROUNDING = 4 * float(np.finfo(np.float64).eps)


class Difference(NamedTuple):
    """An estimate of the derivative of each entry."""

    derivative: Floats
    rounding: Floats
    """How much of the estimate may be rounding."""
    truncation: Floats
    """How far it lies from the estimate with twice the step."""
    bend: Floats
    """How far the derivatives on the two sides lie apart."""

    @property
    def error(self) -> Floats:
        """A bound on the error, if the function is smooth over the step."""
        return self.rounding + self.truncation

    @property
    def rough(self) -> Floats:
        """Whether the step passes a kink, a pole or the edge of the domain."""
        limit = 1e-3 * np.abs(self.derivative) + self.rounding
        return ~(np.maximum(self.truncation, self.bend) <= limit)

    def unless(self, better: Floats, other: "Difference") -> "Difference":
        """This estimate, with the other one in the entries where that is better."""
        return Difference(*(np.where(better, b, a) for a, b in zip(self, other, strict=True)))


def power_of_two(x: Floats) -> Floats:
    """The nearest to `|x|`, or 1 for 0. A step that is a small multiple of it does not round."""
    usable = np.isfinite(x) & (x != 0)
    return np.exp2(np.round(np.log2(np.where(usable, np.abs(x), 1))))


def central_difference(
    fun: Callable[[float], Floats], finest: float = 1.0, least_size: float = 0.0
) -> Difference:
    """The derivative of `fun(t)` at 0.

    The step shrinks while its truncation counts, and else grows while its rounding does.

    Args:
        fun: A function in float64, which is expected to change on a scale of 1.
        finest: The least scale on which it may change instead.
        least_size: Its entries round as numbers of at least this size do.
    """
    middle = fun(0.0)

    def estimate(h: float) -> Difference:
        up, down = fun(h), fun(-h)
        derivative, size = (
            (up - down) / (2 * h),
            np.maximum(np.abs(middle), np.abs(up) + np.abs(down)),
        )
        rounding = _ROUNDING * np.maximum(size / 2, least_size) / h
        truncation = np.abs((fun(2 * h) - fun(-2 * h)) / (4 * h) - derivative)
        return Difference(
            derivative, rounding, truncation, np.abs(up + down - 2 * middle) / (4 * h)
        )

    def too_long(d: Difference) -> Floats:
        truncates = d.truncation > d.rounding + 1e-8 * np.abs(d.derivative)
        return (d.rough | truncates) & np.isfinite(middle)

    best, h = estimate(_FIRST), _FIRST
    may_grow = ~too_long(best) & (best.rounding > 1e-8 * np.abs(best.derivative))
    while too_long(best).any() and h > _FIRST * finest:
        found = estimate(h := h / _RATIO)
        best = best.unless(too_long(best) & (best.rough | (found.error < best.error)), found)
    h = _FIRST
    while may_grow.any() and h < _LARGEST:
        found = estimate(h := h * _RATIO)
        may_grow &= (found.error < best.error) & (
            np.abs(found.derivative - best.derivative) <= best.error
        )
        best = best.unless(may_grow, found)
    return best
