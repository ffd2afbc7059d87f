"""A function of a symmetric matrix, through its eigenvalues."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import one_or_nan
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.core.selective import differentiated_as
from jaxops._src.guard.transform import enclose
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.ops.matrices import divided
from jaxops._src.ops.matrices.stacks import (
    check_matrices,
    decomposable,
    like,
    product,
    symmetric,
    whole,
)
from jaxops._src.ops.scalar_functions import (
    Closure,
    Function,
    by_closure,
    converted,
    each,
    variants,
)

_OP = "matrix_function"


@compiled
def _is_asymmetric(a: Array) -> Array:
    """Which matrices have an entry that differs from its mirror image by more than rounding.

    Rounding is a share of the largest entry in that row and column. Where a large row meets a small
    column, such a share could outweigh the small eigenvalue, so their two scales cap it.
    """
    x, eps = whole(lax.stop_gradient(a)), float(jnp.finfo(float_type(a)).eps)

    def of_rows(m: Array) -> Array:
        return m.max(-1, keepdims=True, initial=0)

    def of_pairs(column: Array) -> Array:
        return jnp.maximum(column, column.mT)

    size = of_pairs(jnp.abs(x))
    largest = of_rows(size)
    # For a covariance this is about the standard deviation. It also serves a diagonal of zeros.
    scale = of_rows(safe_div(size, jnp.sqrt(largest).mT))
    scale = jnp.maximum(scale, jnp.sqrt(_diagonal(size)).mT)
    reference = jnp.minimum(of_pairs(largest), 8 * scale * scale.mT)
    # A row that has cancelled holds only the rounding of the rows with which it shares an entry.
    noise = 4 * jnp.finfo(x.dtype).eps * of_rows(jnp.where(size > 0, largest.mT, 0))
    excess = jnp.abs(x - x.mT) - of_pairs(noise)

    def exceeds(share: float) -> Array:
        return (excess > max(share, 2 * eps) * reference).any((-2, -1), keepdims=True)

    # By default, an accelerator rounds the operands of a product, at worst to bfloat16.
    return exceeds(1e-6) if x.dtype == jnp.float64 else platform.tuned(exceeds, 5e-4, 1e-2)


def _usable(a: Array) -> tuple[Array, Array]:
    """`decomposable`, whose factor is also NaN for a matrix that is not symmetric."""
    x, one = decomposable(a)
    return x, one * one_or_nan(~_is_asymmetric(a), x)


def _decompose(a: Array) -> tuple[Array, Array]:
    """The eigenvectors, and the eigenvalues as a row."""
    values, vectors = jnp.linalg.eigh(a, symmetrize_input=False)
    return vectors, values[..., None, :]


@jax.custom_jvp
def _unless_close(a: Array, close: Array) -> Array:
    """Ones, whose derivative by `a` is NaN if any two eigenvalues are close."""
    return jnp.ones_like(a)


@_unless_close.defjvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    a, close = primals
    ones = keep_rules_in_jvp(lambda: _unless_close(*primals))
    return ones, tangents[0] * (one_or_nan(~close.any((-2, -1), keepdims=True), a) - 1)


@jax.custom_jvp
def _in_blocks(a: Array, close: Array) -> tuple[Array, Array, Array]:
    """`V`, `λ` and `N` of `a = V·(diag(λ) + N)·Vᵀ`, where `N` is zero but has a tangent.

    The eigenvectors of a `close` pair do not turn towards each other, which would divide by their
    gap. `N` takes up that part of a change.
    """
    return *_decompose(a), jnp.zeros_like(a)


@_in_blocks.defjvp
def _(primals: tuple[Array, Array], tangents: Any) -> tuple[Any, Any]:
    close = primals[1]
    found = _, values, _ = keep_rules_in_jvp(lambda: _in_blocks(*primals))
    v = found[0] * keep_rules_in_jvp(lambda: _unless_close(*primals))
    change, gap = product(v.mT, tangents[0], v), values - values.mT
    still = close | (gap == 0)
    turn = jnp.where(still, 0, change / jnp.where(still, 1, gap))
    return found, (product(v, turn), _diagonal(change), jnp.where(close, change, 0))


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, 0, -2, -1)[..., None, :]


def _value(a: Array, closure: Closure, *, fun: Function) -> tuple[Array, None]:
    x, one = _usable(a)
    v, values = _decompose(symmetric(x))
    return like(one * symmetric(product(v * each(partial(fun, closure), values), v.mT)), a), None


def _gradients(fun: Function, a: Array, closure: Closure, g: Array) -> tuple[Array, Closure]:
    v, values = _decompose(a)
    turned = product(v.mT, g, v)
    first = enclose(lambda: divided.first([partial(fun, closure)], values)[0])
    dclosure = by_closure(lambda c: each(partial(fun, c), values), closure, _diagonal(turned))
    return product(v, chain(turned, first), v.mT), dclosure


def _smooth_gradients(fun: Function, a: Array, closure: Closure, g: Array) -> tuple[Array, Closure]:
    """The same numbers, in the form that second derivatives differentiate."""
    itself, *others = variants(fun, closure)
    fixed = _decompose(lax.stop_gradient(a))[1]
    first, resolved = divided.first([itself, jax.grad(itself), *others], fixed)
    second = divided.second(itself, fixed, first, resolved)
    v, values, mixing = _in_blocks(a, resolved & divided.close_pairs(fixed, first, second))
    turned, second = product(v.mT, g, v), jnp.where(jnp.isfinite(second), second, 0)

    def differences(closure: Closure) -> Array:
        return divided.first_where(resolved, partial(fun, closure), values)

    # `Σₖ fun[λᵢ, λₖ, λⱼ]·N[i, k]·g[k, j]`. As `λₖ` is close to `λᵢ`, the trapezoid rule will do.
    half = (second * product(mixing, turned) + product(mixing, second * turned)) / 2
    inner = chain(turned, enclose(lambda: differences(closure))) + half + half.mT

    def terms(closure: Closure) -> Any:
        return each(partial(fun, closure), values), differences(closure)

    dclosure = by_closure(terms, closure, (_diagonal(turned), turned * mixing))
    return product(v, inner, v.mT), dclosure


def _backward(
    g: Array, saved: None, a: Array, closure: Closure, *, fun: Function
) -> tuple[Array, Closure]:
    x, one = _usable(a)
    gradients = differentiated_as(partial(_gradients, fun), partial(_smooth_gradients, fun))
    da, dclosure = gradients(symmetric(x), closure, symmetric(chain(whole(g), one)))
    return symmetric(da), dclosure


_matrix_function = differentiable(_value, _backward, cached=False)


@public
def matrix_function(fun: Callable[[Array], Any], a: ArrayLike) -> Array:
    """`V·fun(Λ)·Vᵀ` of a symmetric matrix `a = V·Λ·Vᵀ`, such as its root, log or inverse root.

    The backward rule is `V·(K ∘ (Vᵀ·g·V))·Vᵀ`, with the divided differences
    `K[i, j] = (fun(λᵢ) - fun(λⱼ)) / (λᵢ - λⱼ)`, or the derivative of `fun` where the two are equal.
    It stays accurate for eigenvalues that are equal or nearly so, where the gradient of `eigh` is
    NaN.

    The value is NaN if `a` is not finite, or if `fun` is not finite at an eigenvalue. The gradient
    also needs a finite derivative there, which `sqrt` lacks at 0. Rounding can make an eigenvalue
    of a singular matrix negative, so for a deficient rank take `lambda x: jnp.sqrt(x + epsilon)`.

    Second derivatives are right there too. Third and higher ones are NaN where two eigenvalues are
    equal, or close on the scale on which the curvature of `fun` changes.

    Args:
        fun: A differentiable function of one real number, which is applied to each eigenvalue by
            itself. What it closes over gets its gradient too.
        a: Symmetric matrices, of shape `(..., n, n)`. Their gradient is symmetric too. An asymmetry
            above rounding is an error, or gives NaN where it is traced. Each entry is judged
            against the largest of its row and column, or about `8·√(aᵢᵢ·aⱼⱼ)` if that is less. The
            limit is 1e-6 of that in float64, 5e-4 in float32, and 2 epsilon in half precision. On
            accelerators, whose products round more, it is 1% at least, except in float64. If your
            formula is symmetric but loses more digits than that, pass `(a + a.mT) / 2`.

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
    program, closure = converted(_OP, fun, x)
    return _matrix_function(x, closure, fun=program)
