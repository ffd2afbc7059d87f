"""A user's function of one number, as `matrix_function` and `radial` take it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import false_like
from jaxops._src.core.dtypes import is_float, wide_type
from jaxops._src.core.rule import forward_mode
from jaxops._src.guard.transform import enclose
from jaxops._src.jaxprs import closures

Closure = list[Array]
#: `(closure, number) -> number`.
Function = Callable[[Closure, Array], Array]
Unary = Callable[[Array], Array]


def converted(op: str, fun: Callable[[Array], Any], data: Array) -> tuple[Function, Closure]:
    """`fun` for numbers of the data's wide dtype, and what it closes over."""

    def checked(value: Array) -> Array:
        y = check.real(op, "fun(...)", forward_mode(fun)(value))  # as a Hessian needs
        if check.shape_of(y):
            raise ValueError(
                f"{op}: `fun` must give one number for a number, got shape {y.shape}. For several "
                "parameters, such as a scale for each head, use `jax.vmap`"
            )
        return jnp.asarray(y, value.dtype)

    program, closure = closures.convert(checked, jnp.zeros((), wide_type(data)), false_like(data))
    if any(jnp.iscomplexobj(each) for each in closure):
        raise TypeError(f"{op}: `fun` must close over real arrays, got a complex one")
    return program, closure


def each(fun: Callable[[Array], Any], x: Array) -> Any:
    """`fun` of every entry."""
    for _ in range(x.ndim):
        fun = jax.vmap(fun)
    return fun(x)


def by_closure(fun: Callable[[Closure], Any], closure: Closure, g: Any) -> Closure:
    """The closure's cotangents. Under the guard, an entry that `g` leaves out spreads no NaN."""
    return jax.vjp(lambda c: enclose(lambda: fun(c)), closure)[1](g)[0] if closure else []


def variants(fun: Function, closure: Closure) -> list[Unary]:
    """`fun`, and its sum with its derivative along one direction of the closure.

    A formula that is chosen by how `fun` behaves must suit both. Otherwise a term whose weight is 0
    would have no say, and that weight would get a wrong gradient.
    """
    closure, rng = lax.stop_gradient(closure), np.random.default_rng(0)
    steps = {
        i: rng.uniform(0.5, 1, x.shape).astype(x.dtype) * jnp.maximum(jnp.abs(x), 1)
        for i, x in enumerate(closure)
        if is_float(x)
    }

    def moved(x: Array) -> Array:
        y, derivatives = jax.value_and_grad(fun, allow_int=True)(closure, x)
        return sum(((derivatives[i] * step).sum().astype(y.dtype) for i, step in steps.items()), y)

    return [lambda x: fun(closure, x), *[moved] * bool(steps)]
