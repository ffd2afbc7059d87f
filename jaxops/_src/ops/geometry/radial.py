"""A function of a distance, from its square, with the true derivatives at distance 0.

The derivative by the square is `fun'(r) / 2r`. Near 0 that is 0 / 0, or rounding over almost 0, so
there the backward rule differentiates a series that it fits to `fun`. The fit sees `fun` at a few
points only, so an entry takes the series only if the plain derivative there agrees with it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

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
_NODES = np.array([0, 0.5 - 12**-0.5, 0.5, 0.5 + 12**-0.5, 1])
_RULES = np.array([[0, 3, 0, 3, 0], [1, 0, 4, 0, 1]]) / 6
#: The weights of the integrals between the last three nodes, which span one octave.
_STEPS = np.diff([[u**n / n for n in range(1, 6)] for u in _NODES[2:]], axis=0) @ np.linalg.inv(
    np.vander(_NODES, increasing=True)
)
#: From the third derivative at the nodes to the coefficients of `u³` to `u⁷`.
_FIT = np.linalg.inv([[math.perm(n, 3) * u ** (n - 3) for n in range(3, 8)] for u in _NODES])


class _Probe(NamedTuple):
    """How a function behaves near 0."""

    radius: Array
    """Up to here it looks like a polynomial. This is 0 if it is not smooth at 0."""
    rounding: Array
    """A bound on the absolute error that cancellation leaves in its derivative there."""
    has_linear_term: Array
    """Whether its derivative at 0 is more than that."""


def _probe(fun: Unary, squared: Array) -> _Probe:
    """Tries each power of two as the radius.

    The curvature must change by less than a quarter, and so smoothly that two rules agree on its
    mean. The rounding shows where the derivative does not rise by the integral of the curvature.
    """
    dtype, limits = squared.dtype, jnp.finfo(squared.dtype)
    radii = np.exp2(np.arange(limits.minexp // 3, limits.maxexp // 3)).astype(dtype)
    origin = false_like(squared).astype(dtype)  # which varies as `squared` does on a mesh
    points = origin + (radii[:, None] * _NODES).astype(dtype)
    derivatives, curvatures = each(jax.value_and_grad(jax.grad(fun)), points)
    sums = (curvatures[:, None] * np.r_[_RULES, _STEPS][None].astype(dtype)).sum(2)

    allowed = math.sqrt(limits.eps) * jnp.abs(curvatures).max(1) + limits.tiny
    start, change = curvatures[0, 0], jnp.abs(curvatures[:, -1] - curvatures[:, 0])
    fits = jnp.abs(sums[:, 0] - sums[:, 1]) <= allowed
    fits &= (change <= jnp.abs(start) / 4) | (start == 0)
    fits &= ~fits.all() | (radii <= 1)  # a polynomial has no scale of its own
    fits = jnp.cumsum(~fits) == 0

    # Cancellation spoils the rise from the smallest radius on, until the rise outgrows it. A misfit
    # that starts later belongs to the function, as the kinks of an interpolated table do.
    misfits = jnp.abs(jnp.diff(derivatives[:, 2:]) / radii[:, None] - sums[:, 2:]).max(1)
    is_spoiled = jnp.cumsum(~fits | (misfits <= allowed / 4)) == 0
    rounding = 16 * jnp.where(is_spoiled, radii * misfits, 0).max()
    rounding = jnp.minimum(rounding, jnp.where(fits, radii * allowed, 0).max()) + limits.tiny
    return _Probe(
        jnp.where(fits, radii, 0).max(), rounding, ~(jnp.abs(derivatives[0, 0]) <= rounding)
    )


def _coefficients(fun: Unary, radius: Array, probes: Sequence[_Probe]) -> list[Array]:
    """Those of `fun(radius·u) - fun(0)` for `0 <= u <= 1`, the lowest first.

    An odd one that is only rounding becomes 0, since higher derivatives divide it by `u`. `probes`
    are those of `fun` and of its variants.
    """

    def derivatives(u: Array) -> Any:
        first_two = jax.value_and_grad(jax.grad(lambda u: fun(radius * u)))
        return jax.value_and_grad(lambda u: first_two(u)[::-1], has_aux=True)(u)

    nodes = jnp.zeros_like(radius) + _NODES.astype(radius.dtype)
    (second, first), third = each(derivatives, nodes)
    cubic, *higher = (jnp.asarray(_FIT, radius.dtype) * third[None]).sum(1)
    is_cubic = jnp.abs(third[0]) > math.sqrt(jnp.finfo(third.dtype).eps) * jnp.abs(third).max()
    cubic -= jnp.where(is_cubic, 0, lax.stop_gradient(cubic))
    linear = first[0] - jnp.where(probes[0].has_linear_term, 0, lax.stop_gradient(first[0]))
    linear = jnp.where(probes[0].has_linear_term | probes[-1].has_linear_term, linear, 0)
    found = [jnp.zeros_like(radius), linear, second[0] / 2, cubic, *higher]
    return [jnp.where((probes[0].radius > 0) & jnp.isfinite(x), x, 0) for x in found]


def _derivative(c: Sequence[Array], order: int) -> list[Array]:
    """The coefficients of a derivative of the series, the highest first."""
    return [math.perm(n, order) * x for n, x in enumerate(c)][order:][::-1]


def _agree(series: Array, plain: Array, rounding: Array) -> Array:
    return jnp.abs(series - plain) <= rounding + jnp.finfo(plain.dtype).eps ** (2 / 3) * abs(series)


def _is_near(squared: Array, radius: Array, agrees: Array) -> Array:
    """Where the series serves. Below the smallest probe, the plain derivative may underflow."""
    is_tiny = squared <= 4.0 ** (jnp.finfo(squared.dtype).minexp // 3)
    return (squared >= 0) & (squared <= radius**2) & (agrees | is_tiny)


def _by_square(fun: Function, closure: Closure, squared: Array) -> Array:
    """The derivative of `fun(sqrt(squared))`."""
    itself = partial(fun, closure)
    probe = _probe(itself, squared)
    unit = jnp.where(probe.radius > 0, probe.radius, 1)
    *higher, linear = _derivative(_coefficients(itself, unit, [probe]), 1)

    # This root is not the one in the closure's gradient, or XLA would store all that they share.
    r = jnp.sqrt(jnp.where(squared == 0, unit**2, squared))
    plain = each(jax.grad(itself), r)
    even = polynomial(higher, jnp.where(squared == 0, 0, r / unit)) / unit**2
    agrees = _agree(linear / unit + r * even, plain, probe.rounding)
    near = _is_near(squared, probe.radius, agrees)
    quotient = jnp.where(near, linear / unit, plain) / r + jnp.where(near, even, 0)
    return jnp.where(probe.has_linear_term & (squared == 0), 0, quotient / 2)


def _agrees_twice(fun: Unary, c: Sequence[Array], unit: Array, rounding: Array, r: Array) -> Array:
    """Where a series has the first two derivatives of `fun`. At a peak, only the second tells."""
    first, second = each(jax.value_and_grad(jax.grad(fun)), r)
    series = [polynomial(_derivative(c, n), r / unit) / unit**n for n in (1, 2)]
    return _agree(series[0], first, rounding) & _agree(series[1], second, rounding / unit)


def _stand_in(fun: Function, closure: Closure, squared: Array) -> Array:
    """`fun(sqrt(squared))`, in a form whose second derivatives autodiff gets right."""
    funs, constant = variants(fun, closure), lax.stop_gradient(squared)
    probes = [_probe(f, constant) for f in funs]
    radius = reduce(jnp.minimum, (probe.radius for probe in probes))
    probes = [probe._replace(radius=radius) for probe in probes]
    unit = jnp.where(radius > 0, radius, 1)

    def differentiated_if(is_finite: Array) -> Unary:
        """Otherwise the NaN of an unused branch would reach the closure's gradient."""
        return partial(fun, [jnp.where(is_finite, x, lax.stop_gradient(x)) for x in closure])

    c = _coefficients(differentiated_if(radius > 0), unit, probes)
    fitted = [lax.stop_gradient(c), *(_coefficients(f, unit, probes[1:]) for f in funs[1:])]
    agreements = (
        _agrees_twice(f, series, unit, probe.rounding, jnp.sqrt(constant))
        for f, series, probe in zip(funs, fitted, probes, strict=True)
    )
    near = _is_near(constant, radius, reduce(jnp.logical_and, agreements))

    def series(squared: Array) -> Array:
        inside = jnp.where(near & ~(probes[0].has_linear_term & (squared == 0)), squared, 0)
        square, u = inside / unit**2, safe_sqrt(inside) / unit
        return polynomial(c[6::-2], square) + u * polynomial(c[7::-2], square)

    # The series supplies only the change with `squared`. The value, and its derivatives by the
    # closure alone, do not cancel, so they come from `fun`.
    r = jnp.sqrt(jnp.where(constant == 0, unit**2, constant))
    r = jnp.where(near, r, jnp.sqrt(jnp.where(near, unit**2, squared)))
    at_zero = differentiated_if(jnp.isfinite(funs[-1](0 * unit)))(0 * unit)
    plain = jnp.where(constant == 0, at_zero, each(partial(fun, closure), r))
    return plain + (series(squared) - series(constant))


def _value(squared: Array, closure: Closure, *, fun: Function) -> tuple[Array, None]:
    return each(partial(fun, closure), jnp.sqrt(widen(squared))).astype(float_type(squared)), None


def _backward(
    g: Array, saved: None, squared: Array, closure: Closure, *, fun: Function
) -> tuple[Array, Closure]:
    def plainly(closure: Closure, squared: Array, g: Array) -> Closure:
        return by_closure(lambda c: each(partial(fun, c), jnp.sqrt(squared)), closure, g)

    def smoothly(closure: Closure, squared: Array, g: Array) -> Closure:
        return jax.vjp(lambda c: _stand_in(fun, c, squared), closure)[1](g)[0]

    def smoothly_by_square(closure: Closure, squared: Array) -> Array:
        y, pull_back = jax.vjp(partial(_stand_in, fun, closure), squared)
        return pull_back(jnp.ones_like(y))[0]

    g, squared = widen(g), widen(squared)
    by_square = differentiated_as(partial(_by_square, fun), smoothly_by_square)(closure, squared)
    return chain(g, by_square), differentiated_as(plainly, smoothly)(closure, squared, g)


_radial = differentiable(_value, _backward, cached=False)


@public
def radial(fun: Callable[[Array], Any], squared: ArrayLike) -> Array:
    """`fun(sqrt(squared))`, with the true derivatives at a distance of 0 and near it.

    The backward rule is `g·fun'(r) / 2r`, which tends to `g·fun''(0) / 2`. Stock JAX gives NaN at 0
    and loses all digits near it, and a `where` around the root gives a wrong curvature. Here the
    gradient and Hessian by the points, and their gradients by the parameters of `fun`, are within
    1e-3 at every distance. In float32 that holds for length scales from 1e-6 to 1e6. Beyond them
    the derivatives by `squared` leave its range, so divide the points by the scale.

    Unless `fun` is flat at 0, there is no derivative at that point, and the gradient is 0, as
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
