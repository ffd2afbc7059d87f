"""Every op gives the values and gradients of one device on several."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import close, for_each, mesh, run
from tests.table import OPS, cotangent, shape

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

LOOSE = (1e-4, 2e-5)


def _specs(op, **split):
    return {name: P(*(split.get(axis) for axis in op.axes(name))) for name in op.args}


def _place(args, devices, specs):
    return {k: jax.device_put(x, NamedSharding(devices, specs[k])) for k, x in args.items()}


@for_each()
def test_shard_map_sums_the_gradients_of_shared_parameters(op):
    args, specs = op.inputs(), _specs(op, b="data")
    sharded = jax.shard_map(
        lambda args: op(args)[None],
        mesh=mesh(data=2),
        in_specs=(specs,),
        out_specs=P("data"),
        check_vma=True,
    )

    def in_halves(args):
        axes = {k: 0 if "b" in op.axes(k) else None for k in args}
        halves = {
            k: x if axes[k] is None else x.reshape(2, -1, *x.shape[1:]) for k, x in args.items()
        }
        return jax.vmap(op.stock, (axes,))(halves)

    close(run(sharded, args), run(in_halves, args), *LOOSE)


@for_each()
def test_explicit_mesh_with_a_sharded_batch(op):
    devices = mesh("Explicit", data=4)
    args = _place(op.inputs(), devices, _specs(op, b="data"))
    with jax.set_mesh(devices):
        y, grads = run(op, args)
    close((y, grads), op.expected, *LOOSE)
    for name, x in args.items():
        assert grads[name].sharding.is_equivalent_to(x.sharding, x.ndim)


@for_each()
def test_explicit_mesh_with_sharded_features(op):
    devices, args = mesh("Explicit", data=2, model=2), op.inputs()
    split = {"v": "model"} if any("v" in op.axes(name) for name in args) else {"f": "model"}
    with jax.set_mesh(devices):
        found = run(op, _place(args, devices, _specs(op, b="data", **split)))
    close(found, op.expected, *LOOSE)


def _mappings():
    """The data alone, and all arguments with a batch axis, if those are more."""
    for op in OPS:
        batched = tuple(name for name in op.args if "b" in op.axes(name))
        for mapped in dict.fromkeys([(op.data,), batched]):
            yield pytest.param(op, mapped, id=f"{op.id}-{len(mapped)}")


@pytest.mark.parametrize(("op", "mapped"), list(_mappings()))
def test_vmap_over_a_sharded_axis_of_an_explicit_mesh(op, mapped):
    devices, args = mesh("Explicit", data=2), op.inputs()
    args |= {k: np.stack([args[k], op.inputs(seed=1)[k]]) for k in mapped}
    axes = {k: 0 if k in mapped else None for k in args}
    placed = _place(args, devices, {k: P("data") if k in mapped else P() for k in args})
    with jax.set_mesh(devices):
        found = run(jax.vmap(op, (axes,)), placed)
    close(found, run(jax.vmap(op.stock, (axes,)), args), *LOOSE)


@for_each()
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_arrays_need_no_mesh_context(op, kind):
    args = _place(op.inputs(), mesh(kind, data=2), _specs(op, b="data"))
    g = np.asarray(cotangent(np.zeros(shape(op.out), np.float32)))
    found = jax.jit(jax.value_and_grad(lambda args: (op(args) * g).sum()))(args)
    close(found, (np.vdot(op.expected[0], g), op.expected[1]), 1e-4, 1e-4)


@for_each(lambda op: any("b" not in op.axes(name) for name in op.args) or op.name == "embed")
def test_a_reduced_operand_gets_an_unreduced_gradient(op):
    devices, specs = mesh("Explicit", data=2), _specs(op, b="data")
    shared = [name for name in op.args if "b" not in op.axes(name) or op.name == "embed"]
    with jax.set_mesh(devices):
        args = _place(op.inputs(), devices, specs | dict.fromkeys(shared, P()))
        args |= {name: jax.reshard(args[name], P(reduced={"data"})) for name in shared}
        y, grads = run(op, args)
        assert all(jax.typeof(grads[name]).sharding.spec.unreduced for name in shared)
        grads |= {name: jax.reshard(grads[name], P()) for name in shared}
    close((y, grads), op.expected, *LOOSE)
