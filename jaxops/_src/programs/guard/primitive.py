"""A primitive that calls a jaxpr, and whose derivatives of every order are guarded.

A `custom_vjp` cannot do this job. It would form a shared weight's gradient in every lane of a
`vmap`, refuse forward mode, and leave the derivatives of its backward pass unguarded.

Each rule below applies JAX's own transform to the jaxpr, and encloses the result again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.ref import AbstractRef

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.lanes import is_mapped
from jaxops._src.programs.guard.origins import Origin
from jaxops._src.programs.guard.products import run_guarded
from jaxops._src.programs.jaxprs import opened

#: Its parameters are `jaxpr`, and `tangent_count`: how many of its last operands are tangents.
guard_p = Primitive("guard")
guard_p.multiple_results = True


def _merged(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """The items, with new ones in some places."""
    replaced = dict(zip(places, new, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(items)]


def _picked(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[i] for i in places]


def enclose(fun: Callable[..., Any], *args: Any, are_tangents: bool = False) -> Any:
    """`fun(*args)` as one equation. It may close over anything, and return any pytree."""
    layout: list[Any] = []

    def traced_results(*args: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(fun(*args))
        places = [i for i, x in enumerate(leaves) if isinstance(x, Tracer)]
        layout.extend((structure, _merged(leaves, places, places), places))
        return _picked(leaves, places)

    jaxpr, consts = opened(jax.make_jaxpr(traced_results)(*args))
    if any(isinstance(v.aval, AbstractRef) for v in jaxpr.constvars):
        raise TypeError("guard: `fun` must not use a `jax.Ref`; pass and return arrays")
    # An operand that is returned as it is stays outside, or a `scan` would stack its copies.
    args = tuple(jax.tree.leaves(args))
    operands = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    results = [None if isinstance(v, Literal) else operands.get(v) for v in jaxpr.outvars]
    made = [i for i, x in enumerate(results) if x is None]
    program = jax.make_jaxpr(lambda consts, args: _picked(eval_jaxpr(jaxpr, consts, *args), made))
    found = guard_p.bind(
        *consts, *args, jaxpr=program(consts, args), tangent_count=len(args) if are_tangents else 0
    )
    structure, leaves, places = layout
    return structure.unflatten(_merged(leaves, places, _merged(results, made, found)))


def call(*operands: Any, jaxpr: Any, tangent_count: int) -> Sequence[Any]:
    """What an equation computes."""
    if not tangent_count:
        return jaxpr_as_fun(jaxpr)(*operands)
    origins = [Origin.OTHER] * (len(operands) - tangent_count) + [Origin.COTANGENT] * tangent_count
    return run_guarded(jaxpr, origins, *operands, forward=True)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    given = ((i, t) for i, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    moving = [i for i, t in given if is_inexact(jax.typeof(t))]
    moved: list[int] = []

    def linearized(*primals: Any) -> Any:
        def of_moving(*xs: Any) -> tuple[list[Any], Any]:
            ys = call(*_merged(primals, moving, xs), **params)
            kinds = set(map(type, xs))  # a result that depends on them is a tracer of their kind
            depending = (i for i, y in enumerate(ys) if type(y) in kinds)
            moved.extend(i for i in depending if is_inexact(jax.typeof(ys[i])))
            return _picked(ys, moved), ys

        return jax.linearize(of_moving, *_picked(primals, moving), has_aux=True)[1:]

    linear, ys = enclose(linearized, *primals)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys]
    return ys, _merged(zeros, moved, enclose(linear, *_picked(tangents, moving), are_tangents=True))


def _zero_results(program: Any) -> list[bool]:
    """Which results of a jaxpr are zeros that JAX filled in for a cotangent that does not exist."""
    jaxpr = opened(program)[0]
    fillers = ("broadcast_in_dim", "convert_element_type", "pvary")
    sources = {e.outvars[0]: e.invars[0] for e in jaxpr.eqns if e.primitive.name in fillers}

    def is_zero(v: Any) -> bool:
        if isinstance(v, Literal):
            return not v.val
        return v in sources and is_zero(sources[v])

    return list(map(is_zero, jaxpr.outvars))


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Any, tangent_count: int
) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    used = [i for i, g in enumerate(cotangents) if not isinstance(g, ad.Zero)]

    def of_linear(*xs: Any) -> list[Any]:
        return _picked(jaxpr_as_fun(jaxpr)(*_merged(operands, linear, xs)), used)

    def pull_back(*g: Any) -> list[Any]:
        transposed = jax.linear_transpose(of_linear, *_picked(jaxpr.in_avals, linear))
        program = jax.make_jaxpr(transposed)(list(g))
        found = run_guarded(program, [Origin.COTANGENT] * len(g), *g)
        # Outside the guard, an array of zeros could meet a slope that is not finite.
        return [None if zero else x for x, zero in zip(found, _zero_results(program), strict=True)]

    nothing = [None] * len(operands)
    return _merged(nothing, linear, enclose(pull_back, *_picked(cotangents, used)))


def _batch(axis: Any, operands: Sequence[Any], in_axes: Sequence[Any], **params: Any) -> Any:
    out_axes: list[int | None] = []

    def vmap(fun: Callable[..., Any], out_axes: Any) -> Callable[..., Any]:
        names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        return jax.vmap(fun, tuple(in_axes), out_axes, axis_size=axis.size, **names)

    def plain(*operands: Any) -> list[Any]:
        return list(jaxpr_as_fun(params["jaxpr"])(*operands))

    def probe(*operands: Any) -> None:
        out_axes.extend(0 if is_mapped(y) else None for y in plain(*operands))

    jax.eval_shape(vmap(probe, None), *operands)
    fixed = len(operands) - params["tangent_count"] if params["tangent_count"] else 0
    mapped = jax.tree_util.Partial(vmap(plain, out_axes), *operands[:fixed])
    return enclose(mapped, *operands[fixed:], are_tangents=bool(params["tangent_count"])), out_axes


guard_p.def_impl(call)
guard_p.to_lojax = call  # type: ignore[method-assign]  # for `jax_remat3`
guard_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(guard_p, mlir.lower_fun(call, multiple_results=True))
ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
batching.fancy_primitive_batchers[guard_p] = _batch
