import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, nan, normal, run


def test_a_row_that_is_looked_up_often(half):
    y, grad = run(
        lambda table: jaxops.embed(table, np.zeros(4096, int)), jnp.ones((2, 1), half), g=1
    )
    assert y.dtype == grad.dtype == half
    equal(grad, [[4096], [0]])


@pytest.mark.parametrize("ids", [2, [], [[0, 2], [2, 2]], np.uint8([1])])
def test_any_shape_of_ids_and_of_rows(rng, ids):
    table = normal(rng, 3, 2, 4)
    close(run(lambda t: jaxops.embed(t, ids), table), run(lambda t: t[np.int32(ids)], table))


@pytest.mark.parametrize("wrong", [-1, 3, np.uint32(2**32 - 1)])
def test_an_id_out_of_range(wrong):
    table, ids = jnp.arange(3.0), jnp.array([1, wrong], np.asarray(wrong).dtype.kind + "4")
    with pytest.raises(ValueError, match=rf"^embed: `ids` must lie in \[0, 3\), got {wrong}"):
        jaxops.embed(table, ids)
    y, vjp = jax.vjp(lambda table: jax.jit(jaxops.embed)(table, ids), table)
    equal((y, *vjp(jnp.array([1.0, 0]))), ([1, nan], [0, 1, 0]))
    assert np.isnan(vjp(jnp.ones(2))[0]).any()


@pytest.mark.parametrize(
    ("table", "ids", "name"), [(1.0, 0, "table"), ([], 0, "table"), ([1], 0.0, "ids")]
)
def test_bad_input(table, ids, name):
    with pytest.raises((TypeError, ValueError), match=f"^embed: `{name}` must"):
        jaxops.embed(table, ids)
