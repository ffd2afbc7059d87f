"""Every op composes with JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from tests.helpers import close, cotangent, f64, pull, run
from tests.table import SIZES, for_each

pytestmark = pytest.mark.usefixtures("quick_compile")

LOOSE = (1e-4, 2e-5)  # float32 sums of a few dozen terms that partly cancel


@for_each()
def test_vmap_over_each_argument(op):
    args, others = op.inputs(), op.inputs(seed=1)
    # Mapping over all arguments covers the paths that only several mapped ones take.
    for names in dict.fromkeys([*((name,) for name in args), tuple(args)]):
        stacked = {k: np.stack([x, others[k]]) if k in names else x for k, x in args.items()}
        in_axes = ({k: 0 if k in names else None for k in args},)
        mapped = jax.vmap(lambda args: pull(op, args), in_axes)
        if names == tuple(args) or names == (list(args)[-1],):
            close(jax.tree.map(lambda x: x[0], jax.jit(mapped)(stacked)), op.expected, *LOOSE)
        else:
            y, grads = jax.eval_shape(mapped, stacked)
            assert y.shape == (2, *op.expected[0].shape)
            assert all(grads[k].shape == (2, *x.shape) for k, x in args.items())


@for_each()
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


def _dot(a, b):
    return sum(jnp.vdot(a[name], b[name]) for name in a)


@for_each()
def test_first_and_second_derivatives_match_finite_differences(op, x64):
    args, direction, h = op.inputs(np.float64), op.inputs(np.float64, seed=1), 1e-6
    loss = _scalar(op)
    first = jax.jit(jax.value_and_grad(loss))
    up, down = (first({k: args[k] + s * direction[k] for k in args}) for s in (h, -h))
    slope, curvature = jax.tree.map(lambda a, b: (f64(a) - f64(b)) / (2 * h), up, down)

    @jax.jit
    def second(args):
        over_reverse = jax.grad(lambda args: _dot(jax.grad(loss)(args), direction))(args)
        gradient, over_forward = jax.jvp(jax.grad(loss), (args,), (direction,))
        return _dot(gradient, direction), over_reverse, over_forward

    close(second(args), (slope, curvature, curvature), 1e-5, 1e-6)


@for_each()
def test_hessian_needs_no_context(op):
    args = op.inputs()
    x = args[op.data]

    def loss(x):
        return _scalar(op)({**args, op.data: x})

    assert jax.eval_shape(jax.hessian(loss), x).shape == x.shape * 2


@for_each()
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
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(lambda args: jax.jvp(op, (args,), (args,))).lower(op.inputs())


@for_each()
def test_export_with_a_symbolic_batch(op):
    sizes = {**SIZES, "b": export.symbolic_shape("b")[0]}
    specs = {
        name: jax.ShapeDtypeStruct([sizes[axis] for axis in op.axes(name)], np.float32)
        for name in op.args
    }
    step = jax.jit(lambda args: pull(op, args))
    exported = export.export(step, platforms=("cpu", "cuda", "tpu"))(specs)
    close(exported.call(op.inputs()), op.expected, *LOOSE)
