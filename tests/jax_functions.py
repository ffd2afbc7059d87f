"""The differentiable public functions of JAX, as programs that we did not write.

A function's arguments are found by trying some that are common, so that one which a new JAX adds is
tested too. `_CALLS` has the arguments that no such guess would find.
"""

import importlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_STATISTICS = [x for x, value in vars(jax.scipy.stats).items() if inspect.ismodule(value)]
MODULES = [
    *("lax", "lax.linalg", "nn", "numpy", "numpy.fft", "numpy.linalg"),
    *("scipy.cluster.vq", "scipy.fft", "scipy.integrate", "scipy.linalg", "scipy.ndimage"),
    *("scipy.signal", "scipy.sparse.linalg", "scipy.special", "scipy.stats"),
    *(f"scipy.stats.{name}" for name in _STATISTICS),
]
#: A positive definite matrix with entries in (0, 1), all different but for its symmetry.
X = np.float32([[0.9, 0.2, 0.1], [0.2, 0.7, 0.3], [0.1, 0.3, 0.8]])
_AT = np.array([2, 0, 1])
_AT.flags.writeable = False  # a function that takes it for an integer may halve it in place
#: These read or write files, or change settings.
_NEVER_CALLED = {"fromfile", "load", "printoptions", "save", "savez", "set_printoptions"}

_GUESSES = [
    lambda x: (x,),
    lambda x: (x[0],),
    lambda x: (x, x[::-1]),
    lambda x: (x[0], x[1]),
    lambda x: (x, x[0]),
    lambda x: (x[0], x[1], x[2]),
    lambda x: (x, x.T, x[::-1]),
    lambda x: (x[0], x[1], x[2], x[0] + 1),
    lambda x: (x, 1),
    lambda x: (x, (0,)),
    lambda x: (x, 0, 1),
    lambda x: (x, 1, 0),
    lambda x: (2, x),
    lambda x: (_AT, x[0]),
    lambda x: (_AT, 3, x[0]),
    lambda x: (x[0], _AT),
    lambda x: (x[0], _AT, x[1]),
    lambda x: (x[0], 1, x[1, 1]),
    lambda x: ([x, x],),
    lambda x: ([x, x], 0),
    lambda x: (x > 0.5, x, 2 * x),
    lambda x: (_AT > 0, x),
    lambda x: (x, (9,)),
    lambda x: (x, (1, 0)),
    lambda x: (x, (2, 3, 3)),
    lambda x: (x[None], 1),
    lambda x: (x + 1j * x.T,),
]
_ROWS = _AT[:, None]
_SCATTER = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_SPLIT = np.int32([1, 2])


def _solve(x):
    return lambda _, b: jnp.linalg.solve(x, b)


#: `(function, x) -> results`, for each of the names in its key.
_CALLS = {
    "lax.broadcast_in_dim": lambda f, x: f(x, (3, 2, 3), (0, 2)),
    "lax.convert_element_type numpy.astype": lambda f, x: f(x, jnp.complex64),
    "lax.dot_general": lambda f, x: f(x, x, ((1, 1), (0, 0))),
    "lax.pad": lambda f, x: f(x, x[0, 0], [(1, 0, 1), (0, -1, 0)]),
    "lax.ragged_dot": lambda f, x: f(x, jnp.stack([x, x.T]), _SPLIT),
    "lax.reduce": lambda f, x: f(x, 1.0, lambda a, b: a * b + 0, (0,)),
    "lax.reshape": lambda f, x: f(x, (9,), (1, 0)),
    "lax.squeeze": lambda f, x: f(x[None], (0,)),
    "lax.full numpy.full": lambda f, x: f((2,), x[0, 0]),
    "lax.betainc": lambda f, x: f(2.0, 3.0, x),
    "lax.polygamma": lambda f, x: f(2.0, x),
    "lax.dynamic_slice": lambda f, x: f(x, _SPLIT, (2, 1)),
    "lax.dynamic_update_slice": lambda f, x: f(x, x[:2, :1], _SPLIT),
    "lax.dynamic_update_index_in_dim lax.dynamic_update_slice_in_dim": (
        lambda f, x: f(x, x[:1], 1, 0)
    ),
    "lax.gather": lambda f, x: f(x, _ROWS, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 3)),
    "lax.index_take": lambda f, x: f(x, (_AT,), (0,)),
    "lax.scatter lax.scatter_add lax.scatter_sub lax.scatter_max lax.scatter_min": (
        lambda f, x: f(x, _ROWS, x * x, _SCATTER)
    ),
    "lax.scatter_mul": lambda f, x: f(x, _ROWS, x, _SCATTER, unique_indices=True),
    "lax.slice": lambda f, x: f(x, (0, 1), (3, 3), (2, 1)),
    "lax.conv lax.conv_general_dilated": lambda f, x: f(x[None], x[None], (1,), "SAME"),
    "lax.conv_transpose": lambda f, x: f(x[None], x[..., None], (2,), "SAME"),
    "lax.conv_with_general_padding": lambda f, x: f(x[None], x[None], (1,), [(1, 2)], (2,), (1,)),
    "lax.conv_general_dilated_local": lambda f, x: f(x[None], x[None], (1,), "SAME", (1,)),
    "lax.conv_general_dilated_patches": lambda f, x: f(x[None], (2,), (1,), "SAME"),
    "lax.reduce_window": lambda f, x: (
        f(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME"),
        f(x, 0.0, lax.add, (2, 2), (1, 1), "SAME"),
    ),
    "lax.associative_scan": lambda f, x: f(jnp.multiply, x),
    "lax.cond": lambda f, x: f(x[0, 0] > 0, lambda: x[0, 1] ** 2, lambda: 0.0),
    "lax.switch": lambda f, x: f(jnp.argmax(x[1]), [lambda: 1.0, x.sum, lambda: 0.0]),
    "lax.custom_linear_solve": lambda f, x: f(lambda v: x @ v, x[0], _solve(x), _solve(x.T)),
    "lax.custom_root": lambda f, x: f(
        lambda y: y * y - x[0, 0], 1.0, lambda *_: jnp.sqrt(x[0, 0]), lambda g, y: y / g(1.0)
    ),
    "lax.fori_loop": lambda f, x: f(0, 2, lambda i, y: jnp.sin(y) * x[i], x[0]),
    "lax.map": lambda f, x: f(jnp.sqrt, x, batch_size=2),
    "lax.scan": lambda f, x: f(lambda y, row: (y / row, 1.0), x[0], x),
    "lax.platform_dependent": lambda f, x: f(x, cpu=jnp.sin, default=jnp.cos),
    "lax.fft": lambda f, x: f(x, lax.FftType.RFFT, (3,)),
    "lax.all_gather lax.pmean lax.psum": (
        lambda f, x: jax.vmap(lambda row: f(row, "i"), axis_name="i")(x)
    ),
    "lax.all_to_all": lambda f, x: jax.vmap(lambda row: f(row, "i", 0, 0), axis_name="i")(x),
    "lax.pshuffle": lambda f, x: jax.vmap(lambda row: f(row, "i", [2, 0, 1]), axis_name="i")(x),
    "lax.psum_scatter": lambda f, x: jax.vmap(lambda row: f(row, "i"), axis_name="i")(x),
    "lax.linalg.eig": lambda f, x: f(
        x, compute_left_eigenvectors=False, compute_right_eigenvectors=False
    ),
    "lax.linalg.tridiagonal_solve": lambda f, x: f(
        x[0] * (_AT < 2), x[1] + 2, x[2] * (_AT != 1), x
    ),
    "nn.glu": lambda f, x: f(x[:, 1:]),
    "numpy.apply_along_axis": lambda f, x: f(jnp.sort, 0, x),
    "numpy.apply_over_axes": lambda f, x: f(jnp.prod, x, [0]),
    "numpy.bincount": lambda f, x: f(_AT, x[0], length=3),
    "numpy.choose": lambda f, x: f(_AT, list(x), mode="clip"),
    "numpy.compress numpy.extract": lambda f, x: f(x[0] > 0.15, x[1], size=2),
    "numpy.einsum": lambda f, x: f("ij,kj,k->i", x, x, x[0]),
    "numpy.fill_diagonal": lambda f, x: f(x, x[0], inplace=False),
    "numpy.piecewise": lambda f, x: f(x, [x < 0.25, x > 0.75], [0.0, jnp.square, jnp.sqrt]),
    "numpy.place": lambda f, x: f(x, x > 0.5, x[0], inplace=False),
    "numpy.put": lambda f, x: f(x, _AT, x[0], inplace=False),
    "numpy.put_along_axis": lambda f, x: f(x, _ROWS, x[:, :1], 1, inplace=False),
    "numpy.polyfit": lambda f, x: f(x[0], x[1], 1),
    "numpy.roots": lambda f, x: f(x[0], strip_zeros=False),
    "numpy.unique": lambda f, x: f(x[0], size=3),
    "numpy.vectorize": lambda f, x: f(jnp.dot, signature="(n),(n)->()")(x, x[0]),
    "scipy.linalg.cho_solve": lambda f, x: f((x, True), x[0]),
    "scipy.linalg.lu_solve": lambda f, x: f(jax.scipy.linalg.lu_factor(x), x[0]),
    "scipy.linalg.polar": lambda f, x: f(x, method="svd"),
    "scipy.ndimage.map_coordinates": lambda f, x: f(x, [x[0], x[1]], 1),
    "scipy.special.expn": lambda f, x: f(2, x),
    "scipy.signal.istft": lambda f, x: f(x + 1j * x),
    "scipy.signal.welch": lambda f, x: f(x.ravel(), nperseg=4),
    "scipy.signal.csd": lambda f, x: f(x.ravel(), x[::-1].ravel(), nperseg=4),
    "scipy.signal.stft": lambda f, x: f(x.ravel(), nperseg=4),
}
_CALLS = {name: call for names, call in _CALLS.items() for name in names.split()}


def _total(results):
    """A sum of the floats, with different weights."""
    total = 0.0
    for y in jax.tree.leaves(results):
        if isinstance(y, jax.core.Tracer) and jnp.issubdtype(y.dtype, jnp.inexact):
            total += jnp.ravel(y.real + y.imag) @ np.linspace(1, 2, y.size, dtype=np.float32)
    return total


def _loss(name, function):
    """A scalar function of `X` that calls it, and the jaxpr of its gradient, if it has one."""
    given = name in _CALLS
    for arguments in [_CALLS[name]] if given else _GUESSES:

        def loss(x, arguments=arguments):
            return _total(arguments(function, x) if given else function(*arguments(x)))

        try:
            with warnings.catch_warnings(action="ignore"):
                gradient = jax.make_jaxpr(jax.grad(jax.jit(loss)))(X)
        except Exception:
            if given:
                raise
            continue
        is_used = any("transpose(" in str(eqn.source_info.name_stack) for eqn in gradient.eqns)
        return (loss, gradient) if is_used else None
    return None


def public_functions(module):
    """By their full names, without aliases."""
    found = {
        function: f"{module}.{name}"
        for name, function in vars(importlib.import_module(f"jax.{module}")).items()
        if callable(function) and not inspect.isclass(function)
        if not name.startswith("_") and name not in _NEVER_CALLED
    }
    return {name: function for function, name in found.items()}


def losses(module, step=1):
    """For the differentiable functions of a module, a loss through each and its gradient's jaxpr.

    A `step` takes a sample of them.
    """
    functions = list(public_functions(module).items())[::step]
    found = {name: _loss(name, each) for name, each in functions}
    return {name: each for name, each in found.items() if each}
