"""A function of a distance, from its square, with the true derivatives at distance 0.

The slope by the square is `fun'(r) / 2r`. Near 0 that is 0 / 0, or rounding over almost 0, so there
the backward rule differentiates a polynomial in the place of `fun`. The polynomial and its range
depend only on `fun`, and cost nothing for each entry.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like
from jaxops._src.core.dtypes import float_type, widen
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.core.selective import differentiated_as
from jaxops._src.numerics.guarded import safe_sqrt
from jaxops._src.numerics.polynomials import polynomial
from jaxops._src.ops.scalar_functions import (
    Closure,
    Function,
    Unary,
    by_closure,
    converted,
    each,
    variants,
)

#: The nodes of Gauss' rule and of Simpson's on [0, 1], and the weights of each.
_PROBES = np.array([0, 0.5 - 12**-0.5, 0.5, 0.5 + 12**-0.5, 1])
_RULES = np.array([[0, 3, 0, 3, 0], [1, 0, 4, 0, 1]]) / 6
_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2
#: From the third derivative at the nodes to the coefficients of `u³` to `u⁷`.
_FIT = np.linalg.inv([[math.perm(n, 3) * u ** (n - 3) for n in range(3, 8)] for u in _NODES])


def _probe(fun: Unary, origin: Array) -> tuple[Array, Array]:
    """The radius up to which `fun` is nearly a polynomial, or 0; and whether it has a slope at 0.

    It tries each power of two. The curvature must change by less than a quarter, and so smoothly
    that two rules agree on its mean. That must give the rise of the slope, or there is a kink.
    """
    dtype, limits = origin.dtype, jnp.finfo(origin.dtype)
    radii = np.exp2(np.arange(limits.minexp // 3, limits.maxexp // 3)).astype(dtype)
    points = origin + (radii[:, None] * _PROBES).astype(dtype)
    slopes, curvatures = each(jax.value_and_grad(jax.grad(fun)), points)
    gauss, simpson = (curvatures[None] * _RULES[:, None].astype(dtype)).sum(2)
    allowed = math.sqrt(limits.eps) * jnp.abs(curvatures).max(1) + limits.tiny

    def last(fits: Array, x: Any) -> Array:
        return jnp.where(jnp.cumsum(~fits) == 0, x, 0).max()

    start, change = curvatures[0, 0], jnp.abs(curvatures[:, -1] - curvatures[:, 0])
    fits = (jnp.abs(gauss - simpson) <= allowed) & ((change <= jnp.abs(start) / 4) | (start == 0))
    fits &= ~fits.all() | (radii <= 1)  # a polynomial has no scale of its own
    slope, rounding = slopes[0, 0], last(fits, radii * allowed)
    misfit = jnp.abs(slopes[:, -1] - slope - radii * gauss)
    fits &= misfit <= rounding + 16 * limits.eps * jnp.abs(slope)
    return last(fits, radii), ~(jnp.abs(slope) <= rounding)


def _coefficients(fun: Unary, radius: Array, sloped: list[Array]) -> list[Array]:
    """Those of `fun(radius·u)` for `0 <= u <= 1`, the lowest first.

    An odd one that is only rounding becomes 0, since higher derivatives divide it by `u`.
    """

    def derivatives(u: Array) -> Any:
        def up_to_first(u: Array) -> Any:
            y, slope = jax.value_and_grad(lambda u: fun(radius * u))(u)
            return slope, (y, slope)

        return jax.value_and_grad(jax.grad(up_to_first, has_aux=True), has_aux=True)(u)

    nodes = jnp.zeros_like(radius) + _NODES.astype(radius.dtype)
    (second, (y, slope)), third = each(derivatives, nodes)
    cubic, *higher = (jnp.asarray(_FIT, radius.dtype) * third[None]).sum(1)
    is_cubic = jnp.abs(third[0]) > math.sqrt(jnp.finfo(third.dtype).eps) * jnp.abs(third).max()
    cubic -= jnp.where(is_cubic, 0, lax.stop_gradient(cubic))
    linear = slope[0] - jnp.where(sloped[0], 0, lax.stop_gradient(slope[0]))
    return [y[0], jnp.where(sloped[0] | sloped[-1], linear, 0), second[0] / 2, cubic, *higher]


def _stand_in(fun: Function, closure: Closure, squared: Array) -> Array:
    """`fun(sqrt(squared))`, in a form that autodiff gets right."""
    origin = false_like(squared).astype(squared.dtype)  # which varies as it does on a mesh
    radii, sloped = zip(*(_probe(f, origin) for f in variants(fun, closure)), strict=True)
    radius = reduce(jnp.minimum, radii)
    is_smooth = radius > 0
    radius = jnp.where(is_smooth, radius, 1)
    held = [jnp.where(is_smooth, x, lax.stop_gradient(x)) for x in closure]  # or NaN reaches it
    found = _coefficients(partial(fun, held), radius, list(sloped))
    c = [jnp.where(is_smooth & jnp.isfinite(x), x, 0) for x in found]

    near = (squared >= 0) & (squared <= jnp.where(is_smooth, radius**2, 0))
    inside = jnp.where(near & ~(sloped[0] & (squared == 0)), squared, 0)
    square, u = inside / radius**2, safe_sqrt(inside) / radius
    series = polynomial(c[6::-2], square) + u * polynomial(c[7::-2], square)
    far = each(partial(fun, closure), jnp.sqrt(jnp.where(near, radius**2, squared)))
    return jnp.where(near, series, far)


def _value(squared: Array, closure: Closure, *, fun: Function) -> tuple[Array, None]:
    return each(partial(fun, closure), jnp.sqrt(widen(squared))).astype(float_type(squared)), None


def _backward(
    g: Array, saved: None, squared: Array, closure: Closure, *, fun: Function
) -> tuple[Array, Closure]:
    def plainly(closure: Closure, squared: Array, g: Array) -> Closure:
        return by_closure(lambda c: each(partial(fun, c), jnp.sqrt(squared)), closure, g)

    def smoothly(closure: Closure, squared: Array, g: Array) -> Closure:
        return jax.vjp(lambda c: _stand_in(fun, c, squared), closure)[1](g)[0]

    g, squared = widen(g), widen(squared)
    y, pull_back = jax.vjp(partial(_stand_in, fun, closure), squared)
    (slope,) = pull_back(jnp.ones_like(y))
    return chain(g, slope), differentiated_as(plainly, smoothly)(closure, squared, g)


_radial = differentiable(_value, _backward, cached=False)


@public
def radial(fun: Callable[[Array], Any], squared: ArrayLike) -> Array:
    """`fun(sqrt(squared))`, with the true derivatives at a distance of 0 and near it.

    The backward rule is `g·fun'(r) / 2r`, which tends to `g·fun''(0) / 2`. Stock JAX gives NaN at 0
    and loses all digits near it, and a `where` around the root gives a wrong curvature. Here the
    gradient and Hessian by the points, and their gradients by the parameters of `fun`, are within
    1e-3 at every distance. In float32 that holds for length scales from 1e-6 to 1e6. Beyond them
    the derivatives by `squared` leave its range, so divide the points by the scale.

    Where `fun` has a slope at 0, there is no derivative at that point, and the gradient is 0, as
    for `l2_norm`. The same goes for any term of a higher derivative that is infinite there, such as
    the second by `squared` of a Matérn 3/2 kernel. A negative `squared` gives NaN.

    Args:
        fun: A smooth function of one real number from 0 up, whose own formula must be regular at
            0: write `sinc`, not `sin(r) / r`. What it closes over gets its gradient too.
        squared: The squares of the distances or angles.

    See also:
        `squared_distance`, `sinc`, `debug.find_wrong_gradient`

    Examples:
        >>> def matern(x):
        ...     return jaxops.radial(lambda r: (1 + r + r**2 / 3) * jnp.exp(-r), x @ x)
        >>> print(jnp.diag(jax.hessian(matern)(jnp.zeros(2))))
        [-0.3333 -0.3333]
    """
    check.function("radial", "fun", fun)
    x = jnp.asarray(check.real("radial", "squared", squared))
    program, closure = converted("radial", fun, x)
    return _radial(x, closure, fun=program)
