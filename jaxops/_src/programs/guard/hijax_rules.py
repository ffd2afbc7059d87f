"""Keeps both rules of a hijax primitive, whose backward rule `jax.linearize` would skip."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import hijax_class
from jaxops._src.programs.guard.linear_pair import linear_pair
from jaxops._src.programs.jaxprs import evaluate, merged, picked


def is_a_users_hijax(eqn: Any) -> bool:
    """JAX derives the rules of its own hijax primitives from each other, so that they agree."""
    is_hijax = eqn.primitive.name == "call_hi_primitive"
    return is_hijax and not hijax_class(eqn).__module__.startswith("jax.")


def with_both_rules(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of a hijax equation. Each mode of differentiation uses its own rule for them."""
    floats = [i for i, v in enumerate(eqn.outvars) if is_inexact(v.aval)]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        places = [i for i, t in given.items() if is_inexact(t)]

        def split(operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
            def of_places(xs: Sequence[Any]) -> list[Any]:
                return picked(evaluate(eqn, *merged(operands, places, xs)), floats)

            return of_places, picked(operands, places)

        def forward(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
            fun, xs = split(operands)
            return jax.jvp(fun, (xs,), (list(tangents),))[1]

        def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            return jax.vjp(*split(operands))[1](list(cotangents))[0]

        types = [v.aval.to_tangent_aval() for v in eqn.outvars]
        found = linear_pair(
            forward, backward, primals, picked(tangents, places), picked(types, floats)
        )
        return call(*primals), merged(list(map(SymbolicZero, types)), floats, found)

    call = jax.custom_jvp(lambda *operands: evaluate(eqn, *operands))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)
