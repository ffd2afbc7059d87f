"""`guard` on random programs, at the points where they have poles and ties.

Each operation is written twice: in JAX, and in NumPy's float64 for the differences.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import guard
from tests.helpers import f64

pytestmark = [pytest.mark.usefixtures("quick_compile")]

POINTS = np.float32(list(itertools.product([0, 1, -1, 0.5], repeat=2)))
MASK = np.float32([1, 0])


class Conventions:
    """The choices that a program makes at a point, which a run beside that point may repeat.

    Where a function has a kink or a jump, JAX differentiates the branch that was taken, and `guard`
    gives a norm at zero the derivative 0. No difference from either side need agree with those.
    """

    def __init__(self, recorded=None, step=None):
        self.seen, self._recorded, self._step = [], recorded and iter(recorded), step

    def branch(self, a):
        """The value that decides a branch."""
        self.seen.append(a)
        return next(self._recorded) if self._recorded else a

    def if_stationary(self, a):
        """The value at the point, but only for entries whose derivative is 0."""
        old = self.branch(a)
        return np.where(abs(a - old) < 0.01 * self._step, old, a) if self._recorded else a

    def is_zero(self, a, other):
        """JAX keeps the branch of `a == 0` if the other branch has a finite derivative."""
        old, old_other, still = self.branch(a), self.branch(other), self.if_stationary(a)
        is_regular = bool(self._recorded) and abs(other - old_other) < 20 * self._step
        return np.where(is_regular, old, still) == 0

    def sqrt(self, a):
        return np.where(self.if_stationary(a) == 0, 0, np.sqrt(a))

    def maximum(self, a, b):
        side = self.branch(a - b)
        return np.where(
            side == 0, (a + b) / 2, np.where(side > 0, a, np.where(side < 0, b, np.maximum(a, b)))
        )


@jax.custom_vjp
def _vjp_sqrt(a):
    return jnp.sqrt(a)


_vjp_sqrt.defvjp(lambda a: (jnp.sqrt(a),) * 2, lambda y, g: (g / (2 * y),))
_jvp_log = jax.custom_jvp(jnp.log)
_jvp_log.defjvps(lambda t, y, a: t * jnp.exp(-y))


def _alike(formula):
    return partial(formula, jnp), lambda c, a, b: formula(np, a, b)


def _twice(step, a):
    return lax.scan(lambda a, _: (step(a), None), a, length=2)[0]


OPERATIONS = {
    "a + b": _alike(lambda np, a, b: a + b),
    "a - b": _alike(lambda np, a, b: a - b),
    "a * b": _alike(lambda np, a, b: a * b),
    "a / b": _alike(lambda np, a, b: a / b),
    "a - 1": _alike(lambda np, a, b: a - 1),
    "a ** 2": _alike(lambda np, a, b: a**2),
    "a ** 2.5": _alike(lambda np, a, b: a**2.5),
    "a ** 0.4": _alike(lambda np, a, b: a**0.4),
    "cbrt(a)": _alike(lambda np, a, b: np.cbrt(a)),
    "log(a)": _alike(lambda np, a, b: np.log(a)),
    "exp(a)": _alike(lambda np, a, b: np.exp(a)),
    "cos(a)": _alike(lambda np, a, b: np.cos(a)),
    "arctan(a)": _alike(lambda np, a, b: np.arctan(a)),
    "logaddexp(a, b)": _alike(lambda np, a, b: np.logaddexp(a, b)),
    "a[::-1]": _alike(lambda np, a, b: a[::-1]),
    "a * MASK": _alike(lambda np, a, b: a * MASK),
    "a @ b": _alike(lambda np, a, b: np.stack([a @ b] * 2)),
    "where(MASK, a, -inf)": _alike(lambda np, a, b: np.where(MASK[::-1], a, -np.inf)),
    "sqrt(a)": (lambda a, b: jnp.sqrt(a), lambda c, a, b: c.sqrt(a)),
    "hypot(a, b)": (lambda a, b: (a * a + b * b) ** 0.5, lambda c, a, b: c.sqrt(a * a + b * b)),
    "maximum(a, b)": (jnp.maximum, Conventions.maximum),
    "where(a > 0, b, 1)": (
        lambda a, b: jnp.where(a > 0, b, 1),
        lambda c, a, b: np.where(c.branch(a) > 0, b, 1),
    ),
    "where(a == 0, 1, b / a)": (
        lambda a, b: jnp.where(a == 0, 1, b / a),
        lambda c, a, b: np.where(c.is_zero(a, b / a), 1, b / a),
    ),
    "where(a != 0, b, 0)": (
        lambda a, b: jnp.where(a != 0, b, 0),
        lambda c, a, b: np.where(c.is_zero(a, b), 0, b),
    ),
    "cond(a[0] > 0, b * b, 0)": (
        lambda a, b: lax.cond(a[0] > 0, lambda: b * b, lambda: np.float32([0, 0])),
        lambda c, a, b: b * b if c.branch(a)[0] > 0 else np.zeros(2),
    ),
    "switch(a[1] > 0, 1, log(b))": (
        lambda a, b: lax.switch(jnp.int32(a[1] > 0), [jnp.ones_like, jnp.log], b),
        lambda c, a, b: np.log(b) if c.branch(a)[1] > 0 else np.ones(2),
    ),
    "scan(sqrt(a * a) * b)": (
        lambda a, b: _twice(lambda a: jnp.sqrt(a * a) * b, a),
        lambda c, a, b: c.sqrt((c.sqrt(a * a) * b) ** 2) * b,
    ),
    "checkpoint(cbrt(a * b))": (
        jax.checkpoint(lambda a, b: jnp.cbrt(a * b)),
        lambda c, a, b: np.cbrt(a * b),
    ),
    "custom_jvp(log(a))": (lambda a, b: _jvp_log(a), lambda c, a, b: np.log(a)),
    "custom_vjp(sqrt(a))": (lambda a, b: _vjp_sqrt(a), lambda c, a, b: c.sqrt(a)),
}


def _program(seed):
    """Lines of an operation's name and the places of its operands. The first is the line before."""
    rng = np.random.default_rng(seed)
    names = rng.choice(list(OPERATIONS), rng.integers(2, 6))
    return [(str(name), i, int(rng.integers(i + 1))) for i, name in enumerate(names)]


def _run(program, x, conventions=None):
    values = [x]
    for name, i, k in program:
        in_jax, in_numpy = OPERATIONS[name]
        operation = in_jax if conventions is None else partial(in_numpy, conventions)
        values.append(operation(values[i], values[k]))
    return values[-1][0]


def _differences(program, x, entry):
    """From both sides, with and without the conventions. They converge slowly beside a root."""
    value = _run(program, x, at_the_point := Conventions())
    for step in (1e-5, -1e-5, 1e-10, -1e-10):
        for conventions in (Conventions(), Conventions(at_the_point.seen, abs(step))):
            yield (_run(program, x + step * np.eye(2)[entry], conventions) - value) / step


def _jacfwd(fun):
    """XLA would turn a product with a known basis vector into a `where`, which drops NaNs."""
    return lambda x: jax.vmap(lambda t: jax.jvp(fun, (x,), (t,))[1])(
        lax.optimization_barrier(jnp.eye(2))
    )


def _faults(program, derivative):
    """What is wrong with `guard` at each point, and the number of entries that it cures."""
    fun, faults, cured = partial(_run, program), [], 0
    both = lambda x: (fun(x), derivative(fun)(x), derivative(guard(fun))(x))  # noqa: E731
    results = map(f64, jax.jit(partial(lax.map, both))(POINTS))
    for x, value, stock, found in zip(f64(POINTS), *results, strict=True):
        for entry in (0, 1):
            if np.isfinite(stock[entry]):
                is_right = np.isclose(found[entry], stock[entry], 1e-4, 1e-5)
            elif is_right := not np.isfinite(found[entry]):
                continue
            elif np.isfinite(value):
                with np.errstate(all="ignore"):
                    if not np.isfinite(_run(program, x, Conventions())):
                        continue  # XLA has simplified a NaN away, as in `log(a ** 0.4)` at -1
                    differences = list(_differences(program, x, entry))
                is_right = np.isclose(found[entry], differences, 0.02, 0.02).any()
                cured += 1
            if not is_right:
                faults.append(f"{program} at {x}: {found[entry]} for entry {entry} of {stock}")
    return faults, cured


@pytest.mark.parametrize(
    "seeds",
    [range(197, 205), pytest.param(range(30), marks=pytest.mark.full)],
    ids=str,
)
@pytest.mark.parametrize("derivative", [jax.grad, _jacfwd])
def test_a_derivative_is_unchanged_or_right_or_nan(derivative, seeds):
    programs = [_program(seed) for seed in seeds]
    if derivative is _jacfwd:
        programs = [each for each in programs if "custom_vjp" not in str(each)]
    faults, cured = zip(*(_faults(each, derivative) for each in programs), strict=True)
    assert not list(itertools.chain(*faults))
    assert sum(cured) >= 10  # or the differences would have checked too little
