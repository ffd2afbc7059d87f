"""Keeps both rules of a hijax primitive, whose backward rule `jax.linearize` would skip."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard.linear_pair import linear_pair
from jaxops._src.jaxprs.control_flow import hijax_class
from jaxops._src.jaxprs.rewriting import evaluate, merged, picked


def is_a_users_hijax(eqn: JaxprEqn) -> bool:
    """Whether a hijax primitive is defined outside JAX. The two rules of JAX's own always agree."""
    is_hijax = eqn.primitive.name == "call_hi_primitive"
    return is_hijax and not hijax_class(eqn).__module__.startswith("jax.")


def with_both_rules(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results of a hijax equation. Each mode of differentiation uses its own rule for them."""
    floats = [i for i, v in enumerate(eqn.outvars) if is_inexact(v.aval)]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        differentiated = [i for i, t in given.items() if is_inexact(t)]

        def split(operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
            def of_differentiated(xs: Sequence[Any]) -> list[Any]:
                return picked(evaluate(eqn, *merged(operands, differentiated, xs)), floats)

            return of_differentiated, picked(operands, differentiated)

        def forward(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
            fun, xs = split(operands)
            return jax.jvp(fun, (xs,), (list(tangents),))[1]

        def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            return jax.vjp(*split(operands))[1](list(cotangents))[0]

        types = [v.aval.to_tangent_aval() for v in eqn.outvars]
        found = linear_pair(
            forward, backward, primals, picked(tangents, differentiated), picked(types, floats)
        )
        return call(*primals), merged(list(map(SymbolicZero, types)), floats, found)

    call = jax.custom_jvp(lambda *operands: evaluate(eqn, *operands))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)
