"""What each entry of a variable does when the differentiated inputs change a little.

Each question is answered from the equations that made the variable, and only when it is asked. The
answer is computed beside the function, so it is an array unless it is known while tracing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.guard import primitives
from jaxops._src.programs.guard.kinds import Kind
from jaxops._src.programs.guard.masks import Mask, both, either, negated, spread
from jaxops._src.programs.jaxprs import evaluate

#: A question looks back through so many equations, which keeps it within Python's stack.
_DEPTH = 48
#: These give 0 for an operand of 0, and an infinity for an infinite one.
_MAGNITUDES = ("abs", "cbrt", "integer_pow", "pow", "sqrt", "square")
_ORDERS = ("ge", "gt", "le", "lt")
#: The comparisons whose result can hold at a single point.
EQUALITIES = ("eq", "is_finite", "ne")

#: `(variable, ask) -> answer`, where `ask(question, operand)` gives the answer for an operand.
Question = Callable[["Variable", "Ask"], Any]
Ask = Callable[[Question, "Variable"], Any]


@dataclass(eq=False)
class Variable:
    """An array of the function, with the equation that made it if that is known."""

    value: Any
    kind: Kind
    eqn: Any = None
    operands: Sequence["Variable"] = ()
    place: int = 0
    """Which result of the equation it is."""
    inside: Callable[[], Sequence["Variable"]] | None = None
    """For a call that is not inlined, this gives the same results, made by the call's equations."""
    answers: dict[Question, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """That of the primitive that made it."""
        return self.eqn.primitive.name if self.eqn else ""

    @property
    def is_differentiated(self) -> bool:
        """Whether it depends on the differentiated inputs."""
        return self.kind > Kind.FIXED and is_inexact(jax.typeof(self.value))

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
        """Whether it is one, in either spelling."""
        return self.name == "sqrt" or (self.name == "pow" and self.operands[1].literal == 0.5)


def answer(question: Question, x: Variable, depth: int = 0) -> Any:
    """The answer for a variable, which is computed once."""
    if question not in x.answers:
        seen = x if depth < _DEPTH else Variable(x.value, x.kind)
        x.answers[question] = question(seen, partial(answer, depth=depth + 1))
    return x.answers[question]


def _any_source(x: Variable, flags: Callable[[Variable], Mask]) -> Mask:
    """For a linear equation: where a flag is set for any entry that goes into `x`."""
    masks = [is_inexact(jax.typeof(a.value)) and flags(a) for a in x.operands]
    if x.name in primitives.PARALLEL - primitives.SUMS - {"ppermute"}:
        return masks[x.place]
    values = [a.value for a in x.operands]
    return spread(x.eqn, values, masks, [x.value] * len(x.eqn.outvars))[x.place]


def _constant(x: Variable, test: Callable[[Any], Any]) -> Mask:
    """The test of a variable that is not differentiated."""
    literal = x.literal
    if literal is None:
        return test(x.value)
    with jax.ensure_compile_time_eval():
        return bool(test(np.complex64(literal)))


def stays_zero(x: Variable, ask: Ask) -> Mask:
    """Where it is 0 because of a constant, such as a mask."""
    if not x.is_differentiated:
        return _constant(x, lambda value: value == 0)
    if x.name == "mul":
        return either(*(ask(stays_zero, a) for a in x.operands))
    if x.name == "div" or x.name in _MAGNITUDES:
        found = ask(stays_zero, x.operands[0])
        return found is not False and both(found, x.value == 0)
    has_offset = x.name in ("add", "sub") and any(a.literal for a in x.operands)
    if x.name in primitives.LINEAR - {"gather"} and not has_offset:
        return negated(_any_source(x, lambda a: negated(ask(stays_zero, a))))
    return False


def stays_infinite(x: Variable, ask: Ask) -> Mask:
    """Where it is infinite because of a constant, such as an open bound."""
    if not x.is_differentiated:
        return _constant(x, jnp.isinf)
    if x.name == "mul":
        return either(*(ask(stays_infinite, a) for a in x.operands))
    if x.name == "div" or x.name in _MAGNITUDES:
        found = ask(stays_infinite, x.operands[0])
        return found is not False and both(found, jnp.isinf(x.value))
    if x.name in primitives.LINEAR - primitives.SUMS - {"fft", "imag", "real"}:
        return _any_source(x, lambda a: ask(stays_infinite, a))
    return False


def _is_a_dot_of_rows(x: Variable) -> bool:
    """Whether it is a product in which neither operand has an axis of its own."""
    if x.name != "dot_general":
        return False
    (summed, _), (shared, _) = x.eqn.params["dimension_numbers"]
    return all(jnp.ndim(a.value) == len(summed) + len(shared) for a in x.operands)


def sensitivity(x: Variable, ask: Ask) -> Any:
    """An array that is 0 only where the derivative of a differentiated variable is.

    It is a tangent whose terms all count by their size, so that none cancel.
    """
    if x.inside is not None and (same := x.inside()[x.place]).is_differentiated:
        return ask(sensitivity, same)
    value = lax.stop_gradient(x.value)
    values = [lax.stop_gradient(a.value) for a in x.operands]
    places = [i for i, a in enumerate(x.operands) if a.is_differentiated]

    def size(a: Any) -> Any:
        return jnp.abs(a).astype(jax.typeof(a).dtype)

    def tangent(places: list[int], values: list[Any]) -> Any:
        def of_places(given: dict[int, Any]) -> Any:
            return evaluate(x.eqn, *(dict(enumerate(values)) | given).values())[x.place]

        tangents = {i: ask(sensitivity, x.operands[i]) for i in places}
        return size(jax.jvp(of_places, ({i: values[i] for i in places},), (tangents,))[1])

    if _is_a_dot_of_rows(x):
        return tangent(places, list(map(size, values)))
    if x.name in {*primitives.MOVES, *primitives.SUMS, "reduce_max", "reduce_min", "select_n"}:
        return tangent(places, values)
    if x.name not in primitives.ELEMENTWISE:
        return size(value) if x.kind == Kind.EXPONENTIAL else jnp.ones_like(value)
    found = sum((tangent([i], values) for i in places), jnp.zeros_like(value))
    is_flat = ask(stays_infinite, x)
    if x.is_square_root:  # as for a norm at zero
        is_flat = either(is_flat, ask(sensitivity, x.operands[0]) == 0)
    return jnp.where(is_flat, jnp.zeros_like(found), found)


def hits_a_pole(x: Variable, ask: Ask) -> Mask:
    """Where it is computed from a result that is finite except at this point, as `1 / x` at 0."""
    if not x.is_differentiated:
        return False
    if x.name in primitives.LINEAR:
        return _any_source(x, lambda a: ask(hits_a_pole, a))
    if x.name == "triangular_solve":
        found = (ask(hits_a_pole, a) for a in x.operands)
        return either(*(mask if isinstance(mask, bool) else mask.any() for mask in found))
    if x.name not in primitives.ELEMENTWISE:
        return False

    def is_hit(a: Variable) -> Mask:
        is_lost = jnp.isinf(x.value) | (jnp.isnan(x.value) & (a.value == 0))
        finite = (jnp.isfinite(each.value) for each in x.operands)
        return both(is_lost, *finite, ask(sensitivity, a) != 0)

    own = (is_hit(x.operands[i]) for i in poles(x.eqn, x.operands))
    return either(*own, *(ask(hits_a_pole, a) for a in x.operands))


def poles(eqn: Any, operands: Sequence[Variable]) -> list[int]:
    """The differentiated operands in which an elementwise equation may have a pole."""
    if eqn.primitive.name not in primitives.ELEMENTWISE - primitives.STEPS:
        return []
    places = primitives.singular_operands(eqn, len(operands))
    return [i for i in places if Kind.EXPONENTIAL < operands[i].kind < Kind.DERIVATIVE]


def _compared_nearby(x: Variable, ask: Ask) -> Any | None:
    """`nearby`, for a comparison of differentiated variables."""
    moving = [a for a in x.operands if a.is_differentiated]
    values, found = [a.value for a in x.operands], None

    def compare(where: Mask, numbers: Sequence[Any]) -> Any:
        """The comparison, with other numbers for some entries of the differentiated operands."""
        given = (
            jnp.where(where, jnp.asarray(number, jax.typeof(a.value).dtype), a.value)
            for a, number in zip(x.operands, numbers, strict=True)
        )
        return jnp.where(where, evaluate(x.eqn, *given)[0], x.value if found is None else found)

    if x.name in _ORDERS:  # `abs(a) > 0` is another way to write `a != 0`
        numbers = [int(a.name == "abs") for a in x.operands]
        if sum(numbers) != 1 or x.operands[numbers.index(0)].literal != 0:
            return None
        return compare((values[0] == values[1]) & (ask(sensitivity, moving[0]) != 0), numbers)
    is_infinity = (a.literal is not None and not np.isfinite(a.literal) for a in x.operands)
    if x.operands[0] is not x.operands[-1] and not any(is_infinity):
        moves = either(*(ask(sensitivity, a) != 0 for a in moving))
        found = compare(both(values[0] == values[1], jnp.isfinite(values[0]), moves), [0, 1])
    at_a_pole = either(*(both(ask(hits_a_pole, a), ~jnp.isfinite(a.value)) for a in moving))
    if at_a_pole is False:
        return found
    return compare(at_a_pole, [1 if a in moving else a.value for a in x.operands])


def nearby(x: Variable, ask: Ask) -> Any | None:
    """For a variable without a derivative, such as a condition: its value just beside this point.

    That is `None` if no comparison that can hold at a single point goes into it.
    """
    if x.kind > Kind.FIXED or x.eqn is None:
        return None
    if x.eqn.effects or x.inside or x.name == "pure_callback":  # a check must see only real values
        return None
    if any(a.kind > Kind.FIXED for a in x.operands):
        is_comparison = x.name in (*EQUALITIES, *_ORDERS)
        of_values = all(a.kind < Kind.DERIVATIVE for a in x.operands)
        return _compared_nearby(x, ask) if is_comparison and of_values else None
    found = [ask(nearby, a) for a in x.operands]
    if all(each is None for each in found):
        return None
    values = (a.value if each is None else each for a, each in zip(x.operands, found, strict=True))
    return evaluate(x.eqn, *values)[x.place]
