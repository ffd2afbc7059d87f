"""`guard` takes the code that JAX takes, and leaves its finite gradients as they are."""

import itertools
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro
import optimistix
import pytest
from jax.extend.core import jaxpr_as_fun

from jaxops import guard
from tests import jax_functions
from tests.helpers import close, pull
from tests.table import OPS

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest, pytest.mark.full]

X = jax_functions.X
LOOSE = (2e-4, 2e-5)


def _in_groups(items, size=24):
    """Each group becomes one compiled program."""
    items = iter(items)
    while group := dict(itertools.islice(items, size)):
        yield group


@pytest.mark.parametrize(
    ("prefixes", "least"),
    [(("lax", "nn"), 160), (("numpy",), 250), (("scipy",), 190)],
    ids=["lax and nn", "numpy", "scipy"],
)
def test_the_functions_of_jax(prefixes, least):
    modules = (name for name in jax_functions.MODULES if name.startswith(prefixes))
    losses = {name: x for module in modules for name, x in jax_functions.losses(module).items()}
    compared = 0
    for group in _in_groups(losses.items()):

        def both(x, group=group):
            stock = {name: jaxpr_as_fun(gradient)(x)[0] for name, (_, gradient) in group.items()}
            return stock, {name: jax.grad(guard(loss))(x) for name, (loss, _) in group.items()}

        stock, found = jax.tree.map(np.asarray, jax.jit(both)(X))
        close(
            {name: np.where(np.isfinite(x), found[name], x) for name, x in stock.items()},
            stock,
            *LOOSE,
        )
        compared += sum(np.isfinite(x).all() for x in stock.values())
    assert compared >= least


@pytest.mark.parametrize(
    "ops", list(_in_groups((op.id, op) for op in OPS)), ids=lambda ops: min(ops)
)
def test_our_ops(ops):
    found = jax.jit(
        lambda inputs: {name: pull(guard(op), inputs[name]) for name, op in ops.items()}
    )
    expected = {name: op.expected for name, op in ops.items()}
    close(found({name: op.inputs() for name, op in ops.items()}), expected, *LOOSE)


def _decay(solver, x):
    term = diffrax.ODETerm(lambda t, y, x: -x @ y)
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.25, x[0], x).ys


def _residuals(y, x):
    return x @ y + y**3 - 1


LIBRARIES = {
    "diffrax": partial(_decay, diffrax.Tsit5()),
    "optimistix, a root": lambda x: (
        optimistix.root_find(_residuals, optimistix.Newton(1e-5, 1e-5), jnp.ones(3), x).value
    ),
    "optimistix, least squares": lambda x: (
        optimistix.least_squares(
            _residuals, optimistix.LevenbergMarquardt(1e-5, 1e-5), jnp.ones(3), x
        ).value
    ),
    "optimistix, a minimum": lambda x: (
        optimistix.minimise(
            lambda y, x: y @ x @ y - y.sum(), optimistix.BFGS(1e-5, 1e-5), jnp.ones(3), x
        ).value
    ),
    "lineax": lambda x: lineax.linear_solve(lineax.MatrixLinearOperator(x), x[0] ** 2).value,
    "lineax, an iteration": lambda x: (
        lineax.linear_solve(
            lineax.MatrixLinearOperator(x, lineax.positive_semidefinite_tag),
            x[0] ** 2,
            lineax.CG(1e-5, 1e-5),
        ).value
    ),
    "numpyro": lambda x: numpyro.distributions.TruncatedNormal(x[0], x[1], -1, 2).log_prob(x[2]),
}


@pytest.mark.parametrize("solve", LIBRARIES.values(), ids=LIBRARIES)
def test_libraries_with_their_default_arguments(solve):
    found, stock = jax.jit(lambda x: (pull(guard(solve), x), pull(solve, x)))(X)
    assert np.isfinite(stock[1]).all()
    close(found, stock, *LOOSE)
