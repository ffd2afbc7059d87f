import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify

from jaxops import broadcast_dynamic_shape
from tests.helpers import equal


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32])
def test_a_list_takes_the_other_arguments_dtype(dtype):
    result = broadcast_dynamic_shape(np.array([5, 1], dtype), [2, 1, 0])
    assert result.dtype == dtype
    equal(result, [2, 5, 0])


def test_two_lists_take_the_default_integer():
    assert broadcast_dynamic_shape([], ()).dtype == np.int32
    with jax.enable_x64(True):
        equal(broadcast_dynamic_shape([2**40], [1]), [2**40])


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        ([2, 3], [4], ValueError, r"got \[2, 3\] and \[4\]"),
        ([-2], [1], ValueError, "non-negative"),
        (np.int8([1]), [300], ValueError, "`b` must fit int8"),
        (np.uint8([1]), [-1], ValueError, "`b` must fit uint8"),
        ([2**40], [1], ValueError, "`a` must fit int32"),
        (3, [1], ValueError, "`a` must be a vector"),
        ([1.0], [1], TypeError, "`a` must be an array of integers"),
        ([1], [True], TypeError, "`b` must be an array of integers"),
        (np.int8([1]), np.int16([1]), TypeError, "one dtype"),
    ],
)
def test_refusals(a, b, error, message):
    with pytest.raises(error, match=f"^broadcast_dynamic_shape: .*{message}"):
        broadcast_dynamic_shape(a, b)


def test_traced_mismatches_set_all_bits():
    shapes, other = jnp.array([[2, 3], [2, 5]]), jnp.array([3])
    expected = [[2, 3], [-1, -1]]
    equal(jax.vmap(broadcast_dynamic_shape, (0, None))(shapes, other), expected)
    equal(jax.lax.map(lambda a: broadcast_dynamic_shape(a, other), shapes), expected)
    equal(jax.jit(broadcast_dynamic_shape)(np.uint8([2]), np.uint8([3])), [255])

    exported = export.export(jax.jit(broadcast_dynamic_shape), platforms=("cpu", "cuda", "tpu"))
    equal(exported(shapes[0], other).call(shapes[1], other), expected[1])


def test_checkify_reports_a_traced_mismatch():
    checked = checkify.checkify(jax.jit(broadcast_dynamic_shape))
    assert checked(jnp.array([2, 1]), jnp.array([4]))[0].get() is None
    assert "got [2 3] and [4]" in checked(jnp.array([2, 3]), jnp.array([4]))[0].get()


def test_a_list_of_traced_extents():
    equal(jax.jit(lambda n: broadcast_dynamic_shape([n, 1], [3]))(2), [2, 3])
