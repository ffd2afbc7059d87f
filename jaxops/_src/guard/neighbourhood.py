"""What each entry of a variable does when the differentiated inputs change a little.

There are five questions, each a function of this file: `stays_zero`, `stays_infinite`,
`sensitivity`, `hits_a_pole` and `nearby`. `answer` computes one from the equations that made the
variable, and only when it is asked. Its equations are traced beside those of the function, so an
answer is an array, unless it is known while tracing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard.kinds import Kind
from jaxops._src.guard.masks import SPREADING, Mask, both, either, negated, spread
from jaxops._src.jaxprs import primitives
from jaxops._src.jaxprs.rewriting import evaluate

#: A question looks back through at most this many equations, to stay within Python's stack.
_DEPTH = 48
#: These primitives give 0 for an operand of 0, and an infinity for an infinite one.
_MAGNITUDES = ("abs", "cbrt", "integer_pow", "pow", "sqrt", "square")
#: The comparisons whose result can hold at a single point.
EQUALITIES = ("eq", "is_finite", "ne")

#: `(expression, ask) -> answer`, where `ask(question, operand)` gives the answer for an operand.
Question = Callable[["Expression", "Ask"], Any]
Ask = Callable[[Question, "Expression"], Any]


@dataclass(eq=False)
class Expression:
    """An array of the function, with the equation and the operands that made it, if known."""

    value: Any
    kind: Kind
    eqn: JaxprEqn | None = None
    operands: Sequence["Expression"] = ()
    position: int = 0
    """Which result of the equation it is."""
    inside: Callable[[], Sequence["Expression"]] | None = None
    """For a call that is not inlined, this gives the same results, made by the call's equations."""
    answers: dict[Question, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the primitive that made it, or an empty string."""
        return self.eqn.primitive.name if self.eqn else ""

    @property
    def is_differentiated(self) -> bool:
        """Whether it depends on the differentiated inputs."""
        return self.kind > Kind.CONSTANT and is_inexact(jax.typeof(self.value))

    @property
    def literal(self) -> Any | None:
        """The number in all its entries, if that is known while tracing."""
        x = self
        while x.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
            x = x.operands[0]
        is_known = not isinstance(x.value, jax.Array) and np.ndim(x.value) == 0
        return np.asarray(x.value)[()] if is_known else None

    @property
    def is_square_root(self) -> bool:
        """Whether it is `sqrt(x)` or `x ** 0.5`."""
        return self.name == "sqrt" or (self.name == "pow" and self.operands[1].literal == 0.5)


def answer(question: Question, x: Expression, depth: int = 0) -> Any:
    """The answer to a question about `x`, which is computed only once."""
    if question not in x.answers:
        seen = x if depth < _DEPTH else Expression(x.value, x.kind)
        x.answers[question] = question(seen, partial(answer, depth=depth + 1))
    return x.answers[question]


def _any_source(x: Expression, flags: Callable[[Expression], Mask]) -> Mask:
    """Where any entry that goes into `x`, through a linear equation, has its flag set."""
    assert x.eqn
    masks = [is_inexact(jax.typeof(a.value)) and flags(a) for a in x.operands]
    if x.name in primitives.PARALLEL - primitives.SUMS - {"ppermute"}:
        return masks[x.position]
    values = [a.value for a in x.operands]
    return spread(x.eqn, values, masks, [x.value] * len(x.eqn.outvars))[x.position]


def _constant(x: Expression, test: Callable[[Any], Any]) -> Mask:
    """Applies a test to an array that is not differentiated, while tracing if it is a literal."""
    literal = x.literal
    if literal is None:
        return test(x.value)
    with jax.ensure_compile_time_eval():
        return bool(test(np.complex64(literal)))


def stays_zero(x: Expression, ask: Ask) -> Mask:
    """Where `x` is 0 nearby too, because of a constant, such as a mask."""
    if not x.is_differentiated:
        return _constant(x, lambda value: value == 0)
    if x.name == "mul":
        return either(*(ask(stays_zero, a) for a in x.operands))
    if x.name == "div" or x.name in _MAGNITUDES:
        found = ask(stays_zero, x.operands[0])
        return found is not False and both(found, x.value == 0)
    has_offset = x.name in ("add", "sub") and any(a.literal for a in x.operands)
    if x.name in SPREADING - {"gather"} and not has_offset:
        return negated(_any_source(x, lambda a: negated(ask(stays_zero, a))))
    return False


def stays_infinite(x: Expression, ask: Ask) -> Mask:
    """Where `x` is infinite nearby too, because of a constant, such as an open bound."""
    if not x.is_differentiated:
        return _constant(x, jnp.isinf)
    if x.name == "mul":
        return either(*(ask(stays_infinite, a) for a in x.operands))
    if x.name == "div" or x.name in _MAGNITUDES:
        found = ask(stays_infinite, x.operands[0])
        return found is not False and both(found, jnp.isinf(x.value))
    if x.name in SPREADING - primitives.SUMS - {"fft", "imag", "real"}:
        return _any_source(x, lambda a: ask(stays_infinite, a))
    return False


def _is_a_dot_of_rows(x: Expression) -> bool:
    """Whether `x` is a `dot_general` in which neither operand has an axis of its own."""
    if x.eqn is None or x.name != "dot_general":
        return False
    (summed, _), (shared, _) = x.eqn.params["dimension_numbers"]
    return all(jnp.ndim(a.value) == len(summed) + len(shared) for a in x.operands)


def sensitivity(x: Expression, ask: Ask) -> Any:
    """An array that is 0 only where the derivative of a differentiated variable is.

    It is a tangent whose terms are added up by their magnitudes, so that none cancel by chance.
    """
    if x.inside is not None and (same := x.inside()[x.position]).is_differentiated:
        return ask(sensitivity, same)
    value = lax.stop_gradient(x.value)
    values = [lax.stop_gradient(a.value) for a in x.operands]
    positions = [i for i, a in enumerate(x.operands) if a.is_differentiated]

    def magnitude(a: Any) -> Any:
        return jnp.abs(a).astype(jax.typeof(a).dtype)

    def tangent(positions: list[int], values: list[Any]) -> Any:
        def of_operands(given: dict[int, Any]) -> Any:
            assert x.eqn
            return evaluate(x.eqn, *(dict(enumerate(values)) | given).values())[x.position]

        tangents = {i: ask(sensitivity, x.operands[i]) for i in positions}
        return magnitude(jax.jvp(of_operands, ({i: values[i] for i in positions},), (tangents,))[1])

    if _is_a_dot_of_rows(x):
        return tangent(positions, list(map(magnitude, values)))
    if x.name in {*primitives.MOVES, *primitives.SUMS, "reduce_max", "reduce_min", "select_n"}:
        return tangent(positions, values)
    if x.name not in primitives.ELEMENTWISE:
        return magnitude(value) if x.kind == Kind.EXPONENTIAL else jnp.ones_like(value)
    found = sum((tangent([i], values) for i in positions), jnp.zeros_like(value))
    is_flat = ask(stays_infinite, x)
    if x.is_square_root:  # the convention for a norm at zero
        is_flat = either(is_flat, ask(sensitivity, x.operands[0]) == 0)
    return jnp.where(is_flat, jnp.zeros_like(found), found)


def hits_a_pole(x: Expression, ask: Ask) -> Mask:
    """Where `x` comes from a result that is finite except at this point, as `1 / x` is at 0."""
    if not x.is_differentiated:
        return False
    if x.name in SPREADING:
        return _any_source(x, lambda a: ask(hits_a_pole, a))
    if x.name == "triangular_solve":
        found = (ask(hits_a_pole, a) for a in x.operands)
        return either(*(mask if isinstance(mask, bool) else mask.any() for mask in found))
    if x.eqn is None or x.name not in primitives.ELEMENTWISE:
        return False

    def is_hit(a: Expression) -> Mask:
        is_lost = jnp.isinf(x.value) | (jnp.isnan(x.value) & (a.value == 0))
        finite = (jnp.isfinite(each.value) for each in x.operands)
        return both(is_lost, *finite, ask(sensitivity, a) != 0)

    own = (is_hit(x.operands[i]) for i in poles(x.eqn, x.operands))
    return either(*own, *(ask(hits_a_pole, a) for a in x.operands))


def poles(eqn: JaxprEqn, operands: Sequence[Expression]) -> list[int]:
    """The differentiated operands, by position, in which an elementwise equation has poles."""
    if eqn.primitive.name not in primitives.ELEMENTWISE - primitives.ZERO_DERIVATIVE:
        return []
    positions = primitives.singular_operands(eqn, len(operands))
    return [i for i in positions if Kind.EXPONENTIAL < operands[i].kind < Kind.DERIVATIVE]


def _compared_nearby(eqn: JaxprEqn, x: Expression, ask: Ask) -> Any | None:
    """The answer to `nearby` for a comparison of differentiated variables.

    Operands that are equal here differ nearby, unless both have the derivative 0. One that is not
    finite because of a pole is finite nearby. The comparison is run again with such numbers.
    """
    differentiated = [a for a in x.operands if a.is_differentiated]
    values, found = [a.value for a in x.operands], None

    def compare(where: Mask, numbers: Sequence[Any]) -> Any:
        """The comparison, with other numbers for some entries of the differentiated operands."""
        given = (
            jnp.where(where, jnp.asarray(number, jax.typeof(a.value).dtype), a.value)
            for a, number in zip(x.operands, numbers, strict=True)
        )
        return jnp.where(where, evaluate(eqn, *given)[0], x.value if found is None else found)

    if x.name in primitives.ORDERS:  # `abs(a) > 0` is another way to write `a != 0`
        numbers = [int(a.name == "abs") for a in x.operands]
        if sum(numbers) != 1 or x.operands[numbers.index(0)].literal != 0:
            return None
        return compare(
            (values[0] == values[1]) & (ask(sensitivity, differentiated[0]) != 0), numbers
        )
    is_infinity = (a.literal is not None and not np.isfinite(a.literal) for a in x.operands)
    if x.operands[0] is not x.operands[-1] and not any(is_infinity):
        varies = either(*(ask(sensitivity, a) != 0 for a in differentiated))
        found = compare(both(values[0] == values[1], jnp.isfinite(values[0]), varies), [0, 1])
    at_a_pole = either(*(both(ask(hits_a_pole, a), ~jnp.isfinite(a.value)) for a in differentiated))
    if at_a_pole is False:
        return found
    return compare(at_a_pole, [1 if a in differentiated else a.value for a in x.operands])


def nearby(x: Expression, ask: Ask) -> Any | None:
    """The value that a variable without a derivative, such as a condition, has at nearby inputs.

    The answer is `None`, for "the same", unless it depends on a comparison such as `==`, which can
    hold at a single point.
    """
    if x.kind > Kind.CONSTANT or x.eqn is None:
        return None
    # A callback, such as a user's check, must not be called with values that do not occur.
    if x.eqn.effects or x.inside or x.name == "pure_callback":
        return None
    if any(a.kind > Kind.CONSTANT for a in x.operands):
        is_comparison = x.name in (*EQUALITIES, *primitives.ORDERS)
        of_primals = all(a.kind < Kind.DERIVATIVE for a in x.operands)
        return _compared_nearby(x.eqn, x, ask) if is_comparison and of_primals else None
    found = [ask(nearby, a) for a in x.operands]
    if all(each is None for each in found):
        return None
    values = (a.value if each is None else each for a, each in zip(x.operands, found, strict=True))
    return evaluate(x.eqn, *values)[x.position]
