"""The orthogonal factor of the polar decomposition `a = y·h`, in which `h` is symmetric."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.ops.matrices.stacks import (
    check_matrices,
    decomposable,
    like,
    product,
    symmetric,
    whole,
)


class _Factors(NamedTuple):
    y: Array
    basis: Array
    """The eigenvectors of `h`. They only solve equations, and need no derivative."""
    values: Array
    """Its eigenvalues, as a row."""


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _factors(a: Array, proper: bool) -> _Factors:
    """Of a matrix that has at least as many rows as columns."""
    u, values, vt = jnp.linalg.svd(a, full_matrices=False)
    values = values[..., None, :]
    if proper:  # a reflection is undone along the direction that matters least
        last = lax.broadcasted_iota(jnp.int32, values.shape, a.ndim - 1) == a.shape[-1] - 1
        flipped = last & (jnp.linalg.det(product(u, vt)) < 0)[..., None, None]
        u, values = (jnp.where(flipped, -x, x) for x in (u, values))
    return _Factors(product(u, vt), vt.mT, values)


@_factors.defjvp
def _(proper: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Factors, _Factors]:
    found = keep_rules_in_jvp(lambda: _factors(*primals, proper))
    return found, jax.tree.map(jnp.zeros_like, found)._replace(
        y=_derivative(*primals, found, *tangents)
    )


def _derivative(a: Array, factors: _Factors, g: Array) -> Array:
    """The derivative along `g`. `y` is itself a gradient, so this is its own transpose."""
    y, v, values = factors
    h, inside = symmetric(product(y.mT, a)), product(y.mT, g)
    rounding = 4 * jnp.finfo(a.dtype).eps * values.max(-1, keepdims=True, initial=0)

    def inverse(x: Array) -> Array:
        determined = jnp.abs(x) > rounding
        return jnp.where(determined, 1 / jnp.where(determined, x, 1), 0)

    def solve(apply: Callable[[Array], Array], b: Array, undo: Callable[[Array], Array]) -> Array:
        return lax.custom_linear_solve(apply, b, lambda _, b: undo(b), symmetric=True)

    turn = solve(
        lambda x: product(h, x) + product(x, h),
        inside - inside.mT,
        lambda b: product(v, product(v.mT, b, v) * inverse(values + values.mT), v.mT),
    )
    derivative = product(
        y, turn / 2 - turn.mT / 2
    )  # a small value magnifies the symmetric rounding
    if a.shape[-2] == a.shape[-1]:
        return derivative
    outside = g - product(y, inside)
    return derivative + solve(
        lambda x: product(x, h), outside, lambda b: product(product(b, v) * inverse(values), v.mT)
    )


def _scale(a: Array) -> Array:
    """What to divide a matrix by, so that no square overflows. Its inverse is a normal number."""
    largest = jnp.abs(lax.stop_gradient(a)).max((-2, -1), keepdims=True, initial=0)
    limit = float(jnp.finfo(a.dtype).max) / 16
    return jnp.clip(largest, 1 / limit, limit)


def _value(a: Array, *, proper: bool) -> tuple[Array, None]:
    x, one = decomposable(a)
    return like(one * _factors(x / _scale(x), proper).y, a), None


def _backward(g: Array, saved: None, a: Array, *, proper: bool) -> tuple[Array]:
    x, one = decomposable(a)
    scaled = x / _scale(x)
    return (_derivative(scaled, _factors(scaled, proper), chain(whole(g), one)) / _scale(x),)


_polar = differentiable(_value, _backward)


@public
def polar(a: ArrayLike, *, proper: bool = False) -> Array:
    """The orthogonal factor `y = U·Vᵀ` of `a = U·Σ·Vᵀ`.

    It is the nearest matrix with orthonormal columns, or with orthonormal rows if `a` is wide.

    With `h = yᵀ·a`, the backward rule solves `h·x + x·h = yᵀ·g - gᵀ·y`, and gives
    `y·x + (g - y·yᵀ·g)·h⁻¹`. That divides by sums of singular values, where the gradient of `svd`
    divides by their differences. So derivatives of every order are right where those repeat.

    The result is not unique if the rank is deficient. Under `proper` it is not unique if two
    singular values are 0, or if the determinant is negative and the two smallest are equal. There,
    and within rounding of there, you get one of the nearest matrices. The gradient is then finite,
    and leaves out the directions that are not determined; higher derivatives have no meaning. A
    matrix that is not finite gives NaN.

    Args:
        a: Matrices, of shape `(..., rows, columns)`.
        proper: Gives the nearest rotation, whose determinant is 1, as in Kabsch's alignment. The
            matrices must be square.

    See also:
        `matrix_function`

    Examples:
        >>> print(jax.grad(lambda a: jaxops.polar(a)[0, 1])(4 * jnp.eye(2)))
        [[ 0.     0.125]
         [-0.125  0.   ]]
    """
    proper = check.flag("polar", "proper", proper)
    x = check_matrices("polar", a, square="under `proper=True`" * proper)
    if x.shape[-2] < x.shape[-1]:
        return _polar(x.mT, proper=proper).mT
    return _polar(x, proper=proper)
