import inspect
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.frameworks.flax_cases import (
    DTYPES,
    IDS,
    SHAPE,
    agree,
    data,
    for_each_case,
    for_each_fallback,
    for_each_norm,
    same,
    shaken,
)
from tests.frameworks.training import check_training, mean_loss
from tests.helpers import close, equal, for_each, mesh, pull

# Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


pytestmark = pytest.mark.usefixtures("quick_compile")


def _train_flax(batches, ours):
    rngs, ops = nnx.Rngs(0), jaxops if ours else nnx
    model = nnx.Sequential(
        nnx.Linear(64, 32, use_bias=False, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
        ops.silu,
        nnx.Linear(32, 32, rngs=rngs),
        nnx.LayerNorm(32, rngs=rngs),
        ops.gelu,
        nnx.RMSNorm(32, rngs=rngs),
        nnx.Linear(32, 10, rngs=rngs),
    )
    model = jaxops.nnx.convert(model) if ours else model
    optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, labels):
        loss, grads = nnx.value_and_grad(lambda model: mean_loss(model(x), labels, ours))(model)
        optimizer.update(model, grads)
        return loss

    return [step(model, optimizer, *batch) for batch in batches], nnx.state(model)


@pytest.mark.full
def test_flax_nnx():
    check_training(_train_flax)


@pytest.mark.full
@for_each()
def test_a_param_works_like_its_array(op):
    params = {name: nnx.Param(jnp.asarray(x)) for name, x in op.inputs().items()}
    close(jax.tree.leaves(nnx.jit(lambda params: op(params))(params))[0], op.expected[0])


def _both(name, *args, **options):
    return [getattr(m, name)(*args, **options, rngs=nnx.Rngs(0)) for m in (jaxops.nnx, nnx)]


def _results(layer, x, **call):
    """The output, the gradients and the new state."""
    structure, params, rest = nnx.split(layer, nnx.Param, ...)

    def apply(params, x):
        layer = nnx.merge(structure, params, rest, copy=True)
        return layer(x, **call), nnx.state(layer)

    return jax.tree.leaves(
        jax.jit(lambda *args: (pull(lambda *args: apply(*args)[0], *args), apply(*args)))(params, x)
    )


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "Embed"])
def test_the_arguments_are_flaxs(name):
    ours, theirs = getattr(jaxops.nnx, name), getattr(nnx, name)
    assert inspect.signature(ours.__init__) == inspect.signature(theirs.__init__)
    calls = [inspect.signature(c.__call__).parameters.values() for c in (ours, theirs)]
    assert len({tuple((p.name, p.kind, p.default) for p in call) for call in calls}) == 1


@pytest.mark.full
@for_each_case
def test_values_gradients_and_state(rng, name, options, features, call):
    layers, x = _both(name, features, **options), data(rng)
    jax.tree.map(equal, *map(nnx.state, layers))
    leaves, structure = jax.tree.flatten(nnx.state(layers[1]))
    state = structure.unflatten(map(jnp.asarray, shaken(rng, leaves)))
    for layer in layers:
        nnx.update(layer, state)
    agree(*(_results(layer, x, **call) for layer in layers))


@pytest.mark.full
@for_each_norm
def test_axis_name(rng, name, options):
    x, axes = data(rng).reshape(2, 2, *SHAPE[1:]), nnx.StateAxes({...: None})
    mapped = nnx.vmap(lambda layer, x: layer(x), in_axes=(axes, 0), axis_name="i")
    layers = _both(name, 6, **options, axis_name="i")
    agree(*(jax.tree.leaves((mapped(layer, x), nnx.state(layer))) for layer in layers))


@for_each_norm
def test_the_dtype_is_flaxs(name, options):
    for x, param_dtype, dtype in DTYPES:
        found = [
            jax.eval_shape(lambda layer, x: (layer(x), nnx.state(layer)), layer, jnp.ones(SHAPE, x))
            for layer in _both(name, 6, **options, param_dtype=param_dtype, dtype=dtype)
        ]
        assert found[0] == found[1]


class Model(nnx.Module):
    def __init__(self, rngs, **annotations):
        self.embed = nnx.Embed(8, 6, rngs=rngs, embedding_metadata=annotations.get("table", {}))
        norm = nnx.LayerNorm(6, rngs=rngs, scale_metadata=annotations.get("scale", {}))
        self.norms = nnx.List([norm, nnx.BatchNorm(6, rngs=rngs), norm])

    def __call__(self, ids, **options):
        x = self.embed(ids, **options)
        for norm in self.norms:
            x = norm(x)
        return x


@pytest.mark.full
def test_convert_copies_and_keeps_sharing_modes_and_state():
    model, ids = Model(nnx.Rngs(0)), jnp.array([0, 7, 3, 3])
    switched = jaxops.nnx.convert(jaxops.nnx.convert(model))
    layers = [[type(layer) for layer in (m.embed, *m.norms[:2])] for m in (switched, model)]
    assert layers == [[m.Embed, m.LayerNorm, m.BatchNorm] for m in (jaxops.nnx, nnx)]
    assert switched.norms[0] is switched.norms[2]
    for mode in ("train", "eval"):
        for m in (switched, model):
            getattr(m, mode)()
        agree(*(jax.tree.leaves((m(ids), nnx.state(m))) for m in (switched, model)))
    nnx.update(model, pickle.loads(pickle.dumps(nnx.state(switched))))
    jax.tree.map(equal, nnx.state(model), nnx.state(switched))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding_annotations(kind):
    annotations = {
        "table": {"out_sharding": ("data", "model")},
        "scale": {"out_sharding": ("model",)},
    }
    ids, options = jnp.array([0, 7, 3, 3]), {"out_sharding": P("data", "model")}
    expected = Model(nnx.Rngs(0))(ids)
    with jax.set_mesh(mesh(kind, data=2, model=2)):
        model = jaxops.nnx.convert(Model(nnx.Rngs(0), **annotations))
        assert model.embed.embedding[...].sharding.spec == P("data", "model")
        close(
            nnx.jit(lambda model: model(jnp.array([0, 7, 3, 3]), **options))(model), expected, 1e-4
        )


def test_a_padding_id_under_a_mask():
    def loss(layer, ids):
        return (layer(ids) ** 2 * (ids >= 0)[:, None]).sum()

    model, ids = nnx.Embed(7, 3, rngs=nnx.Rngs(0)), jnp.array([3, 6, -1, -1])
    layers, step = (jaxops.nnx.convert(model), model), nnx.jit(nnx.value_and_grad(loss))
    agree(*(jax.tree.leaves((step(layer, ids), layer(IDS))) for layer in layers))
    assert jnp.isfinite(loss(layers[0], ids))


@pytest.mark.filterwarnings(
    "ignore:scatter inputs", "ignore:Casting complex"
)  # Flax's running mean
@for_each_norm
@for_each_fallback
def test_what_has_no_rule_is_computed_by_flax(rng, name, options, unusual, factor):
    x, layers = data(rng) * factor, _both(name, 6, **options, **unusual)
    same(*(jax.tree.leaves((layer(x), nnx.state(layer))) for layer in layers))


def test_groups_of_devices_keep_their_own_statistics():
    layer = nnx.LayerNorm(1, axis_name="i", axis_index_groups=((0, 1), (2, 3)), rngs=nnx.Rngs(0))
    specs = {"in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
    layer = jaxops.nnx.convert(layer)
    mapped = jax.shard_map(lambda x: layer(x), mesh=mesh(i=4), **specs)
    close(jax.jit(mapped)(jnp.float32([0, 2, 10, 30])), [-1, 1, -1, 1])


def test_a_subclass_is_left_alone():
    class Mine(nnx.RMSNorm):
        pass

    with pytest.warns(UserWarning, match=r"`model.layers.0` alone. Mine"):
        assert type(jaxops.nnx.convert(nnx.Sequential(Mine(4, rngs=nnx.Rngs(0)))).layers[0]) is Mine


def test_a_model_of_another_framework_is_refused():
    with pytest.raises(TypeError, match=r"^jaxops.nnx.convert: `model` must be or hold"):
        jaxops.nnx.convert(jaxops.linen.LayerNorm())


def test_convert_warns_of_a_norm_of_the_users_own():
    class GemmaRMSNorm(nnx.Module):
        pass

    class PreNorm(nnx.Module):
        def __init__(self):
            self.norm = nnx.LayerNorm(2, rngs=nnx.Rngs(0))

    with pytest.warns(UserWarning, match="leaves your own GemmaRMSNorm alone"):
        jaxops.nnx.convert(nnx.Sequential(PreNorm(), GemmaRMSNorm()))
    with pytest.warns(UserWarning, match="changes nothing"):
        jaxops.nnx.convert(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))


def _restored_in_bfloat16():
    layer = jaxops.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    stored = {"mean": 8, "var": 7.5, "scale": 2, "bias": 1}
    nnx.update(layer, {name: jnp.bfloat16([x]) for name, x in stored.items()})
    return layer


def test_statistics_that_were_stored_in_bfloat16_move_on_and_skip_a_bad_batch():
    layer = _restored_in_bfloat16()
    for batch in ([7, 13], [7, jnp.inf], [7, 13]):
        layer(jnp.float32(batch)[:, None])
    close((layer.mean[...], layer.var[...]), ([10 - 2 * 0.99**2], [9 - 1.5 * 0.99**2]))


def test_a_loop_can_carry_a_converted_model_that_was_stored_in_bfloat16():
    stored, step = _restored_in_bfloat16(), nnx.scan(lambda layer, x: (layer, layer(x)))
    layer, _ = step(jaxops.nnx.convert(stored), jnp.float32([[[7], [13]]] * 2))
    close((layer.mean[...], layer.var[...]), ([10 - 2 * 0.99**2], [9 - 1.5 * 0.99**2]))
    assert stored.mean.dtype == layer.scale.dtype == jnp.bfloat16
    assert jaxops.nnx.convert(nnx.eval_shape(_restored_in_bfloat16)).mean.dtype == jnp.float32
