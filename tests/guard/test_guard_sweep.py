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
from tests.helpers import (
    by_default,
    close,
    for_each_group,
    in_one_program,
    naming,
    one_row_of_each_loop,
    pull,
)

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full, one_row_of_each_loop]

X = jax_functions.X
LOOSE = (2e-4, 2e-5)


def _in_groups(items, size=24):
    """Each group becomes one compiled program."""
    items = iter(items)
    while group := dict(itertools.islice(items, size)):
        yield group


#: The starts of modules' names, and how many functions with a finite gradient they have at least.
PARTS = {
    "lax and nn": (("lax", "nn"), 160),
    "numpy": (("numpy",), 250),
    "scipy": (tuple(x for x in jax_functions.MODULES if "scipy" in x and "stats" not in x), 80),
    "statistics": (("scipy.stats",), 80),  # which only compose the special functions
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("step", [4, 1], ids=["a quarter", "all"])
@by_default(lambda part, step: part != "statistics" and step > 1)
def test_the_functions_of_jax(part, step):
    prefixes, least = PARTS[part]
    modules = (name for name in jax_functions.MODULES if name.startswith(prefixes))
    losses = {name: x for each in modules for name, x in jax_functions.losses(each, step).items()}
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
    assert compared >= (least if step == 1 else least // 6)


@for_each_group(default=lambda op: not op.follows)
def test_our_ops(ops):
    for op, found in in_one_program(lambda op, args: pull(guard(op), args), ops).items():
        with naming(op):
            close(found, op.expected, *LOOSE)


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
    "numpyro": lambda x: numpyro.distributions.TruncatedNormal(x[0], x[1], low=-1).log_prob(x[2]),
}


@pytest.mark.filterwarnings("ignore:guard. cannot see into `linear_solve`")
@pytest.mark.parametrize("solve", LIBRARIES.values(), ids=LIBRARIES)
def test_libraries_with_their_default_arguments(solve):
    found, stock = jax.jit(lambda x: (pull(guard(solve), x), pull(solve, x)))(X)
    assert np.isfinite(stock[1]).all()
    close(found, stock, *LOOSE)
