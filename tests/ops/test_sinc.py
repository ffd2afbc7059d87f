"""`sinc` against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, inf, run


@pytest.mark.oldest
@pytest.mark.parametrize("order", range(4))
def test_each_derivative_keeps_its_digits_near_zero(order):
    x = np.float32([0, 1e-20, -1e-6, 1e-3, 0.03, 0.2, -0.49, 0.51, 0.9, 3.3, -1000.3])
    fun = jaxops.sinc
    for _ in range(order):
        fun = jax.grad(fun)
    with mp.workdps(100):
        expected = [float(mp.diff(mp.sincpi, mp.mpf(float(each)), order)) for each in x]
    close(jax.jit(jax.vmap(fun))(x), expected, 3e-6, 1e-37)


def test_whole_numbers_and_the_ends():
    y, dx = run(jaxops.sinc, [1, -2, 2.0**40, inf, -inf], g=1)
    close((y, dx), (np.zeros(5), [-1, -0.5, 2.0**-40, 0, 0]), 2e-7, 0)
