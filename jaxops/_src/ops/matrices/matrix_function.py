"""A function of a symmetric matrix, through its eigenvalues."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like, one_or_nan
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.numerics import platform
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


def _each(fun: Callable[[Array], Any], x: Array) -> Any:
    for _ in range(x.ndim):
        fun = jax.vmap(fun)
    return fun(x)


def _divided_differences(fun: Callable[[Array], Array], x: Array) -> Array:
    """`(fun(xᵢ) - fun(xⱼ)) / (xᵢ - xⱼ)` for a row `x`, with its digits however close they are.

    It is the mean slope between the two, which Gauss' rule finds where the quotient would cancel.
    Nothing is known of the scale on which `fun` changes, so the two forms check each other.
    """
    (y, slope), gap = _each(jax.value_and_grad(fun), x), x.mT - x
    quotient = (y.mT - y) / jnp.where(gap == 0, 1, gap)

    nodes, weights = (each.tolist() for each in np.polynomial.legendre.leggauss(5))
    slopes = [_each(jax.grad(fun), x + gap * ((1 + t) / 2)) for t in nodes]
    gauss = reduce(jnp.add, (w / 2 * s for w, s in zip(weights, slopes, strict=True)))
    simpson = (slope + 4 * slopes[2] + slope.mT) / 6  # it has the ends, so a kink shows in it

    def is_coarse(rise: Array) -> Array:
        """Whether `fun` misses such a rise just outside the pair, as only rounding makes it do."""
        step = -jnp.sign(gap) * rise / jnp.abs(slope)
        return jnp.abs(_each(fun, x + step) - y - slope * step) > rise / 32

    eps, misfit = 4 * jnp.finfo(x.dtype).eps, jnp.abs(gauss * gap - (y.mT - y))
    within_rounding = misfit <= eps * (jnp.abs(y) + jnp.abs(y.mT))
    # Where both rules agree and the values do not, `fun` has a step between the two, or it rounds
    # more than its result shows, as `exp(x) - 1` does. Rounding goes on outside the pair.
    settled = jnp.abs(gauss - simpson) <= 64 * eps * jnp.abs(gauss)
    small = 32 * eps * (jnp.abs(y) + jnp.abs(slope * x))
    rounds = (misfit <= small) | (is_coarse(small) & is_coarse(misfit / 8))
    close = within_rounding | (settled & (rounds | rounds.mT))
    return jnp.where((gap == 0) | (jnp.isfinite(misfit) & close), gauss, quotient)


@jax.custom_jvp
def _if_distinct(vectors: Array, values: Array) -> Array:
    """The eigenvectors, whose derivative is NaN where it would be nothing but rounding."""
    return vectors


@_if_distinct.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    vectors, values = primals
    rounding = 32 * jnp.finfo(values.dtype).eps * jnp.abs(values).max(-1, keepdims=True, initial=0)
    distinct = (values[..., 1:] - values[..., :-1] > rounding).all(-1, keepdims=True)
    same = keep_rules_in_jvp(lambda: _if_distinct(*primals))
    return same, tangents[0] * one_or_nan(distinct, vectors)


@compiled
def _is_asymmetric(a: Array) -> Array:
    """Which matrices differ from their transpose by far more than rounding."""
    x, eps = whole(lax.stop_gradient(a)), float(jnp.finfo(float_type(a)).eps)
    asymmetry, size = (jnp.abs(m).max((-2, -1), keepdims=True, initial=0) for m in (x - x.mT, x))
    if x.dtype == jnp.float64:
        return asymmetry > 1e-6 * size
    # By default, an accelerator rounds the operands of a product to half precision.
    return platform.tuned(lambda share: asymmetry > max(share, 8 * eps) * size, 5e-4, 2e-2)


def _usable(a: Array) -> tuple[Array, Array]:
    """`decomposable`, whose factor is also NaN for a matrix that is not symmetric."""
    x, one = decomposable(a)
    return x, one * one_or_nan(~_is_asymmetric(a), x)


def _decompose(a: Array) -> tuple[Array, Array]:
    """The eigenvectors, and the eigenvalues as a row."""
    values, vectors = jnp.linalg.eigh(symmetric(a), symmetrize_input=False)
    return _if_distinct(vectors, values[..., None, :]), values[..., None, :]


def _value(a: Array, closure: _Closure, *, fun: _Function) -> tuple[Array, None]:
    x, one = _usable(a)
    v, values = _decompose(x)
    return like(one * symmetric(product(v * _each(partial(fun, closure), values), v.mT)), a), None


def _backward(
    g: Array, saved: None, a: Array, closure: _Closure, *, fun: _Function
) -> tuple[Array, _Closure]:
    x, one = _usable(a)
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
        a: Symmetric matrices, of shape `(..., n, n)`. Their gradient is symmetric too. An asymmetry
            far above rounding is an error, or gives NaN where it is traced. As a share of the
            largest entry, the limit is 1e-6 in float64, 5e-4 in float32, and 8 epsilon in half
            precision. On accelerators, whose products round more, it is 2% at least, except in
            float64.

    See also:
        `polar`, `guard`

    Examples:
        >>> print(jax.grad(lambda a: jaxops.matrix_function(jnp.sqrt, a).sum())(4 * jnp.eye(2)))
        [[0.25 0.25]
         [0.25 0.25]]

        The Fréchet distance needs `trace(√(s·t))` of two covariances, whose product is not
        symmetric. `√s·t·√s` is, and has the same eigenvalues:

        >>> s, t = jnp.array([[2.0, 1.0], [1.0, 1.0]]), jnp.diag(jnp.array([1.0, 4.0]))
        >>> root = jaxops.matrix_function(jnp.sqrt, s)
        >>> print(f"{jnp.trace(jaxops.matrix_function(jnp.sqrt, root @ t @ root)):.2f}")
        3.16
    """
    check.function(_OP, "fun", fun)
    x = check_matrices(_OP, a, square="and be symmetric")
    if not isinstance(x, jax.core.Tracer) and np.any(check.concrete(_is_asymmetric(x))):
        raise ValueError(
            f"{_OP}: `a` must be symmetric to within rounding. For a product `s @ t` of "
            "covariances, pass `r @ t @ r`, where `r` is the root of `s`; it has the same "
            "eigenvalues. For the symmetric part, pass `(a + a.mT) / 2`"
        )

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
