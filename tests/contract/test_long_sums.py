"""Sums over millions of entries keep their digits, under a cotangent that is nearly constant."""

import jax
import numpy as np
import pytest

from tests.helpers import by_default, f64
from tests.table import OPS, shape

pytestmark = pytest.mark.full

SHORT = {"b": 2, "f": 6, "m": 2, "v": 4}


def _is_missing_somewhere(op, axis):
    """Whether the result or a gradient sums over the axis."""
    return any(axis not in axes for axes in (op.out, *map(op.axes, op.args)))


def _long_axes():
    for op in OPS:
        for axis in sorted({*"".join(map(op.axes, op.args))}):
            if _is_missing_somewhere(op, axis) or op.mask:
                yield pytest.param(op, axis, id=f"{op.id}-{axis}")


def _has_sums_of_its_own(op, axis):
    if op.follows:  # its frame does every sum but that over the classes
        return op.chunked and axis == ("b" if "contrastive" in op.name else "v")
    return _is_missing_somewhere(op, axis) or (axis == "f" and not op.elementwise)


def _check(op, axis, length):
    sizes, rng = {**SHORT, axis: length}, np.random.default_rng(0)
    args = op.inputs(**sizes)
    args[op.data] += np.float32(rng.uniform(0, 1 / 128, args[op.data].shape))  # off the grid
    if op.chunked:  # logits of an ordinary size
        for name in {"kernel", "teacher_kernel", "b"} & {*args}:
            args[name] /= args[name].shape[name == "b"] ** 0.5
    g = np.float32(rng.normal(0.3, 0.001, shape(op.out, **sizes)))
    options = {"chunk_size": None} if op.chunked else {}

    def both(fun, args, g):
        y, vjp = jax.vjp(fun, args)
        return {"value": y, **vjp(g)[0]}

    found = jax.jit(lambda *args: both(lambda args: op(args, **options), *args))(args, g)
    with jax.enable_x64(True):
        exact = jax.jit(lambda *args: both(op.stock, *args))(*jax.tree.map(f64, (args, g)))
        exact = jax.tree.map(np.asarray, exact)
    for name, right in exact.items():
        assert found[name].shape == right.shape, name
        # `close` would take longer than the op on arrays of this size. A NaN fails here too.
        error = np.abs(np.asarray(found[name]) - right).max()
        assert error <= 1e-3 * np.abs(right).max() < np.inf, name


@pytest.mark.parametrize(("op", "axis"), list(_long_axes()))
@by_default(_has_sums_of_its_own)
def test_each_long_axis(op, axis):
    # Axes that only a matrix product or a loop sums over are as long as they come in practice.
    length = 200_000 if op.has_loops else 2_000_000
    _check(op, axis, 6000 if "contrastive" in op.name and axis == "b" else length)


def test_layer_norm_of_two_rows_of_four_million():
    _check(next(op for op in OPS if op.name == "layer_norm"), "f", 4_000_000)
