from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import jaxops
from tests.helpers import (
    close,
    equal,
    exactly,
    inf,
    js_divergence,
    log_softmax,
    normal,
    pull,
    run,
)


def test_a_class_that_only_q_masks_makes_the_divergence_infinite():
    equal(jaxops.softmax_kl_divergence([[0, 0], [0, -200]], [0, -inf]), [inf, inf])


def _kl(a, b):
    return sum(mp.exp(p) * (p - q) for p, q in zip(log_softmax(a), log_softmax(b), strict=True))


def test_the_divergence_of_close_distributions():
    close(jaxops.softmax_kl_divergence([1, 2, 3, 4], [1, 2 + 2**-12, 3, 4]), 2.37094e-9, 3e-6, 0)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *(([1, 2, 3, 4], [1, 2 + 2.0**n, 3, 4]) for n in (-22, -12, -2, 0, 1, 3, 10)),
        ([1, 2, 3, 4], [1, 2, 3, 4 + 2**-20]),
        ([0.1, 0.2, 0.3], [1e6, 1e6 + 0.125, 1e6 + 0.25]),
        ([21, 0, -2], [20.5, 0, -2]),
        ([0, -11, -2], [0, -10.5, -2]),
        ([0, -12.5, -2], [0, -11.9, -2]),
        ([40, 0, -2], [30, 1, -2]),
        ([0, -200, -1], [0, -3, -1.25]),
        ([0, -1, -2], [0, -1, -3e38]),
    ],
)
def test_value_and_derivatives_keep_their_digits_at_any_distance(a, b):
    y, *grads = run(jaxops.softmax_kl_divergence, a, b, g=1)
    exact, *derivatives = exactly(_kl, a, b)
    close(y, exact, 1e-5, 0)
    for found, right in zip(grads, derivatives, strict=True):
        close(found, right, 0, 1e-5 * np.abs(right).max())


def test_a_class_that_only_p_masks_costs_what_q_gives_it():
    found = run(jaxops.softmax_kl_divergence, [0, -inf], [0, -20], g=1)
    tiny = np.exp(-20.0)
    close(found, (tiny, [0, 0], [-tiny, tiny]), atol=0)


def test_the_divergence_is_never_negative(rng):
    a = normal(rng, 4096, 33) * 5
    b = a + normal(rng, 4096, 33) * np.float32(np.logspace(-9, 1, 4096))[:, None]
    assert jaxops.softmax_kl_divergence(a, b).min() >= 0


@pytest.mark.full
def test_the_hessian_at_equal_distributions_is_the_fisher_information():
    x = jnp.array([1.0, 2.0, 2.0, -inf])
    p = special.softmax(x)
    for hessian in (jax.hessian(jaxops.softmax_kl_divergence, i) for i in (0, 1)):
        close(jax.jit(hessian)(x, x), np.diag(p) - np.outer(p, p))


@pytest.mark.full
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([0, 1, -130], [1, 0, -140]),
        ([1, 2, 3, 4], [1, 2 + 2**-12, 3, 4]),
        ([21, 0, -2], [20, 1, -2]),
        ([0, 0.9, 2], [0, 2, 1.1]),
    ],
)
def test_js_keeps_its_digits(a, b):
    close(run(jaxops.softmax_js_divergence, a, b, g=1), exactly(js_divergence, a, b), 2e-5, 1e-30)


@pytest.mark.full
def test_js_of_disjoint_and_masked_classes():
    js = jaxops.softmax_js_divergence
    close(run(js, [30, 0], [0, 30], g=1), exactly(js_divergence, [30, 0], [0, 30]), atol=1e-7)
    close(run(js, [0, -inf, -inf], [-inf, 5, -inf]), (np.log(2), np.zeros(3), np.zeros(3)))
    close(run(js, [0, 1, -inf], [1, 0, 0], g=1), exactly(js_divergence, [0, 1, -200], [1, 0, 0]))
    close(run(js, [-inf, -inf], [0, 1]), (0.0, np.zeros(2), np.zeros(2)))


@pytest.mark.full
@pytest.mark.parametrize("beta", [2.0**-16, 0.1, 0.5, 0.75, 1 - 2.0**-16])
def test_js_keeps_its_digits_at_any_beta(beta):
    step = jax.jit(partial(pull, partial(jaxops.softmax_js_divergence, beta=beta), g=1))
    for a, b in [
        ([0, 1, -130], [1, 0, -140]),
        ([1, 2, 3, 4], [1, 2 + 2**-22, 3, 4]),
        ([0, 0.9, 2], [0, 2, 1.1]),
        ([0, -50, 3], [-60, 1, 2]),
    ]:
        y, *grads = step(np.float32(a), np.float32(b))
        exact, *derivatives = exactly(partial(js_divergence, beta=beta), a, b)
        close(y, exact, 1e-5, 0)
        for found, right in zip(grads, derivatives, strict=True):
            close(found, right, 0, 1e-5 * np.abs(right).max())


def test_js_of_disjoint_classes_is_the_entropy_of_beta():
    js = partial(jaxops.softmax_js_divergence, [0, -inf], [-inf, 0])
    close(
        jax.value_and_grad(lambda x: js(beta=x))(0.2), (special.entr([0.2, 0.8]).sum(), np.log(4))
    )


@pytest.mark.parametrize("beta", [0, 1, -0.5, np.float32(1.5)])
def test_beta_lies_strictly_between_0_and_1(beta):
    js = partial(jaxops.softmax_js_divergence, [0, 1], [1, 0])
    with pytest.raises(ValueError, match="softmax_js_divergence: `beta` must lie strictly"):
        js(beta=beta)
    assert np.isnan(jax.jit(lambda x: js(beta=x))(beta))


def test_the_derivatives_of_an_infinite_divergence():
    found = run(jaxops.softmax_kl_divergence, [0, 0], [0, -inf], g=1)
    equal(found, (inf, [-inf, inf], [0.5, -0.5]))
