"""Rewrites a function before it is differentiated. Its values stay the same.

The jaxpr of a derivative no longer shows some things that decide whether a NaN may be cancelled,
so they are written into the derivative here:

| the function has | its derivative gets |
|---|---|
| `where(x == 0, a, b)`, and the derivative of `x` is not 0 | a path through `b` |
| a pole, or a custom rule, at an operand that stays 0 or infinite | a constant zero factor |
| a `custom_jvp` that is infinite at a finite operand | a pole there |
| `x ** 0.5` | the derivative of `sqrt(x)` |
| `log(exp(x))` and the like, which XLA simplifies | the derivative of the simplified form |
| a hijax primitive | its forward rule and its backward rule |
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.core.sharding import is_unreduced
from jaxops._src.programs.control_flow import (
    Subprogram,
    equations,
    has_own_rule,
    has_side_effects,
    hijax_class,
    is_inlined,
    is_plain_call,
    rebuild,
    subprograms,
)
from jaxops._src.programs.guard.kinds import UNCERTAIN_ZEROS, Analysis, Kind, mark_result
from jaxops._src.programs.guard.linear_pair import linear_pair
from jaxops._src.programs.guard.masks import Mask, both, either, full
from jaxops._src.programs.guard.neighbourhood import (
    EQUALITIES,
    Question,
    Variable,
    answer,
    hits_a_pole,
    nearby,
    poles,
    sensitivity,
    stays_infinite,
    stays_zero,
)
from jaxops._src.programs.jaxprs import as_function, evaluate, rewrite, traced

#: The questions whose answers go into loops and branches, by name.
_QUESTIONS = {each.__name__: each for each in (hits_a_pole, nearby, sensitivity, stays_zero)}
#: Where one operand of these is infinite, the result does not change with the other.
_FLAT_AT_INFINITY = ("atan2", "igamma", "igammac", "pow")
#: An array and some of its answers, as a pytree.
_Packed = tuple[Any, dict[str, Any]]


def _zeros_from(derivative: Any) -> Any:
    """Zeros that cancel no pole, except where the derivative is left out."""
    zeros = ad.zeros_like_aval(jax.typeof(derivative))
    if is_unreduced(jax.typeof(derivative)):
        return zeros
    zeros = lax.select(jnp.isfinite(derivative), derivative - derivative, zeros)
    return checkpoint_name(zeros, UNCERTAIN_ZEROS)


@jax.custom_jvp
def _also_from(y: Any, other: Any) -> Any:
    """`y`, with a path from the other array that carries such zeros. No derivative changes."""
    return y


@_also_from.defjvp
def _(primals: Any, tangents: Any) -> Any:
    def zeros(_: Any, derivatives: Sequence[Any]) -> list[Any]:
        return [_zeros_from(*derivatives)]

    (path,) = linear_pair(zeros, zeros, [], tangents[1:], [jax.typeof(tangents[1])])
    return primals[0], tangents[0] + path


def _picked_at_a_point(eqn: Any, operands: Sequence[Variable]) -> list[tuple[Variable, Any]]:
    """The operands that a `where` or a zero factor drops at this point alone, and the entries."""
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


def _argument_of_a_rule(eqn: Any, operands: Sequence[Variable]) -> int | None:
    """The one differentiated operand of a `custom_jvp`, if its one result has the same shape."""
    places = [i for i, x in enumerate(operands) if x.is_differentiated]
    if eqn.primitive.name != "custom_jvp_call" or len(places) != 1 or len(eqn.outvars) != 1:
        return None
    x, y = eqn.invars[places[0]].aval, eqn.outvars[0].aval
    is_a_value = operands[places[0]].kind < Kind.DERIVATIVE
    return places[0] if is_a_value and (x.shape, x.dtype) == (y.shape, y.dtype) else None


def _rule_fails(eqn: Any, operands: Sequence[Variable], i: int) -> Any:
    """Where the derivative that such a rule gives is not finite."""
    values = [lax.stop_gradient(x.value) for x in operands]

    def call(x: Any) -> Any:
        return evaluate(eqn, *values[:i], x, *values[i + 1 :])[0]

    return ~jnp.isfinite(jax.jvp(call, (values[i],), (jnp.ones_like(values[i]),))[1])


def _constant_entries(eqn: Any, operands: Sequence[Variable]) -> dict[int, Mask]:
    """For each operand that may meet a pole: the entries that stay 0 or infinite."""
    if (i := _argument_of_a_rule(eqn, operands)) is not None:
        found = answer(stays_infinite, operands[i])
        return {i: found is not False and both(found, _rule_fails(eqn, operands, i))}
    name, places = eqn.primitive.name, poles(eqn, operands)

    def is_constant(x: Variable) -> Mask:
        beside = operands if name in _FLAT_AT_INFINITY else [x]
        is_zero = name != "sqrt" and answer(stays_zero, x)  # any zero cancels a root's pole
        return either(is_zero, *(answer(stays_infinite, each) for each in beside))

    return {i: is_constant(operands[i]) for i in places}


def _with_a_visible_pole(y: Variable) -> Any | None:
    """The result of a `custom_jvp`, plus a pole wherever it is infinite at a finite operand.

    A rule that computes the derivative from such a result, as that of `ndtri` does, looks like one
    whose operand was infinite already.
    """
    if (i := _argument_of_a_rule(y.eqn, y.operands)) is None:
        return None
    inner, x = subprograms(y.eqn)[0].jaxpr, y.operands[i].value
    kinds = [Kind.MOVING if each.is_differentiated else Kind.FIXED for each in y.operands]
    if Analysis(inner).flow(inner, kinds).outputs[0] <= Kind.MOVING:
        return None
    is_hit = jnp.isinf(y.value) & jnp.isfinite(x) & _rule_fails(y.eqn, y.operands, i)
    return y.value + jnp.where(is_hit, x - lax.stop_gradient(x), 1) ** (1 / 3)


def _simplified(y: Variable) -> Any | None:
    """The form whose derivative `y` should have, if that is another one.

    XLA simplifies these functions of exponentials, so that they can be finite although an
    exponential overflows or underflows. `guard` would take its derivative for a true 0.
    """
    if y.name == "pow" and y.is_square_root:
        return jnp.sqrt(y.operands[0].value)
    exponents: list[Any] = [x.operands[0].value if x.name == "exp" else None for x in y.operands]
    if y.name == "log" and exponents[0] is not None:
        form = exponents[0]
    elif y.name == "pow" and exponents[0] is not None:
        form = jnp.exp(exponents[0] * jnp.asarray(y.operands[1].value, y.value.dtype))
    elif y.name in ("mul", "div") and all(x is not None for x in exponents):
        form = jnp.exp((lax.add if y.name == "mul" else lax.sub)(*exponents))
    else:
        return None
    mark_result(form)
    return form * jnp.where(jnp.isfinite(y.value), 1, jnp.nan).astype(y.value.dtype)


def _is_a_users_hijax(eqn: Any) -> bool:
    """JAX derives the rules of its own hijax primitives from each other, so that they agree."""
    is_hijax = eqn.primitive.name == "call_hi_primitive"
    return is_hijax and not hijax_class(eqn).__module__.startswith("jax.")


def _with_both_rules(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of a hijax primitive. `jax.linearize` alone would skip its backward rule."""
    floats = [i for i, v in enumerate(eqn.outvars) if is_inexact(v.aval)]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        places = [i for i, t in given.items() if is_inexact(t)]

        def split(operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
            def of_places(xs: Sequence[Any]) -> list[Any]:
                new = dict(enumerate(operands)) | dict(zip(places, xs, strict=True))
                results = evaluate(eqn, *new.values())
                return [results[i] for i in floats]

            return of_places, [operands[i] for i in places]

        def forward(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
            fun, xs = split(operands)
            return jax.jvp(fun, (xs,), (list(tangents),))[1]

        def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            return jax.vjp(*split(operands))[1](list(cotangents))[0]

        types = [v.aval.to_tangent_aval() for v in eqn.outvars]
        found = linear_pair(
            forward, backward, primals, [given[i] for i in places], [types[i] for i in floats]
        )
        moved = dict(enumerate(map(SymbolicZero, types))) | dict(zip(floats, found, strict=True))
        return call(*primals), list(moved.values())

    call = jax.custom_jvp(lambda *operands: evaluate(eqn, *operands))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)


@dataclass
class _Preparation:
    """One pass over a jaxpr and those inside it."""

    analysis: Analysis
    changed: bool = False
    checkpoints: int = 0
    """How many lie around the equation. Inside one, JAX does not use a hijax backward rule."""

    def run(self, closed: Any, inputs: Sequence[Variable]) -> list[Variable]:
        """The results of a jaxpr."""
        kinds = iter(self.analysis.flow(closed, [x.kind for x in inputs]).results)

        def rule(eqn: Any, operands: list[Variable]) -> list[Variable]:
            return self._equation(eqn, operands, next(kinds))

        return rewrite(closed, rule, inputs, lambda x: Variable(x, Kind.FIXED))

    def _equation(self, eqn: Any, operands: list[Variable], kinds: list[Kind]) -> list[Variable]:
        if is_plain_call(eqn):
            return self.run(subprograms(eqn)[0].jaxpr, operands)
        is_differentiated = max(kinds, default=Kind.FIXED) > Kind.FIXED
        inside = None
        is_a_call = eqn.primitive.name == "remat2" or eqn.params.get("branches_platforms")
        if (is_a_call or has_own_rule(eqn)) and not has_side_effects(eqn):
            inside = functools.cache(lambda: self._opened(eqn, operands))
        if eqn.primitive.name == "jit" or not is_inlined(eqn):
            made = self._control_flow(eqn, operands, kinds)
            return [replace(y, place=i, inside=inside) for i, y in enumerate(made)]
        values = [x.value for x in operands]
        for i, mask in _constant_entries(eqn, operands).items() if is_differentiated else ():
            if mask is not False:
                x = jnp.where(mask, values[i], values[i])  # which has the mask's shape too
                values[i] = self._with_derivative(x, jnp.where(mask, 0 * x, x))
        if is_differentiated and _is_a_users_hijax(eqn) and not self.checkpoints:
            results, self.changed = _with_both_rules(eqn, values), True
        else:
            results = evaluate(eqn, *values)
        made = [
            Variable(y, kind, eqn, operands, i, inside)
            for i, (y, kind) in enumerate(zip(results, kinds, strict=True))
        ]
        if len(made) == 1 and made[0].is_differentiated:
            self._correct(made[0])
        return made

    def _with_derivative(self, x: Any, other: Any) -> Any:
        self.changed = True
        return with_derivatives_of(other, x)

    def _correct(self, y: Variable) -> None:
        """Gives the one result of an equation the derivative that `guard` needs."""
        for correction in (_simplified, _with_a_visible_pole):
            if (form := correction(y)) is not None:
                y.value = self._with_derivative(y.value, form)
        for x, entries in _picked_at_a_point(y.eqn, y.operands):
            other = jnp.where(entries, x.value, jnp.zeros_like(y.value))
            if x.kind >= Kind.DERIVATIVE:  # as in a rule that filters its own cotangents
                y.value = with_derivatives_of(y.value, y.value + _zeros_from(other))
            y.value, self.changed = _also_from(y.value, other), True

    def _opened(self, eqn: Any, operands: list[Variable]) -> list[Variable]:
        """The results of a call once more, only to ask questions about them."""
        sub = subprograms(eqn)[-1]
        inputs = [replace(x, value=lax.stop_gradient(x.value)) for x in operands]
        return _Preparation(self.analysis).run(sub.jaxpr, [inputs[i] for i in sub.operands])

    def _control_flow(
        self, eqn: Any, operands: list[Variable], kinds: list[Kind]
    ) -> list[Variable]:
        """Rebuilds it, with answers beside the operands that it does not carry, and conditions."""
        subs = subprograms(eqn)
        inner = [each for sub in subs for each in equations(sub.jaxpr)]
        compares = any(
            each.primitive.name in EQUALITIES and is_inexact(each.invars[0].aval) for each in inner
        )
        has_points = compares or any(answer(nearby, x) is not None for x in operands)

        def packed(x: Variable, questions: Sequence[Question] = ()) -> _Packed:
            answers = {each.__name__: answer(each, x) for each in questions}
            if has_points and getattr(jax.typeof(x.value), "dtype", None) == jnp.bool_:
                near = answer(nearby, x)
                answers["nearby"] = full(x.value if near is None else near, x.value)
            return x.value, {
                name: full(found, x.value) if name in ("hits_a_pole", "stays_zero") else found
                for name, found in answers.items()
                if found is not None and found is not False
            }

        def unpacked(x: _Packed, kind: Kind) -> Variable:
            return Variable(x[0], kind, answers={_QUESTIONS[name]: a for name, a in x[1].items()})

        def run(sub: Subprogram, _: Any, inputs: list[_Packed]) -> list[Any]:
            entering = [given[i] for i in sub.operands]
            results = self.run(sub.jaxpr, list(map(unpacked, inputs, entering)))
            return [results[0].value] if sub.is_condition else list(map(packed, results))

        last, given = subs[-1], [x.kind for x in operands]
        for i, kind in zip(last.operands, self.analysis.inputs(last, given), strict=True):
            given[i] = kind
        carried = {last.operands[i] for i in last.carried}
        of_floats = [stays_zero, *[hits_a_pole, sensitivity] * compares]
        inputs = [
            packed(x, () if i in carried else of_floats if x.is_differentiated else [nearby])
            for i, x in enumerate(operands)
        ]
        self.checkpoints += (is_checkpoint := eqn.primitive.name == "remat2")
        results = rebuild(eqn, run, inputs)
        self.checkpoints -= is_checkpoint
        return list(map(unpacked, results, kinds))


def prepared(
    fun: Callable[..., list[Any]], types: Sequence[Any], kinds: Sequence[Kind]
) -> Callable[..., list[Any]]:
    """`fun`, ready to be differentiated, for arguments of these types and kinds."""
    program = traced(fun, types)
    preparation = _Preparation(Analysis(program, results_are_values=True))

    def rewritten(*inputs: Any) -> list[Any]:
        return [y.value for y in preparation.run(program, list(map(Variable, inputs, kinds)))]

    new = traced(rewritten, types)
    return as_function(new if preparation.changed else program)
