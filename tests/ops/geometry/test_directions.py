from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import (
    close,
    equal,
    inf,
    mesh,
    nan,
    normal,
    pull,
    run,
    run_in_float64,
    temporaries,
    workspace,
)


def test_an_infinite_entry_takes_the_direction():
    equal(jaxops.l2_norm([inf, 1]), inf)
    close(jaxops.normalize([-inf, 1]), [-1, 0])
    close(jaxops.cosine_similarity([inf, 1], [3, 4]), 0.6)


def test_a_zero_vector_has_cosine_zero():
    equal(run(jaxops.cosine_similarity, [0, 0], [1, 2]), (0, [0, 0], [0, 0]))


def test_the_cosine_stays_in_range(rng):
    x = normal(rng, 4096, 7)
    assert np.abs(jaxops.cosine_similarity(x, 3 * x)).max() <= 1


def _stock(a, b, where=True):
    a, b = (jnp.where(where, x, 0) for x in jnp.broadcast_arrays(a, b))
    return optax.cosine_similarity(a, b)


@pytest.mark.full
@pytest.mark.parametrize(
    ("a", "b", "mask"),
    [
        ((4, 1, 5), (3, 5), None),
        ((4, 1, 5), (3, 5), (5,)),
        ((4, 1, 5), (3, 5), (4, 3, 5)),
        ((2, 4, 1, 5), (2, 1, 3, 5), (4, 1, 5)),
        ((4, 1, 1), (3, 5), None),
        ((4, 5), (5,), None),
    ],
)
def test_operands_that_broadcast(rng, a, b, mask):
    a, b = normal(rng, *a), normal(rng, *b)
    options = {} if mask is None else {"where": np.arange(np.prod(mask)).reshape(mask) % 3 > 0}
    expected = run_in_float64(partial(_stock, **options), a, b)
    close(run(partial(jaxops.cosine_similarity, **options), a, b), expected)


def _all_pairs(a, b):
    return jaxops.cosine_similarity(a[:, None], b)


def test_all_pairs_take_no_array_of_the_broadcast_shape():
    points = jax.ShapeDtypeStruct((1000, 512), np.float32)
    assert temporaries(partial(pull, _all_pairs), points, points) < 50 * 2**20 + workspace()


def test_an_unused_point_cannot_spoil_the_other_pairs(rng):
    a, b = normal(rng, 4, 5), normal(rng, 3, 5)
    expected = run_in_float64(lambda a, b: _stock(a[1:, None], b), a, b)
    a[0, 0] = nan
    close(run(lambda a, b: _all_pairs(a, b)[1:], a, b), expected)
    assert all(np.isnan(x[0]).all() for x in run(_all_pairs, a, b))


def test_all_pairs_on_an_explicit_mesh(rng):
    a, b, devices = normal(rng, 4, 6), normal(rng, 3, 6), mesh("Explicit", data=2, model=2)
    expected = run_in_float64(lambda a, b: _stock(a[:, None], b), a, b)
    specs = (P("data", "model"), P(None, "model"))
    placed = jax.device_put((a, b), tuple(NamedSharding(devices, spec) for spec in specs))
    with jax.set_mesh(devices):
        close(run(_all_pairs, *placed), expected)


@pytest.mark.full
def test_second_derivatives_of_all_pairs(rng):
    a, b = normal(rng, 2, 3), normal(rng, 4, 3)

    def curvature(fun):
        return jax.jit(jax.hessian(lambda a, b: (fun(a, b) ** 2).sum(), (0, 1)))(a, b)

    close(curvature(_all_pairs), curvature(lambda a, b: _stock(a[:, None], b)), 1e-4, 1e-5)
