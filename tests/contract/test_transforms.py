"""Every op composes with JAX's transforms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from jaxops._src.checking.rule_checks import CHECKS
from jaxops.testing import check_rule
from tests.helpers import (
    by_default,
    close,
    for_each,
    for_each_frame,
    for_each_group,
    in_one_program,
    naming,
    one_row_of_each_loop,
    pull,
    run,
)
from tests.table import OPS, SIZES, cotangent, shape

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full, one_row_of_each_loop]

LOOSE = (1e-4, 2e-5)  # float32 sums of a few dozen terms that partly cancel


def _stacked(op):
    """Two values for each argument, the labels and the mask among them."""
    stacked = jax.tree.map(lambda *x: np.stack(x), op.inputs(), op.inputs(seed=1))
    rng = np.random.default_rng(0)
    if op.labels:
        stacked["labels"] = rng.integers(SIZES["v"], size=(2, SIZES["b"]))
    if op.mask:
        stacked["where"] = rng.uniform(size=(2, *shape(sorted(op.mask)))) < 0.8
    return stacked


def _mappings():
    for op in OPS:
        names = tuple(_stacked(op))
        if len(names) == 1:
            continue  # `check_rule` maps these
        labels = {names: "all", names[1:]: "others"} | {(name,): name for name in names}
        for mapped, label in labels.items():
            yield pytest.param(op, mapped, id=f"{op.id}-{label}")


def _with_gradients(op, fun, given, g):
    y, vjp = jax.vjp(lambda floats: fun({**given, **floats}), {k: given[k] for k in op.args})
    return y, vjp(g)[0]


_one_element = jax.jit(_with_gradients, static_argnums=(0, 1))  # compiled once for all mappings


def _is_mapped_by_default(op, mapped):
    """One row of each frame maps each argument in turn, and so does one row with loops.

    Most others map all but the data here, and the data alone in `test_meshes`.
    """
    if op.id == "linear_cross_entropy-mean" or (op.leads and not op.has_loops):
        return True
    return not op.elementwise and mapped == tuple(_stacked(op))[1:]


@pytest.mark.parametrize(("op", "mapped"), list(_mappings()))
@by_default(_is_mapped_by_default)
def test_both_orders_of_vmap_and_grad_match_a_loop(op, mapped):
    stacked = _stacked(op)
    given = {k: x if k in mapped else x[0] for k, x in stacked.items() if k in (*op.args, *mapped)}
    in_axes = {k: 0 if k in mapped else None for k in given}
    g = np.float32(np.random.default_rng(1).normal(size=(2, *shape(op.out))))

    each = ({k: x[i] if k in mapped else x for k, x in given.items()} for i in (0, 1))
    loop = map(partial(_one_element, op, op), each, g)
    y, grads = jax.tree.map(lambda *x: np.stack(x), *loop)
    summed = {k: x if k in mapped else x.sum(0) for k, x in grads.items()}

    vmap_of_grad = jax.vmap(partial(_with_gradients, op, op), (in_axes, 0))
    grad_of_vmap = partial(_with_gradients, op, jax.vmap(op, (in_axes,)))
    found = jax.jit(lambda *args: (vmap_of_grad(*args), grad_of_vmap(*args)))(given, g)
    close(found, ((y, grads), (y, summed)), *LOOSE)


@for_each_frame()
def test_scan_and_checkpoint(op):
    def looped(args):
        step = jax.checkpoint(lambda carry, _: (carry, op(carry)))
        return jax.lax.scan(step, args, length=2)[1][1]

    close(run(looped, op.inputs()), op.expected, *LOOSE)


def _scalar(op):
    def loss(args):
        y = op(args)
        return (y * cotangent(y) + jnp.tanh(y)).sum()  # the cotangent depends on y

    return loss


def _check(op, *checks):
    args = op.inputs(jnp.result_type(float))
    frozen = {name: args.pop(name) for name in op.frozen}
    skip = [name for name in CHECKS if name not in checks]
    check_rule(lambda args: op(args | frozen), args, skip=skip)


@for_each()
def test_second_derivatives_match_finite_differences(op, x64):
    _check(op, "second_derivative")


@for_each_frame(lambda op: len(_stacked(op)) == 1)
def test_vmap_of_ops_with_one_argument(op):
    _check(op, "vmap")


@for_each_group(
    default=lambda op: op.id == "linear_cross_entropy-mean" or not (op.has_loops or op.follows)
)
def test_hessian_needs_no_context(ops):
    """In float32, where some ops have other formulas than in float64."""

    def hessians(op, args):
        losses = _scalar(op), _scalar(op.stock)
        return [jax.hessian(lambda x, f=f: f({**args, op.data: x}))(args[op.data]) for f in losses]

    for op, (found, expected) in in_one_program(hessians, ops).items():
        with naming(op):
            close(found, expected, 1e-3, 1e-4 * np.abs(expected).max())


@for_each_frame()
def test_forward_mode_agrees_with_the_reference(op):
    args, direction = op.inputs(), op.inputs(seed=1)

    @jax.jit
    def contracted_tangents(args):
        y, tangent = jax.jvp(op, (args,), (direction,))
        linear = jax.linearize(op, args)[1](direction)
        jacobian = jax.jacfwd(lambda x: op({**args, op.data: x}))(args[op.data])
        return y, *(jnp.tensordot(cotangent(y), t, y.ndim) for t in (tangent, linear, jacobian))

    with jaxops.forward_mode():
        found = contracted_tangents(args)
    y, grads = op.expected
    along = sum(np.vdot(grads[name], direction[name]) for name in args)
    close(found, (y, along, along, grads[op.data]), *LOOSE)


@for_each(lambda op: op.has_rule)
def test_forward_mode_needs_its_context(op):
    def tangent(args):
        return jax.jvp(op, (args,), (args,))[1]

    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(tangent).lower(op.inputs())
    assert jax.eval_shape(jaxops.forward_mode(tangent), op.inputs()).shape == shape(op.out)


def _of_any_batch(op):
    (b,) = export.symbolic_shape("b")
    return {k: jax.ShapeDtypeStruct(shape(op.axes(k), b=b), np.float32) for k in op.args}


@for_each(lambda op: not op.leads)
def test_a_symbolic_batch_can_be_traced(op):
    args = _of_any_batch(op)
    assert jax.eval_shape(partial(pull, op), args)[1][op.data].shape == args[op.data].shape


@for_each_group(default=lambda op: op.leads)
def test_export_with_a_symbolic_batch(ops):
    def exported(op, args):
        step = jax.jit(partial(pull, op))
        return export.export(step, platforms=("cpu", "cuda", "tpu"))(_of_any_batch(op)).call(args)

    for op, found in in_one_program(exported, ops).items():
        with naming(op):
            close(found, op.expected, *LOOSE)
