"""What can be known about each value of a derivative's program without running it."""

from collections.abc import Sequence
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
#: The `checkpoint_name` of zeros that stand for a derivative which is not known.
UNCERTAIN_ZEROS = "jaxops.guard.uncertain"


class Kind(IntEnum):
    """What a value is made from. Of several, the largest counts."""

    ZEROS = 0
    """Constant zeros, which JAX gives as the cotangent of a result that nothing uses."""
    FIXED = 1
    """It does not depend on the differentiated inputs, so its zeros leave entries out."""
    EXPONENTIAL = 2
    """Sums, products and quotients of exponentials. Where that is 0, it is 0 nearby too."""
    ROOT = 3
    """A square root, times a constant."""
    MOVING = 4
    """It depends on those inputs. If it is not finite, its equation had such an operand."""
    UNBOUNDED = 5
    """The exponential of a singular value. Its infinities are poles, and its NaNs are not."""
    ROOT_POLE = 6
    """A partial derivative that divides by a square root, and has no other pole."""
    SINGULAR_ROOT = 7
    """The square root of a singular value, such as one that a `checkpoint` computes again."""
    SINGULAR = 8
    """A partial derivative that can have a pole: it is not finite, although the operands are."""
    DERIVATIVE = 9
    """A tangent or a cotangent that has been multiplied by nothing with a pole."""
    PAST_POLE = 10
    """A tangent or a cotangent that has."""
    PAST_ROOT = 11
    """One that has passed the pole of a square root."""
    STEEP = 12
    """One that has just passed that pole. In a norm, its next differentiated factor is the 0."""


_ROOTS = (Kind.ROOT, Kind.SINGULAR_ROOT)


def _joined(kinds: Sequence[Kind]) -> Kind:
    """The kind of an array that may be of any of these."""
    top = max(kinds)
    is_mixed = top == Kind.SINGULAR_ROOT and any(Kind.MOVING <= kind < top for kind in kinds)
    return Kind.SINGULAR if is_mixed else top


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
    if place in primitives.PRODUCTS[eqn.primitive.name] or kind == Kind.EXPONENTIAL:
        return kind
    if kind in _ROOTS and eqn.primitive.name == "div":
        return Kind.ROOT_POLE
    return Kind.FIXED if kind <= Kind.FIXED else Kind.SINGULAR


def _of_product(eqn: Any, kinds: Sequence[Kind]) -> Kind:
    k = int(kinds[1] > kinds[0])
    kind, slope, name = kinds[k], as_slope(eqn, 1 - k, kinds[1 - k]), eqn.primitive.name
    if slope == Kind.ROOT_POLE:
        return Kind.STEEP
    if slope > Kind.MOVING:
        return max(kind, Kind.PAST_POLE)
    # A factor that many entries share, such as a length scale, is not the zero of a norm.
    is_shared = name == "mul" and eqn.invars[1 - k].aval.shape != eqn.outvars[0].aval.shape
    return kind if slope <= Kind.FIXED or is_shared else min(kind, Kind.PAST_ROOT)


def _of_moving(eqn: Any, kinds: Sequence[Kind], is_value: bool) -> Kind:
    """The kind of a float that is computed from at least one that is differentiated."""
    name, top = eqn.primitive.name, _joined(kinds)
    if name in primitives.STEPS:
        return Kind.FIXED
    if name in ("exp", "exp2"):
        return Kind.EXPONENTIAL if is_value or top <= Kind.MOVING else Kind.UNBOUNDED
    if name == "sqrt":
        return Kind.ROOT if is_value or top <= Kind.MOVING else Kind.SINGULAR_ROOT
    if name == "logistic" and (is_value or top <= Kind.MOVING):
        return Kind.EXPONENTIAL
    is_moved = name in primitives.MOVES
    if top == Kind.EXPONENTIAL:
        combines = name in ("add", "div", "dot_general", "mul") and min(kinds) == top
        if is_moved or combines or name in ("abs", "reduce_sum", "select_n"):
            return top
    if top in _ROOTS and (is_moved or (name == "mul" and min(kinds) <= Kind.FIXED)):
        return top
    if is_value:  # if it is not finite, then the equations that read it have such an operand
        return Kind.SINGULAR if name == "erf_inv" else Kind.MOVING  # whose derivative is `exp(y²)`
    if name == "rsqrt":
        return Kind.ROOT_POLE
    if name in ("mul", "div"):
        low, high = sorted(as_slope(eqn, i, kind) for i, kind in enumerate(kinds))
        if high == Kind.ROOT_POLE and low <= Kind.MOVING:
            return high
    places = primitives.singular_operands(eqn, len(kinds))
    has_pole = any(kinds[i] > Kind.EXPONENTIAL for i in places)
    if has_pole or (top > Kind.MOVING and not is_moved and name != "neg"):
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
        results_are_values: Whether to take all its results as marked by `mark_result`.
    """

    def __init__(self, program: Any, results_are_values: bool = False) -> None:
        self._values: set[Any] = set()
        _values(program, [results_are_values] * len(opened(program)[0].outvars), self._values)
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
            after = list(
                map(_joined, zip(found[carry], self.flow(sub.jaxpr, found).outputs, strict=False))
            )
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
            operands.append(list(map(read, eqn.invars)))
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
        return list(map(_joined, zip(*found, strict=True)))
