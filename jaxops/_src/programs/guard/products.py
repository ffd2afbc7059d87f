"""Rewrites a backward pass so that a zero cotangent, times or over anything, is zero."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.core.sharding import layout
from jaxops._src.programs.guard.origins import (
    PRODUCTS,
    Inner,
    Origin,
    cotangent_operand,
    follow,
    inner_jaxprs,
)
from jaxops._src.programs.jaxprs import as_written, evaluate, opened

_Compute = Callable[..., Array]


def _factor(compute: _Compute, g: Array, x: Array) -> Array:
    return compute(g, jnp.where((g == 0) & ~jnp.isfinite(x), jnp.zeros_like(x), x))


def _divisor(compute: _Compute, g: Array, x: Array) -> Array:
    harmful = (x == 0) | jnp.isnan(x)
    if jnp.iscomplexobj(x):  # where a quotient by inf is NaN
        return compute(g, jnp.where((g == 0) & (harmful | jnp.isinf(x)), jnp.ones_like(x), x))
    return compute(g, jnp.where((g == 0) & harmful, jnp.full_like(x, jnp.inf), x))


def _sum_of_products(compute: _Compute, g: Array, x: Array, *, axes_of_g: range) -> Array:
    """A matrix product or a convolution. It takes two more only where that could change it.

    A bad entry of `x` spoils the result all along the axes that come from `g` alone, so it is
    enough to look at their first index.
    """
    plain = compute(g, x)
    if jax.typeof(plain).sharding.spec.unreduced:  # JAX can only add such an array
        return plain

    def repaired() -> Array:
        bad = ~jnp.isfinite(x)
        meets = compute((g != 0).astype(g.dtype), bad.astype(x.dtype))
        return jnp.where(meets != 0, plain, compute(g, jnp.where(bad, jnp.zeros_like(x), x)))

    short = (i in axes_of_g and not split for i, split in enumerate(layout(plain)))
    first = tuple(slice(1 if is_short else None) for is_short in short)
    spoiled = max_over_lanes(~jnp.isfinite(lax.stop_gradient(plain)[first]).all())
    return lax.cond(~spoiled, lambda: plain, repaired)


def _solution(compute: _Compute, g: Array, matrix: Array, *, left_side: bool) -> Array:
    """A triangular solve, in which a right-hand side of zeros has the solution zero."""
    y, idle = compute(g, matrix), (g == 0).all(-2 if left_side else -1, keepdims=True)
    return jnp.where(idle & jnp.isnan(y), jnp.zeros_like(y), y)


def _product(eqn: Any, args: Sequence[Any], k: int) -> Array:
    """A product in which the zeros of operand `k` cancel whatever they meet."""

    def compute(g: Array, x: Array) -> Array:
        return evaluate(eqn, *((x, g) if k else (g, x)), *args[2:])[0]

    g, x, name = jnp.asarray(args[k]), jnp.asarray(args[1 - k]), eqn.primitive.name
    if name == "mul":
        return _factor(compute, g, x)
    if name == "div":
        return _divisor(compute, g, x)
    if name == "triangular_solve":
        return _solution(compute, g, x, left_side=eqn.params["left_side"])
    return _sum_of_products(compute, g, x, axes_of_g=_own_axes(eqn, k))


def _own_axes(eqn: Any, k: int) -> range:
    """The axes of a matrix product's result that come from operand `k` alone."""
    if eqn.primitive.name != "dot_general":
        return range(0)
    (summed, _), (shared, _) = eqn.params["dimension_numbers"]
    middle = eqn.invars[0].aval.ndim - len(summed)
    return range(middle, eqn.outvars[0].aval.ndim) if k else range(len(shared), middle)


def _cancelling_operand(eqn: Any, origins: Sequence[Origin], forward: bool) -> int | None:
    """The operand whose zeros must cancel the other's NaN, if the equation is such a product."""
    if (k := cotangent_operand(eqn, origins)) is None:
        return None
    slope = eqn.invars[1 - k]
    if isinstance(slope, Literal) and np.all(np.isfinite(slope.val) & (slope.val != 0)):
        return None
    if forward:
        return 1 - k if 1 - k in PRODUCTS[eqn.primitive.name] else None
    return k


def _multiplies(inner: Inner) -> bool:
    """Whether there is anything to guard."""
    eqns = opened(inner.jaxpr)[0].eqns
    nested = (x for eqn in eqns for x in inner_jaxprs(eqn, [Origin.COTANGENT] * len(eqn.invars)))
    return any(eqn.primitive.name in PRODUCTS for eqn in eqns) or any(map(_multiplies, nested))


def _rewritten(param: Any, inner: Inner, forward: bool) -> Any:
    """The parameter of an equation, with guards in one of its jaxprs."""
    types = (v.aval for v in opened(inner.jaxpr)[0].invars)
    new = jax.make_jaxpr(partial(run_guarded, inner.jaxpr, inner.origins, forward=forward))(*types)
    new = new if hasattr(inner.jaxpr, "consts") else new.jaxpr
    if inner.place is None:
        return new
    items = [*param[: inner.place], new, *param[inner.place + 1 :]]
    return getattr(param, "_make", tuple)(items)


def guarded_step(
    eqn: Any, origins: Sequence[Origin], args: Sequence[Any], forward: bool = False
) -> Sequence[Any]:
    """The results of one equation, with guards."""
    if (k := _cancelling_operand(eqn, origins, forward)) is not None:
        return [_product(eqn, args, k)]
    params, moves = dict(eqn.params), set(origins) - {Origin.OTHER}
    for inner in filter(_multiplies, inner_jaxprs(eqn, origins) if moves else []):
        if eqn.primitive.name == "shard_map":  # whose body can be traced only inside one
            options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            body = partial(run_guarded, inner.jaxpr, inner.origins, forward=forward)
            return jax.shard_map(body, **options, axis_names=params["newly_manual_axes"])(*args)
        params[inner.param] = _rewritten(params[inner.param], inner, forward)
    return evaluate(eqn.replace(params=params), *args)


def run_guarded(
    closed: Any, origins: Sequence[Origin], *args: Any, forward: bool = False
) -> tuple[Any, ...]:
    """The results of a jaxpr, with guards.

    In `forward` mode the cotangents' place is taken by tangents, which meet the slopes in the
    opposite order. So there it is a zero slope that cancels a tangent, and both modes agree.
    """
    jaxpr, consts = opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(v: Any) -> Any:
        return v.val if isinstance(v, Literal) else env[v]

    for eqn, given in zip(jaxpr.eqns, follow(closed, origins).operands, strict=True):
        with as_written(eqn):
            results = guarded_step(eqn, given, list(map(read, eqn.invars)), forward)
        env.update(zip(eqn.outvars, results, strict=True))
    return tuple(map(read, jaxpr.outvars))


def guarded(fun: Callable[[Any], Any], g: Any) -> Any:
    """`fun(g)`, in which a zero that comes from `g`, times or over anything else, is zero."""
    program, shapes = jax.make_jaxpr(fun, return_shape=True)(g)
    leaves = jax.tree.leaves(g)
    results = run_guarded(program, [Origin.COTANGENT] * len(leaves), *leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
