"""Distances between all pairs of two sets of points, without an N × M × D array."""

from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import with_rank
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.core.sharding import auto_partitioned, layout
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.ops.geometry.directions import normalize

_Metric = Literal["euclidean", "sqeuclidean", "cityblock", "cosine"]

_BLOCK = 16  # features added to the N × M sums in one pass over them
# The matmul form of the backward loses the digits by which a pair's distance lies below the
# extent of the points. Below this share of it, the exact form takes over.
_CLOSE = 1 / 64


def _columns(x: Array) -> Array:
    """Points `(..., N, D)` as features `(D, ..., N)`, for a loop over the features."""
    return jnp.moveaxis(x, -1, 0)


def _gaps(a: Array, b: Array) -> Array:
    """All differences of one feature."""
    return a[..., :, None] - b[..., None, :]


def _sum_over_features(term: Callable[[Array], Array], a: Array, b: Array) -> Array:
    size = max(1, min(_BLOCK, a.shape[-1]))

    def blocks(x: Array) -> Array:
        x = jnp.pad(_columns(x), [(0, -x.shape[-1] % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(len(x) // size, size, *x.shape[1:])

    @partial(jax.checkpoint, prevent_cse=False)  # or second derivatives would keep every difference
    def add_block(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        return total + sum(term(_gaps(block[0][k], block[1][k])) for k in range(size)), None

    zeros = jnp.zeros_like(_gaps(a.sum(-1), b.sum(-1)))
    return lax.scan(add_block, zeros, (blocks(a), blocks(b)))[0]


def _largest(x: Array) -> Array:
    """The largest finite magnitude in each set of points."""
    magnitudes = jnp.where(jnp.isfinite(x), jnp.abs(lax.stop_gradient(x)), 0)
    return magnitudes.max((-2, -1), keepdims=True, initial=0)


def _distances(a: Array, b: Array, metric: str) -> Array:
    if metric != "euclidean":
        return _sum_over_features(jnp.abs if metric == "cityblock" else jnp.square, a, b)
    # An exact power of two lifts the points to about 2⁴⁸, so that no square underflows.
    _, exponent = jnp.frexp(jnp.maximum(_largest(a), _largest(b)))
    factor = jnp.ldexp(jnp.ones((), a.dtype), jnp.clip(48 - exponent, -80, 120))
    return safe_sqrt(_sum_over_features(jnp.square, a * factor, b * factor)) / factor


def _exact_backward(pull: Callable[[Array], Array], a: Array, b: Array) -> tuple[Array, Array]:
    """Sums `pull(a - b)` over the pairs, one feature at a time."""

    @partial(jax.checkpoint, prevent_cse=False)
    def feature(columns: tuple[Array, Array]) -> tuple[Array, Array]:
        forces = pull(_gaps(*columns))
        return forces.sum(-1), -forces.sum(-2)

    da, db = lax.map(feature, (_columns(a), _columns(b)))
    return jnp.moveaxis(da, 0, -1), jnp.moveaxis(db, 0, -1)


def _matmul_backward(weights: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Sums `weights·(a - b)` over the pairs, with the subtraction outside the sums."""
    product = partial(jnp.einsum, precision="highest")
    return (
        weights.sum(-1)[..., None] * a - product("...nm,...md->...nd", weights, b),
        weights.sum(-2)[..., None] * b - product("...nm,...nd->...md", weights, a),
    )


def _points(a: Array, b: Array) -> tuple[Array, Array]:
    """Both sets in one wide dtype, with the same batch axes."""
    dtype, batch = wide_type(a, b), jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x.astype(dtype), batch + x.shape[-2:]) for x in (a, b))
    return a, b


def _cdist_value(a: Array, b: Array, *, metric: str, same: bool) -> tuple[Array, Array | None]:
    y, dtype = _distances(*_points(a, b), metric), float_type(a, b)
    # A distance rounded to half precision is too coarse to divide by, and is not kept.
    return y.astype(dtype), y if y.dtype == dtype and metric != "cityblock" else None


def _cdist_backward(
    g: Array, y: Array | None, a: Array, b: Array, *, metric: str, same: bool
) -> tuple[Array, Array]:
    a, b = _points(a, b)
    g = g.astype(a.dtype)
    if metric == "cityblock":
        return _exact_backward(lambda d: chain(g, jnp.sign(d)), a, b)

    distance = _distances(a, b, metric) if y is None else y
    euclidean = metric == "euclidean"
    middle = lax.stop_gradient(a).sum(-2, keepdims=True) / jnp.maximum(a.shape[-2], 1).astype(
        a.dtype
    )
    near_a, near_b = a - middle, b - middle
    extent = jnp.maximum(_largest(near_a), _largest(near_b))
    apart = (distance if euclidean else safe_sqrt(distance)) > jnp.maximum(_CLOSE * extent, 1e-15)
    itself = same and jnp.eye(g.shape[-1], dtype=bool)
    itself = with_rank(jnp.asarray(itself), g.ndim)

    def gain() -> Array:
        return safe_div(1.0, distance) if euclidean else jnp.full_like(g, 2)

    def fast() -> tuple[Array, Array]:
        return _matmul_backward(jnp.where(itself, 0, g * gain()), near_a, near_b)

    def exact() -> tuple[Array, Array]:
        factor = gain()
        return _exact_backward(lambda d: chain(g, d * factor), a, b)

    return lax.cond(((apart | itself) & jnp.isfinite(distance)).all(), fast, exact)


_rule = differentiable(_cdist_value, _cdist_backward)


@partial(jax.checkpoint, prevent_cse=False, static_argnums=2)  # keeps no unit vectors
def _cosine_distances(a: Array, b: Array, same: bool) -> Array:
    # For unit vectors 1 - u·v is |u - v|² / 2, which does not cancel for close pairs.
    dtype = wide_type(a, b)
    u, v = normalize(a.astype(dtype)), normalize(b.astype(dtype))
    y = 0.5 * _rule(u, v, metric="sqeuclidean", same=same)
    zero = (u == 0).all(-1)[..., :, None] | (v == 0).all(-1)[..., None, :]
    y -= lax.stop_gradient(jnp.maximum(y - 2, 0))  # rounding can pass the largest distance
    return jnp.where(zero & ~jnp.isnan(y), 1, y).astype(float_type(a, b))


@compiled
def _cdist(a: Array, b: Array, *, metric: str, same: bool) -> Array:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    batch = [i or j for i, j in zip(layout(a)[:-2], layout(b)[:-2], strict=True)]
    out_layout = [*batch, layout(a)[-2], layout(b)[-2]]
    # A mesh axis can split only one axis of the result: the first that asks for it.
    out_layout = [
        axis if out_layout.index(axis) == i else None for i, axis in enumerate(out_layout)
    ]
    if metric == "cosine":
        return auto_partitioned(lambda a, b: _cosine_distances(a, b, same), (a, b), out_layout)
    return auto_partitioned(partial(_rule, metric=metric, same=same), (a, b), out_layout)


@public
def cdist(a: ArrayLike, b: ArrayLike | None = None, *, metric: _Metric = "euclidean") -> Array:
    """The distance from each point of `a` to each point of `b`, as in SciPy's `cdist`.

    Values come from the differences themselves, so close pairs far from the origin are
    right, and equal points are at exactly 0, with gradient 0. The backward is two matrix
    products when all pairs are well apart, and otherwise a slower, exact loop over the
    features. Under `vmap` both run; leading batch axes avoid that.

    | `metric` | value | slope for `a` |
    |---|---|---|
    | `"euclidean"` | `y = √Σ(a - b)²` | `(a - b) / y` |
    | `"sqeuclidean"` | `Σ(a - b)²` | `2·(a - b)` |
    | `"cityblock"` | `Σ abs(a - b)` | `sign(a - b)` |
    | `"cosine"` | `1 - cosine_similarity`, so 1 if either vector is zero | from that op |

    Args:
        a: Points of shape `(..., N, D)`.
        b: Points of shape `(..., M, D)`, or `None` for `a` itself. Batch axes broadcast.
        metric: The distance, from the table.

    Returns:
        Distances of shape `(..., N, M)`.

    Examples:
        >>> points = jnp.array([[0.0, 0.0], [3.0, 4.0]])
        >>> print(jax.grad(lambda x: jaxops.cdist(x).sum())(points))
        [[-1.2 -1.6]
         [ 1.2  1.6]]
    """
    op, same = "cdist", b is None or b is a
    metric_name = check.option(op, "metric", metric, get_args(_Metric))
    left = check.real(op, "a", a)
    right = left if same else check.real(op, "b", b)
    for name, x in (("a", left), ("b", right)):
        if len(check.shape_of(x)) < 2:
            raise ValueError(
                f"{op}: `{name}` must have shape (..., points, features), got {check.shape_of(x)}"
            )
    batches = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False)
    if left.shape[-1] != right.shape[-1] or any(1 not in (n, m) and n != m for n, m in batches):
        raise ValueError(
            f"{op}: `a` and `b` must have the same number of features and batch axes that "
            f"broadcast, got {left.shape} and {right.shape}"
        )
    return _cdist(left, right, metric=metric_name, same=same)
