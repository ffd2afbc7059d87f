"""What can be known about each value of a derivative's program without running it."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import Subprogram, subprograms
from jaxops._src.programs.guard import primitives
from jaxops._src.programs.jaxprs import opened

_RESULT = "jaxops.guard.result"


class Kind(IntEnum):
    """What a value is made from. Of several, the largest counts."""

    ZEROS = 0
    """Constant zeros, which JAX gives as the cotangent of a result that nothing uses."""
    FIXED = 1
    """It does not move with what is differentiated, so its zeros leave entries out."""
    EXPONENTIAL = 2
    """A sum of exponentials. It is zero only by an infinite operand, so it makes no pole."""
    MOVING = 3
    """It moves. Where it is not finite, an operand of the function's step was not finite."""
    UNBOUNDED = 4
    """The exponential of a singular value. Its infinities are poles, and its NaNs are not."""
    SINGULAR = 5
    """A slope that can have a pole: it is not finite, although the step's operands are."""
    DERIVATIVE = 6
    """A tangent or a cotangent that has met no singular slope."""
    PAST_POLE = 7
    """One that has, and has met a moving slope since."""
    STEEP = 8
    """One that has yet to meet the next moving slope, which is the zero slope in a norm at zero."""


class Flow(NamedTuple):
    """The kinds in one jaxpr."""

    operands: list[list[Kind]]
    """For each equation."""
    results: list[list[Kind]]
    """For each equation."""
    outputs: list[Kind]


def mark_result(y: Any) -> None:
    """Notes in the program that `y` is a result of the function, and not a slope."""
    checkpoint_name(y, _RESULT)


def _values(closed: Any, outputs: Sequence[bool], found: set[Any]) -> set[Any]:
    """Adds the variables that a marked result, or one of these outputs, is computed from."""
    jaxpr = opened(closed)[0]
    needed: set[Any] = set()

    def need(variables: Any) -> None:
        needed.update(v for v in variables if not isinstance(v, Literal))

    need(v for v, is_needed in zip(jaxpr.outvars, outputs, strict=False) if is_needed)
    for eqn in reversed(jaxpr.eqns):
        results = [v in needed or eqn.params.get("name") == _RESULT for v in eqn.outvars]
        if not any(results):
            continue
        subs = [] if eqn.primitive.name == "guard" else subprograms(eqn)
        need([] if subs else eqn.invars)
        for sub in subs:
            inside = _values(
                sub.jaxpr, [x or i < len(sub.carried) for i, x in enumerate(results)], found
            )
            inputs = zip(sub.operands, opened(sub.jaxpr)[0].invars, strict=True)
            need(eqn.invars[i] for i, v in inputs if v in inside)
    found |= needed
    return needed


def is_product(eqn: Any, kinds: Sequence[Kind]) -> bool:
    """Whether the equation multiplies a derivative by a slope, or divides it by one."""
    places = primitives.PRODUCTS.get(eqn.primitive.name, ())
    return (
        any(kinds[i] >= Kind.DERIVATIVE for i in places)
        and all(kinds[i] < Kind.DERIVATIVE for i in (0, 1) if i not in places)
        and all(is_inexact(v.aval) for v in eqn.invars[:2])
    )


def as_slope(eqn: Any, place: int, kind: Kind) -> Kind:
    """The kind of the factor that an operand of a product stands for: a divisor's reciprocal."""
    divides = place not in primitives.PRODUCTS[eqn.primitive.name]
    if divides and kind == Kind.ZEROS:
        return Kind.FIXED
    return Kind.SINGULAR if divides and kind >= Kind.MOVING else kind


def _of_product(eqn: Any, kinds: Sequence[Kind]) -> Kind:
    k = int(kinds[1] > kinds[0])
    slope = as_slope(eqn, 1 - k, kinds[1 - k])
    if slope in (Kind.UNBOUNDED, Kind.SINGULAR):
        return Kind.STEEP
    # A factor that many entries share, such as a length scale, is not the zero slope of a norm.
    is_shared = (
        eqn.primitive.name == "mul" and eqn.invars[1 - k].aval.shape != eqn.outvars[0].aval.shape
    )
    return kinds[k] if slope <= Kind.FIXED or is_shared else min(kinds[k], Kind.PAST_POLE)


def _of_moving(eqn: Any, kinds: Sequence[Kind], is_value: bool) -> Kind:
    """The kind of a float that is computed from at least one that moves."""
    name, top = eqn.primitive.name, max(kinds)
    if name in primitives.STEPS:
        return Kind.FIXED
    if name in ("exp", "exp2"):
        return Kind.EXPONENTIAL if is_value or top <= Kind.MOVING else Kind.UNBOUNDED
    sums = name in ("abs", "reduce_sum", "select_n") or (name == "add" and min(kinds) == top)
    if top == Kind.EXPONENTIAL and (sums or name in primitives.MOVES):
        return top
    if is_value:  # if it is not finite, then the steps that read it have such an operand
        return Kind.SINGULAR if name == "erf_inv" else Kind.MOVING  # whose slope is `exp(y²)`
    has_pole = any(kinds[i] >= Kind.MOVING for i in primitives.singular_operands(eqn, len(kinds)))
    if has_pole or (top == Kind.UNBOUNDED and name not in primitives.MOVES):
        return Kind.SINGULAR
    return max(top, Kind.MOVING)


def _of_result(eqn: Any, given: Sequence[Kind], aval: Any, is_value: bool) -> Kind:
    name = eqn.primitive.name
    floats = [is_inexact(v.aval) for v in eqn.invars]
    if not is_inexact(aval):
        top = max([Kind.FIXED, *given])
        rounds = any(floats) and name != "bitcast_convert_type"
        return Kind.FIXED if rounds and top < Kind.DERIVATIVE else min(top, Kind.DERIVATIVE)
    if is_product(eqn, given):
        return _of_product(eqn, given)
    if any(floats[i] and given[i] == Kind.ZEROS for i in primitives.PRODUCTS.get(name, ())):
        return Kind.ZEROS
    kinds = [
        kind if is_float else Kind.MOVING
        for kind, is_float in zip(given, floats, strict=True)
        if is_float or kind > Kind.FIXED
    ]
    top = max(kinds, default=Kind.FIXED)
    if top >= Kind.DERIVATIVE:
        return top
    if top <= Kind.FIXED:
        return top if name in primitives.LINEAR else Kind.FIXED
    return _of_moving(eqn, kinds, is_value)


class Analysis:
    """Follows kinds through one program, and remembers what it finds.

    Args:
        program: The outermost jaxpr.
        revise: `(eqn, kinds) -> kinds`, for a caller who has to guess where derivatives begin.
    """

    def __init__(
        self, program: Any, revise: Callable[[Any, list[Kind]], list[Kind]] = lambda _, kinds: kinds
    ) -> None:
        self._values: set[Any] = set()
        _values(program, (), self._values)
        self._revise = revise
        self._flows: dict[Any, Flow] = {}

    def flow(self, closed: Any, inputs: Sequence[Kind]) -> Flow:
        """The kinds in a jaxpr of the program, from those of its inputs."""
        key = opened(closed)[0], tuple(inputs)
        if key not in self._flows:
            self._flows[key] = self._follow(*key)
        return self._flows[key]

    def inputs(self, sub: Subprogram, operands: Sequence[Kind]) -> list[Kind]:
        """The kinds of a subprogram's inputs, over all turns if it is a loop."""
        found, carry = (
            [operands[i] for i in sub.operands],
            slice(sub.carried.start, sub.carried.stop),
        )
        while True:
            after = list(map(max, found[carry], self.flow(sub.jaxpr, found).outputs))
            if after == found[carry]:
                return found
            found[carry] = after

    def _follow(self, jaxpr: Any, inputs: Sequence[Kind]) -> Flow:
        known, operands, results = dict(zip(jaxpr.invars, inputs, strict=True)), [], []

        def read(v: Any) -> Kind:
            if isinstance(v, Literal):
                return Kind.ZEROS if is_inexact(v.aval) and not np.any(v.val) else Kind.FIXED
            return known.get(v, Kind.FIXED)

        for eqn in jaxpr.eqns:
            operands.append(self._revise(eqn, list(map(read, eqn.invars))))
            results.append(self._of_results(eqn, operands[-1]))
            known.update(zip(eqn.outvars, results[-1], strict=True))
        return Flow(operands, results, list(map(read, jaxpr.outvars)))

    def _of_results(self, eqn: Any, given: list[Kind]) -> list[Kind]:
        if eqn.primitive.name in primitives.PARALLEL:
            return given
        subs = [] if eqn.primitive.name == "guard" else subprograms(eqn)
        if not subs:
            return [_of_result(eqn, given, v.aval, v in self._values) for v in eqn.outvars]
        found = []
        for sub in subs:
            if not sub.is_condition:
                inputs = self.inputs(sub, given)
                outputs = self.flow(sub.jaxpr, inputs).outputs
                found.append([*(inputs[i] for i in sub.carried), *outputs[len(sub.carried) :]])
        return list(map(max, zip(*found, strict=True)))
