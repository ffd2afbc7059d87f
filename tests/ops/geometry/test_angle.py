import mpmath as mp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, exactly, inf, normal, run


def _angle(a, b):
    return mp.acos(mp.fdot(a, b) / mp.norm(a) / mp.norm(b))


@pytest.mark.parametrize("b", [[1, 1e-4], [-1, 1e-4], [3e-30, 4e-30], [3e38, -3e38]])
def test_near_both_ends_and_at_any_length(b):
    def scaled(a, b):
        return _angle(a, [x * size for x in b])

    size = 1 / max(map(abs, b))
    y, da, _ = run(jaxops.angle, [1, 0], b, g=1)
    close((y, da), exactly(scaled, [1, 0], b)[:2], 1e-6, 1e-7)


def test_the_gradient_of_a_small_angle():
    close(run(jaxops.angle, [1, 0], [1, 1e-4], g=1), exactly(_angle, [1, 0], [1, 1e-4]), 1e-5, 1e-9)


@pytest.mark.parametrize(("factor", "expected"), [(1, 0), (-1, np.pi), (0, np.pi / 2)])
def test_equal_opposite_and_zero_vectors(rng, factor, expected):
    a = normal(rng, 50, 33)
    equal(run(jaxops.angle, a, factor * a), (np.full(50, np.float32(expected)), 0 * a, 0 * a))


def test_limits():
    close(jaxops.angle([[0, 0], [inf, 1]], [[0, 0], [1, 1]]), [np.pi / 2, np.pi / 4])


def test_a_subnormal_vector_under_a_small_cotangent(subnormals):
    _, da, _ = run(jaxops.angle, [1e-39, 0.0], [0.0, 1.0], g=1e-6)
    close(da, [0, -1e33], 1e-5, 1e27)
