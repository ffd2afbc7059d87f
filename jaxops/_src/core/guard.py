"""Gives a backward rule that someone else wrote the guard for zero cotangents."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops._src.core.jaxprs import evaluate, opened


def _run(closed: Any, args: Sequence[Any], tainted: Sequence[bool]) -> list[tuple[Any, bool]]:
    """The results of a jaxpr, and whether each comes from the cotangent."""
    jaxpr, consts = opened(closed)
    env = {v: (x, False) for v, x in zip(jaxpr.constvars, consts, strict=True)}
    env |= zip(jaxpr.invars, zip(args, tainted, strict=True), strict=True)

    def read(v: Any) -> tuple[Any, bool]:
        return (v.val, False) if isinstance(v, Literal) else env[v]

    for eqn in jaxpr.eqns:
        x, flags = ([read(v)[i] for v in eqn.invars] for i in (0, 1))
        name = eqn.primitive.name
        if name == "jit" and any(flags):
            results = _run(eqn.params["jaxpr"], x, flags)
        else:
            if (name == "mul" and sum(flags) == 1) or (name == "div" and flags == [True, False]):
                k = flags.index(False)
                harmful = ~jnp.isfinite(x[k]) | ((x[k] == 0) & (name == "div"))
                x[k] = jnp.where((x[1 - k] == 0) & harmful, jnp.ones_like(x[k]), x[k])
            results = [(y, any(flags)) for y in evaluate(eqn, *x)]
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def guarded(fun: Callable[[Any], Any], g: Any) -> Any:
    """`fun(g)`, in which a zero that comes from `g`, times or over anything else, is zero."""
    program, shapes = jax.make_jaxpr(fun, return_shape=True)(g)
    leaves = jax.tree.leaves(g)
    results = _run(program, leaves, [True] * len(leaves))
    return jax.tree.unflatten(jax.tree.structure(shapes), [y for y, _ in results])
