"""The primitive behind `guard`, whose derivatives of every order are guarded.

A `custom_vjp` cannot do this job. It would form a shared weight's gradient in every lane of a
`vmap`, refuse forward mode, and leave the derivatives of its backward pass unguarded.

The function's own steps, and those that save its slopes, stay outside the primitive, where `scan`,
`checkpoint` and `checkify` see them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.guard import plans
from jaxops._src.programs.guard.plans import Function, Plan
from jaxops._src.programs.jaxprs import as_function, merged, opened, picked, traced

#: Its parameters are a `plan` and that plan's `jaxpr`, which JAX searches for meshes and effects.
guard_p = Primitive("guard")
guard_p.multiple_results = True


def _types(arrays: Sequence[Any]) -> list[Any]:
    return list(map(jax.typeof, arrays))


def bind(plan: Plan, operands: Sequence[Any]) -> list[Any]:
    """One equation."""
    return guard_p.bind(*operands, jaxpr=plan.jaxpr, plan=plan)


def without_derivative(program: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of a closed jaxpr. An input comes back as itself, or a `scan` would stack it."""
    jaxpr, fun = opened(program)[0], as_function(program)
    if any(eqn.primitive.name in ("cond", "scan", "while") for eqn in jaxpr.eqns):
        fun = jax.jit(fun, inline=True)  # as in `_call_eagerly`
    results = fun(*lax.stop_gradient(inputs))
    given = dict(zip(jaxpr.invars, inputs, strict=True))
    pairs = zip(jaxpr.outvars, results, strict=True)
    return [y if isinstance(v, Literal) else given.get(v, y) for v, y in pairs]


def with_derivative(fun: Function, inputs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
    """Gives `ys`, the first results of `fun(*inputs)`, the guarded derivative of `fun`."""
    returned = set(map(id, inputs))
    made = [i for i, y in enumerate(ys) if is_inexact(jax.typeof(y)) and id(y) not in returned]
    results = picked(ys, made)
    plan = plans.of_results(lambda *xs: picked(fun(*xs), made), _types(inputs), _types(results))
    return merged(ys, made, bind(plan, [*inputs, *results]))


def guarded_program(eqn: Any) -> Any | None:
    """The jaxpr whose guarded derivative an equation gives to its results, if it does."""
    plan = eqn.params["plan"] if eqn.primitive is guard_p else None
    if plan is None or plan.mode or not plan.saved:
        return None
    with eqn.ctx.manager:
        return traced(plan.from_inputs, [v.aval for v in picked(eqn.invars, plan.inputs)])


def with_other_program(eqn: Any, fun: Function, operands: Sequence[Any]) -> list[Any]:
    """That equation, with a function of the same results in the place of that jaxpr."""
    count = len(eqn.params["plan"].inputs)
    return with_derivative(fun, operands[:count], operands[count:])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, plan: Plan) -> Any:
    inputs, tangents = picked(primals, plan.inputs), picked(tangents, plan.inputs)
    given = (i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    moving = [i for i in given if is_inexact(jax.typeof(inputs[i]))]
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    if not moving:
        return bind(plan, primals), zeros
    forward, moved, plan_for = plans.linearized(plan, moving)
    if forward is None:
        ys, slopes = bind(plan, primals), []
    else:
        # As in JAX, the next derivative of the results follows the forward rule of a `custom_vjp`.
        found, count = without_derivative(forward, inputs), len(zeros)
        ys, slopes = with_derivative(as_function(forward), inputs, found[:count]), found[count:]
    operands = [*inputs, *slopes, *map(jnp.isfinite, picked(ys, moved)), *picked(tangents, moving)]
    return ys, merged(zeros, moved, bind(plan_for(_types(operands)), operands))


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Any, plan: Plan) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [x for x in operands if not ad.is_undefined_primal(x)]
    used = {i: g for i, g in enumerate(cotangents) if not isinstance(g, ad.Zero)}
    nothing = [None] * len(operands)
    if not used:
        return nothing
    new, places = plans.transposed(plan, linear, {i: jax.typeof(g) for i, g in used.items()})
    return merged(nothing, places, bind(new, [*known, *used.values()]))


def _batch(axis: Any, operands: Sequence[Any], in_axes: Any, *, jaxpr: Any, plan: Plan) -> Any:
    names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    vmap = partial(jax.vmap, axis_size=axis.size, **names)
    new, out_axes = plans.batched(plan, vmap, tuple(in_axes), _types(operands))
    return bind(new, operands), out_axes


def _call(*operands: Any, jaxpr: Any, plan: Plan) -> list[Any]:
    return plan(*operands)


def _call_eagerly(*operands: Any, jaxpr: Any, plan: Plan) -> list[Any]:
    """JAX would keep each loop and branch that it compiled by itself, but it frees a `jit`."""
    return (jax.jit(plan) if plan.guarded else plan)(*operands)


guard_p.def_impl(_call_eagerly)
guard_p.to_lojax = _call  # type: ignore[method-assign]  # for `jax_remat3`
guard_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(guard_p, mlir.lower_fun(_call, multiple_results=True))
ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
batching.fancy_primitive_batchers[guard_p] = _batch
