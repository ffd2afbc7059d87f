"""Gives each variable of a derivative's jaxpr a kind, which says what is known while tracing.

Such a jaxpr has three sorts of variables. *Primals* are those that the function itself computes.
*Partial derivatives* are computed from primals. *Derivatives* are the tangents or cotangents, which
get multiplied by partial derivatives. A kind says whether a variable is a derivative, and what its
zeros and infinities can mean.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard.masks import SPREADING
from jaxops._src.jaxprs import primitives
from jaxops._src.jaxprs.axes import shape_of
from jaxops._src.jaxprs.control_flow import Subprogram, subprograms
from jaxops._src.jaxprs.rewriting import AnyJaxpr, Atom, opened

_RESULT = "jaxops.guard.result"
#: The `checkpoint_name` of zeros that stand for a derivative which is not known.
UNCERTAIN_ZEROS = "jaxops.guard.uncertain"


class Kind(IntEnum):
    """What a variable is made from. A mixture of kinds has the largest, which promises least.

    The code compares kinds. Those up to `CONSTANT` do not depend on the differentiated inputs.
    Those above `DIFFERENTIATED` and below `DERIVATIVE` can hold a pole. Those from `DERIVATIVE` on
    are tangents or cotangents.
    """

    ZEROS = 0
    """Constant zeros, such as JAX gives as the cotangent of a result that nothing uses."""
    CONSTANT = 1
    """A variable that does not depend on the differentiated inputs. Its zeros leave entries out."""
    EXPONENTIAL = 2
    """A sum, product or quotient of exponentials. Where it is 0, it is 0 at nearby inputs too."""
    ROOT = 3
    """A square root, times a constant. Dividing by it makes a `ROOT_POLE`."""
    DIFFERENTIATED = 4
    """Any other variable that depends on the differentiated inputs and holds no pole. If it is a
    partial derivative and is not finite, then its equation had an operand that was not finite."""
    UNBOUNDED = 5
    """The exponential of a `SINGULAR` variable. Its infinities are poles, and its NaNs are not."""
    ROOT_POLE = 6
    """A partial derivative that divides by a square root, and has no other pole."""
    SINGULAR_ROOT = 7
    """The square root of a `SINGULAR` variable, such as one that a `checkpoint` recomputes."""
    SINGULAR = 8
    """A partial derivative that can have any pole."""
    DERIVATIVE = 9
    """A tangent or cotangent that has not been multiplied by anything that can have a pole."""
    PAST_POLE = 10
    """A tangent or cotangent that has been multiplied by something that can have a pole."""
    PAST_ROOT = 11
    """A tangent or cotangent that has been multiplied by a `ROOT_POLE`, and after that by a factor
    that depends on the differentiated inputs."""
    JUST_PAST_ROOT = 12
    """A tangent or cotangent that has been multiplied by a `ROOT_POLE`, and by no such factor
    since. In the backward pass of a norm at zero, the next such factor is the 0 that cancels."""


_ROOTS = (Kind.ROOT, Kind.SINGULAR_ROOT)


def _joined(kinds: Sequence[Kind]) -> Kind:
    """The kind of an array whose entries may be of any of these kinds."""
    top = max(kinds)
    is_mixed = top == Kind.SINGULAR_ROOT and any(Kind.DIFFERENTIATED <= x < top for x in kinds)
    return Kind.SINGULAR if is_mixed else top


class JaxprKinds(NamedTuple):
    """The kinds of the variables in one jaxpr."""

    operands: list[list[Kind]]
    """The kinds of each equation's operands."""
    results: list[list[Kind]]
    """The kinds of each equation's results."""
    outputs: list[Kind]


def mark_result(y: Any) -> None:
    """Notes in the jaxpr that `y` is a result of the function, and so is computed from primals."""
    checkpoint_name(y, _RESULT)


def _entered(eqn: JaxprEqn) -> list[Subprogram]:
    """The jaxprs of an equation to look into. An inner `guard` has an analysis of its own."""
    return [] if eqn.primitive.name == "guard" else subprograms(eqn)


def _find_primals(closed: AnyJaxpr, outputs: Sequence[bool], found: set[Var]) -> set[Var]:
    """The variables of this jaxpr that a marked result, or a flagged output, is computed from.

    They are also added to `found`, as are those of the jaxprs inside it.
    """
    jaxpr = opened(closed)[0]
    needed: set[Var] = set()

    def need(variables: Iterable[Atom]) -> None:
        needed.update(v for v in variables if not isinstance(v, Literal))

    need(v for v, is_needed in zip(jaxpr.outvars, outputs, strict=False) if is_needed)
    for eqn in reversed(jaxpr.eqns):
        results = [v in needed or eqn.params.get("name") == _RESULT for v in eqn.outvars]
        if not any(results):
            continue
        subs = _entered(eqn)
        need([] if subs else eqn.invars)
        for sub in subs:
            with_carry = [x or i < len(sub.carried) for i, x in enumerate(results)]
            inside = _find_primals(sub.jaxpr, with_carry, found)
            inputs = zip(sub.operands, opened(sub.jaxpr)[0].invars, strict=True)
            need(eqn.invars[i] for i, v in inputs if v in inside)
    found |= needed
    return needed


def is_product(eqn: JaxprEqn, kinds: Sequence[Kind]) -> bool:
    """Whether the equation multiplies a tangent or cotangent by a factor, or divides it by one."""
    linear = primitives.PRODUCTS.get(eqn.primitive.name, ())
    return (
        any(kinds[i] >= Kind.DERIVATIVE for i in linear)
        and all(kinds[i] < Kind.DERIVATIVE for i in (0, 1) if i not in linear)
        and all(is_inexact(v.aval) for v in eqn.invars[:2])
    )


def as_factor(eqn: JaxprEqn, position: int, kind: Kind) -> Kind:
    """The kind of an operand of a product, as a factor. A divisor counts as its reciprocal."""
    if position in primitives.PRODUCTS[eqn.primitive.name] or kind == Kind.EXPONENTIAL:
        return kind
    if kind in _ROOTS and eqn.primitive.name == "div":
        return Kind.ROOT_POLE
    return Kind.CONSTANT if kind <= Kind.CONSTANT else Kind.SINGULAR


def _of_product(eqn: JaxprEqn, kinds: Sequence[Kind]) -> Kind:
    """The kind of a tangent or cotangent after it is multiplied by a factor."""
    k = int(kinds[1] > kinds[0])
    derivative, factor = kinds[k], as_factor(eqn, 1 - k, kinds[1 - k])
    if factor == Kind.ROOT_POLE:
        return Kind.JUST_PAST_ROOT
    if factor > Kind.DIFFERENTIATED:
        return max(derivative, Kind.PAST_POLE)
    # A factor that many entries share, such as a length scale, is not the zero of a norm.
    is_broadcast = shape_of(eqn.invars[1 - k]) != shape_of(eqn.outvars[0])
    if factor <= Kind.CONSTANT or (eqn.primitive.name == "mul" and is_broadcast):
        return derivative
    return min(derivative, Kind.PAST_ROOT)


def _of_differentiated(eqn: JaxprEqn, kinds: Sequence[Kind], is_primal: bool) -> Kind:
    """The kind of a primal or partial derivative that has a differentiated operand."""
    name, top = eqn.primitive.name, _joined(kinds)
    is_regular = is_primal or top <= Kind.DIFFERENTIATED
    if name in primitives.ZERO_DERIVATIVE:
        return Kind.CONSTANT
    if name in ("exp", "exp2"):
        return Kind.EXPONENTIAL if is_regular else Kind.UNBOUNDED
    if name == "sqrt":
        return Kind.ROOT if is_regular else Kind.SINGULAR_ROOT
    if name == "logistic" and is_regular:
        return Kind.EXPONENTIAL
    only_moves = name in primitives.MOVES
    if top == Kind.EXPONENTIAL:
        combines = name in ("add", "div", "dot_general", "mul") and min(kinds) == top
        if only_moves or combines or name in ("abs", "reduce_sum", "select_n"):
            return top
    if top in _ROOTS and (only_moves or (name == "mul" and min(kinds) <= Kind.CONSTANT)):
        return top
    if is_primal:
        # An infinite primal is no pole: the equations that read it have an infinite operand. The
        # exception is `erf_inv`, whose derivative `exp(y²)` is computed from its own result.
        return Kind.SINGULAR if name == "erf_inv" else Kind.DIFFERENTIATED
    if name == "rsqrt":
        return Kind.ROOT_POLE
    if name in ("mul", "div"):
        low, high = sorted(as_factor(eqn, i, kind) for i, kind in enumerate(kinds))
        if high == Kind.ROOT_POLE and low <= Kind.DIFFERENTIATED:
            return high
    positions = primitives.singular_operands(eqn, len(kinds))
    has_pole = any(kinds[i] > Kind.EXPONENTIAL for i in positions)
    if has_pole or (top > Kind.DIFFERENTIATED and not only_moves and name != "neg"):
        return Kind.SINGULAR
    return max(top, Kind.DIFFERENTIATED)


def _of_result(eqn: JaxprEqn, given: Sequence[Kind], result: Var, is_primal: bool) -> Kind:
    """The kind of one result of an equation that holds no jaxpr, from the kinds of its operands."""
    name = eqn.primitive.name
    floats = [is_inexact(v.aval) for v in eqn.invars]
    if not is_inexact(result.aval):
        # A comparison or a rounding is constant nearby, but the bits of a float are not.
        top = max([Kind.CONSTANT, *given])
        rounds = any(floats) and name != "bitcast_convert_type"
        return Kind.CONSTANT if rounds and top < Kind.DERIVATIVE else min(top, Kind.DERIVATIVE)
    if is_product(eqn, given):
        return _of_product(eqn, given)
    if any(floats[i] and given[i] == Kind.ZEROS for i in primitives.PRODUCTS.get(name, ())):
        return Kind.ZEROS
    kinds = [
        kind if is_float else Kind.DIFFERENTIATED
        for kind, is_float in zip(given, floats, strict=True)
        if is_float or kind > Kind.CONSTANT
    ]
    top = max(kinds, default=Kind.CONSTANT)
    if top >= Kind.DERIVATIVE:
        return top
    if top <= Kind.CONSTANT:
        return top if name in SPREADING else Kind.CONSTANT
    return _of_differentiated(eqn, kinds, is_primal)


class KindAnalysis:
    """Finds the kinds in a jaxpr and in the jaxprs inside it, and caches them.

    Args:
        jaxpr: The outermost jaxpr.
        outputs_are_results: Whether to treat all its outputs as if `mark_result` had marked them.
    """

    def __init__(self, jaxpr: AnyJaxpr, outputs_are_results: bool = False) -> None:
        self._primals: set[Var] = set()
        _find_primals(jaxpr, [outputs_are_results] * len(opened(jaxpr)[0].outvars), self._primals)
        self._cache: dict[tuple[Jaxpr, tuple[Kind, ...]], JaxprKinds] = {}

    def kinds_in(self, closed: AnyJaxpr, inputs: Sequence[Kind]) -> JaxprKinds:
        """The kinds in one of the jaxprs, given those of its inputs."""
        key = opened(closed)[0], tuple(inputs)
        if key not in self._cache:
            self._cache[key] = self._propagate(*key)
        return self._cache[key]

    def input_kinds(self, sub: Subprogram, operands: Sequence[Kind]) -> list[Kind]:
        """The kinds of an inner jaxpr's inputs. Those of a loop's carry hold in all iterations."""
        inputs = [operands[i] for i in sub.operands]
        carry = slice(sub.carried.start, sub.carried.stop)
        while True:
            outputs = self.kinds_in(sub.jaxpr, inputs).outputs
            joined = list(map(_joined, zip(inputs[carry], outputs, strict=False)))
            if joined == inputs[carry]:
                return inputs
            inputs[carry] = joined

    def _propagate(self, jaxpr: Jaxpr, inputs: Sequence[Kind]) -> JaxprKinds:
        known, operands, results = dict(zip(jaxpr.invars, inputs, strict=True)), [], []

        def read(v: Atom) -> Kind:
            if isinstance(v, Literal):
                return Kind.ZEROS if is_inexact(v.aval) and not np.any(v.val) else Kind.CONSTANT
            return known.get(v, Kind.CONSTANT)

        for eqn in jaxpr.eqns:
            operands.append(list(map(read, eqn.invars)))
            results.append(self._of_results(eqn, operands[-1]))
            known.update(zip(eqn.outvars, results[-1], strict=True))
        return JaxprKinds(operands, results, list(map(read, jaxpr.outvars)))

    def _of_results(self, eqn: JaxprEqn, given: list[Kind]) -> list[Kind]:
        if eqn.primitive.name in primitives.PARALLEL:
            return given
        subs = _entered(eqn)
        if not subs:
            return [_of_result(eqn, given, v, v in self._primals) for v in eqn.outvars]
        branches = []
        for sub in subs:
            if not sub.is_condition:
                inputs = self.input_kinds(sub, given)
                outputs = self.kinds_in(sub.jaxpr, inputs).outputs
                branches.append([*(inputs[i] for i in sub.carried), *outputs[len(sub.carried) :]])
        return list(map(_joined, zip(*branches, strict=True)))


def output_kinds(jaxpr: AnyJaxpr, inputs: Sequence[Kind]) -> list[Kind]:
    """The kinds of a jaxpr's outputs, given those of its inputs."""
    return KindAnalysis(jaxpr).kinds_in(jaxpr, inputs).outputs
