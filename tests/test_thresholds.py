"""Both finders look beyond a threshold. The expected numbers come from each formula's series."""

import linecache
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpyro import distributions
from scipy import stats

import jaxops
from jaxops.debug import find_nan, find_wrong_gradient
from tests.helpers import close, inf

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("error:find_wrong_gradient"),
]

Y, ZERO, CORNER = np.float32([0.5, 2, 3]), jnp.zeros(3), jnp.array([1.0, 0, 0])
DERIVATIVE = (Y**2 / 2 - Y).sum()


def _pareto(k, threshold=1e-4):
    return jnp.where(abs(k) < threshold, -Y, -(1 + 1 / k) * jnp.log1p(k * Y)).sum()  # here


def _safe_pareto(k, threshold=1e-4, series=False):
    small = abs(k) < threshold  # here
    safe = jnp.where(small, 1, k)
    fallback = -Y + series * k * (Y**2 / 2 - Y)
    return jnp.where(small, fallback, -(1 + 1 / safe) * jnp.log1p(safe * Y)).sum()


def _between(k):
    small = (k > -1e-3) & (k < 1e-3)  # here
    return jnp.where(small, 1, jnp.expm1(k) / jnp.where(small, 1, k))


def _annuity(rate):
    small = rate < 1e-5  # here
    return jnp.where(small, 2, -jnp.expm1(-2 * rate) / jnp.where(small, 1, rate))


def _sinc(x):
    small = abs(x) < 1e-4  # here
    return jnp.where(small, 1, jnp.sin(x) / jnp.where(small, 1, x))


def _in_a_cond(k):
    return lax.cond(abs(k) < 1e-4, lambda: 1.0, lambda: jnp.expm1(k) / k)  # here


def _with_a_floor(w):
    return jnp.sin(jaxops.l2_norm(w) / 2) * w / jnp.sqrt(jnp.maximum(w @ w, 1e-8))  # here


def _with_an_epsilon(w):
    return jnp.sin(jaxops.l2_norm(w) / 2) * w / (jaxops.l2_norm(w) + 1e-6)  # here


def _clipped_mixture(w):
    _ = (w >= 0).all()  # which decides nothing
    return jax.nn.logsumexp(jnp.log(jnp.maximum(w, 1e-30)) + jnp.array([0, 2, 0]))  # here


_in_a_rule = jax.custom_jvp(lambda k: _safe_pareto(k))
_in_a_rule.defjvp(partial(jax.jvp, _safe_pareto))

HIDDEN = {
    "guarded": (jaxops.guard(_pareto), 0.0, DERIVATIVE),
    "off centre": (_pareto, 2e-5, DERIVATIVE),
    "a wide threshold": (partial(_safe_pareto, threshold=1e-3), 0.0, DERIVATIVE),
    "a tiny threshold": (partial(_safe_pareto, threshold=1e-9), 0.0, DERIVATIVE),
    "one entry": (jax.vmap(_safe_pareto), jnp.array([0.3, 0, -0.1]), DERIVATIVE),
    "scan": (lambda k: lax.map(_safe_pareto, k).sum(), jnp.array([0.3, 0]), DERIVATIVE),
    "cond": (_in_a_cond, 0.0, 0.5),
    "rule": (_in_a_rule, 0.0, DERIVATIVE),
    "two comparisons": (_between, 0.0, 0.5),
    "one side": (_annuity, 0.0, -2),
    "curvature": (jax.grad(_sinc), 0.0, -1 / 3),
    "a floor": (_with_a_floor, ZERO, 0.5),
    "an epsilon": (_with_an_epsilon, ZERO, 0.5),
    "a clipped weight": (_clipped_mixture, CORNER, np.exp(2)),
}


def _found(finding, derivative):
    assert linecache.getline(finding.filename, finding.line).endswith("# here\n"), finding
    assert "threshold" in finding.cause
    close([finding.autodiff, finding.differences], [0, derivative], 2e-3, 0)


def test_a_fallback_hides_a_derivative_from_neither_finder():
    finding = find_wrong_gradient(_safe_pareto, 0.0)
    _found(finding, DERIVATIVE)
    assert "is 0 here, and 1.125 on both sides" in finding.cause
    finding = find_nan(jax.grad(_pareto), 0.0)
    assert "`result` is 1.125, where cancelling the NaN would give 0" in finding.cause
    assert "next term" in finding.cure
    assert "guard" not in finding.cure


@pytest.mark.full
@pytest.mark.parametrize(("fun", "x", "derivative"), HIDDEN.values(), ids=HIDDEN)
def test_each_kind_of_fallback(fun, x, derivative):
    _found(find_wrong_gradient(fun, x), derivative)


@pytest.mark.oldest
def test_a_mixture_weight_of_zero_in_numpyro():
    def log_density(w):
        parts = distributions.Normal(jnp.array([0.0, 2.0]))
        return distributions.MixtureSameFamily(distributions.Categorical(w), parts).log_prob(1.5)

    # The weights are normalised, so the second adds its density and takes away the first's.
    finding = find_wrong_gradient(log_density, jnp.array([1.0, 0.0]))
    derivative = stats.norm.pdf(1.5, 2) / stats.norm.pdf(1.5) - 1
    close([finding.autodiff, finding.differences], [0, derivative], 1e-3, 0)
    assert "`args[0][1]`" in finding.cause
    assert "weights=" in finding.cure
    assert find_wrong_gradient(log_density, jnp.array([0.75, 0.25])) is None


@pytest.mark.full
def test_a_tie_that_both_sides_leave_is_a_branch_at_this_point():
    def kernel(x):
        square = x * x
        r = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
        return (1 + r) * jnp.exp(-r)

    finding = find_wrong_gradient(jax.grad(kernel), 0.0)
    assert "only at this point" in finding.cause
    assert "jaxops.radial" in finding.cure
    assert (finding.autodiff, finding.differences) == (0, -1)


def test_a_check_in_the_program_may_refuse_the_far_points():
    def checked(x):
        x = eqx.error_if(x, x > 1e-4, "too large")
        return jnp.maximum(x, 1e-3) + x

    assert find_wrong_gradient(checked, 0.0) is None


def _newton(a, tolerance):
    return lax.while_loop(lambda x: abs(x * x - a) > tolerance, lambda x: (x + a / x) / 2, 1.0)


@pytest.mark.full
def test_a_loop_with_a_tolerance():
    finding = find_wrong_gradient(partial(_newton, tolerance=1e-4), 1.0)
    assert "stops sooner" in finding.cause
    assert (finding.autodiff, finding.differences) == (0, 0.5)
    assert find_wrong_gradient(partial(_newton, tolerance=1e-12), 0.01) is None  # not below 0


MEANT = {
    "a series": (partial(_safe_pareto, series=True), 7e-5),
    "outside": (_safe_pareto, 2e-4),
    "outside one side": (_annuity, 1e-3),
    "an even function": (_sinc, 9.9e-5),
    "a dead zone": (lambda x: jnp.sign(x) * jnp.maximum(abs(x) - 1e-3, 0), 0.0),
    "huber": (lambda x: jnp.where(abs(x) < 1e-3, x * x / 2e-3, abs(x) - 5e-4), 2e-4),
    "clip": (lambda x: jnp.clip(x, -1e-3, 1e-3), 0.0),
    "a floor": (lambda x: jnp.maximum(x, 1e-6), 0.0),
    "a norm": (lambda w: jnp.sqrt(jnp.maximum(w @ w, 1e-8)), ZERO),
    "a direction": (lambda w: w * lax.rsqrt(w @ w + 1e-5), ZERO),
    "a soft sign": (lambda x: x / (abs(x) + 1e-6), 1e-7),
    "entropy": (lambda p: p @ jnp.log(jnp.maximum(p, 1e-30)), CORNER),
    "a kink before a divisor": (lambda x: 1 / (1 + jnp.maximum(x, 0)), 0.0),
}


@pytest.mark.full
@pytest.mark.parametrize("call", MEANT.values(), ids=MEANT)
def test_a_threshold_that_is_meant(call):
    assert find_wrong_gradient(*call) is None


def _rotation(w):
    angle = jnp.linalg.norm(w)
    return jnp.sin(angle / 2) * w[0] / jnp.maximum(angle, 1e-3)


def _mixture(w):
    return jax.nn.logsumexp(jnp.where(w > 0, jnp.log(w), -inf) + jnp.array([0, 2, 0]))


NANS = {
    "scan": (lambda k: lax.map(_pareto, k).sum(), jnp.array([0.3, 0]), "`result[1]` is 1.125,"),
    "one side": (lambda r: jnp.where(r < 1e-3, 2, -jnp.expm1(-2 * r) / r), 0.0, "is -2,"),
    "a floor": (_rotation, ZERO, "`result[0]` is 0.5,"),
    "a masked weight": (_mixture, CORNER, "`result[1]` tends to 7.389 "),
    "a series": (lambda x: jnp.where(abs(x) < 1e-4, 1 + x / 2, jnp.expm1(x) / x), 0.0, None),
    "an even function": (lambda x: jnp.where(abs(x) < 1e-4, 1, jnp.sin(x) / x), 0.0, None),
    "a direction": (lambda w: w[0] / jnp.maximum(jnp.linalg.norm(w), 1e-12), ZERO, None),
}


@pytest.mark.full
@pytest.mark.parametrize(("fun", "x", "says"), NANS.values(), ids=NANS)
def test_guard_is_offered_only_for_a_fallback_that_is_right(fun, x, says):
    finding = find_nan(jax.grad(fun), x)
    assert ("jaxops.guard" in finding.cure) == (says is None), finding
    assert (says or "") in finding.cause


@pytest.mark.full
def test_guard_is_not_offered_for_one_nan_if_it_would_hide_a_fallback_elsewhere():
    def masked(p):
        return jnp.where(p[0] > 0, jnp.sqrt(p[0]), 0) + _pareto(p[1])

    def with_missing_data(p):
        return jnp.nansum((p[0] - jnp.array([1, jnp.nan])) ** 2) + _pareto(p[1])

    for loss in (masked, with_missing_data):
        finding = find_nan(jax.grad(loss), jnp.array([-1.0, 0]))
        assert "jaxops.guard" not in str(finding.cure), finding
        assert "`result[1]`" in finding.cause
        assert "1.125" in finding.cause
