"""`chunk` on programs that were not written for it: our ops, JAX's functions and libraries."""

import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import jax_functions
from tests.guard.test_guard_sweep import LIBRARIES
from tests.helpers import by_default, close, for_each_group

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

ROWS = 32
WITHOUT_VMAP = ("lax.ragged_dot", "lax.ragged_dot_general")
#: Each result of these ops depends on all of their data.
MIXING = ("clip_by_global_norm", "softmax_contrastive_loss")
#: Each row reads a second array of the same size as the data, so chunks would save nothing.
WITHOUT_GAIN = ("sigmoid_contrastive_loss-per_pair",)
#: An array of about their input's size stays whole, where chunks would not pay or cannot be had.
PARTLY_WHOLE = {"numpy.histogramdd", "numpy.roots", "scipy.stats.poisson.entropy"}
#: One small number for each row, from which a large array is made.
SHIFTS = np.linspace(0, 0.01, ROWS, dtype=np.float32)


def _both(fun, *args):
    """The value and gradients in chunks and plainly, and the warnings."""
    gradient = lambda f: jax.value_and_grad(f, range(len(args)))(*args)  # noqa: E731
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = gradient(jaxops.chunk(fun, max_bytes=512))
    return found, gradient(fun), [str(x.message) for x in caught if "chunk:" in str(x.message)]


def _compare_all(cases, *tolerances):
    """Checks `{name: (fun, args)}` in one program. Returns the warnings of each that has any."""
    said = {}

    def all_cases(arguments):
        results = {}
        for name, (fun, _) in cases.items():
            try:
                *results[name], said[name] = _both(fun, *arguments[name])
            except Exception as error:
                error.add_note(f"in `{name}`")
                raise
        return results

    found = jax.jit(all_cases)({name: args for name, (_, args) in cases.items()})
    close(
        *({name: tuple(jax.tree.leaves(x[i])) for name, x in found.items()} for i in (0, 1)),
        *tolerances,
    )
    return {name: x for name, x in said.items() if x}


@for_each_group(default=lambda op: not (op.follows or op.has_loops) or op.id == "cdist-euclidean")
def test_our_ops(ops):
    def case(op):
        args = op.inputs(b=ROWS)
        data = args.pop(op.data)

        def fun(shifts, row, others):
            large = row * (1 + jnp.expand_dims(shifts, range(1, data.ndim)))
            return jnp.sin(op({op.data: large, **others})).sum()

        return fun, (SHIFTS, data[:1], args)

    said = _compare_all({op.id: case(op) for op in ops if op.axes(op.data)[0] == "b"}, 1e-3, 1e-4)
    assert set(said) == {op.id for op in ops if op.name in MIXING or op.id in WITHOUT_GAIN}, said


def _for_each_row(loss):
    def fun(shifts, x):
        return jnp.arcsinh(jax.vmap(loss)(x * (1 + shifts[:, None, None]))).sum()

    return fun, (SHIFTS, jax_functions.X)


@pytest.mark.parametrize("module", jax_functions.MODULES)
@by_default(lambda module: module in ("lax.linalg", "nn", "numpy.linalg"))
def test_the_functions_of_jax(module):
    cases = (x for x in jax_functions.losses(module).items() if x[0] not in WITHOUT_VMAP)
    said = {}
    while group := dict(itertools.islice(cases, 16)):
        said |= _compare_all(
            {name: _for_each_row(loss) for name, (loss, _) in group.items()}, 2e-3, 2e-3
        )
    assert set(said) <= PARTLY_WHOLE, said
    assert all(re.search(r"at 1,\d{3} bytes", x) for each in said.values() for x in each)


@pytest.mark.parametrize("name", LIBRARIES)
@by_default(lambda name: name in ("lineax", "numpyro"))
def test_libraries_with_their_default_arguments(name):
    """Their own primitives and callbacks keep arrays whole. The numbers must be right anyway."""
    said = _compare_all({name: _for_each_row(lambda x: LIBRARIES[name](x).sum())}, 2e-3, 2e-3)
    assert len(said.get(name, ())) == {"diffrax": 3, "numpyro": 0}.get(name, 1)
