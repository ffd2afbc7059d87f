import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, normal, run, run_in_float64


@pytest.mark.parametrize("value", [4.0, 0.1, 1e16])
@pytest.mark.parametrize("where", [None, np.arange(7) != 2])
def test_a_constant_vector_has_no_spread(value, where):
    equal(run(lambda x: jaxops.std(x, where=where), [value] * 7), (0, [0] * 7))


def test_too_few_entries_have_no_spread():
    equal(run(lambda x: jaxops.std(x, ddof=2), [1, 5]), (0, [0, 0]))


def test_std_far_from_the_origin(rng):
    x = normal(rng, 3, 1000) + np.float32(1e6)
    expected = run_in_float64(lambda x: x.std(-1, ddof=1), x)
    close(run(lambda x: jaxops.std(x, -1, ddof=1), x), expected, 1e-5, 1e-7)
