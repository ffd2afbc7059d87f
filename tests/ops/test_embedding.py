import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, mesh, nan, normal, run, temporaries


def test_a_row_that_is_looked_up_often(half):
    y, grad = run(
        lambda table: jaxops.embed(table, np.zeros(4096, int)), jnp.ones((2, 1), half), g=1
    )
    assert y.dtype == grad.dtype == half
    equal(grad, [[4096], [0]])


@pytest.mark.parametrize(
    "look_up",
    [jaxops.embed, jax.vmap(jax.vmap(jax.jit(jaxops.embed), (None, 0)), (None, 0))],
    ids=["at once", "under vmap"],
)
def test_a_million_uses_of_a_row(look_up):
    ids = np.resize([3, 3, 3, 1], (1024, 1024))
    ids[0, :3] = 0, 2, 4
    y, grad = run(lambda table: look_up(table, ids), np.arange(6, dtype=np.float32), g=0.1)
    equal(y, ids)
    close(grad, 0.1 * np.bincount(ids.ravel(), minlength=6), 1e-4)


def test_many_uses_under_a_vmap_that_a_mesh_splits():
    tables, ids = np.ones((4, 2), np.float32), np.ones((4, 2**16), np.int32)
    with jax.set_mesh(mesh("Explicit", data=4)):
        tables, ids = jax.device_put((tables, ids), jax.P("data"))
        _, grad = run(lambda tables: jax.vmap(jaxops.embed)(tables, ids), tables, g=0.1)
    close(grad, [[0, 0.1 * 2**16]] * 4, 1e-4)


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


def test_decoding_takes_no_copy_of_the_table():
    def decode(table, first):
        def step(token, _):
            row = jaxops.embed(table, token)
            return row.argmax(), row

        return jax.lax.scan(step, first, length=8)[1]

    table = jax.ShapeDtypeStruct((4096, 256), jnp.bfloat16)
    text = jax.jit(decode).lower(table, 0).as_text()
    assert "4096x256xbf16" in text
    assert "4096x256xf32" not in text
    assert temporaries(decode, table, 0) < table.size


def test_ids_and_features_that_share_an_axis_of_the_mesh(rng):
    table, ids = normal(rng, 5, 4), np.array([4, 0, 0, 2])
    expected = run(lambda table: table[ids], table)
    with jax.set_mesh(mesh("Explicit", data=2, fsdp=2)):
        split = jax.device_put(ids, jax.P(("data", "fsdp")))
        found = run(lambda x: jaxops.embed(x, split), jax.device_put(table, jax.P(None, "fsdp")))
    close(found, expected)
