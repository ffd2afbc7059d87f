import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.frameworks.flax_cases import (
    DTYPES,
    IDS,
    MASK,
    SHAPE,
    agree,
    data,
    for_each_case,
    for_each_fallback,
    for_each_norm,
    same,
    shaken,
)
from tests.helpers import close, equal, mesh, pull

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)


def _both(name, *args, **options):
    return [getattr(layers, name)(*args, **options) for layers in (jaxops.linen, nn)]


def _results(layer, variables, x, wrap=lambda f: f, **call):
    """The output, the gradients and the new state."""

    @wrap
    def apply(variables, x):
        return layer.apply(variables, x, **call, mutable="batch_stats")

    def output(params, x):
        return apply({**variables, "params": params}, x)[0]

    @jax.jit
    def run(x):
        return pull(output, variables.get("params", {}), x), apply(variables, x)[1]

    return jax.tree.leaves(run(x))


def _variables(rng, layer, x, **call):
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: layer.init(KEY, x, **call)))
    return structure.unflatten(shaken(rng, leaves))


@pytest.mark.parametrize("name", jaxops.linen.__all__)
def test_the_arguments_are_flaxs(name):
    ours, theirs = (inspect.signature(getattr(m, name)) for m in (jaxops.linen, nn))
    assert ours == theirs


@pytest.mark.full
@for_each_case
def test_values_gradients_and_state(rng, name, options, features, call):
    (ours, theirs), x = _both(name, **options), data(rng)
    start = [jax.jit(lambda m=m: m.init(KEY, x, **call))() for m in (ours, theirs)]
    jax.tree.map(equal, *start)
    variables = _variables(rng, theirs, x, **call)
    agree(*(_results(layer, variables, x, **call) for layer in (ours, theirs)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BatchNorm", {"axis": (1, 3), "use_running_average": False}),
        ("BatchNorm", {"axis": (1, 3), "use_running_average": True}),
        ("BatchNorm", {"axis": (), "use_running_average": False}),
        ("BatchNorm", {"axis": np.array([1, 3]), "use_running_average": False}),
        ("LayerNorm", {"reduction_axes": np.array([1, 3]), "feature_axes": ()}),
        ("GroupNorm", {"num_groups": 2, "reduction_axes": (0, 3)}),
    ],
)
def test_axes_that_only_linen_takes(rng, name, options):
    layers, x = _both(name, **options), data(rng)
    variables = _variables(rng, layers[1], x)
    agree(*(_results(layer, variables, x) for layer in layers))


@pytest.mark.full
@for_each_norm
@pytest.mark.parametrize("mapper", ["vmap", "shard_map"])
def test_axis_name(rng, name, options, mapper):
    x = data(rng).reshape(2, 2, *SHAPE[1:]) if mapper == "vmap" else data(rng)

    def wrap(f):
        if mapper == "vmap":
            return jax.vmap(f, (None, 0), axis_name="i")
        return jax.shard_map(f, mesh=mesh(i=2), in_specs=(P(), P("i")), out_specs=(P("i"), P()))

    variables = _variables(rng, _both(name, **options)[1], data(rng))
    agree(*(_results(m, variables, x, wrap) for m in _both(name, **options, axis_name="i")))


@for_each_norm
def test_the_dtype_is_flaxs(name, options):
    for x, param_dtype, dtype in DTYPES:
        found = [
            jax.eval_shape(layer.init_with_output, KEY, jax.ShapeDtypeStruct(SHAPE, x))
            for layer in _both(name, **options, param_dtype=param_dtype, dtype=dtype)
        ]
        assert found[0] == found[1]


@for_each_norm
def test_nothing_selected_gives_the_bias(rng, name, options):
    y, _ = _both(name, **options)[0].init_with_output(KEY, data(rng), mask=np.zeros_like(MASK))
    equal(y, np.zeros(SHAPE))


def test_names_and_sharding_annotations():
    def model(layers):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, ids):
                ones = nn.with_partitioning(nn.initializers.ones, ("model",))
                return layers.LayerNorm(scale_init=ones)(layers.Embed(5, 6)(ids))

        return Model().init_with_output(KEY, jnp.arange(5))

    (y, ours), (expected, theirs) = model(jaxops.linen), model(nn)
    assert nn.get_partition_spec(ours)["params"]["LayerNorm_0"]["scale"] == P("model")
    jax.tree.map(equal, ours, theirs)
    close(y, expected)


@pytest.mark.parametrize("rows", [1, 7])
def test_embed(rng, rows):
    layers, ids = _both("Embed", rows, 3), jnp.array([IDS, IDS[::-1]])
    variables = _variables(rng, layers[1], ids)
    agree(*(jax.tree.leaves(pull(lambda v, m=m: m.apply(v, ids), variables)) for m in layers))


@pytest.mark.parametrize("dtype", [np.int8, np.complex64])
def test_a_table_that_holds_no_real_floats(dtype):
    variables = {"params": {"embedding": jnp.arange(14).reshape(7, 2).astype(dtype)}}
    same(*(layer.apply(variables, IDS) for layer in _both("Embed", 7, 2)))


def test_unsigned_ids_do_not_wrap_around():
    variables, ids = {"params": {"embedding": jnp.ones((7, 1))}}, jnp.uint32([6, 2**32 - 1])
    equal(jaxops.linen.Embed(7, 1).apply(variables, ids), [[1], [np.nan]])


@for_each_norm
@for_each_fallback
def test_what_has_no_rule_is_computed_by_flax(rng, name, options, unusual, factor):
    x = data(rng) * factor
    same(*(m.init_with_output(KEY, x) for m in _both(name, **options, **unusual)))


def test_reductions_in_half_precision(rng):
    options = {"force_float32_reductions": False, "dtype": jnp.float16}
    x = np.float16(data(rng))
    same(*(m.init_with_output(KEY, x) for m in _both("LayerNorm", **options)))


def test_running_averages_need_no_mask_that_fits(rng):
    x, mask = data(rng), np.ones(SHAPE[:2], bool)
    agree(*(m.init_with_output(KEY, x, mask=mask)[:1] for m in _both("BatchNorm", True)))


def test_an_embedding_in_bfloat16_counts_every_use():
    layer, ids = jaxops.linen.Embed(2, 1, jnp.bfloat16), jnp.zeros(4096, int)
    y, grads = pull(lambda v: layer.apply(v, ids), layer.init(KEY, ids), g=1)
    assert y.dtype == jnp.bfloat16
    equal(grads["params"]["embedding"], [[4096], [0]])


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("LayerNorm", "axis_name", "unbound"),
        ("LayerNorm", "reduction_axes", 4),
        ("GroupNorm", "num_groups", 4),
        ("GroupNorm", "group_size", 2),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(name, option, value):
    with pytest.raises(ValueError, match=f"^{name}: .*`{option}`"):
        getattr(jaxops.linen, name)(**{option: value}).init(KEY, jnp.ones(SHAPE))


def test_running_statistics_that_were_cast_to_bfloat16_still_converge(rng):
    x = np.float32(rng.normal(3.42, 1, (64, 1)))

    def trained(layer):
        variables = jax.tree.map(jnp.bfloat16, layer.init(KEY, x))
        step = jax.jit(lambda v: v | layer.apply(v, x, mutable="batch_stats")[1])
        for _ in range(1000):
            variables = step(variables)
        return variables["batch_stats"]

    ours, theirs = map(trained, _both("BatchNorm", False))
    close(ours, theirs, 1e-4)
    close(ours["mean"], x.mean(0), 1e-3)


@pytest.mark.parametrize("call", [{}, {"mask": MASK}])
def test_the_new_batch_statistics_have_a_gradient(rng, call):
    def gradients(layer):
        def new(x):
            stats = layer.apply(variables, x, **call, mutable="batch_stats")[1]["batch_stats"]
            return stats["mean"] + stats["var"] ** 2

        return jax.jit(lambda: pull(new, x))()

    layers, x = _both("BatchNorm", False, momentum=0.5), data(rng)
    variables = layers[1].init(KEY, x)
    close(*map(gradients, layers), 1e-4, 1e-6)


def test_integers_are_not_rounded_to_the_dtype_of_the_result():
    layer = jaxops.linen.LayerNorm(dtype=jnp.bfloat16)
    y, _ = layer.init_with_output(KEY, jnp.array([1000, 1001, 1002]))
    close(y, np.array([-1, 0, 1]) * 1.5**0.5, 4e-3)


def test_a_bad_batch_leaves_the_running_statistics_of_its_channel():
    layer, x = jaxops.linen.BatchNorm(False, momentum=0.5), jnp.array([[1, jnp.inf], [5, 0]])
    _, new = layer.apply(layer.init(KEY, x), x, mutable="batch_stats")
    equal(new["batch_stats"], {"mean": [1.5, 0], "var": [2.5, 1]})
