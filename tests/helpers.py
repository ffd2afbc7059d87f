import contextlib
import io
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.experimental import hijax
from jax.sharding import AxisType

from tests.table import OPS, cotangent

inf, nan = np.inf, np.nan


def f64(x):
    return np.asarray(x).astype(np.float64)


def close(actual, expected, rtol=2e-5, atol=2e-6):
    """Compares arrays, or dicts and tuples of them. Shapes, NaN and inf must match."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            try:
                close(actual[name], expected[name], rtol, atol)
            except AssertionError as error:
                error.add_note(f"in `{name}`")
                raise
    elif isinstance(expected, tuple):
        for a, e in zip(actual, expected, strict=True):
            close(a, e, rtol, atol)
    else:
        np.testing.assert_allclose(f64(actual), f64(expected), rtol, atol, strict=True)


def equal(actual, expected):
    close(actual, expected, 0, 0)


def pull(fun, *args, g=None):
    """The value and the cotangent of each argument."""
    y, vjp = jax.vjp(fun, *args)
    return y, *vjp(cotangent(y) if g is None else jnp.full_like(y, g))


def run(fun, *args, g=None):
    """`pull`, jitted. Lists become float arrays."""
    args = [jnp.asarray(x, float) if isinstance(x, list) else x for x in args]
    return jax.jit(lambda *args: pull(fun, *args, g=g))(*args)


def run_in_float64(fun, *args, g=None):
    with jax.enable_x64(True):
        args = [f64(x) if isinstance(x, list) else jax.tree.map(f64, x) for x in args]
        return jax.tree.map(np.asarray, run(fun, *args, g=g))


def exactly(fun, *vectors, g=1):
    """`run` for a scalar function of lists, by mpmath, at the float32 values of `vectors`."""
    with mp.workdps(100):
        vectors = [[mp.mpf(float(x)) for x in np.float32(vector)] for vector in vectors]

        def derivative(k, i):
            def moved(x):
                return fun(
                    *vectors[:k], [*vectors[k][:i], x, *vectors[k][i + 1 :]], *vectors[k + 1 :]
                )

            return float(g * mp.diff(moved, vectors[k][i]))

        derivatives = [
            [derivative(k, i) for i in range(len(vector))] for k, vector in enumerate(vectors)
        ]
        return float(fun(*vectors)), *derivatives


def log_softmax(x):
    """In mpmath."""
    return [each - mp.log(sum(map(mp.exp, x))) for each in x]


def js_divergence(a, b, beta=0.5):
    """In mpmath."""
    pairs = zip(map(mp.exp, log_softmax(a)), map(mp.exp, log_softmax(b)), strict=True)
    shares = mp.mpf(beta), 1 - mp.mpf(beta)
    return sum(
        share * x * mp.log(x / mp.fdot(shares, pair))
        for pair in pairs
        for share, x in zip(shares, pair, strict=True)
    )


def normal(rng, *shape, dtype=jnp.float32):
    return rng.standard_normal(shape).astype(dtype)


def mesh(kind="Auto", **sizes):
    types = (getattr(AxisType, kind),) * len(sizes)
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def hijax_op(value, like, *, backward=None, forward=None):
    """An elementwise hijax primitive for such arrays, with `backward(x, g)` or `forward(x, dx)`."""

    class Op(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return value(x)

        def batch(self, _, xs, axes):
            return Op(jax.typeof(*xs))(*xs), axes[0]

    if backward:
        Op.vjp_fwd = lambda self, _, x: (self(x), x)
        Op.vjp_bwd_retval = lambda _, x, g: (backward(x, g),)
    if forward:
        Op.jvp = lambda self, xs, dxs: (self(*xs), forward(*xs, *dxs))
    if backward and forward:
        Op.lin, Op.linearized = Op.vjp_fwd, lambda _, x, dx: forward(x, dx)
    return Op(jax.typeof(like))


def temporaries(fun, *args):
    """The bytes of scratch memory in the compiled program."""
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes


def on_cpu():
    return jax.default_backend() == "cpu"


def on_an_old_cpu():
    return on_cpu() and jax.__version_info__ < (0, 11)


def workspace():
    """The bytes that a bound on temporaries allows on top, for an accelerator's matrix products."""
    return 0 if on_cpu() else 64 * 2**20


def recorded(system):
    return json.loads((Path(__file__).parent / "data" / f"{system}.json").read_text())


def by_default(keep):
    """Only `--exhaustive` runs the cases that `keep` rejects. It takes parameters by name."""
    return pytest.mark.by_default(keep=keep)


#: For a file that checks transforms or inputs: one row stands for each op that has loops.
one_row_of_each_loop = by_default(
    lambda op=None, ops=(): not any(x and x.is_a_costly_variant for x in (op, *ops))
)


def each_once(**values):
    """Parametrizes a test so that each value of each list occurs. `--exhaustive` crosses them."""
    lists, cases = list(values.values()), []
    usual = {tuple(i % len(x) for x in lists) for i in range(max(map(len, lists)))}
    for index in np.ndindex(*map(len, lists)):
        marks = () if index in usual else by_default(lambda: False)
        cases.append(pytest.param(*(x[i] for x, i in zip(lists, index, strict=True)), marks=marks))
    return pytest.mark.parametrize(list(values), cases)


def for_each(condition=lambda op: True):
    """Runs a test on each row that meets the condition."""
    return pytest.mark.parametrize("op", [op for op in OPS if condition(op)], ids=lambda op: op.id)


def for_each_frame(condition=lambda op: True):
    """`for_each`, for a check of the frame. Only `--exhaustive` runs the rows that do not lead."""
    return lambda test: by_default(lambda op: op.leads)(for_each(condition)(test))


def for_each_group(*, default=lambda op: True):
    """Runs a test on `ops`, up to a dozen rows for `in_one_program`. A row with loops stands alone.

    Only `--exhaustive` runs the rows that `default` rejects.
    """
    groups = [[op] for op in OPS if op.has_loops]
    for kept in (True, False):
        small = [op for op in OPS if not op.has_loops and bool(default(op)) == kept]
        groups += [small[i : i + 12] for i in range(0, len(small), 12)]
    each = pytest.mark.parametrize("ops", groups, ids=lambda ops: ",".join(op.id for op in ops))
    return lambda test: by_default(lambda ops: default(ops[0]))(each(test))


@contextlib.contextmanager
def naming(op):
    """Adds the row to the message of any failure."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the row `{op.id}`")
        raise


def in_one_program(fun, ops, inputs=lambda op: op.inputs()):
    """`{op: fun(op, inputs(op))}`. One program is quicker to compile than many small ones."""

    @jax.jit
    def all_rows(given):
        results = []
        for op, args in zip(ops, given, strict=True):
            with naming(op):
                results.append(fun(op, args))
        return results

    return dict(zip(ops, all_rows([inputs(op) for op in ops]), strict=True))


def run_page(page):
    """The names that a page's blocks share. A `print(...)  # text` must print that text."""
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block, page.name, "exec"), names)
        promised = re.findall(r"^ *print\(.*\)(?:  |\n *)# (.*)$", block, re.MULTILINE)
        assert printed.getvalue().splitlines() == promised, printed.getvalue()
    return names


def with_backward(backward):
    """The identity, with a backward rule."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return identity
