from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import distance

import jaxops
from tests.helpers import close, equal, f64, normal, pull, run, run_in_float64, temporaries

METRICS = ["euclidean", "sqeuclidean", "cityblock", "cosine"]
for_each_metric = pytest.mark.parametrize("metric", METRICS)


def _by_broadcasting(metric, a, b):
    if metric == "cosine":
        a, b = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
        return 1 - a @ b.mT
    d = a[..., :, None, :] - b[..., None, :, :]
    if metric == "cityblock":
        return (d * jnp.sign(d)).sum(-1)
    squares = (d * d).sum(-1)
    if metric == "sqeuclidean":
        return squares
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _clouds(rng):
    """Pairs of point sets that defeat the Gram matrix, and one that does not."""

    def clusters(offset, gap, spread):
        centers = offset + gap * rng.standard_normal((3, 37))
        return [centers[np.arange(n) % 3] + spread * rng.standard_normal((n, 37)) for n in (23, 14)]

    yield rng.uniform(size=(23, 37)), rng.uniform(size=(14, 37))
    yield clusters(1e4, 0, 1)
    for spread in (1e2, 1e1, 3, 1, 1e-2):
        yield clusters(1e3, 1e3, spread)
    yield clusters(0, 1e15, 1e12)
    yield clusters(0, 1e-15, 1e-17)


@for_each_metric
def test_close_pairs_in_far_clusters(rng, metric):
    ours = jax.jit(partial(pull, partial(jaxops.cdist, metric=metric)))
    with jax.enable_x64(True):
        exact = jax.jit(partial(pull, partial(_by_broadcasting, metric)))
    for cloud in _clouds(rng):
        a, b = map(np.float32, cloud)
        y, *grads = ours(a, b)
        tolerance = (0, 1e-6) if metric == "cosine" else (1e-5, 0)
        close(y, distance.cdist(f64(a), f64(b), metric), *tolerance)
        with jax.enable_x64(True):
            expected = [f64(x) for x in exact(f64(a), f64(b))[1:]]
        for found, right in zip(grads, expected, strict=True):
            close(found, right, 0, 1e-3 * np.abs(right).max())


@for_each_metric
def test_equal_points_are_at_exactly_zero(rng, metric):
    points = np.repeat(normal(rng, 1, 20) + 100, 3, axis=0)
    equal(run(partial(jaxops.cdist, metric=metric), points), (np.zeros((3, 3)), 0 * points))


def test_summed_self_distances():
    close(run(jaxops.cdist, [[0, 0], [3, 4]], g=1)[1], [[-1.2, -1.6], [1.2, 1.6]])


def test_neighbours_far_from_the_origin():
    equal(jaxops.cdist([[10000]], [[10001]]), [[1]])


def test_tiny_distances_do_not_underflow():
    found = run(jaxops.cdist, [[3e-30, 4e-30]], [[0, 0]], g=1)
    close(found, ([[5e-30]], [[0.6, 0.8]], [[-0.6, -0.8]]), atol=0)


def test_a_zero_vector_is_at_cosine_distance_one():
    y, grad = run(partial(jaxops.cdist, metric="cosine"), [[0, 0], [1, 2]])
    equal((y, grad), ([[1, 1], [1, 0]], np.zeros((2, 2))))


@for_each_metric
def test_batch_axes_broadcast(rng, metric):
    a, b = normal(rng, 2, 1, 5, 19), normal(rng, 3, 4, 19)
    expected = run_in_float64(partial(_by_broadcasting, metric), a, b)
    close(run(partial(jaxops.cdist, metric=metric), a, b), expected, 1e-4, 2e-5)


@for_each_metric
def test_one_set_against_itself(rng, metric):
    a = normal(rng, 2, 6, 19)
    expected = run_in_float64(lambda a: _by_broadcasting(metric, a, a), a)
    close(run(partial(jaxops.cdist, metric=metric), a), expected, 1e-4, 2e-5)


def test_points_without_features():
    equal(run(jaxops.cdist, np.ones((2, 0), np.float32))[0], np.zeros((2, 2)))


@for_each_metric
def test_memory_does_not_grow_with_pairs_times_features(metric):
    points = jax.ShapeDtypeStruct((256, 256), np.float32)
    step = partial(pull, partial(jaxops.cdist, metric=metric))
    assert temporaries(step, points, points) < 256**3 * 4 / 8


def test_a_vector_is_not_a_set_of_points():
    with pytest.raises(ValueError, match=r"cdist: `a` must have shape \(..., points, features\)"):
        jaxops.cdist([1.0, 2.0])
