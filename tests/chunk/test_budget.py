"""`chunk(budget=...)`: the plain function's numbers, within the memory that it is given."""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks import budgets
from tests import jax_functions
from tests.chunk.checks import products, step
from tests.chunk.test_random_programs import random_program
from tests.guard.test_guard_sweep import LIBRARIES
from tests.helpers import (
    by_default,
    close,
    mesh,
    normal,
    on_an_old_cpu,
    run,
    temporaries,
    with_backward,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

_RNG = np.random.default_rng(0)
X, W = normal(_RNG, 256, 8), normal(_RNG, 12, 8, 8) / 3


def _layer(x, w):
    return x + jnp.sin(jnp.tanh(x @ w) @ w.T) * jnp.exp(-(x**2)) / 2


def _unrolled(x, w, layer=_layer):
    for i in range(len(w)):
        x = layer(x, w[i])
    return jnp.square(x).mean()


def _with_dropout(x, w):
    def layer(x, w):
        return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.9, x.shape), _layer(x, w), 0)

    return _unrolled(x, w, layer), x.argmax(1)


def _long(x, w, **options):
    def iteration(x, t):
        return _layer(x, w[0] * t), x.mean(0)

    x, rows = lax.scan(iteration, x, jnp.linspace(0, 1, 103), **options)
    return jnp.square(x).mean(), rows


MODELS = {
    "unrolled": (_unrolled, 200_000),
    "dropout": (_with_dropout, 250_000),
    "a clip": (
        partial(
            _unrolled, layer=lambda x, w: with_backward(partial(jnp.clip, max=1e-4))(_layer(x, w))
        ),
        200_000,
    ),
    "a scan": (lambda x, w: lax.scan(lambda x, w: (_layer(x, w), None), x, w)[0], 250_000),
    "a long scan": (_long, 400_000),
    "a long scan in reverse": (partial(_long, reverse=True, unroll=2), 450_000),
    "in a branch": (lambda x, w: lax.cond(x.sum() < 999, _unrolled, lambda *_: 0.0, x, w), 280_000),
    "under guard": (jaxops.guard(_unrolled), 300_000),
}


@pytest.mark.oldest
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x != "a scan")) for x in MODELS]
)
def test_the_same_numbers_within_the_budget(name):
    fun, budget = MODELS[name]
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = step(jaxops.chunk(fun, budget=budget)).lower(X, W).compile()
    plain = step(fun).lower(X, W).compile()
    close(ours(X, W), plain(X, W), 2e-3, 2e-4)
    found, before = (x.memory_analysis().temp_size_in_bytes for x in (ours, plain))
    assert budget < before
    if not on_an_old_cpu():  # whose compiler undoes checkpoints outside loops, by hand too
        assert found <= budget


@pytest.mark.full
@pytest.mark.skipif(on_an_old_cpu(), reason="that compiler undoes checkpoints outside loops")
@pytest.mark.parametrize(
    ("model", "budget"),
    [
        (budgets.decoder(jnp.float32, 6, 256, (8, 256), 8192), 160),
        (budgets.decoder(jnp.float32, 6, 256, (8, 256), 8192, scanned=True), 160),
        (budgets.resnet(jnp.float32, 8, 32, 32, 32), 120),
        (budgets.vision_transformer(jnp.float32, 6, 128, 32, 64), 80),
        (budgets.simulation(4096, 512), 400),
    ],
    ids=["decoder", "scanned", "ResNet", "ViT", "simulation"],
)
def test_the_compiler_counts_no_more_than_the_budget(model, budget):
    with warnings.catch_warnings(action="error", category=UserWarning):
        fun = jaxops.chunk(partial(model.loss, lambda block: block), budget=budget << 20)
        assert temporaries(jax.value_and_grad(fun), *model.args) <= budget << 20


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:chunk")
@pytest.mark.parametrize("name", LIBRARIES)
@by_default(lambda name: name in ("lineax", "numpyro"))
def test_libraries_under_the_leanest_plan(name):
    solve = LIBRARIES[name]
    close(
        run(jaxops.chunk(solve, budget=1), jax_functions.X), run(solve, jax_functions.X), 2e-4, 2e-5
    )


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:chunk")
@pytest.mark.parametrize("seed", range(40))
@by_default(lambda seed: seed < 4)
def test_a_random_program(rng, seed):
    args, fun = (normal(rng, 6, 8, 3), normal(rng, 3, 50)), random_program(seed)
    close(step(jaxops.chunk(fun, budget=20_000))(*args), step(fun)(*args), 1e-3, 2e-4)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["unrolled", "a long scan"])
@by_default(lambda kind, name: (kind == "Auto") == (name == "a long scan"))
def test_on_a_mesh(kind, name):
    fun, budget = MODELS[name]
    with jax.set_mesh(mesh(kind, data=2)):
        args = jax.device_put((X, W), (jax.P("data"), jax.P()))
        placed = lax.with_sharding_constraint if kind == "Auto" else jax.reshard
        lean = jaxops.chunk(lambda x, w: fun(placed(x, jax.P("data")), w), budget=budget * 2 // 3)
        with warnings.catch_warnings(action="error", category=UserWarning):
            close(step(lean)(*args), step(fun)(*args), 2e-3, 2e-4)


@pytest.mark.full
def test_an_nnx_model_keeps_its_state_and_its_noise():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def gradients(wrap):
        rngs = nnx.Rngs(0)
        layers = [
            (
                nnx.Linear(8, 8, rngs=rngs),
                nnx.BatchNorm(8, rngs=rngs),
                nnx.gelu,
                nnx.Dropout(0.1, rngs=rngs),
            )
            for _ in range(8)
        ]
        model = nnx.Sequential(*sum(layers, ()))
        found = nnx.jit(nnx.value_and_grad(wrap(lambda model: jnp.sin(model(X)).mean())))(model)
        return tuple(jax.tree.leaves((found, nnx.state(model, nnx.BatchStat, nnx.RngCount))))

    close(gradients(partial(jaxops.chunk, budget=250_000)), gradients(lambda f: f), 2e-3, 2e-5)


def test_a_budget_that_fits_adds_no_work():
    funs = jaxops.chunk(_unrolled, budget=2**30), _unrolled
    ours, plain = (jax.jit(jax.grad(fun)).lower(X, W).as_text() for fun in funs)
    assert ours == plain


def test_a_larger_budget_takes_less_work():
    counts = [
        products(lambda *xs, b=b: (jaxops.chunk(_unrolled, budget=b)(*xs), None), X, W)
        for b in (200_000, 400_000, 2**30)
    ]
    assert counts[0] > counts[1] > counts[2]


def test_a_budget_that_cannot_be_met_gets_one_warning():
    with pytest.warns(UserWarning, match="budget") as caught:
        found = step(jaxops.chunk(_long, budget=1000))(X, W)
    (said,) = (str(x.message) for x in caught if x.category is UserWarning)
    assert re.search(r"1,000 bytes.* estimated [\d,]+ bytes.*`scan` at \S+test_budget.py:\d+", said)
    close(found, step(_long)(X, W), 2e-3, 2e-4)


@pytest.mark.parametrize("scanned", [False, True])
def test_an_effect_runs_once(scanned):
    seen = []

    def layer(x, w):
        jax.debug.callback(seen.append, x[0, 0])
        return _layer(x, w)

    def loss(x):
        return (
            lax.scan(lambda x, w: (layer(x, w), None), x, W)[0].sum()
            if scanned
            else _unrolled(x, W, layer)
        )

    with warnings.catch_warnings(action="ignore"):
        jax.block_until_ready(jax.jit(jax.grad(jaxops.chunk(loss, budget=250_000)))(X))
    jax.effects_barrier()
    assert len(seen) == len(W)


@pytest.mark.parametrize(
    ("budget", "error"),
    [(0, ValueError), (-1, ValueError), (1e9, TypeError), ("7G", TypeError), (True, TypeError)],
)
def test_a_wrong_budget(budget, error):
    with pytest.raises(error, match="chunk: `budget` must be"):
        jaxops.chunk(abs, budget=budget)
