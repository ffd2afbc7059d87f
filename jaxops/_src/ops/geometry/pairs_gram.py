"""All pairs of two sets of points from matrix products, and which of them those get right."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import padded_to_width
from jaxops._src.core.batching import pooled_if_shared
from jaxops._src.numerics.lengths import power_of_two

_product = partial(jnp.einsum, precision="highest")
_dots = partial(_product, "...nd,...md->...nm")

_TOLERANCE = 1e-5  # of a squared distance in float32; other dtypes get as many ulp
# The backward loses the digits by which a distance lies below the points' own from the middle.
_CLOSE = 1 / 64
_RUN = 256  # features in one product of remainders, which a device may sum in sequence
_COLUMNS = 16  # the fewest in the product that sums over the points of `b`


def _pairwise(a: Array, b: Array) -> tuple[Array, Array]:
    """A number for each point of both sets, laid out for the N × M pairs."""
    return a[..., :, None], b[..., None, :]


def _centered(a: Array, b: Array) -> tuple[Array, Array]:
    sums = pooled_if_shared(
        jnp.mean, *(lax.stop_gradient(x).sum(-2, keepdims=True) for x in (a, b))
    )
    middle = jnp.add(*sums) / jnp.asarray(a.shape[-2] + b.shape[-2]).astype(a.dtype)
    return a - middle, b - middle


def _squares(x: Array) -> Array:
    return jnp.square(lax.stop_gradient(x)).sum(-1)


def _split(x: Array) -> tuple[Array, Array]:
    """The whole steps, and the remainder."""
    whole = jnp.round(x)
    return whole, x - whole


def _runs(x: Array) -> Array:
    """Cuts the features into equal runs of at most `_RUN`, along a new first axis."""
    count = -(-x.shape[-1] // _RUN)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % count)])
    return jnp.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, 0)


def _add_remainders(total: Array, run: tuple[Array, Array]) -> tuple[Array, None]:
    """Adds what the whole steps leave out of `-2·a·b`, for one run of features."""
    a, b = run
    (whole_a, rest_a), (_, rest_b) = _split(a), _split(b)
    return total - 2 * (_dots(whole_a, rest_b) + _dots(rest_a, b)), None


def squared_distances(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The squared distances in units of `step²`, the power of two `step`, and where they are right.

    `|a|² + |b|² - 2·a·b` cancels for close pairs. So each point is split into whole steps, few
    enough that all their products and sums are exact, and a small remainder that alone rounds.
    """
    a, b = _centered(a, b)
    limits = jnp.finfo(a.dtype)
    of_each = (_squares(x).max(-1, keepdims=True) for x in (a, b))
    largest = jnp.maximum(*pooled_if_shared(jnp.max, *of_each))[..., None]
    exponent = (jnp.frexp(jnp.maximum(largest, limits.tiny))[1] - limits.nmant + 3) // 2
    step = power_of_two(exponent, a.dtype)
    a, b = a / step, b / step
    (whole_a, rest_a), (whole_b, rest_b) = _split(a), _split(b)

    exact = jnp.add(*_pairwise(_squares(whole_a), _squares(whole_b))) - 2 * _dots(whole_a, whole_b)
    own = _pairwise((rest_a * (a + whole_a)).sum(-1), (rest_b * (b + whole_b)).sum(-1))
    runs = _runs(a), _runs(b)
    squares = exact + lax.scan(_add_remainders, jnp.add(*own), runs)[0]

    # Each term of the remainders' sums can round by half an ulp, and so did the centering.
    terms = runs[0].shape[0] + runs[0].shape[-1]
    size, rest = (
        jnp.add(*_pairwise(jnp.sqrt(_squares(x)), jnp.sqrt(_squares(y))))
        for x, y in ((a, b), (rest_a, rest_b))
    )
    ulps = size * rest * (2 + terms / 2) + jnp.square(size) / 80
    floor = ulps * float(jnp.finfo(jnp.float32).eps / _TOLERANCE) + 2.0 ** (-limits.maxexp // 2)
    return squares, step, (squares > floor) & jnp.isfinite(squares)


def apart(distance: Array, a: Array, b: Array) -> Array:
    """The pairs whose share of the gradient `sum_over_pairs` gets right."""
    size = jnp.add(*_pairwise(*(jnp.sqrt(_squares(x)) for x in _centered(a, b))))
    return (distance > jnp.maximum(_CLOSE * size, 1e-15)) & jnp.isfinite(distance)


def sum_over_pairs(weights: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """`Σ weights·(a - b)` over the points of `b`, and its negative over those of `a`."""
    a, b = _centered(a, b)
    # With up to 8 columns, the XLA:CPU of JAX 0.10 and 0.11 would sum all of `b` in one sequence.
    pulls = _product("...nm,...md->...nd", weights, padded_to_width(b, _COLUMNS))
    return (
        weights.sum(-1)[..., None] * a - pulls[..., : b.shape[-1]],
        weights.sum(-2)[..., None] * b - _product("...nm,...nd->...md", weights, a),
    )
