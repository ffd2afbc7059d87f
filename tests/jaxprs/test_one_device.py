"""Work in float64 runs on the first CPU device. The others stand for an accelerator's."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.extend.core import Primitive

from jaxops._src.jaxprs import one_device, primitives
from jaxops.debug import find_nan, find_wrong_gradient
from jaxops.testing import check_rule
from tests.helpers import close, mesh

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]

X = np.arange(16, dtype=np.float32).reshape(4, 4) / 8 + 0.25


@pytest.fixture
def watched():
    """A function that closes over an array on an accelerator, and the devices that it ran on."""
    devices, found = jax.devices("cpu"), []
    scale = jax.device_put(np.float32(2), devices[1])
    key = jax.device_put(jax.random.key(0), devices[1])

    def fun(x):
        x = jax.device_put(x * scale + 0 * jax.random.normal(key, dtype="float32"), devices[1])
        dtype = x.dtype.name

        def note(sharding):
            found.extend((dtype, device.id) for device in sharding.device_set)

        y = jnp.sin(x)
        jax.debug.inspect_array_sharding(y, callback=note)
        return y

    with jax.default_device(devices[1]):
        yield fun, jax.device_put(np.float32([0, 0]), devices[1]), found


def test_find_wrong_gradient(watched):
    fun, x, found = watched
    assert find_wrong_gradient(fun, x) is None
    assert {device for _, device in found} == {0}


def test_the_limit_that_find_nan_looks_for(watched):
    fun, x, found = watched
    assert "tends to 2 " in find_nan(lambda x: fun(x) / x, x).cause
    assert [device for _, device in found] == [1, 0]


def test_check_rule(watched):
    fun, x, found = watched
    check_rule(fun, x + 0.5, reference=fun)
    assert set(found) == {("float32", 1), ("float64", 0)}


def _mapped(x):
    def body(x):
        total = lax.psum(jnp.sin(x) * (1 + lax.axis_index("i")), "i")
        shifted = lax.ppermute(x, "j", [(0, 1)])
        return total, lax.all_gather(shifted, "i", tiled=True, to="invarying"), x.T

    specs = P(None, "j"), P(None, "j"), P(("j", "i"))
    total, shifted, turned = jax.shard_map(body, in_specs=P("i", "j"), out_specs=specs)(x)
    return total.sum() * shifted.sum(0) + jnp.cumsum(jax.reshard(turned, P()).ravel())[-4:]


@pytest.mark.full
def test_a_mesh_gives_the_same_numbers_on_one_device():
    def both(x):
        def scalar(x):
            return (_mapped(jax.reshard(x, P("i", "j"))) ** 2).sum()

        return jax.value_and_grad(scalar)(x)

    with jax.set_mesh(mesh("Explicit", i=2, j=2)):
        close(one_device.compiled(both)(X), jax.jit(both)(X))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_wrong_rule_on_a_mesh(kind):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))
    with jax.set_mesh(mesh(kind, i=2, j=2)):
        x = jax.device_put(np.zeros((4, 4), np.float32), P("i"))
        for fun in (sine, jax.shard_map(sine, in_specs=P("i"), out_specs=P("i"))):
            finding = find_wrong_gradient(lambda x, fun=fun: (fun(x) @ jnp.eye(4)).sum(), x)
            assert (finding.autodiff, finding.differences) == (2, 1)
    assert "`shard_map`" in finding.cause


@pytest.mark.full
def test_a_kernel_that_the_cpu_cannot_compile_runs_outside_the_program():
    kernel = Primitive("kernel")
    kernel.def_impl(np.sin)
    kernel.def_abstract_eval(lambda x: x)
    sine = jax.custom_jvp(lambda x: kernel.bind(x))
    sine.defjvps(lambda dx, y, x: 2 * dx * jnp.cos(x))
    finding = find_wrong_gradient(sine, 0.5)
    close([finding.autodiff, finding.differences], np.cos(0.5) * np.array([2, 1]), 2e-3)
    close(one_device.compiled(sine)(np.array(0.5)), np.sin(0.5), 1e-12)


def test_without_the_cpu_backend(monkeypatch):
    def local_devices(backend=None, *, devices=jax.local_devices):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices(backend="cpu")

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(RuntimeError, match="add `cpu` to `JAX_PLATFORMS`"):
        find_wrong_gradient(jnp.sin, 0.5)


def test_the_names_of_the_primitives():
    names = {x.name.removesuffix("_p") for x in gc.get_objects() if isinstance(x, Primitive)}
    listed = {x.removesuffix("_p") for x in (*primitives.PLACING, *one_device.COLLECTIVES)}
    assert listed - names <= {"relayout"}  # which JAX 0.10 lacks
