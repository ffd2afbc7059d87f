"""The layers and calls that are compared with Flax's own, in NNX and in Linen."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import close, normal

SHAPE = (4, 3, 5, 6)
_RNG = np.random.default_rng(0)
MASK = _RNG.uniform(size=SHAPE) < 0.8
MASK[..., :2] = True  # Flax gives NaN where nothing is selected

#: The class, its options, the number of its features, and the options of the call.
_CASES = [
    ("LayerNorm", {}, 6, {}),
    ("LayerNorm", {"use_scale": False, "use_fast_variance": False}, 6, {"mask": MASK}),
    ("LayerNorm", {"reduction_axes": (1, 2), "use_bias": False}, 6, {}),
    ("LayerNorm", {"reduction_axes": (1, 2, 3), "feature_axes": (3, 1)}, 18, {"mask": MASK}),
    ("RMSNorm", {"epsilon": 0.1}, 6, {}),
    ("RMSNorm", {"feature_axes": 1}, 3, {"mask": MASK}),
    ("GroupNorm", {"num_groups": 3}, 6, {}),
    ("GroupNorm", {"num_groups": None, "group_size": 3}, 6, {"mask": MASK}),
    ("GroupNorm", {"num_groups": 2, "reduction_axes": (1, 2, 3), "use_bias": False}, 6, {}),
    ("BatchNorm", {"use_running_average": False, "momentum": 0.5}, 6, {}),
    ("BatchNorm", {"use_running_average": False, "axis": 1}, 3, {"mask": MASK}),
    ("BatchNorm", {"use_running_average": None}, 6, {"use_running_average": True}),
]
for_each_case = pytest.mark.parametrize(("name", "options", "features", "call"), _CASES)
for_each_norm = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("RMSNorm", {}),
        ("GroupNorm", {"num_groups": 2}),
        ("BatchNorm", {"use_running_average": False}),
    ],
)
#: The dtypes of the data, of the parameters and of `dtype=`.
DTYPES = [
    (jnp.bfloat16, jnp.float32, None),
    (jnp.bfloat16, jnp.bfloat16, None),
    (jnp.float32, jnp.float32, jnp.bfloat16),
    (jnp.float16, jnp.float32, jnp.bfloat16),
    (jnp.int32, jnp.float32, None),
]
#: Padding, both ends of the range, and ids beyond them, for a table of 7 rows.
IDS = np.array([-1, -7, -8, 0, 6, 7, 100])
#: What jaxops has no rule for: the options, and a factor of the data.
for_each_fallback = pytest.mark.parametrize(
    ("unusual", "factor"),
    [
        ({}, 1 + 2j),
        ({"param_dtype": jnp.complex64}, 1),
        ({"epsilon": np.float32([1, 2, 3, 4, 5, 6])}, 1),
    ],
    ids=["complex data", "complex parameters", "epsilons"],
)


def same(found, expected):
    """For complex numbers too."""
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6, strict=True), found, expected)


def shaken(rng, leaves):
    """Positive values in place of the initial ones and zeros."""
    return [np.float32(rng.uniform(0.5, 2, x.shape)) for x in leaves]


def data(rng):
    return normal(rng, *SHAPE) + 1


def agree(found, expected):
    close(tuple(found), tuple(expected), 1e-4, 5e-5)
