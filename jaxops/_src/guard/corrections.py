"""Rewrites an equation, so that its derivative shows whether a NaN may be cancelled there.

The interpreter sees only the jaxpr of the derivative, which would not show the facts on the left.
No correction changes a value of the function.

| the function has | its derivative gets |
|---|---|
| `where(x == 0, a, b)`, and the derivative of `x` is not 0 | a path through `b` |
| a pole, or a custom rule, at an operand that stays 0 or infinite | a constant zero factor |
| a `custom_jvp` that is infinite at a finite operand | a pole there |
| `x ** 0.5` | the derivative of `sqrt(x)` |
| `log(exp(x))` and the like, which XLA simplifies | the derivative of the simplified formula |
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxops._src.core.dtypes import is_float
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import is_unreduced
from jaxops._src.guard.kinds import UNCERTAIN_ZEROS, Kind, output_kinds
from jaxops._src.guard.linear_pair import linear_pair
from jaxops._src.guard.masks import Mask, both, either
from jaxops._src.guard.neighbourhood import (
    Expression,
    answer,
    nearby,
    poles,
    stays_infinite,
    stays_zero,
)
from jaxops._src.jaxprs.control_flow import subprograms
from jaxops._src.jaxprs.rewriting import array_type, evaluate

#: Where one operand of these primitives is infinite, the result does not change with the other.
_FLAT_AT_INFINITY = ("atan2", "igamma", "igammac", "pow")


def _zeros_from(derivative: Any) -> Any:
    """Zeros that are computed from a tangent or cotangent, and so are live wherever that is.

    Being live, they cancel no pole that they meet later, and its NaN stays.
    """
    zeros = ad.zeros_like_aval(jax.typeof(derivative))
    if is_unreduced(jax.typeof(derivative)):
        return zeros
    zeros = lax.select(jnp.isfinite(derivative), derivative - derivative, zeros)
    return checkpoint_name(zeros, UNCERTAIN_ZEROS)


@jax.custom_jvp
def _also_from(y: Any, other: Any) -> Any:
    """`y`, with a path of the chain rule from `other` that carries only `_zeros_from`.

    A finite derivative stays the same, but a pole on the way to `other` now gives a NaN.
    """
    return y


@_also_from.defjvp
def _(primals: Any, tangents: Any) -> Any:
    def zeros(_: Any, derivatives: Sequence[Any]) -> list[Any]:
        return [_zeros_from(*derivatives)]

    (path,) = linear_pair(zeros, zeros, [], tangents[1:], [jax.typeof(tangents[1])])
    return primals[0], tangents[0] + path


def _dropped_at_a_point(
    eqn: JaxprEqn, operands: Sequence[Expression]
) -> list[tuple[Expression, Any]]:
    """The operands that a `where` or a zero factor drops here but not nearby, and the entries."""
    name = eqn.primitive.name
    if name == "select_n" and any(x.is_differentiated for x in operands[1:]):
        which, cases = operands[0], enumerate(operands[1:])
        if (near := answer(nearby, which)) is not None:
            near, here = (jnp.asarray(x, jnp.int32) for x in (near, which.value))
            return [(x, (near == i) & (here != i)) for i, x in cases if x.is_differentiated]
    for x, factor in (operands, operands[::-1]) if name == "mul" else ():
        if x.is_differentiated and (near := answer(nearby, factor)) is not None:
            return [(x, (near != 0) & (factor.value == 0))]
    return []


def _argument_of_a_rule(eqn: JaxprEqn, operands: Sequence[Expression]) -> int | None:
    """The position of the only differentiated operand of a `custom_jvp` that looks elementwise."""
    positions = [i for i, x in enumerate(operands) if x.is_differentiated]
    if eqn.primitive.name != "custom_jvp_call" or len(positions) != 1 or len(eqn.outvars) != 1:
        return None
    x, y = array_type(eqn.invars[positions[0]]), array_type(eqn.outvars[0])
    is_primal = operands[positions[0]].kind < Kind.DERIVATIVE
    return positions[0] if is_primal and (x.shape, x.dtype) == (y.shape, y.dtype) else None


def _rule_fails(eqn: JaxprEqn, operands: Sequence[Expression], i: int) -> Any:
    """Where such a `custom_jvp` gives a derivative by operand `i` that is not finite."""
    values = [lax.stop_gradient(x.value) for x in operands]

    def call(x: Any) -> Any:
        return evaluate(eqn, *values[:i], x, *values[i + 1 :])[0]

    return ~jnp.isfinite(jax.jvp(call, (values[i],), (jnp.ones_like(values[i]),))[1])


def _constant_entries(eqn: JaxprEqn, operands: Sequence[Expression]) -> dict[int, Mask]:
    """For each operand that may meet a pole, the entries that stay 0 or infinite nearby."""
    if (i := _argument_of_a_rule(eqn, operands)) is not None:
        found = answer(stays_infinite, operands[i])
        return {i: found is not False and both(found, _rule_fails(eqn, operands, i))}
    name, positions = eqn.primitive.name, poles(eqn, operands)

    def is_constant(x: Expression) -> Mask:
        beside = operands if name in _FLAT_AT_INFINITY else [x]
        is_zero = name != "sqrt" and answer(stays_zero, x)  # any zero cancels a root's pole
        return either(is_zero, *(answer(stays_infinite, each) for each in beside))

    return {i: is_constant(operands[i]) for i in positions}


def _with_a_visible_pole(y: Expression) -> Any | None:
    """The result of a `custom_jvp`, plus a pole wherever it is infinite at a finite operand.

    The rule of `ndtri`, for example, computes the derivative from its infinite result. Without the
    added pole, that would look like an operand that was infinite already, which any zero cancels.
    """
    if y.eqn is None or (i := _argument_of_a_rule(y.eqn, y.operands)) is None:
        return None
    inner, x = subprograms(y.eqn)[0].jaxpr, y.operands[i].value
    kinds = [
        Kind.DIFFERENTIATED if each.is_differentiated else Kind.CONSTANT for each in y.operands
    ]
    if output_kinds(inner, kinds)[0] <= Kind.DIFFERENTIATED:
        return None
    is_hit = jnp.isinf(y.value) & jnp.isfinite(x) & _rule_fails(y.eqn, y.operands, i)
    return y.value + jnp.where(is_hit, x - lax.stop_gradient(x), 1) ** (1 / 3)


def _simplified(y: Expression) -> Any | None:
    """The simpler formula whose derivative `y` should have, or `None` if there is none.

    XLA simplifies these functions of exponentials, so that they can be finite although an
    exponential overflows or underflows. `guard` would take that one's derivative for a true 0.
    """
    if y.name == "pow" and y.is_square_root:
        return jnp.sqrt(y.operands[0].value)
    powers = [x for x in y.operands if x.name == "exp" and is_float(x.value)]
    exponents = [x.operands[0].value for x in powers]
    if y.name == "log" and powers:
        formula = exponents[0]
    elif y.name == "pow" and powers == y.operands[:1]:
        formula = jnp.exp(exponents[0] * jnp.asarray(y.operands[1].value, y.value.dtype))
    elif y.name in ("mul", "div") and len(powers) == 2:
        formula = jnp.exp((lax.add if y.name == "mul" else lax.sub)(*exponents))
    else:
        return None
    is_out_of_range = either(*((x.value == 0) | jnp.isinf(x.value) for x in powers))
    is_simplified = both(is_out_of_range, *map(jnp.isfinite, [y.value, *exponents]))
    return jnp.where(is_simplified, formula, y.value)


def corrected_operands(eqn: JaxprEqn, operands: Sequence[Expression]) -> dict[int, Any]:
    """The arrays that replace some operands of an equation, by position."""
    found = {}
    for i, mask in _constant_entries(eqn, operands).items():
        if mask is not False:
            # This `where` only broadcasts the operand to the shape of the mask.
            x = jnp.where(mask, operands[i].value, operands[i].value)
            found[i] = with_derivatives_of(jnp.where(mask, 0 * x, x), x)
    return found


def corrected_result(eqn: JaxprEqn, y: Expression) -> Any:
    """The array that replaces the only result of an equation. It may be `y.value` itself."""
    value = y.value
    for correction in (_simplified, _with_a_visible_pole):
        if (formula := correction(y)) is not None:
            value = with_derivatives_of(formula, value)
    for x, entries in _dropped_at_a_point(eqn, y.operands):
        other = jnp.where(entries, x.value, jnp.zeros_like(value))
        if x.kind >= Kind.DERIVATIVE:  # a backward rule may filter its own cotangents
            value = with_derivatives_of(value, value + _zeros_from(other))
        value = _also_from(value, other)
    return value
