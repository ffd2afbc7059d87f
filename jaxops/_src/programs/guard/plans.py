"""What each equation of `guard` computes: the function's results, or a derivative of any order.

A first derivative reads slopes that were saved for it. The next one starts again from the
function's inputs, so that a single program holds every path of the chain rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.lanes import is_mapped
from jaxops._src.core.sharding import is_unreduced, varying
from jaxops._src.programs.guard.interpreter import Interpreter, Mode, Tracked
from jaxops._src.programs.guard.kinds import Analysis, Kind, mark_result
from jaxops._src.programs.guard.masks import Mask, both
from jaxops._src.programs.guard.preparation import prepared
from jaxops._src.programs.jaxprs import as_function, merged, picked, traced

Function = Callable[..., list[Any]]
_TRANSPOSED = {Mode.FORWARD: Mode.REVERSE, Mode.REVERSE: Mode.FORWARD}


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One equation. None of its functions closes over an array."""

    jaxpr: Any
    """What stock JAX would compute."""
    from_inputs: Function
    """The same, from the operands that are not `saved`."""
    kinds: tuple[Kind, ...]
    """Those of the operands."""
    saved: frozenset[int] = frozenset()
    """The operands that were computed from the others, and carry no derivative."""
    mode: Mode | None = None
    """`None` for the function's own results."""
    finite: tuple[int, ...] = ()
    """The operands that say where the results that were differentiated are finite."""
    finite_lines_up: bool = False
    """Whether there is one of those for each result, with its shape."""
    guarded: Function | None = None
    """What the equation computes, if that is not its jaxpr."""

    @property
    def inputs(self) -> list[int]:
        """The operands that `from_inputs` takes."""
        return [i for i in range(len(self.kinds)) if i not in self.saved]

    def __call__(self, *operands: Any) -> list[Any]:
        """The equation's results. Since a plan is callable, JAX's caches do not keep it alive."""
        return (self.guarded or as_function(self.jaxpr))(*operands)

    def __repr__(self) -> str:
        """Its name in a printed jaxpr."""
        return self.mode.name.lower() if self.mode else "value"

    def interpret(self, operands: Sequence[Tracked], allowed: Mask) -> list[Tracked]:
        """The results. An operand that is a derivative of an outer `guard` keeps its masks."""
        interpreter = Interpreter(Analysis(self.jaxpr), self.mode or Mode.HIGHER, allowed)
        pairs = zip(operands, self.kinds, strict=True)
        kinds = (x.kind if x.kind >= Kind.DERIVATIVE else own for x, own in pairs)
        results = interpreter.run(self.jaxpr, list(map(interpreter.as_kind, operands, kinds)))
        return [replace(y, value=interpreter.cleared(y)) for y in results]


def of_function(program: Any) -> Plan:
    """Runs a closed jaxpr."""
    return Plan(program, as_function(program), (Kind.FIXED,) * len(program.in_avals))


def of_results(fun: Function, inputs: Sequence[Any], results: Sequence[Any]) -> Plan:
    """Takes inputs and results of `fun`, of these types, and only hands the results on."""
    count, types = len(inputs), [*inputs, *results]
    return Plan(
        traced(lambda *operands: operands[count:], types),
        fun,
        (Kind.FIXED,) * len(types),
        frozenset(range(count, len(types))),
    )


def _cancelling_if(conditions: Function, plan: Plan) -> Plan:
    """Adds the guards, which cancel nothing unless all conditions hold, on all devices."""

    def guarded(*operands: Any) -> list[Any]:
        allowed = both(*map(jnp.all, conditions(*operands)))
        if not isinstance(allowed, bool) and (names := varying(allowed)):
            allowed = lax.pmin(allowed.astype(jnp.int32), tuple(sorted(names, key=str))) > 0
        inputs = [Tracked(x, Kind.FIXED) for x in operands]
        return [y.value for y in plan.interpret(inputs, allowed)]

    return replace(plan, guarded=guarded)


class Linearization(NamedTuple):
    """The derivative of an equation by some of its inputs."""

    forward: Any | None
    """For a first derivative, the jaxpr from the inputs to the results and the saved slopes."""
    moved: list[int]
    """The results that have a tangent."""
    plan: Callable[[Sequence[Any]], Plan]
    """From the types of its operands: the inputs, the slopes, where each moved result is
    finite, and the tangents."""


def linearized(plan: Plan, moving: list[int]) -> Linearization:
    """The derivative by the inputs in these places."""
    kinds, moved = picked(plan.kinds, plan.inputs), list[int]()
    kinds = [max(kind, Kind.MOVING) if i in moving else kind for i, kind in enumerate(kinds)]
    count, types = len(kinds), picked(plan.jaxpr.in_avals, plan.inputs)
    fun = prepared(plan.from_inputs, types, kinds)

    def linearize(*operands: Any) -> tuple[list[Any], Any]:
        def of_moving(*xs: Any) -> tuple[list[Any], list[Any]]:
            ys = fun(*merged(operands, moving, xs))
            tracers = set(map(type, xs))  # a result that depends on them is a tracer of their type
            depending = (i for i, y in enumerate(ys) if type(y) in tracers)
            moved[:] = [i for i in depending if is_inexact(jax.typeof(ys[i]))]
            return picked(ys, moved), ys

        _, linear, ys = jax.linearize(of_moving, *picked(operands, moving), has_aux=True)
        for y in ys if plan.mode is None else ():
            mark_result(y)
        return ys, linear

    forward, (ys, linear) = jax.make_jaxpr(linearize, return_shape=True)(*types)
    structure: Any = jax.tree.structure(linear)  # jaxlib's PyTreeDef has no annotations
    is_first = plan.mode is None
    slopes = Analysis(forward).flow(forward, kinds).outputs[len(ys) :] if is_first else []
    flags = range(count + len(slopes), count + len(slopes) + len(moved))

    def from_inputs(*operands: Any) -> list[Any]:
        return linearize(*operands[:count])[1](*operands[count:])

    def from_operands(*operands: Any) -> list[Any]:
        tangents = operands[flags.stop :]
        if is_first:
            return structure.unflatten(operands[count : flags.start])(*tangents)
        return from_inputs(*operands[:count], *tangents)

    def plan_for(types: Sequence[Any]) -> Plan:
        new = Plan(
            traced(from_operands, types),
            from_inputs,
            (*kinds, *slopes, *[Kind.FIXED] * len(moved), *[Kind.DERIVATIVE] * len(moving)),
            frozenset(range(count, flags.stop)),
            Mode.FORWARD if is_first else Mode.HIGHER,
            tuple(flags),
            finite_lines_up=True,
        )
        return _cancelling_if(lambda *operands: picked(operands, flags), new)

    return Linearization(forward if is_first else None, list(moved), plan_for)


def transposed(plan: Plan, linear: list[int], cotangents: dict[int, Any]) -> tuple[Plan, list[int]]:
    """The transpose by some operands, and those of them whose cotangent it gives.

    It takes the other operands, and then the cotangents of some results, which have these types.
    """
    types, used = plan.jaxpr.in_avals, list(cotangents)
    known = [i for i in range(len(types)) if i not in linear]
    args, count = [*picked(types, known), *cotangents.values()], len(known)

    def transpose(fun: Function, places: Sequence[int], args: Sequence[Any]) -> list[Any]:
        """Of a function that takes the operands in these places."""
        given = [i for i in places if i not in linear]

        def of_linear(*xs: Any) -> list[Any]:
            operands = merged(types, [*given, *linear], [*args[: len(given)], *xs])
            return picked(fun(*picked(operands, places)), used)

        pull_back = jax.linear_transpose(of_linear, *picked(types, linear))
        return list(pull_back(list(args[len(given) :])))

    whole = traced(lambda *args: transpose(as_function(plan.jaxpr), range(len(types)), args), args)
    kinds = (*picked(plan.kinds, known), *[Kind.DERIVATIVE] * len(used))
    # Outside the guard, an array of zeros could meet a slope that is not finite.
    outputs = Analysis(whole).flow(whole, kinds).outputs
    made = [i for i, kind in enumerate(outputs) if kind != Kind.ZEROS]
    flags = tuple(
        map(known.index, picked(plan.finite, used) if plan.finite_lines_up else plan.finite)
    )

    def conditions(*args: Any) -> list[Any]:
        finite, seeds = picked(args, flags), args[count:]
        readable = {i: g for i, g in enumerate(seeds) if not is_unreduced(jax.typeof(g))}
        if plan.finite_lines_up:
            finite = [finite[i] | (g == 0) for i, g in readable.items()]
        return [*finite, *map(jnp.isfinite, readable.values())]

    new = Plan(
        traced(lambda *args: picked(as_function(whole)(*args), made), args),
        lambda *args: picked(transpose(plan.from_inputs, plan.inputs, args), made),
        kinds,
        frozenset(map(known.index, plan.saved)),
        _TRANSPOSED.get(plan.mode or Mode.HIGHER, Mode.HIGHER),
        flags,
    )
    return _cancelling_if(conditions, new), picked(linear, made)


def batched(
    plan: Plan, vmap: Callable[..., Function], in_axes: Sequence[Any], types: Sequence[Any]
) -> tuple[Plan, list[int | None]]:
    """The plan under `vmap(fun, in_axes, out_axes)`, and the axis of each result.

    A result that the lanes share stays shared, and each lane is guarded by itself.
    """
    axes: list[int | None] = []

    def probe(*operands: Any) -> None:
        axes.extend(0 if is_mapped(y) else None for y in plan(*operands))

    traced(vmap(probe, in_axes, None), types)
    new = replace(
        plan,
        jaxpr=traced(vmap(as_function(plan.jaxpr), in_axes, axes), types),
        from_inputs=vmap(plan.from_inputs, tuple(picked(in_axes, plan.inputs)), axes),
        guarded=plan.guarded and vmap(plan.guarded, in_axes, axes),
        finite_lines_up=False,
    )
    return new, axes
