"""A custom rule, or a library's own primitive, that makes a large array and reduces it too.

JAX derives the jaxprs of its value and of its derivatives from the rule. Those are differentiated
no further, so the rules in them are ordinary calls, and each is chunked by itself. The derivatives
compute the value again, since its residuals may be large. Higher ones take the plain function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.selective import differentiated_as
from jaxops._src.guard.linear_pair import linear_pair
from jaxops._src.jaxprs.rewriting import (
    ClosedJaxpr,
    as_function,
    as_written,
    evaluate,
    merged,
    picked,
    traced,
)

#: Gives the results of a closed jaxpr, in chunks. They are not differentiated.
Chunked = Callable[[ClosedJaxpr, Sequence[Any]], list[Any]]


def in_chunks(chunked: Chunked, fun: Callable[..., Any], *args: Any) -> list[Array]:
    """`fun(*args)` in chunks, with the derivatives of the plain function."""
    closed = traced(fun, jax.tree.map(jax.typeof, args))
    both = differentiated_as(lambda *xs: chunked(closed, xs), as_function(closed))
    return both(*jax.tree.leaves(args))


def chunked_inside(chunked: Chunked, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """The results of such an equation."""
    floats = [i for i, v in enumerate(eqn.outvars) if is_inexact(v.aval)]
    types = [v.aval.to_tangent_aval() for v in eqn.outvars]

    def call(*xs: Array) -> list[Array]:
        with as_written(eqn):
            return evaluate(eqn, *xs)

    def jvp(xs: Sequence[Array], dxs: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        places = [
            i
            for i, dx in enumerate(dxs)
            if not isinstance(dx, SymbolicZero) and is_inexact(eqn.invars[i].aval)
        ]

        def by_some(transform: Any, xs: Sequence[Array], *tangents: Any) -> Any:
            def fun(own: list[Array]) -> tuple[list[Array], list[Array]]:
                results = call(*merged(xs, places, own))
                return picked(results, floats), results

            primals = picked(xs, places)
            return transform(
                fun, *([(primals,), tangents] if tangents else [primals]), has_aux=True
            )

        results = in_chunks(chunked, lambda xs: by_some(jax.vjp, xs)[2], xs)
        tangents = linear_pair(
            lambda *args: in_chunks(chunked, lambda xs, t: by_some(jax.jvp, xs, list(t))[1], *args),
            lambda *args: in_chunks(chunked, lambda xs, g: by_some(jax.vjp, xs)[1](list(g)), *args),
            xs,
            picked(dxs, places),
            picked(types, floats),
        )
        return results, merged(list(map(SymbolicZero, types)), floats, tangents)

    value = traced(call, [v.aval for v in eqn.invars])
    fun = jax.custom_jvp(lambda *xs: chunked(value, xs))
    fun.defjvp(jvp, symbolic_zeros=True)
    return fun(*operands)
