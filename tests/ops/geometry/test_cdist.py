from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import distance

import jaxops
from jaxops._src.ops.geometry import pairs_gram
from tests.helpers import (
    by_default,
    close,
    equal,
    f64,
    mesh,
    normal,
    on_cpu,
    pull,
    run,
    run_in_float64,
    temporaries,
    workspace,
)

METRICS = ["euclidean", "sqeuclidean", "cityblock", "cosine"]
for_each_metric = pytest.mark.parametrize("metric", METRICS)
# The squared distances share all but the last step with the Euclidean ones.
squares_only_if_exhaustive = by_default(lambda metric: metric != "sqeuclidean")
# With a handful of features, the backward pass takes no matrix product.
for_few_and_more_features = pytest.mark.parametrize("zeros", [[], [0] * 6], ids=["2", "8"])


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


def _check(metric, clouds):
    ours = jax.jit(partial(pull, partial(jaxops.cdist, metric=metric)))
    with jax.enable_x64(True):
        exact = jax.jit(partial(pull, partial(_by_broadcasting, metric)))
    for cloud in clouds:
        a, b = map(np.float32, cloud)
        y, *grads = ours(a, b)
        tolerance = (0, 1e-6) if metric == "cosine" else (1e-5, 0)
        close(y, distance.cdist(f64(a), f64(b), metric), *tolerance)
        with jax.enable_x64(True):
            expected = [f64(x) for x in exact(f64(a), f64(b))[1:]]
        for found, right in zip(grads, expected, strict=True):
            close(found, right, 0, 1e-3 * np.abs(right).max())


@pytest.mark.full
@for_each_metric
def test_close_pairs_in_far_clusters(rng, metric):
    _check(metric, _clouds(rng))


@pytest.mark.full
@for_each_metric
def test_equal_points_are_at_exactly_zero(rng, metric):
    points = np.repeat(normal(rng, 1, 20) + 100, 3, axis=0)
    equal(run(partial(jaxops.cdist, metric=metric), points), (np.zeros((3, 3)), 0 * points))


def test_summed_self_distances():
    close(run(jaxops.cdist, [[0, 0], [3, 4]], g=1)[1], [[-1.2, -1.6], [1.2, 1.6]])


def test_neighbours_far_from_the_origin():
    equal(jaxops.cdist([[10000]], [[10001]]), [[1]])


@for_few_and_more_features
def test_tiny_distances_do_not_underflow(zeros):
    found = run(jaxops.cdist, [[3e-30, 4e-30, *zeros]], [[0, 0, *zeros]], g=1)
    close(found, ([[5e-30]], [[0.6, 0.8, *zeros]], [[-0.6, -0.8, *zeros]]), atol=0)


def test_a_zero_vector_is_at_cosine_distance_one():
    y, grad = run(partial(jaxops.cdist, metric="cosine"), [[0, 0], [1, 2]])
    equal((y, grad), ([[1, 1], [1, 0]], np.zeros((2, 2))))


@pytest.mark.full
@for_each_metric
@squares_only_if_exhaustive
def test_batch_axes_broadcast(rng, metric):
    a, b = normal(rng, 2, 1, 5, 19), normal(rng, 3, 4, 19)
    expected = run_in_float64(partial(_by_broadcasting, metric), a, b)
    close(run(partial(jaxops.cdist, metric=metric), a, b), expected, 1e-4, 2e-5)


@pytest.mark.full
@for_each_metric
@squares_only_if_exhaustive
def test_one_set_against_itself(rng, metric):
    a = normal(rng, 2, 6, 19)
    expected = run_in_float64(lambda a: _by_broadcasting(metric, a, a), a)
    close(run(partial(jaxops.cdist, metric=metric), a), expected, 1e-4, 2e-5)


@pytest.mark.full
@for_each_metric
@squares_only_if_exhaustive
def test_self_distances_are_exactly_symmetric(rng, metric):
    points = normal(rng, 40, 70)
    points[5] = points[9] + 1e-3
    y = jaxops.cdist(points, metric=metric)
    equal((y, np.diag(y)), (y.T, np.zeros(40)))


def test_points_without_features():
    equal(run(jaxops.cdist, np.ones((2, 0), np.float32))[0], np.zeros((2, 2)))


@pytest.mark.full
@for_each_metric
@squares_only_if_exhaustive
def test_memory_does_not_grow_with_pairs_times_features(metric):
    size = 256 if on_cpu() else 1024  # so that the workspace of a product does not count
    points = jax.ShapeDtypeStruct((size, size), np.float32)
    step = partial(pull, partial(jaxops.cdist, metric=metric))
    assert temporaries(step, points, points) < size**3 * 4 / 8


def test_a_vector_is_not_a_set_of_points():
    with pytest.raises(ValueError, match=r"cdist: `a` must have shape \(..., points, features\)"):
        jaxops.cdist([1.0, 2.0])


@pytest.mark.full
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_a_few_close_pairs_among_distant_ones(metric):
    def clouds():
        for partners in (1, 4, 5):
            rng, gaps = np.random.default_rng(0), np.float32(np.logspace(-4, -2, partners))
            a, b = normal(rng, 20, 300) + 50, normal(rng, 30, 300) + 50
            b[-partners:] = a[3] + normal(rng, partners, 300) * gaps[:, None]
            b[0] = a[0]
            yield a, b

    _check(metric, clouds())


@pytest.mark.parametrize("features", [2, 64, 512, 8192])
@pytest.mark.parametrize("kind", ["normal", "constant", "spike"])
def test_the_products_vouch_only_for_what_they_get_right(rng, features, kind):
    """Equal terms all round the same way, and most of all when they follow a large one."""
    a, noise = rng.standard_normal((2, 200, features if kind == "normal" else 1))
    a, noise = (a + 3) * np.ones(features), noise * np.logspace(-4, 0, 200)[:, None]
    if kind == "spike":
        a[:, 1:], noise = 1e-5 * rng.standard_normal((200, 1)), noise * np.eye(1, features)
    a, b = np.float32(a), np.float32(a + noise)
    squares, step, right = jax.jit(pairs_gram.squared_distances)(a, b)
    close(
        f64(squares * step**2)[right], distance.cdist(f64(a), f64(b), "sqeuclidean")[right], 1e-5, 0
    )
    assert 0.5 < right.mean() < 1


@pytest.mark.full
@pytest.mark.parametrize("features", [1, 2, 4, pytest.param(5, marks=pytest.mark.oldest), 8, 64])
def test_the_pull_of_thousands_of_equal_neighbours(features):
    """Two far clusters, each pulled only from within: long sums of equal terms that cancel."""
    a, b = (np.repeat([x, -x], n)[:, None] for x, n in ((1.3, 32), (1.345, 20_000)))
    pull = np.linspace(1, 2, 64, dtype=np.float32)[:, None]
    weights = pull * (a * b.T > 0)
    a, b = (np.float32(x * np.ones(features)) for x in (a, b))
    found = jax.grad(lambda a: (weights * jaxops.cdist(a, b)).sum())(a)
    close(found, -np.sign(a) * pull * 20_000 / np.sqrt(features), 1e-3, 0)


@pytest.mark.full
@pytest.mark.parametrize("metric", METRICS[:3])
def test_as_many_features_as_an_image_has(metric):
    a = np.float32([[0] * 150_528, [0.9] * 150_528])
    for b in (a[1:], np.repeat(a, 5, axis=0)):  # few close pairs, and many
        close(jaxops.cdist(a, b, metric=metric), distance.cdist(f64(a), f64(b), metric), 1e-5, 0)


@pytest.mark.full
@pytest.mark.parametrize("metric", METRICS)
@for_few_and_more_features
def test_a_placeholder_touches_only_its_own_distances(metric, zeros):
    largest = np.finfo(np.float32).max
    points = np.float32([[1, 0, *zeros], [4, 4, *zeros], [largest, largest, *zeros]])
    found = run(lambda x: jaxops.cdist(x, metric=metric)[:2, :2], points)
    close(found, run_in_float64(lambda x: _by_broadcasting(metric, x[:2], x[:2]), points))
    close(jaxops.cdist([[0, 0, *zeros], points[2]], [[3, 4, *zeros]])[0], [5])


@pytest.mark.full
def test_batches_of_queries_do_not_copy_the_set_that_they_share():
    def needed(*queries):
        shapes = (jax.ShapeDtypeStruct((*n, 512), np.float32) for n in (queries, (8192,)))
        return temporaries(partial(pull, jaxops.cdist), *shapes)

    assert needed(256, 4) <= 1.02 * needed(1024) + workspace()


@pytest.mark.parametrize("features", [2, 8])
def test_subnormal_distances(subnormals, features):
    a, b = (np.float32([[*x, *[0] * (features - 2)]]) for x in ((3e-40, 4e-40), (4e-40, 3e-40)))
    _, da, db = run(jaxops.cdist, a, b, g=1)
    close((da[0, :2], db[0, :2]), (np.array([-1, 1]) / 2**0.5, np.array([1, -1]) / 2**0.5), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@by_default(lambda metric: metric == "euclidean")
def test_batch_elements_do_not_copy_the_set_that_they_share(rng, metric):
    plain = partial(jaxops.cdist, metric=metric)
    a, b = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((256, 1, 128), (100_000, 128)))
    mapped = jax.vmap(plain, (0, None))
    assert temporaries(mapped, a, b) < 2 * temporaries(plain, a, b)
    a, b = normal(rng, 3, 2, 8) + np.float32([0, 1e3, -5])[:, None, None], normal(rng, 4, 8)
    close(run(mapped, a, b), run(plain, a, b), 1e-4, 1e-5)
    a[1] = np.nan
    close(mapped(a, b)[0], distance.cdist(a[0], b, metric))


@pytest.mark.full
@pytest.mark.oldest
def test_vmap_of_the_second_set_does_not_copy_the_first(rng):
    mapped = jax.vmap(jaxops.cdist, (None, 0))
    a, b = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((40_000, 96), (128, 2, 96)))
    copies = 128 * a.size * 4
    assert temporaries(jax.grad(lambda b, a: (mapped(a, b) ** 2).sum()), b, a) < copies / 3
    a, b = normal(rng, 7, 5) + 50, normal(rng, 3, 2, 5) + 50
    b[0, 1], b[2, 0] = a[6] + 1e-3, a[1]  # pairs to repair
    close(run(mapped, a, b), run_in_float64(partial(_by_broadcasting, "euclidean"), a, b), 1e-4)


@pytest.mark.full
def test_rows_that_share_an_axis_of_the_mesh(rng):
    a, b = normal(rng, 4, 6), normal(rng, 2, 6)
    with jax.set_mesh(mesh("Explicit", data=2, fsdp=2)):
        found = run(jaxops.cdist, *jax.device_put((a, b), (jax.P(("data", "fsdp")), jax.P("fsdp"))))
    close(found, run(jaxops.cdist, a, b))
