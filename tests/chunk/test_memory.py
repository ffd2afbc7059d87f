"""`chunk` never costs memory, and is never silent about an array that stays whole."""

import itertools
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxops
from benchmarks import budgets
from jaxops._src.jaxprs.control_flow import equations
from tests.chunk.checks import assert_chunked
from tests.chunk.models import MODELS
from tests.helpers import by_default, mesh, normal, on_an_old_cpu, temporaries

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

MIB = 2**20


def _compiled(fun, args, max_bytes):
    """The temporaries of its gradient, and its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        size = temporaries(jax.jacrev(jaxops.chunk(fun, max_bytes=max_bytes)), *args)
    return size, [str(x.message) for x in caught]


def _stored(fun, args):
    """The bytes of the results of some primitives that no compiler fuses away."""
    with warnings.catch_warnings(action="ignore"):
        eqns = equations(jax.make_jaxpr(fun)(*args))
    names = "conv_general_dilated", "dot_general", "sort"
    return {4 * x.outvars[0].aval.size for x in eqns if x.primitive.name in names}


@pytest.mark.parametrize("name", MODELS)
@by_default(lambda name: name not in ("a decoder in a scan", "batch norm", "many batch norms"))
def test_never_worse_and_never_silent(name):
    fun, args = MODELS[name]
    plain, arrays, sizes = temporaries(jax.jacrev(fun), *args), _stored(fun, args), []
    for limit in (128 * MIB, 32 * MIB, 4 * MIB):
        size, said = _compiled(fun, args, limit)
        whole = arrays & _stored(jaxops.chunk(fun, max_bytes=limit), args)
        assert size <= plain + 2 * limit
        assert said or max(whole, default=0) <= limit
        sizes.append(size)
    assert all(b <= 1.25 * a + MIB for a, b in itertools.combinations(sizes, 2))


@pytest.mark.parametrize(
    ("name", "share"), [("a narrow MLP", 1 / 8), ("a decoder", 1 / 4), ("a Jacobian", 1)]
)
def test_it_takes_a_share_of_the_plain_memory(name, share):
    fun, args = MODELS[name]
    copy = 4 * args[-1].size * on_an_old_cpu()  # JAX 0.10 copies the rows that a loop reads
    assert _compiled(fun, args, 16 * MIB)[0] - copy <= share * temporaries(jax.jacrev(fun), *args)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("an MLP with few rows", "not much larger than its operands. So do 1 more"),
        ("many batch norms", "would run again for each later sum"),
    ],
)
def test_an_array_that_chunks_would_not_help_gets_a_warning(name, reason):
    fun, args = MODELS[name]
    with pytest.warns(UserWarning, match=reason):
        jax.eval_shape(jaxops.chunk(fun, max_bytes=64 * MIB), *args)


def _head(spec):
    def loss(hidden, kernel):
        logits = hidden @ kernel
        logits = logits if spec is None else lax.with_sharding_constraint(logits, spec)
        labels = jnp.arange(len(hidden)) % kernel.shape[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss


def _on_devices(tokens, *specs):
    devices, shapes = jax.sharding.get_mesh(), [(tokens, 512), (512, 32_768)]
    return [
        jax.ShapeDtypeStruct(shape, "f4", sharding=jax.NamedSharding(devices, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]


@pytest.mark.oldest
@pytest.mark.parametrize("data", [1, 2])
def test_classes_that_a_constraint_splits_stay_split(rng, data):
    loss = _head(jax.P("data", "model"))
    with jax.set_mesh(mesh(data=data, model=4 // data)):
        assert_chunked(loss, normal(rng, 128, 4), normal(rng, 4, 64))
        args = _on_devices(16_384, jax.P("data"), jax.P(None, "model"))
        steps = (jax.jit(jax.grad(x, (0, 1))) for x in (jaxops.chunk(loss, max_bytes=2**27), loss))
        ours, plain = (x.lower(*args).compile() for x in steps)
    assert not re.search("all-gather|all-to-all|collective-permute", ours.as_text())
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (ours, plain)]
    assert 2.5 * sizes[0] < sizes[1]


def test_a_mesh_is_not_taken_to_split_an_array():
    with jax.set_mesh(mesh(data=4)):
        args = _on_devices(16_384, jax.P(), jax.P())
        size, said = _compiled(_head(None), args, 1024 * MIB)  # of logits that take 2048
    assert size < 512 * MIB
    assert said == []


@pytest.mark.parametrize(("spec", "warns"), [(None, True), (jax.P("data"), False)])
def test_an_array_that_may_be_split_already_asks_for_a_constraint(spec, warns):
    def loss(hidden, kernel):
        hidden = hidden if spec is None else lax.with_sharding_constraint(hidden, spec)
        return (jnp.tanh(hidden @ kernel) @ kernel.T).var()

    with jax.set_mesh(mesh(data=4)), warnings.catch_warnings(record=True, action="always") as said:
        args = _on_devices(16_384, jax.P("data"), jax.P("data"))
        jaxpr = jax.make_jaxpr(jaxops.chunk(loss))(*args)
    assert "scan" not in str(jaxpr)
    assert ["sharding constraint" in str(x.message) for x in said] == [True] * warns


def test_a_large_projection_does_not_keep_the_attention_whole():
    model = budgets.decoder(jnp.float32, 16, 2048, (1, 32_768), 128_256, scanned=True)
    loss = partial(model.loss, jax.checkpoint)
    assert all(_compiled(loss, model.args, x * MIB)[0] < 16_000 * MIB for x in (1024, 256))


def test_an_array_that_nothing_reads_gets_no_warning():
    def fun(x):
        large = jnp.tanh(x)
        jnp.tile(large, 64)
        return large

    assert _compiled(lambda x: fun(x).sum(), [jax.ShapeDtypeStruct((1024, 64), "f4")], MIB)[1] == []
