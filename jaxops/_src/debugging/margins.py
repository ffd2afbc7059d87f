"""Tells a narrow threshold, and whether the values beyond it tend to the value inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.checking.ulp import Floats, as_float64
from jaxops._src.debugging.trails import BoolArray
from jaxops._src.jaxprs.primitives import CLIPS, ORDERS

COMPARISONS = CLIPS | ORDERS
#: The step sizes that may pass a threshold, as shares of each input, or of 1 if that is larger.
LADDER = [2.0**k for k in range(-19, -2, 2)]
#: The points on each side, in multiples of such a step.
MULTIPLES = (1, 2, 3)
#: A value that lies farther from a threshold is not in a fallback.
_NARROW = 0.02
#: An epsilon that is added to a value acts as a threshold, up to so many times its size.
_REACH = 1000


def margin(primitive: str, operands: Sequence[Any]) -> Floats:
    """What changes its sign at the threshold. For a sum, the epsilon comes second."""
    a, b, *others = map(as_float64, operands)
    if primitive == "add":
        return np.asarray(_REACH * b - np.abs(a))
    return np.asarray(np.minimum(b - a, others[0] - b) if others else a - b)


def narrow(primitive: str, operands: Sequence[Any], constant: Sequence[bool]) -> BoolArray:
    """The entries that lie close to a threshold other than 0, or are as small as an epsilon."""
    if any(np.iscomplexobj(x) for x in operands) or (primitive == "add" and not any(constant)):
        return np.zeros((), bool)
    if primitive == "add":
        x, epsilon = map(as_float64, operands[:: -1 if constant[0] else 1])
        return np.asarray((np.abs(x) < 10 * epsilon) & (_REACH * epsilon <= _NARROW))
    distance = np.abs(margin(primitive, operands))
    bounds = [as_float64(x) for x, is_bound in zip(operands, constant, strict=True) if is_bound]
    is_threshold = bounds[0] != 0 if bounds else np.abs(as_float64(operands[0])) <= _NARROW
    return np.asarray(is_threshold & (distance > 0) & (distance <= _NARROW))


class Beyond(NamedTuple):
    """What each entry tends to, as the step to points beyond a threshold is taken back to 0."""

    limit: Floats
    error: Floats
    differs: BoolArray
    """Whether there is such a limit, and it is not the value inside."""


def beyond(inside: Floats, sides: Sequence[Sequence[Floats]]) -> Beyond:
    """From the values at `MULTIPLES` on one side or on both.

    A gap counts only if it exceeds the smooth change over one step, which a short series leaves
    out on purpose.
    """
    first, second, third = np.moveaxis(np.array(sides), 1, 0)
    with np.errstate(all="ignore"):
        limits, change = 3 * first - 3 * second + third, np.abs(second - first)
        limit, bend = limits.mean(0), np.abs(first - 2 * second + third)
        gap, spread = np.abs(limit - inside), np.abs(limits - limit).max(0)
        sizes = np.maximum(np.abs(limit), np.abs(inside))
        is_smooth = bend <= change / 4 + 1e-3 * np.minimum(gap, np.abs(limit))
        is_clear = (gap > 1.5 * np.abs(first - limit).max(0)) & (gap > 20 * spread)
        floor = 1e-6 * sizes[np.isfinite(sizes)].max(initial=0)
        error = spread + (bend * np.fmin(6, 10 * bend / change)).max(0)
        differs = is_smooth.all(0) & is_clear & (gap > 0.01 * sizes + floor)
    return Beyond(limit, np.minimum(error, gap / 20), differs)
