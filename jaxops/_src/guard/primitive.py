"""The primitive behind `guard`, whose derivatives of every order are guarded.

A `custom_vjp` cannot do this job. Under a `vmap` it would form the gradient of a shared weight once
for each batch element. It would also refuse forward mode, and leave the derivatives of its backward
pass unguarded.

The function's own equations, and those that compute its residuals, stay outside the primitive, so
that `scan`, `checkpoint` and `checkify` see them. The first `guard` equation thus only passes the
function's results on. Its JVP is a second one, which runs the linearized function, and the
transpose of that is a third, which runs the backward pass.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.guard import computations
from jaxops._src.guard.computations import Computation
from jaxops._src.jaxprs.rewriting import (
    ClosedJaxpr,
    FlatFunction,
    as_function,
    merged,
    opened,
    picked,
    traced,
)

#: Its parameters are a `computation` and that one's `jaxpr`. The jaxpr is a parameter of its own
#: because JAX searches the parameters for meshes and effects.
guard_p = Primitive("guard")
guard_p.multiple_results = True


def _types(arrays: Sequence[Any]) -> list[AbstractValue]:
    return list(map(jax.typeof, arrays))


def bind(computation: Computation, operands: Sequence[Any]) -> list[Any]:
    """The results of a new `guard` equation."""
    return guard_p.bind(*operands, jaxpr=computation.jaxpr, computation=computation)


def without_derivative(closed: ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr, under `stop_gradient`.

    A result that is one of the inputs comes back as that very array. A copy would be a new
    residual, which a surrounding `scan` would stack for each iteration.
    """
    jaxpr, fun = opened(closed)[0], as_function(closed)
    if any(eqn.primitive.name in ("cond", "scan", "while") for eqn in jaxpr.eqns):
        fun = jax.jit(fun, inline=True)  # for the reason that `_call_eagerly` gives
    results = fun(*lax.stop_gradient(inputs))
    given = dict(zip(jaxpr.invars, inputs, strict=True))
    pairs = zip(jaxpr.outvars, results, strict=True)
    return [y if isinstance(v, Literal) else given.get(v, y) for v, y in pairs]


def with_derivative(fun: FlatFunction, inputs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
    """Gives `ys`, the first results of `fun(*inputs)`, the guarded derivative of `fun`."""
    returned = set(map(id, inputs))
    computed = [i for i, y in enumerate(ys) if is_inexact(jax.typeof(y)) and id(y) not in returned]
    results = picked(ys, computed)
    computation = computations.passing_on(
        lambda *xs: picked(fun(*xs), computed), _types(inputs), _types(results)
    )
    return merged(ys, computed, bind(computation, [*inputs, *results]))


def guarded_program(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """For an equation that `with_derivative` made, the jaxpr of its function. Otherwise `None`."""
    computation = eqn.params["computation"] if eqn.primitive is guard_p else None
    if computation is None or computation.mode or not computation.residuals:
        return None
    types = [v.aval for v in picked(eqn.invars, computation.inputs)]
    with eqn.ctx.manager:
        return traced(computation.from_inputs, types)


def with_other_program(eqn: JaxprEqn, fun: FlatFunction, operands: Sequence[Any]) -> list[Any]:
    """Binds such an equation anew, with another function that has the same results."""
    count = len(eqn.params["computation"].inputs)
    return with_derivative(fun, operands[:count], operands[count:])


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, computation: Computation
) -> tuple[list[Any], list[Any]]:
    inputs, tangents = picked(primals, computation.inputs), picked(tangents, computation.inputs)
    nonzero = (i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    differentiated = [i for i in nonzero if is_inexact(jax.typeof(inputs[i]))]
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    if not differentiated:
        return bind(computation, primals), zeros
    forward, with_tangent, linear_for = computations.linearized(computation, differentiated)
    if forward is None:
        ys, residuals = bind(computation, primals), []
    else:
        # The results get the derivative of the forward pass, and not that of the function. So the
        # next derivative follows the forward rule of a `custom_vjp`, as it does in stock JAX.
        outputs, count = without_derivative(forward, inputs), len(zeros)
        ys = with_derivative(as_function(forward), inputs, outputs[:count])
        residuals = outputs[count:]
    finite = map(jnp.isfinite, picked(ys, with_tangent))
    operands = [*inputs, *residuals, *finite, *picked(tangents, differentiated)]
    return ys, merged(zeros, with_tangent, bind(linear_for(_types(operands)), operands))


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr, computation: Computation
) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [x for x in operands if not ad.is_undefined_primal(x)]
    used = {i: g for i, g in enumerate(cotangents) if not isinstance(g, ad.Zero)}
    nothing = [None] * len(operands)
    if not used:
        return nothing
    types = {i: jax.typeof(g) for i, g in used.items()}
    transpose, positions = computations.transposed(computation, linear, types)
    return merged(nothing, positions, bind(transpose, [*known, *used.values()]))


def _batch(
    axis: Any,
    operands: Sequence[Any],
    in_axes: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr,
    computation: Computation,
) -> tuple[list[Any], list[int | None]]:
    names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    vmap = partial(jax.vmap, axis_size=axis.size, **names)
    batched, out_axes = computations.batched(computation, vmap, tuple(in_axes), _types(operands))
    return bind(batched, operands), out_axes


def _call(*operands: Any, jaxpr: ClosedJaxpr, computation: Computation) -> list[Any]:
    return computation(*operands)


def _call_eagerly(*operands: Any, jaxpr: ClosedJaxpr, computation: Computation) -> list[Any]:
    """Runs under `jit`, which JAX frees. It would keep each loop or branch compiled by itself."""
    return (jax.jit(computation) if computation.guarded else computation)(*operands)


guard_p.def_impl(_call_eagerly)
guard_p.to_lojax = _call  # type: ignore[method-assign]  # for `jax_remat3`
guard_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(guard_p, mlir.lower_fun(_call, multiple_results=True))
ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
batching.fancy_primitive_batchers[guard_p] = _batch
