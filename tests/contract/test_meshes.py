"""Every op gives the values and gradients of one device on several.

Sharding is mostly the work of the frames, so a row that does not lead one runs in fewer layouts.
An op's own code can break the others by its types, so every row is traced in them.
"""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import (
    by_default,
    close,
    for_each,
    for_each_frame,
    for_each_group,
    in_one_program,
    mesh,
    naming,
    one_row_of_each_loop,
    pull,
    run,
)
from tests.table import cotangent, shape

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full, one_row_of_each_loop]

LOOSE = (1e-4, 2e-5)


def _specs(op, **split):
    return {name: P(*(split.get(axis) for axis in op.axes(name))) for name in op.args}


def _place(args, devices, specs):
    return {k: jax.device_put(x, NamedSharding(devices, specs[k])) for k, x in args.items()}


def _with_a_sharded_batch(op, devices):
    return _place(op.inputs(), devices, _specs(op, b="data"))


def _in_shard_map(op):
    return jax.shard_map(
        lambda args: op(args)[None],
        mesh=mesh(data=2),
        in_specs=(_specs(op, b="data"),),
        out_specs=P("data"),
        check_vma=True,
    )


@for_each_frame()
def test_shard_map_sums_the_gradients_of_shared_parameters(op):
    def in_halves(args):
        axes = {k: 0 if "b" in op.axes(k) else None for k in args}
        halves = {
            k: x if axes[k] is None else x.reshape(2, -1, *x.shape[1:]) for k, x in args.items()
        }
        return jax.vmap(op.stock, (axes,))(halves)

    close(run(_in_shard_map(op), op.inputs()), run(in_halves, op.inputs()), *LOOSE)


@for_each_frame()
def test_explicit_mesh_with_a_sharded_batch(op):
    devices = mesh("Explicit", data=4)
    args = _with_a_sharded_batch(op, devices)
    with jax.set_mesh(devices):
        y, grads = run(op, args)
    close((y, grads), op.expected, *LOOSE)
    for name, x in args.items():
        assert grads[name].sharding.is_equivalent_to(x.sharding, x.ndim)


def _with_sharded_features(op, devices):
    split = {"v": "model"} if any("v" in op.axes(name) for name in op.args) else {"f": "model"}
    return _place(op.inputs(), devices, _specs(op, b="data", **split))


@for_each_group(default=lambda op: not op.follows)
def test_explicit_mesh_with_sharded_features(ops):
    devices = mesh("Explicit", data=2, model=2)
    placed = partial(_with_sharded_features, devices=devices)
    with jax.set_mesh(devices):
        found = in_one_program(pull, ops, placed)
    for op, (y, grads) in found.items():
        with naming(op):
            close((y, grads), op.expected, *LOOSE)
            for name, x in placed(op).items():
                assert grads[name].sharding.is_equivalent_to(x.sharding, x.ndim), name


def _batched(op):
    return [name for name in op.args if "b" in op.axes(name)]


def _stacked(op, mapped):
    return op.inputs() | {k: np.stack([op.inputs(seed=i)[k] for i in (0, 1)]) for k in mapped}


def _stacked_over_devices(op, mapped, devices):
    specs = {k: P("data") if k in mapped else P() for k in op.args}
    return _place(_stacked(op, mapped), devices, specs)


def _pull_of_vmap(fun, mapped, args):
    return pull(jax.vmap(fun, ({k: 0 if k in mapped else None for k in args},)), args)


def _check_vmap(ops, mapped):
    """`mapped(op)` names the arguments whose batch axis is sharded."""
    devices = mesh("Explicit", data=2)
    with jax.set_mesh(devices):
        found = in_one_program(
            lambda op, args: _pull_of_vmap(op, mapped(op), args),
            ops,
            lambda op: _stacked_over_devices(op, mapped(op), devices),
        )
    expected = in_one_program(
        lambda op, args: _pull_of_vmap(op.stock, mapped(op), args),
        ops,
        lambda op: _stacked(op, mapped(op)),
    )
    for op in ops:
        with naming(op):
            close(found[op], expected[op], *LOOSE)


@for_each_group(default=lambda op: not op.follows)
def test_vmap_of_the_data_over_an_explicit_axis(ops):
    _check_vmap(ops, lambda op: [op.data])


@for_each_frame(lambda op: len(_batched(op)) > 1)
def test_vmap_of_the_whole_batch_over_an_explicit_axis(op):
    _check_vmap([op], _batched)


@for_each_frame()
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@by_default(lambda op, kind: kind == "Explicit" or not op.chunked)  # as `test_on_meshes` has it
def test_sharded_arrays_need_no_mesh_context(op, kind):
    args = _with_a_sharded_batch(op, mesh(kind, data=2))
    g = np.asarray(cotangent(np.zeros(shape(op.out), np.float32)))
    found = jax.jit(jax.value_and_grad(lambda args: (op(args) * g).sum()))(args)
    close(found, (np.vdot(op.expected[0], g), op.expected[1]), 1e-4, 1e-4)


def _shared(op):
    return [name for name in op.args if "b" not in op.axes(name) or op.name == "embed"]


def _pull_with_reduced_operands(op, args):
    y, grads = pull(op, args | {k: jax.reshard(args[k], P(reduced={"data"})) for k in _shared(op)})
    assert all(jax.typeof(grads[name]).sharding.spec.unreduced for name in _shared(op))
    return y, grads | {name: jax.reshard(grads[name], P()) for name in _shared(op)}


def _with_whole_parameters(op, devices):
    return _place(op.inputs(), devices, _specs(op, b="data") | dict.fromkeys(_shared(op), P()))


@for_each_frame(_shared)
def test_a_reduced_operand_gets_an_unreduced_gradient(op):
    devices = mesh("Explicit", data=2)
    with jax.set_mesh(devices):
        step = jax.jit(partial(_pull_with_reduced_operands, op))
        found = step(_with_whole_parameters(op, devices))
    close(found, op.expected, *LOOSE)


@for_each(lambda op: not op.leads)
def test_the_other_rows_trace_in_those_layouts(op):
    def value(step, args):
        return jax.eval_shape(step, args)[0]

    assert value(partial(pull, _in_shard_map(op)), op.inputs()).shape == (2, *shape(op.out, b=4))
    for kind in ("Auto", "Explicit"):
        step = jax.value_and_grad(lambda args: op(args).sum())
        assert value(step, _with_a_sharded_batch(op, mesh(kind, data=2))).shape == ()
    devices = mesh("Explicit", data=2, model=2)
    with jax.set_mesh(devices):
        if op.follows:
            args = _with_sharded_features(op, devices)
            assert value(partial(pull, op), args).shape == shape(op.out)
        if _shared(op):
            args = _with_whole_parameters(op, devices)
            assert value(partial(_pull_with_reduced_operands, op), args).shape == shape(op.out)
        if op.follows or len(_batched(op)) > 1:
            args = _stacked_over_devices(op, _batched(op), devices)
            found = value(partial(_pull_of_vmap, op, _batched(op)), args)
            assert found.shape == (2, *shape(op.out))
