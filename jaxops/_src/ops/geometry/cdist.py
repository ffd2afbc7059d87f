"""Distances between all pairs of two sets of points, without an N × M × D array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like, is_static, with_rank
from jaxops._src.core.batching import is_shared_by_batch, max_over_batch
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.marks import Shortcut, marked
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.core.sharding import auto_partitioned, layout
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.ops.geometry import pairs_exact, pairs_gram
from jaxops._src.ops.geometry.directions import normalize

_Metric = Literal["euclidean", "sqeuclidean", "cityblock", "cosine"]

_REPAIRS = 4  # close pairs for each point of `a` that are redone one by one, before all pairs are
_THIN = 4  # up to so many features, the backward pass sums differences and takes no product

_Result = TypeVar("_Result")


def _points(a: Array, b: Array) -> tuple[Array, Array]:
    """Both sets in one wide dtype, with the same batch axes."""
    dtype, batch = wide_type(a, b), jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x.astype(dtype), batch + x.shape[-2:]) for x in (a, b))
    return a, b


def _diagonal(pairs: Array, same: bool) -> Array:
    """Where a point meets itself."""
    return with_rank(jnp.asarray(same and jnp.eye(pairs.shape[-1], dtype=bool)), pairs.ndim)


def _column(pairs: Array) -> Array:
    return with_rank(jnp.arange(pairs.shape[-1], dtype=jnp.int32), pairs.ndim)


def _partners(close: Array) -> list[Array]:
    """The first few columns that are set in each row, as `(..., N, 1)`; M where there is none."""
    column, found = _column(close), [jnp.int32(-1)]
    for _ in range(_REPAIRS):
        later = jnp.where(close & (column > found[-1]), column, close.shape[-1])
        found.append(later.min(-1, keepdims=True))
    return found[1:]


def _gather(b: Array, partner: Array) -> Array:
    # On an explicit mesh, `vmap` can map a gather only if it maps the array with the indices.
    b += false_like(partner).astype(b.dtype)
    return jnp.take_along_axis(b, partner, -2, mode="clip")


def _by_closeness(close: Array, a: Array, b: Array, *ways: Callable[[], _Result]) -> _Result:
    """Takes the way for no close pairs, for a few in each row, or for any input."""
    most = close.sum(-1, dtype=jnp.int32).max()
    tame = jnp.maximum(jnp.abs(a).max(), jnp.abs(b).max()) < 2.0 ** (jnp.finfo(a.dtype).maxexp // 4)
    way = jnp.where(tame & (most <= _REPAIRS), jnp.minimum(most, 1), 2)
    return lax.switch(marked(Shortcut(2), max_over_batch(way)), ways)


def _repair(fix: Callable[..., Any], total: Any, b: Array, *rows: Array) -> tuple[Any, Array]:
    """`fix(total, *rows)`, which adds to the total and gives a row for each point of `a = rows[0]`.

    It forms N × D differences. Where the batch elements of a `vmap` share `a`, each would hold as
    much as all of `a`. So the points take turns, in blocks no larger than one element's result.
    """
    points, (others, features) = rows[0].shape[-2], b.shape[-2:]
    if not is_static(points, others) or features <= others:
        return fix(total, *rows)
    count = min(-(-features // others), points)

    def blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -points % count), (0, 0)])
        x = x.reshape(*x.shape[:-2], x.shape[-2] // count, count, x.shape[-1])
        return jnp.moveaxis(x, -2, 0)

    def by_blocks() -> tuple[Any, Array]:
        step = jax.checkpoint(lambda total, block: fix(total, *block), prevent_cse=False)
        summed, found = lax.scan(step, total, list(map(blocks, rows)))
        return summed, lax.collapse(jnp.moveaxis(found, 0, -2), -3, -1)[..., :points, :]

    return lax.cond(is_shared_by_batch(rows[0], rows[1:]), by_blocks, lambda: fix(total, *rows))


def _distances(a: Array, b: Array, metric: str, same: bool) -> Array:
    def exact() -> Array:
        if metric == "euclidean":
            return pairs_exact.euclidean(a, b)
        return pairs_exact.sum_over_features(jnp.square, a, b)

    if metric == "cityblock":
        return pairs_exact.cityblock(a, b)
    if 0 in (*a.shape, *b.shape):
        return exact()
    squares, step, right = pairs_gram.squared_distances(a, b)
    if same:  # the result is exactly symmetric, in one transposition that no other pass repeats
        squares = platform.reread(jnp.where(right, squares / 2, -jnp.inf))
        squares = platform.reread(squares + squares.mT)
        right = squares > -jnp.inf
    close = ~(right | _diagonal(right, same))

    def bulk() -> Array:
        kept = jnp.where(right, squares, 0)
        return safe_sqrt(kept) * step if metric == "euclidean" else kept * step * step

    def fix(_: None, a: Array, close: Array, y: Array) -> tuple[None, Array]:
        for partner in _partners(close):
            d = a - _gather(b, partner)
            one = (
                pairs_exact.lengths(d) if metric == "euclidean" else (d * d).sum(-1, keepdims=True)
            )
            y = jnp.where(_column(y) == partner, one, y)
        return None, y

    def repaired() -> Array:
        return _repair(fix, None, b, a, close, bulk())[1]

    return _by_closeness(close, a, b, bulk, repaired, exact)


def _cdist_value(a: Array, b: Array, *, metric: str, same: bool) -> tuple[Array, Array | None]:
    y, dtype = _distances(*_points(a, b), metric, same), float_type(a, b)
    # A distance rounded to half precision is too coarse to divide by, and is not kept.
    return y.astype(dtype), y if y.dtype == dtype and metric != "cityblock" else None


def _cdist_backward(
    g: Array, y: Array | None, a: Array, b: Array, *, metric: str, same: bool
) -> tuple[Array, Array]:
    a, b = _points(a, b)
    g = g.astype(a.dtype)
    if metric == "cityblock" or 0 in (*a.shape, *b.shape):
        return pairs_exact.cityblock_backward(g, a, b)

    y = _distances(a, b, metric, same) if y is None else y
    apart = pairs_gram.apart(y if metric == "euclidean" else safe_sqrt(y), a, b)
    close = ~(apart | _diagonal(y, same))

    def derivative(d: Array | float, y: Array) -> Array:
        """By a difference. Both are lifted where the distance's inverse would overflow."""
        if metric != "euclidean":
            return d * jnp.full_like(y, 2)
        lift = jnp.where(y < 2.0**-60, 2.0**60, jnp.ones_like(y))
        return (d * lift) * safe_div(1.0, y * lift)

    def bulk() -> tuple[Array, Array]:
        return pairs_gram.sum_over_pairs(jnp.where(apart, g * derivative(1.0, y), 0), a, b)

    def fix(db: Array, a: Array, da: Array, close: Array, g: Array, y: Array) -> Any:
        for partner in _partners(close):
            push, distance = (jnp.take_along_axis(x, partner, -1, fill_value=0) for x in (g, y))
            other, scatter = jax.vjp(partial(_gather, partner=partner), b)
            force = chain(push, derivative(a - other, distance))
            da, db = da + force, db - scatter(force)[0]
        return db, da

    def repaired() -> tuple[Array, Array]:
        da, db = bulk()
        db, da = _repair(fix, db, b, a, da, close, g, y)
        return da, db

    def exact() -> tuple[Array, Array]:
        return pairs_exact.sum_over_pairs(lambda d: chain(g, derivative(d, y)), a, b)

    return exact() if a.shape[-1] <= _THIN else _by_closeness(close, a, b, bulk, repaired, exact)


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


def _without_broadcasting(distances: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Counts a batch axis that only one set has among its points, so the other is not copied."""
    batch = range(a.ndim - 2)
    only_a = [i for i in batch if b.shape[i] == 1 != a.shape[i]]
    only_b = [i for i in batch if a.shape[i] == 1 != b.shape[i]]
    shared = [i for i in batch if i not in only_a + only_b]

    def fold(x: Array, own: list[int], other: list[int]) -> Array:
        points = math.prod(x.shape[i] for i in (*own, -2))
        shape = (*(x.shape[i] for i in shared), points, x.shape[-1])
        return x.transpose(*shared, *own, *other, -2, -1).reshape(shape)

    y = distances(fold(a, only_a, only_b), fold(b, only_b, only_a))
    y = y.reshape(
        [*(a.shape[i] for i in (*shared, *only_a, -2)), *(b.shape[i] for i in (*only_b, -2))]
    )
    return jnp.moveaxis(y, range(y.ndim), [*shared, *only_a, -2, *only_b, -1])


@compiled
def _cdist(a: Array, b: Array, *, metric: str, same: bool) -> Array:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    batch = [i or j for i, j in zip(layout(a)[:-2], layout(b)[:-2], strict=True)]
    out_layout = [*batch, layout(a)[-2], layout(b)[-2]]

    def distances(a: Array, b: Array) -> Array:
        if metric == "cosine":
            return _cosine_distances(a, b, same)
        return _rule(a, b, metric=metric, same=same)

    return auto_partitioned(partial(_without_broadcasting, distances), (a, b), out_layout)


@public
def cdist(a: ArrayLike, b: ArrayLike | None = None, *, metric: _Metric = "euclidean") -> Array:
    """The distance from each point of `a` to each point of `b`, as in SciPy's `cdist`.

    Close pairs far from the origin are right, and equal points are at exactly 0, with gradient 0.
    The bulk comes from matrix products. Pairs that are too close for those come from their
    differences: one by one if no point has more than four, and otherwise all pairs do, in a loop
    over the features that is several times slower. A pair is too close if its distance is below a
    share of the points' distance from their mean: about 5% with 16 features, 25% with 512, and 50%
    with 8192.
    `"cityblock"` always takes that loop, except on a GPU, whose compiler sums the differences
    without storing them. Under `vmap`, all batch elements take the path of the slowest, and each
    forms its own gradient of a set that they share. Leading axes in `a` and `b` avoid that.

    Second derivatives need no N × M × D array either, but four to seven times the memory of the
    gradient: 125 MiB instead of 30, for two sets of 1024 points with 512 features.

    | `metric` | value | derivative for `a` |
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

    See also:
        `l2_distance`, `squared_distance`, `l1_distance`, `cosine_similarity`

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
