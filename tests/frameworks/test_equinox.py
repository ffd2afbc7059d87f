import inspect

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.frameworks.flax_cases import IDS, same
from tests.frameworks.training import check_training, mean_loss
from tests.helpers import close, equal, normal, pull, run, temporaries

pytestmark = pytest.mark.usefixtures("quick_compile")


class EquinoxNet(eqx.Module):
    first: eqx.nn.Linear
    layer: eqx.nn.LayerNorm
    rms: eqx.nn.RMSNorm
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.first = eqx.nn.Linear(64, 64, key=keys[0])
        self.layer = eqx.nn.LayerNorm(64)
        self.rms = eqx.nn.RMSNorm(32, eps=1e-6, use_bias=False)
        self.last = eqx.nn.Linear(32, 10, key=keys[1])

    def __call__(self, x, ours):
        gate, up = jnp.split(self.layer(self.first(x)), 2)
        return self.last(self.rms(jaxops.swiglu(gate, up) if ours else jax.nn.silu(gate) * up))


def _train_equinox(batches, ours):
    model = EquinoxNet(jax.random.key(0))
    model = jaxops.equinox.convert(model) if ours else model
    clip = (jaxops.optax if ours else optax).clip_by_global_norm(2.0)
    optimizer = optax.chain(clip, optax.sgd(0.05, momentum=0.9))
    state, losses = optimizer.init(model), []

    @eqx.filter_jit
    def step(model, state, x, labels):
        def loss(model):
            return mean_loss(jax.vmap(lambda x: model(x, ours))(x), labels, ours)

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, value

    for batch in batches:
        model, state, loss = step(model, state, *batch)
        losses.append(loss)
    return losses, model


@pytest.mark.full
def test_equinox():
    check_training(_train_equinox)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("LayerNorm", [(6, 5)], {}),
        ("LayerNorm", [(6, 5)], {"use_weight": False, "eps": 0.1}),
        ("RMSNorm", [(6, 5)], {}),
        ("RMSNorm", [(6, 5)], {"use_bias": False}),
        ("GroupNorm", [3, 6], {}),
        ("GroupNorm", [2], {"channelwise_affine": False}),
    ],
)
def test_a_norm_is_equinoxs(rng, name, args, options):
    classes, x = [getattr(m, name) for m in (jaxops.equinox, eqx.nn)], normal(rng, 4, 6, 5)
    assert inspect.signature(classes[0].__init__) == inspect.signature(classes[1].__init__)
    assert eqx.tree_equal(
        jaxops.equinox.convert(classes[1](*args, **options)), classes[0](*args, **options)
    )
    theirs = jax.tree.map(lambda p: normal(rng, *p.shape), classes[1](*args, **options))
    layers = jaxops.equinox.convert(theirs), theirs
    found, expected = (run(lambda m, x: jax.vmap(m)(x), m, x) for m in layers)
    close(jax.tree.leaves(found), tuple(jax.tree.leaves(expected)), 1e-4, 2e-5)
    y, state = layers[0](jnp.bfloat16(x[0]), "state")
    assert (y.dtype, state) == (jnp.bfloat16, "state")


def test_checkpoints_load_in_both_directions(tmp_path):
    def model(layers, seed):
        return [layers.Embedding(5, 3, key=jax.random.key(seed)), layers.LayerNorm(3)]

    for source, target in ((eqx.nn, jaxops.equinox), (jaxops.equinox, eqx.nn)):
        eqx.tree_serialise_leaves(tmp_path / "m.eqx", model(source, 0))
        loaded = eqx.tree_deserialise_leaves(tmp_path / "m.eqx", model(target, 1))
        assert eqx.tree_equal(loaded, model(target, 0))


def test_batch_elements_share_one_gradient_in_float32():
    def model(table, norm):
        return jax.vmap(table)(jnp.zeros(4096, int)) + jax.vmap(norm)(jnp.ones((4096, 8), half))

    half = jnp.bfloat16
    table = jaxops.equinox.Embedding(weight=jnp.ones((1000, 8), half))
    layers = table, jaxops.equinox.RMSNorm(8, dtype=half)
    _, dtable, dnorm = run(model, *layers, g=1)
    equal((dtable.weight[:2, 0], dnorm.bias[0]), ([4096, 0], 4096))
    assert temporaries(lambda *layers: pull(model, *layers), *layers) < 2**20


def test_a_batch_is_refused_and_a_subclass_left_alone():
    class Mine(eqx.nn.LayerNorm):
        pass

    with pytest.raises(ValueError, match=r"^LayerNorm: `x` must have shape \(3,\).*vmap"):
        jaxops.equinox.LayerNorm(3)(jnp.ones((2, 3)))
    with pytest.warns(UserWarning, match=r"`model\[0\]` alone. Mine"):
        assert type(jaxops.equinox.convert([Mine(3)])[0]) is Mine


def test_a_model_of_another_framework_is_refused():
    with pytest.raises(TypeError, match=r"^jaxops.equinox.convert: `model` must be or hold"):
        jaxops.equinox.convert(flax.linen.LayerNorm())


def test_a_model_converts_with_its_optimiser_state():
    model, optimizer = eqx.nn.LayerNorm(3), optax.adam(0.1)
    model, state = jaxops.equinox.convert((model, optimizer.init(model)))
    close(optimizer.update(model, state)[0].weight, [-0.1] * 3, 1e-4)


def test_convert_warns_of_a_norm_of_the_users_own(recwarn):
    class Normal(eqx.Module):
        norm: eqx.Module

    class RMSNorm(eqx.Module):
        scale: float = 1.0

    jaxops.equinox.convert(Normal(eqx.nn.LayerNorm(2)))
    assert not recwarn
    with pytest.warns(UserWarning, match="leaves your own RMSNorm alone"):
        jaxops.equinox.convert([eqx.nn.LayerNorm(2), Normal(RMSNorm())])


@pytest.mark.parametrize("x", [[1j, 2], [3, 8]], ids=["complex", "integers"])
def test_what_has_no_rule_is_computed_by_equinox(x):
    table = eqx.nn.Embedding(weight=jnp.array([x]))
    layers = eqx.nn.LayerNorm(2), eqx.nn.RMSNorm(2), eqx.nn.GroupNorm(1, 2)
    models = jaxops.equinox.convert((table, *layers)), (table, *layers)
    same(*([(table(0), norm(table(0))) for norm in norms] for table, *norms in models))


def test_ids_are_read_as_equinox_reads_them(rng):
    theirs = eqx.nn.Embedding(weight=jnp.asarray(normal(rng, 7, 2)))
    rows = np.array([6, 0, 0, 0, 6, 6, 6])
    ours = jaxops.equinox.convert(theirs)
    y, grads = run(lambda layer: jax.vmap(layer)(IDS), ours, g=1)
    equal((y, y), (jax.vmap(theirs)(IDS), theirs.weight[rows]))
    equal((grads.weight[:, 0], ours(-1)), (np.bincount(rows), theirs(-1)))


@pytest.mark.parametrize(
    "layer",
    [
        eqx.nn.LayerNorm(2, use_weight=False),
        eqx.nn.RMSNorm(2, use_bias=False),
        eqx.nn.GroupNorm(1, 2, channelwise_affine=False),
    ],
)
def test_a_parameter_that_is_held_but_switched_off_is_not_used(layer):
    held, x = (jnp.array([2.0, 3.0]), jnp.array([5.0, 7.0])), jnp.array([1.0, 4.0])
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), layer, held, is_leaf=lambda x: x is None)
    close(jaxops.equinox.convert(layer)(x), layer(x))
