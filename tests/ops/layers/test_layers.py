"""Batch norm, layer norm and RMS norm."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import close, equal, inf, mesh, nan, normal, recorded, run, run_in_float64

LAYERS = {
    "batch_norm": lambda x, **options: jaxops.batch_norm(x, channel_axis=0, **options)[0],
    "layer_norm": jaxops.layer_norm,
}
for_each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def _standardise(x):
    d = x - x.mean(-1, keepdims=True)
    return d / jnp.sqrt((d * d).mean(-1, keepdims=True) + 1e-5)


@for_each_layer
@pytest.mark.parametrize("x", [jnp.float32([[9999, 10000, 10001]]), jnp.bfloat16([[39, 40, 41]])])
def test_a_large_mean_does_not_cancel(layer, x):
    close(layer(x), [[-1.2247, 0, 1.2247]], max(1e-4, float(jnp.finfo(x.dtype).eps) / 2))


@for_each_layer
@pytest.mark.parametrize("masked", [False, True])
def test_far_means_and_outliers(rng, layer, masked):
    x = normal(rng, 8, 20_001) + np.float32(1e4)
    x[1, 0] = 0
    x[2, [0, 10_000, -1]] = 1.1e4  # wherever a pivot might be sampled
    x[3, [0, 10_000, -1]] = -1e7
    x[4, 77] = 1e9
    x[5] *= 1e13
    x[6].sort()
    found = run(partial(layer, where=np.ones(x.shape, bool) if masked else None), x)
    y, grad = run_in_float64(_standardise, x)
    close(found[0], y, 1e-4, 1e-4)
    size = np.abs(grad).max(-1, keepdims=True)
    close(found[1] / size, grad / size, 0, 1e-4)


@for_each_layer
def test_a_constant_slice_needs_no_epsilon(layer):
    equal(run(partial(layer, epsilon=0), np.full((2, 5), 0.1, np.float32)), (np.zeros((2, 5)),) * 2)


def test_rms_norm_of_zeros_and_of_large_float16():
    equal(run(partial(jaxops.rms_norm, epsilon=0), [0, 0]), ([0, 0], [0, 0]))
    equal(jaxops.rms_norm(jnp.float16([60000, -60000])), [1, -1])


@pytest.mark.full
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_batch_norm_matches_flax_on_any_channel_axis(rng, axis):
    x = normal(rng, 3, 4, 5, 2)
    scale, bias = normal(rng, 2, x.shape[axis])
    layer, zeros = nn.BatchNorm(False, axis=axis, momentum=0.9), np.zeros_like(scale)
    old = {"mean": zeros + 1, "var": zeros + 2}

    def flax(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": old}
        return layer.apply(variables, x, mutable="batch_stats")

    ours = partial(jaxops.batch_norm, channel_axis=axis)
    expected = run(lambda *args: flax(*args)[0], x, scale, bias)
    close(run(lambda *args: ours(*args)[0], x, scale, bias), expected, 1e-4, 1e-5)
    new = jaxops.update_running_stats(old["mean"], old["var"], ours(x)[1], decay=0.9)
    close(dict(zip(old, new, strict=True)), flax(x, scale, bias)[1]["batch_stats"])


def test_ddof_1_gives_pytorchs_running_variance():
    record, running = recorded("pytorch")["running_statistics"], (np.zeros(3), np.ones(3))
    for batch in record["batches"]:
        stats = jaxops.batch_norm(batch)[1]
        running = jaxops.update_running_stats(*running, stats, decay=0.9, ddof=1)
    close(running, (record["mean"], record["variance"]))


def test_statistics_are_wide_and_carry_no_gradient(half):
    x = jnp.array([[300, 1], [900, 3]], half)
    stats = jaxops.batch_norm(x)[1]
    equal(stats, ([600, 2], [90000, 1], [2, 2]))
    assert {s.dtype for s in stats} == {np.dtype(np.float32)}
    equal(jax.grad(lambda x: sum(jaxops.batch_norm(x)[1]).sum())(x), np.zeros((2, 2)))
    with jaxops.forward_mode():
        equal(jax.jvp(lambda x: jaxops.batch_norm(x)[1], (x,), (x,))[1], ([0, 0],) * 3)


def test_too_few_entries_leave_the_running_statistics_alone():
    x = np.array([[nan, 5, 1], [inf, nan, 3]])
    stats = jaxops.batch_norm(x, where=np.isfinite(x))[1]
    found = jaxops.update_running_stats([7] * 3, [4] * 3, stats, decay=0.5, ddof=1)
    equal(found, ([7, 6, 4.5], [4, 4, 3]))


@pytest.mark.full
@pytest.mark.parametrize("transform", ["vmap", "shard_map", "shard_map without check_vma"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_named_axis_gives_the_whole_batch(rng, transform, masked):
    x, (scale, bias) = normal(rng, 12, 3, 2) + 50, normal(rng, 2, 3)
    where = np.isin(np.arange(12), [0, 1, 2, 4, 9, 11])[:, None, None]  # none on the third shard
    x = np.where(where, x, nan) if masked else x

    def layer(x, scale, bias, where, axis_name=None):
        where = where if masked else None
        return jaxops.batch_norm(x, scale, bias, where=where, axis_name=axis_name)

    def split(x, scale, bias):
        part = partial(layer, axis_name="data")
        if transform == "vmap":
            shards = (x.reshape(4, 3, 3, 2), scale, bias, where.reshape(4, 3, 1, 1))
            y, stats = jax.vmap(part, (0, None, None, 0), (0, None), "data")(*shards)
            return y.reshape(x.shape), stats
        specs = {"in_specs": (P("data"), P(), P(), P("data")), "out_specs": (P("data"), P())}
        sharded = jax.shard_map(
            part, mesh=mesh(data=4), check_vma=transform == "shard_map", **specs
        )
        return sharded(x, scale, bias, where)

    expected = run(lambda *args: layer(*args, where)[0], x, scale, bias)
    close(run(lambda *args: split(*args)[0], x, scale, bias), expected, 1e-4, 1e-5)
    close(jax.jit(split)(x, scale, bias)[1], tuple(layer(x, scale, bias, where)[1]))


def test_inference_subtracts_the_mean_first():
    y, _, dscale = run(
        lambda x, scale: jaxops.batch_norm_inference(x, scale, None, [1e6], [2], epsilon=0),
        [[1000001]], [1], g=1,
    )  # fmt: skip
    close((y, dscale), ([[0.5**0.5]], [0.5**0.5]))


def test_a_wrong_channel_axis_is_named():
    images, vector = np.ones((2, 8, 8, 3)), np.ones(3)
    with pytest.raises(ValueError, match=r"`mean` must have shape \(8,\).*channel_axis=3"):
        jaxops.batch_norm_inference(images, None, None, vector, vector)
    with pytest.raises(TypeError, match="batch_norm_inference: `mean` must be"):
        jaxops.batch_norm_inference(images, None, None, None, vector)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_folded_convolution_equals_convolution_then_batch_norm(rng, has_bias):
    images, kernel = normal(rng, 2, 3, 6, 6), normal(rng, 4, 3, 3, 3)
    kernel_bias = normal(rng, 4) if has_bias else None
    layer = (*normal(rng, 3, 4), np.float32([1, 0.1, 5, 6e-45]))

    def convolve(kernel, bias):
        y = jax.lax.conv(images, kernel, (1, 1), "SAME")
        return y if bias is None else y + bias[:, None, None]

    expected = jaxops.batch_norm_inference(convolve(kernel, kernel_bias), *layer)
    folded = convolve(*jaxops.fold_batch_norm(kernel, kernel_bias, *layer, out_axis=0))
    size = np.abs(expected).max((0, 2, 3), keepdims=True)
    close(folded / size, expected / size, 0, 1e-6)


def test_update_running_stats_wants_the_statistics():
    with pytest.raises(TypeError, match="update_running_stats: `stats` must be"):
        jaxops.update_running_stats([0], [1], jaxops.batch_norm([[1.0]]))


def test_a_constant_mean_does_not_swallow_the_bias():
    x, layer = np.float32([[1e8]]), (None, 1.0, 1e8, 1.0)
    equal(jax.jit(lambda x: jaxops.batch_norm_inference(x, *layer, epsilon=0))(x), [[1]])
    equal(jax.jit(lambda b: jaxops.fold_batch_norm(x, b, *layer, epsilon=0)[1])(x[0]), [1])


@pytest.mark.parametrize("layer", [*LAYERS.values(), jaxops.rms_norm])
@pytest.mark.parametrize("where", [None, True])
def test_a_variance_that_overflows_gives_nan_in_its_slice_only(layer, where):
    x = np.float32([[1e25, -2e25, 4e25], [3e38, -3e38, 0], [1, -1, 0]])
    for result in run(partial(layer, where=where), x):
        assert np.isnan(result[:2]).all()
        assert np.isfinite(result[2]).all()


@pytest.mark.full
@pytest.mark.parametrize("shapes", [((3, 5), (5,)), ((2, 1, 1, 5), (2, 1, 1, 1))])
def test_a_scale_for_each_head_or_example(rng, shapes):
    x, (scale, bias) = normal(rng, 2, 4, 3, 5), (normal(rng, *shape) for shape in shapes)
    expected = run(lambda x, scale, bias: jax.nn.standardize(x) * scale + bias, x, scale, bias)
    close(run(jaxops.layer_norm, x, scale, bias), expected, 1e-4, 2e-5)
    expected = run(
        lambda x, scale: x / jnp.sqrt((x * x).mean(-1)[..., None] + 1e-6) * scale, x, scale
    )
    close(run(jaxops.rms_norm, x, scale), expected, 1e-4, 2e-5)


def test_the_shape_of_the_normalised_axes_comes_before_broadcasting():
    close(jaxops.rms_norm(np.ones((2, 2)), [1, 2], axis=0), [[1, 1], [2, 2]])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_slice_whose_first_sixteenth_is_unlike_the_rest(rng, axis):
    x = normal(rng, 8192, 2) + np.float32([0, 1e4])
    x[:512] += 1000
    x = np.concatenate([x, np.full((8192, 1), 0.7, np.float32)], 1)
    if axis:
        x, ours = x.T, jaxops.layer_norm
    else:
        ours = lambda x: jaxops.batch_norm(x)[0]  # noqa: E731
    found = run(ours, x)
    exact = run_in_float64(partial(jax.nn.standardize, axis=axis), x)
    close(found, exact, 1e-4, 1e-4)
    equal(np.take(np.asarray(found[0]), 2, 1 - axis), np.zeros(8192))


@pytest.mark.parametrize("bad", [[nan, 0], [inf, 0], [1e30, 0], [1e20, 0], [1e20] * 256])
def test_running_statistics_skip_a_bad_batch(bad):
    x = np.tile(np.float32([[1, 0], [3, 0]]), (128, 1))
    x[: len(bad), 1] = bad  # the variance of one 1e20 among 256 entries is finite
    update = partial(jaxops.update_running_stats, stats=jaxops.batch_norm(x)[1], decay=0.5)
    old = np.float32([0, 7]), np.float32([3, 5])
    equal(update(*old), ([1, 7], [2, 5]))
    assert not update(*old, nonfinite="propagate")[0][1] < 1e17
    equal(jax.grad(lambda decay: update(*old, decay=decay)[1].sum())(0.5), 2)


def test_running_statistics_that_begin_in_half_precision_do_not_stall(half):
    running = np.array([8], half), np.array([7.5], half)
    for _ in range(10):
        running = jaxops.update_running_stats(*running, ([10], [9], [4]), decay=0.999)
    close(running, ([10 - 2 * 0.999**10], [9 - 1.5 * 0.999**10]))
