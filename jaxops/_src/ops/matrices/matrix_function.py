"""A function of a symmetric matrix, through its eigenvalues."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like, one_or_nan
from jaxops._src.core.dtypes import wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.ops.matrices.stacks import (
    check_matrices,
    decomposable,
    like,
    product,
    symmetric,
    whole,
)
from jaxops._src.programs import closures
from jaxops._src.programs.guard.transform import enclose

_OP = "matrix_function"
_Closure = list[Array]
#: `(closure, eigenvalue) -> number`.
_Function = Callable[[_Closure, Array], Array]


def _each(fun: Callable[[Array], Array], x: Array) -> Array:
    for _ in range(x.ndim):
        fun = jax.vmap(fun)
    return fun(x)


def _divided_differences(fun: Callable[[Array], Array], x: Array) -> Array:
    """`(fun(xᵢ) - fun(xⱼ)) / (xᵢ - xⱼ)` for a row `x`, with its digits however close they are.

    It is the mean slope between the two, which Gauss' rule finds where the quotient would cancel.
    Nothing is known of the scale on which `fun` changes, so the two forms check each other.
    """
    y, gap = _each(fun, x), x.mT - x
    quotient = (y.mT - y) / jnp.where(gap == 0, 1, gap)

    def mean_slope(count: int) -> Array:
        nodes, weights = (each.tolist() for each in np.polynomial.legendre.leggauss(count))
        slopes = (_each(jax.grad(fun), x + gap * ((1 + t) / 2)) for t in nodes)
        return reduce(jnp.add, (w / 2 * s for w, s in zip(weights, slopes, strict=True)))

    gauss, coarse = mean_slope(5), mean_slope(2)
    eps, misfit = 4 * jnp.finfo(x.dtype).eps, jnp.abs(gauss * gap - (y.mT - y))
    within_rounding = misfit <= eps * (jnp.abs(y) + jnp.abs(y.mT))
    # `fun` may round more than its result shows, as `exp(x) - 1` does. A larger misfit is a step.
    settled = jnp.abs(gauss - coarse) <= 64 * eps * jnp.abs(gauss)
    settled &= misfit <= eps * jnp.abs(gauss) * (1 + jnp.abs(x) + jnp.abs(x.mT))
    close = (gap == 0) | (jnp.isfinite(misfit) & (within_rounding | settled))
    return jnp.where(close, gauss, quotient)


@jax.custom_jvp
def _if_distinct(vectors: Array, values: Array) -> Array:
    """The eigenvectors, whose derivative is NaN where it would be nothing but rounding."""
    return vectors


@_if_distinct.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    vectors, values = primals
    rounding = 32 * jnp.finfo(values.dtype).eps * jnp.abs(values).max(-1, keepdims=True, initial=0)
    distinct = (values[..., 1:] - values[..., :-1] > rounding).all(-1, keepdims=True)
    return _if_distinct(*primals), tangents[0] * one_or_nan(distinct, vectors)


def _decompose(a: Array) -> tuple[Array, Array]:
    """The eigenvectors, and the eigenvalues as a row."""
    values, vectors = jnp.linalg.eigh(symmetric(a), symmetrize_input=False)
    return _if_distinct(vectors, values[..., None, :]), values[..., None, :]


def _value(a: Array, closure: _Closure, *, fun: _Function) -> tuple[Array, None]:
    x, one = decomposable(a)
    v, values = _decompose(x)
    return like(one * symmetric(product(v * _each(partial(fun, closure), values), v.mT)), a), None


def _backward(
    g: Array, saved: None, a: Array, closure: _Closure, *, fun: _Function
) -> tuple[Array, _Closure]:
    x, one = decomposable(a)
    v, values = _decompose(x)
    turned = product(v.mT, symmetric(chain(whole(g), one)), v)
    # Under the guard, a form that is not chosen and a matrix without a cotangent spread no NaN.
    differences = enclose(lambda: _divided_differences(partial(fun, closure), values))
    _, pull_back = jax.vjp(lambda c: enclose(lambda: _each(partial(fun, c), values)), closure)
    (dclosure,) = pull_back(jnp.diagonal(turned, 0, -2, -1)[..., None, :])
    return symmetric(product(v, chain(turned, differences), v.mT)), dclosure


_matrix_function = differentiable(_value, _backward, cached=False)


@public
def matrix_function(fun: Callable[[Array], Any], a: ArrayLike) -> Array:
    """`V·fun(Λ)·Vᵀ` of a symmetric matrix `a = V·Λ·Vᵀ`, such as its root, log or inverse root.

    The backward rule is `V·(K ∘ (Vᵀ·g·V))·Vᵀ`, with the divided differences
    `K[i, j] = (fun(λᵢ) - fun(λⱼ)) / (λᵢ - λⱼ)`, or the slope of `fun` where the two are equal. It
    stays accurate for eigenvalues that are equal or nearly so, where the gradient of `eigh` is NaN.

    The value is NaN if `a` is not finite, or if `fun` is not finite at an eigenvalue. The gradient
    also needs a finite slope there, which `sqrt` lacks at 0. Rounding can make an eigenvalue of a
    singular matrix negative, so for a deficient rank take `lambda x: jnp.sqrt(x + epsilon)`.

    Second and higher derivatives need distinct eigenvalues. They lose as many digits as two
    eigenvalues share, and are NaN where two are equal to within rounding.

    Args:
        fun: A differentiable function of one real number, which is applied to each eigenvalue by
            itself. What it closes over gets its gradient too.
        a: Matrices, of shape `(..., n, n)`. Only the symmetric part `(a + aᵀ) / 2` counts, so the
            gradient is symmetric.

    See also:
        `polar`, `guard`

    Examples:
        >>> print(jax.grad(lambda a: jaxops.matrix_function(jnp.sqrt, a).sum())(4 * jnp.eye(2)))
        [[0.25 0.25]
         [0.25 0.25]]
    """
    check.function(_OP, "fun", fun)
    x = check_matrices(_OP, a, square="and be symmetric")

    def checked(value: Array) -> Array:
        y = check.real(_OP, "fun(...)", fun(value))
        if check.shape_of(y):
            raise ValueError(f"{_OP}: `fun` must give one number for a number, got shape {y.shape}")
        return jnp.asarray(y, value.dtype)

    (program,), closure, _ = closures.convert(
        checked, [[jnp.zeros((), wide_type(x))]], false_like(x)
    )
    if any(jnp.iscomplexobj(each) for each in closure):
        raise TypeError(f"{_OP}: `fun` must close over real arrays, got a complex one")
    return _matrix_function(x, closure, fun=program)
