"""Traces a user's call, for `guard`, `chunk` and the finders alike.

`trace` is the one way from a call to a jaxpr. A transform runs that jaxpr in its own way, through
`staged`, and `transformed` then writes back what the call has changed in its NNX models. A finder
writes nothing back, and examines those changes as further outputs.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.ref import AbstractRef

from jaxops._src.jaxprs.control_flow import equations
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, opened

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
#: Gives the result of a function without arguments, as `staged` does.
Stage = Callable[[Callable[[], Any]], Any]
_TRACED = object()


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def trace(
    name: str,
    fun: Callable[..., _Result],
    *args: Any,
    is_output: Callable[[Any], bool] = _is_tracer,
    allows_local_refs: bool = True,
) -> tuple[ClosedJaxpr, Callable[[Sequence[Any]], _Result]]:
    """The jaxpr of `fun(*args)`, and a function that builds the result from the jaxpr's outputs.

    Args:
        name: The public function to name in an error.
        fun: It may close over anything but a `jax.Ref`, and return any pytree.
        *args: Pytrees of arrays, which become the inputs of the jaxpr.
        is_output: Says which leaves of the result become outputs. The others are kept as they are.
        allows_local_refs: Whether `fun` may make a `jax.Ref` of its own.
    """
    leaves: list[Any] = []
    structures: list[Any] = []

    def outputs_of(*args: Any) -> list[Any]:
        found, structure = jax.tree.flatten(fun(*args))
        structures.append(structure)
        leaves.extend(_TRACED if is_output(x) else x for x in found)
        return list(filter(is_output, found))

    def result_from(outputs: Sequence[Any]) -> _Result:
        remaining = iter(outputs)
        return structures[0].unflatten(next(remaining) if x is _TRACED else x for x in leaves)

    jaxpr = jax.make_jaxpr(outputs_of)(*args)
    inner = () if allows_local_refs else (v for eqn in equations(jaxpr) for v in eqn.invars)
    if any(isinstance(v.aval, AbstractRef) for v in (*opened(jaxpr)[0].constvars, *inner)):
        raise TypeError(f"{name}: `fun` must not use a `jax.Ref`; pass and return arrays")
    return jaxpr, result_from


def staged(
    name: str, run: Callable[[ClosedJaxpr], list[Any]], fun: Callable[[], _Result]
) -> _Result:
    """`fun()`, where `run` computes the outputs of its jaxpr, which has constants but no inputs."""
    jaxpr, result_from = trace(name, fun)
    return result_from(run(jaxpr))


def _call_with_nnx(nnx: Any, stage: Stage, *call: Any) -> Any:
    """Stages the call `(fun, args, kwargs)`, and keeps what it changes in NNX objects.

    NNX lets a traced function change only objects that were made in the same trace. So the function
    gets copies, and their changes are written back afterwards.
    """

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(call, is_object)
    objects = {i: x for i, x in enumerate(leaves) if is_object(x)}
    if not objects:
        return stage(lambda: call[0](*call[1], **call[2]))
    tag, afterwards = object(), list[Any]()

    def contents(x: Any) -> tuple[Any, list[Any]]:
        graph, state = nnx.split(x)
        return graph, list(map(id, jax.tree.leaves(state)))

    def on_copies() -> tuple[Any, dict[int, Any]]:
        """The result of the call, and the arrays that it has written into the objects."""
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(graph, state)
        fun, args, kwargs = jax.tree.unflatten(
            structure, (dict(enumerate(leaves)) | copies).values()
        )
        before = {i: contents(x) for i, x in copies.items()}
        result = fun(*args, **kwargs)
        # An object of an outer trace may be read, but NNX refuses to write it back.
        changed = {i: x for i, x in copies.items() if contents(x) != before[i]}
        with nnx.split_context(tag) as context:
            new_graph, new_state = context.split(changed)
        arrays, layout = jax.tree.flatten(new_state)
        afterwards.extend((new_graph, layout, dict(enumerate(arrays))))
        old = set(map(id, jax.tree.leaves(state)))
        return result, {i: x for i, x in enumerate(arrays) if id(x) not in old}

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.split(objects)
        result, new = stage(on_copies)
        new_graph, layout, arrays = afterwards
        with nnx.merge_context(tag, False) as context:
            context.merge(new_graph, layout.unflatten((arrays | new).values()))
    return result


def transformed(
    fun: Callable[_Parameters, _Result], stage: Stage
) -> Callable[_Parameters, _Result]:
    """`fun`, with each call staged. It and its arguments may be NNX objects, which are updated."""

    @functools.wraps(fun, updated=())
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if nnx := sys.modules.get("flax.nnx"):  # whoever passes its objects has imported it
            return _call_with_nnx(nnx, stage, fun, args, kwargs)
        return stage(lambda: fun(*args, **kwargs))

    return call
