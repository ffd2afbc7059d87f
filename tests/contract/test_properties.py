"""Seeded property tests on shapes, axes, masks and extreme values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import special

import jaxops
from tests.helpers import close, f64, normal, pull, run

pytestmark = pytest.mark.full


@st.composite
def reductions(draw):
    """An array, some of its axes in any order and sign, and a mask or none."""
    shape = draw(arrays.array_shapes(max_dims=4, max_side=4))
    axis = draw(arrays.valid_tuple_axes(len(shape), min_size=1))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    mask_shape = [draw(st.sampled_from([n, 1])) for n in shape][draw(st.integers(0, len(shape))) :]
    where = np.asarray(rng.uniform(size=mask_shape) < 0.8) if draw(st.booleans()) else None
    return normal(rng, *shape), axis, where


def _total(x, axis, where):
    return jnp.where(where, x, 0).sum(axis, keepdims=True)


def _root(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def _moments(x, axis, where):
    n = jnp.maximum(_total(jnp.ones_like(x), axis, where), 1)
    d = x - _total(x, axis, where) / n
    return d, _total(d * d, axis, where) / n


def _layer_norm(x, axis, where):
    d, variance = _moments(x, axis, where)
    return jnp.where(where, d / jnp.sqrt(variance + 0.1), 0)


def _softmax(x, axis, where):
    return jnp.where(where, jnp.exp(x) / jnp.maximum(_total(jnp.exp(x), axis, where), 1e-9), 0)


OVER_AXES = {
    "l2_norm": (partial(jaxops.l2_norm, keepdims=True), lambda x, *on: _root(_total(x * x, *on))),
    "std": (partial(jaxops.std, keepdims=True), lambda *args: _root(_moments(*args)[1])),
    "layer_norm": (partial(jaxops.layer_norm, epsilon=0.1), _layer_norm),
    "softmax": (jaxops.softmax, _softmax),
}


@pytest.mark.parametrize("name", OVER_AXES)
@given(reductions())
def test_any_shape_axes_and_mask(name, case):
    (ours, plain), (x, axis, where) = OVER_AXES[name], case
    expected = run(lambda x: plain(x, axis, True if where is None else where), x)
    close(run(lambda x: ours(x, axis=axis, where=where), x), expected, 1e-3, 1e-4)


@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3))
def test_operands_broadcast_as_in_numpy(shapes):
    rng = np.random.default_rng(0)
    a, b = (np.asarray(normal(rng, *shape)) for shape in shapes.input_shapes)
    close(run(jaxops.maximum, a, b), run(jnp.maximum, a, b))
    close(run(jaxops.squared_distance, a, b), run(lambda a, b: ((a - b) ** 2).sum(), a, b))
    assert tuple(jaxops.broadcast_dynamic_shape(*shapes.input_shapes)) == shapes.result_shape


vectors = arrays.arrays(
    np.float32,
    4,
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False),
)
_norm = jax.jit(partial(pull, jaxops.l2_norm, g=1))
_logsumexp = jax.jit(partial(pull, jaxops.logsumexp, g=1))


@settings(max_examples=300)
@given(vectors)
def test_the_norm_of_any_finite_vector(x):
    length = np.linalg.norm(f64(x))
    y, grad = _norm(x)
    close(grad, f64(x) / (length or 1), 1e-6, 1e-12)
    close(jaxops.normalize(x), f64(x) / (length or 1), 1e-6, 1e-12)
    close(np.minimum(y, 3e38), min(length, 3e38), 1e-6, 0)


@settings(max_examples=300)
@given(vectors)
def test_the_logsumexp_of_any_finite_vector(x):
    close(_logsumexp(x), (special.logsumexp(f64(x)), special.softmax(f64(x))))
