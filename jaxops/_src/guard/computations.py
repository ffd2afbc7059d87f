"""What each `guard` equation computes: the function's results, or a derivative of any order.

A first derivative reads residuals that the forward pass saved for it. A higher one starts again
from the function's inputs, so that a single jaxpr holds every path of the chain rule, and the
interpreter sees each zero together with the poles that it meets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue

from jaxops._src.core.batching import is_mapped
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import is_unreduced, varying
from jaxops._src.guard.interpreter import GuardInterpreter, Mode, Tracked
from jaxops._src.guard.kinds import Kind, KindAnalysis, mark_result, output_kinds
from jaxops._src.guard.masks import Mask, both
from jaxops._src.guard.preparation import prepared
from jaxops._src.jaxprs.rewriting import (
    ClosedJaxpr,
    FlatFunction,
    as_function,
    merged,
    picked,
    traced,
)

_TRANSPOSED = {Mode.FORWARD: Mode.REVERSE, Mode.REVERSE: Mode.FORWARD}


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    """The parameter of one `guard` equation. None of its functions closes over an array."""

    jaxpr: ClosedJaxpr
    """What stock JAX would compute from the operands."""
    from_inputs: FlatFunction
    """Computes the same without the residuals. The next derivative differentiates this."""
    kinds: tuple[Kind, ...]
    """The kind of each operand."""
    residuals: frozenset[int] = frozenset()
    """The positions of the operands that were computed from the others. They have no tangent."""
    mode: Mode | None = None
    """Which derivative this is, or `None` for the function's own results."""
    finite: tuple[int, ...] = ()
    """The positions of the operands that say where the function's results are finite."""
    finite_lines_up: bool = False
    """Whether there is one such operand for each result of the equation, with that one's shape."""
    guarded: FlatFunction | None = None
    """For a derivative, the function that runs in the place of the jaxpr and cancels NaNs."""

    @property
    def inputs(self) -> list[int]:
        """The positions of the operands that `from_inputs` takes."""
        return [i for i in range(len(self.kinds)) if i not in self.residuals]

    def __call__(self, *operands: Any) -> list[Any]:
        """The equation's results. JAX's caches do not keep a parameter alive that is callable."""
        return (self.guarded or as_function(self.jaxpr))(*operands)

    def __repr__(self) -> str:
        """The name that a printed jaxpr shows."""
        return self.mode.name.lower() if self.mode else "value"

    def interpret(self, operands: Sequence[Tracked], allowed: Mask) -> list[Tracked]:
        """Runs the jaxpr in the interpreter. A derivative of an outer `guard` keeps its masks."""
        interpreter = GuardInterpreter(KindAnalysis(self.jaxpr), self.mode or Mode.HIGHER, allowed)
        pairs = zip(operands, self.kinds, strict=True)
        kinds = (x.kind if x.kind >= Kind.DERIVATIVE else own for x, own in pairs)
        results = interpreter.run(self.jaxpr, list(map(interpreter.as_kind, operands, kinds)))
        return [replace(y, value=interpreter.cleared(y)) for y in results]


def running(jaxpr: ClosedJaxpr) -> Computation:
    """The computation that runs the function inside the equation."""
    return Computation(jaxpr, as_function(jaxpr), (Kind.CONSTANT,) * len(jaxpr.in_avals))


def passing_on(
    fun: FlatFunction, inputs: Sequence[AbstractValue], results: Sequence[AbstractValue]
) -> Computation:
    """The computation that takes the inputs and results of `fun`, and returns the results."""
    count, types = len(inputs), [*inputs, *results]
    return Computation(
        traced(lambda *operands: operands[count:], types),
        fun,
        (Kind.CONSTANT,) * len(types),
        frozenset(range(count, len(types))),
    )


def _cancelling_if(conditions: FlatFunction, computation: Computation) -> Computation:
    """Makes a computation cancel NaNs, provided that all the conditions hold on all devices."""

    def guarded(*operands: Any) -> list[Any]:
        allowed = both(*map(jnp.all, conditions(*operands)))
        if not isinstance(allowed, bool) and (names := varying(allowed)):
            allowed = lax.pmin(allowed.astype(jnp.int32), tuple(sorted(names, key=str))) > 0
        inputs = [Tracked(x, Kind.CONSTANT) for x in operands]
        return [y.value for y in computation.interpret(inputs, allowed)]

    return replace(computation, guarded=guarded)


class Linearization(NamedTuple):
    """The derivative of a computation by some of its inputs."""

    forward: ClosedJaxpr | None
    """For a first derivative, the jaxpr from the inputs to the results and the residuals."""
    with_tangent: list[int]
    """The positions of the results that have a tangent."""
    linear_for: Callable[[Sequence[AbstractValue]], Computation]
    """Gives the computation of those tangents, from the types of its operands. These are the
    inputs, the residuals, where each result with a tangent is finite, and the inputs' tangents."""


def linearized(computation: Computation, differentiated: list[int]) -> Linearization:
    """The derivative by the inputs at these positions."""
    kinds = [
        max(kind, Kind.DIFFERENTIATED) if i in differentiated else kind
        for i, kind in enumerate(picked(computation.kinds, computation.inputs))
    ]
    count, types = len(kinds), picked(computation.jaxpr.in_avals, computation.inputs)
    fun, is_first = prepared(computation.from_inputs, types, kinds), computation.mode is None
    with_tangent: list[int] = []

    def linearize(*inputs: Any) -> tuple[list[Any], Any]:
        def of_differentiated(*xs: Any) -> tuple[list[Any], list[Any]]:
            ys = fun(*merged(inputs, differentiated, xs))
            tracers = set(map(type, xs))  # a result that depends on `xs` is a tracer of their class
            depending = (i for i, y in enumerate(ys) if type(y) in tracers)
            with_tangent[:] = [i for i in depending if is_inexact(jax.typeof(ys[i]))]
            return picked(ys, with_tangent), ys

        primals = picked(inputs, differentiated)
        _, linear, ys = jax.linearize(of_differentiated, *primals, has_aux=True)
        for y in ys if is_first else ():
            mark_result(y)
        return ys, linear

    # The linear function is a pytree whose leaves are the residuals.
    forward, (ys, linear) = jax.make_jaxpr(linearize, return_shape=True)(*types)
    structure: Any = jax.tree.structure(linear)  # jaxlib's PyTreeDef has no annotations
    residual_kinds = output_kinds(forward, kinds)[len(ys) :] if is_first else []
    first_flag = count + len(residual_kinds)
    flags = range(first_flag, first_flag + len(with_tangent))

    def from_inputs(*operands: Any) -> list[Any]:
        return linearize(*operands[:count])[1](*operands[count:])

    def from_operands(*operands: Any) -> list[Any]:
        tangents = operands[flags.stop :]
        if is_first:
            return structure.unflatten(operands[count : flags.start])(*tangents)
        return from_inputs(*operands[:count], *tangents)

    def linear_for(types: Sequence[AbstractValue]) -> Computation:
        tangent_kinds = [Kind.DERIVATIVE] * len(differentiated)
        derivative = Computation(
            traced(from_operands, types),
            from_inputs,
            kinds=(*kinds, *residual_kinds, *[Kind.CONSTANT] * len(flags), *tangent_kinds),
            residuals=frozenset(range(count, flags.stop)),
            mode=Mode.FORWARD if is_first else Mode.HIGHER,
            finite=tuple(flags),
            finite_lines_up=True,
        )
        return _cancelling_if(lambda *operands: picked(operands, flags), derivative)

    return Linearization(forward if is_first else None, list(with_tangent), linear_for)


def transposed(
    computation: Computation, linear: list[int], cotangents: dict[int, AbstractValue]
) -> tuple[Computation, list[int]]:
    """The transpose, and the positions of the operands whose cotangents it returns.

    The transpose takes the operands that are not linear, and then the cotangents.

    Args:
        computation: What to transpose.
        linear: The positions of the operands in which it is linear.
        cotangents: The type of the cotangent of each result that has one, by position.
    """
    types, used = computation.jaxpr.in_avals, list(cotangents)
    known = [i for i in range(len(types)) if i not in linear]
    arg_types, count = [*picked(types, known), *cotangents.values()], len(known)

    def transpose(fun: FlatFunction, positions: Sequence[int], args: Sequence[Any]) -> list[Any]:
        """Runs the transpose of a function that takes the operands at these positions."""
        given = [i for i in positions if i not in linear]

        def of_linear(*xs: Any) -> list[Any]:
            operands = merged(types, [*given, *linear], [*args[: len(given)], *xs])
            return picked(fun(*picked(operands, positions)), used)

        pull_back = jax.linear_transpose(of_linear, *picked(types, linear))
        return list(pull_back(list(args[len(given) :])))

    original = as_function(computation.jaxpr)
    whole = traced(lambda *args: transpose(original, range(len(types)), args), arg_types)
    kinds = (*picked(computation.kinds, known), *[Kind.DERIVATIVE] * len(used))
    # A cotangent that is known to be zero is not returned. Outside the guard, an array of zeros
    # could meet a partial derivative that is not finite.
    nonzero = [i for i, kind in enumerate(output_kinds(whole, kinds)) if kind != Kind.ZEROS]
    lines_up = computation.finite_lines_up
    old_flags = picked(computation.finite, used) if lines_up else computation.finite
    flags = tuple(map(known.index, old_flags))

    def conditions(*args: Any) -> list[Any]:
        """The cotangents must be finite, and so must the results whose cotangent is not zero."""
        finite, seeds = picked(args, flags), args[count:]
        readable = {i: g for i, g in enumerate(seeds) if not is_unreduced(jax.typeof(g))}
        if lines_up:
            finite = [finite[i] | (g == 0) for i, g in readable.items()]
        return [*finite, *map(jnp.isfinite, readable.values())]

    new = Computation(
        traced(lambda *args: picked(as_function(whole)(*args), nonzero), arg_types),
        lambda *args: picked(transpose(computation.from_inputs, computation.inputs, args), nonzero),
        kinds,
        residuals=frozenset(map(known.index, computation.residuals)),
        mode=_TRANSPOSED.get(computation.mode or Mode.HIGHER, Mode.HIGHER),
        finite=flags,
    )
    return _cancelling_if(conditions, new), picked(linear, nonzero)


def batched(
    computation: Computation,
    vmap: Callable[..., FlatFunction],
    in_axes: Sequence[int | None],
    types: Sequence[AbstractValue],
) -> tuple[Computation, list[int | None]]:
    """The computation under `vmap(fun, in_axes, out_axes)`, and the batch axis of each result.

    A result that all batch elements share gets no batch axis. Each element is guarded by itself.
    """
    out_axes: list[int | None] = []

    def probe(*operands: Any) -> None:
        out_axes.extend(0 if is_mapped(y) else None for y in computation(*operands))

    traced(vmap(probe, in_axes, None), types)
    input_axes = tuple(picked(in_axes, computation.inputs))
    new = replace(
        computation,
        jaxpr=traced(vmap(as_function(computation.jaxpr), in_axes, out_axes), types),
        from_inputs=vmap(computation.from_inputs, input_axes, out_axes),
        guarded=computation.guarded and vmap(computation.guarded, in_axes, out_axes),
        finite_lines_up=False,
    )
    return new, out_axes
