import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, normal, run, run_in_float64


def _plain(x, scale, bias, where=True):
    """For NCHW, in three groups."""
    split, where = (jnp.broadcast_to(a, x.shape).reshape(len(x), 3, -1) for a in (x, where))
    over = {"axis": -1, "keepdims": True, "where": where}
    z = (split - split.mean(**over)) / jnp.sqrt(split.var(**over) + 1e-5)
    y = z.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]
    return jnp.where(where.reshape(x.shape), y, 0)


@pytest.mark.full
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("masked", [False, True])
def test_a_mean_of_a_thousand_spreads(rng, axis, masked):
    args = 1000 + normal(rng, 2, 6, 16, 16), normal(rng, 6), normal(rng, 6)
    where = rng.uniform(size=(2, 6, 1, 16)) < (0.7 if masked else 1)

    def ours(x, *affine):
        options = {"channel_axis": axis, "where": np.moveaxis(where, 1, axis) if masked else None}
        y = jaxops.group_norm(jnp.moveaxis(x, 1, axis), *affine, groups=3, **options)
        return jnp.moveaxis(y, axis, 1)

    close(run(ours, *args), run_in_float64(lambda *args: _plain(*args, where), *args), 1e-4, 1e-3)


def test_a_constant_group_gives_the_bias():
    y = jaxops.group_norm(np.full((1, 2, 7), 0.1), None, [3, 4], groups=1, epsilon=0)
    equal(y[0, :, 0], [3, 4])


def test_the_first_axis_holds_the_examples():
    with pytest.raises(ValueError, match=r"^group_norm: `channel_axis` must not .*x\[None\]"):
        jaxops.group_norm(np.ones((4, 3)), groups=2, channel_axis=0)


def test_no_channels():
    x = np.zeros((2, 0, 3), np.float32)
    equal(run(lambda x: jaxops.group_norm(x, groups=2), x), (x, x))
