"""Each cure that `find_nan` can offer works on the program that drew it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import grad, lax
from jax.scipy.special import log_ndtr, ndtr, xlogy
from scipy import stats

import jaxops
from jaxops._src.debugging.causes import (
    AT_THE_EDGE,
    CANCELLATIONS,
    OTHERS,
    OVERFLOWS,
    SINGULAR,
    UNDER_A_WHERE,
    UNDERFLOWS,
)
from jaxops.debug import find_nan
from tests.helpers import close, inf
from tests.table import through_eigh, through_svd

pytestmark = pytest.mark.usefixtures("quick_compile")

X, ZERO, ONE = np.float32([4, -1, 0]), np.zeros(2, np.float32), np.float32([1, 0])
EYE, MASKED = np.eye(2, dtype=np.float32), np.float32([1, -inf])
HALVES = np.float32([0.5, 0.5])
FUSED = np.float32([0.1, 0.3, 0.7, 1.1])


class Case(NamedTuple):
    cure: str
    program: Callable
    cured: Callable
    x: Any
    expected: Any


def _where_positive(f):
    return lambda x: jnp.where(x > 0, f(x), 0).sum()


def _corner(f):
    return grad(lambda a: f(a)[0, 1])


def _edge(name, *rest):
    return Case(AT_THE_EDGE[name], *rest)


def _under_a_where(name, stock, ours, derivative):
    programs = (grad(_where_positive(f)) for f in (stock, ours))
    return Case(UNDER_A_WHERE[name], *programs, X, [derivative, 0, 0])


def _mask_twice(x):
    return jnp.where(x > 1, jnp.arccosh(jnp.where(x > 1, x, 2)), 0)


def _force_matching(wrap):
    def energy(x, w):
        return _where_positive(jnp.sqrt)(x) * w

    return jax.value_and_grad(lambda w: 8 * (grad(wrap(energy))(X, w) ** 2).sum())


def _exprel(x):
    small = jnp.abs(x) < 1e-4
    return jnp.where(small, 1 + x / 2, jnp.expm1(x) / jnp.where(small, 1, x))


def _clipped_tail(b):
    x = jnp.where(jnp.isinf(b), 0, b)
    return jnp.where(jnp.isinf(b), 0, x * jnp.exp(-x * x))


# fmt: off
CASES = [
    _edge("cholesky", jnp.linalg.cholesky, lambda a: jnp.linalg.cholesky(a + 1e-4 * EYE), 0 * EYE,
          EYE / 100),
    _edge("eigh", _corner(lambda a: through_eigh(jnp.sqrt, a)),
          _corner(lambda a: jaxops.matrix_function(jnp.sqrt, a)), 4 * EYE, (1 - EYE) / 8),
    _edge("svd", _corner(through_svd), _corner(jaxops.polar), 4 * EYE, [[0, 1 / 8], [-1 / 8, 0]]),
    _edge("std", grad(jnp.std), grad(jaxops.std), ZERO + 1, ZERO),
    _edge("cosine_similarity", lambda x: optax.cosine_similarity(x, ONE),
          lambda x: jaxops.cosine_similarity(x, ONE), ZERO, 0),
    _edge("norm", grad(jnp.linalg.norm), grad(jaxops.l2_norm), ZERO, ZERO),
    _edge("acos", grad(lambda x: jnp.arccos(x @ ONE)), grad(lambda x: jaxops.angle(x, ONE)), ONE,
          ZERO),
    _edge("sqrt", grad(lambda x: jnp.sqrt(x).sum()), grad(lambda x: jaxops.safe_sqrt(x).sum()), X,
          [0.25, 0, 0]),
    _edge("rsqrt", lambda x: x * lax.rsqrt(x @ x), jaxops.normalize, ZERO, ZERO),
    _edge("xlogy", grad(lambda y: xlogy(ONE, y).sum()), grad(lambda y: jaxops.xlogy(ONE, y).sum()),
          ONE, ONE),
    _edge("log", lambda p: p * jnp.log(p), lambda p: jaxops.xlogy(p, p), ONE, ZERO),
    _edge("div", lambda x: x / jnp.sqrt(x @ x), jaxops.normalize, ZERO, ZERO),
    _edge("div", lambda x: x * x / x, lambda x: x * x / jnp.where(x == 0, 1, x), ONE, ONE),
    Case(UNDERFLOWS["softmax"], lambda x: jnp.log(jax.nn.softmax(x)), jaxops.log_softmax, 200 * ONE,
         [0, -200]),
    Case(UNDERFLOWS["logistic"], lambda x: jnp.log(lax.logistic(x)), jaxops.log_sigmoid, -200.0,
         -200),
    Case(UNDERFLOWS["erf"], lambda x: jnp.log(ndtr(x)), log_ndtr, -20.0, stats.norm.logcdf(-20)),
    Case(UNDERFLOWS["exp"], lambda x: jnp.log(jnp.sum(HALVES * jnp.exp(x))),
         lambda x: jaxops.logsumexp(x, weights=HALVES), ZERO - 200, -200),
    Case(CANCELLATIONS["erf"], lambda x: jnp.log(1 - ndtr(x)), lambda x: log_ndtr(-x), 7.0,
         stats.norm.logsf(7)),
    Case(CANCELLATIONS["erf, erf"], grad(lambda m: jnp.log(ndtr(8 - m) - ndtr(7 - m))),
         grad(lambda m: jaxops.log_diff_exp(log_ndtr(m - 7), log_ndtr(m - 8))), 0.0,
         stats.truncnorm.mean(7, 8)),
    Case(CANCELLATIONS["tanh"], lambda x: jnp.log(1 - jnp.tanh(x) ** 2),
         lambda x: -2 * jaxops.log_cosh(x), 25.0, -2 * np.log(np.cosh(25))),
    Case(CANCELLATIONS["logistic"], lambda x: jnp.log(1 - lax.logistic(x)),
         lambda x: jaxops.log_sigmoid(-x), 30.0, -30),
    Case(CANCELLATIONS["any"], lambda x: jnp.log(1 - jnp.exp(x)),
         lambda x: jaxops.log_diff_exp(0, x), -1e-9, np.log(1e-9)),
    Case(SINGULAR["root"], grad(lambda x: jnp.cos(jnp.sqrt(x))),
         grad(lambda x: jaxops.radial(jnp.cos, x)), 0.0, -0.5),
    Case(SINGULAR["sin"], lambda t: jnp.sin(t) / t, lambda t: jaxops.sinc(t / jnp.pi), 0.0, 1),
    Case(SINGULAR["log"], grad(lambda w: jax.nn.logsumexp(jnp.log(w) + ONE[::-1])),
         grad(lambda w: jaxops.logsumexp(ONE[::-1], weights=w)), ONE, [1, np.e]),
    Case(SINGULAR["fallback"], grad(lambda x: jnp.where(abs(x) < 1e-4, 1, jnp.expm1(x) / x)),
         grad(_exprel), 0.0, 0.5),
    Case(SINGULAR["any"], grad(lambda x: jnp.cbrt(x**3)), grad(lambda x: x), 0.0, 1),
    Case(OTHERS["inner guard"], _force_matching(lambda f: f), _force_matching(jaxops.guard), 2.0,
         (2, 2)),
    Case(OTHERS["infinite"], lambda b: b * jnp.exp(-b * b), _clipped_tail, np.float32(-inf), 0),
    _under_a_where("sqrt", jnp.sqrt, jaxops.sqrt, 0.25),
    _under_a_where("log", jnp.log, jaxops.log, 0.25),
    _under_a_where("pow", lambda x: x**1.5, lambda x: jaxops.power(x, 1.5), 3),
    Case(OVERFLOWS["gelu"], grad(jax.nn.gelu), grad(jaxops.gelu), np.float16(300), 1),
    Case(OVERFLOWS["norm"], jnp.linalg.norm, jaxops.l2_norm, 1e30 * ONE, 1e30),
    Case(OVERFLOWS["exp"], lambda x: jnp.log(jnp.exp(x).sum()), jaxops.logsumexp, 100 * ONE, 100),
    Case(OTHERS["guard"], grad(_where_positive(jnp.sqrt)),
         grad(jaxops.guard(_where_positive(jnp.sqrt))), X, [0.25, 0, 0]),
    Case(OTHERS["pole"], grad(jnp.arccosh), grad(_mask_twice), 1.0, 0),
    Case(OTHERS["masked row"], jax.nn.softmax, jaxops.softmax, ZERO - inf, ZERO),
    Case(OTHERS["mask"], lambda x: x * ONE, lambda x: jnp.where(ONE > 0, x, 0), MASKED, ONE),
    Case(OTHERS["index"], lambda i: jnp.take(X, i), lambda i: jnp.take(X, jnp.clip(i, 0, 2)),
         np.array(3), 0),
    Case(OTHERS["float16"], lambda x: x * x, lambda x: jnp.float32(x) ** 2, np.float16(300), 9e4),
    Case(OTHERS["fused"], lambda x: jnp.sqrt(x[0] * x[0] - x[1]),
         lambda x: jnp.sqrt(jnp.maximum(x[0] * x[0] - x[1], 0)).round(2),
         np.stack([FUSED, FUSED * FUSED]), np.zeros(4)),
]
# fmt: on


def test_every_cure_has_a_case():
    tables = (AT_THE_EDGE, UNDER_A_WHERE, UNDERFLOWS, CANCELLATIONS, SINGULAR, OVERFLOWS, OTHERS)
    assert {case.cure for case in CASES} == {cure for table in tables for cure in table.values()}


@pytest.mark.full
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cure[:30])
def test_the_cure_works(case):
    if case.cure == OTHERS["fused"] and np.isfinite(jax.jit(case.program)(case.x)).all():
        pytest.skip("this processor does not fuse a product with a sum")
    assert case.cure.format("energy") in find_nan(case.program, case.x).cure
    assert find_nan(case.cured, case.x) is None
    close(jax.jit(case.cured)(case.x), case.expected)


def test_a_tanh_that_has_only_just_rounded_to_one(request):
    """Without optimisations, JAX 0.10 rounds `tanh(11)` otherwise alone than in a program."""
    jax.config.update("jax_disable_most_optimizations", False)
    request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", True))
    jax.clear_caches()
    assert find_nan(lambda x: jnp.log(1 - jnp.tanh(x) ** 2), 11.0).cure == CANCELLATIONS["tanh"]
