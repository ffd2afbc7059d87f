"""The frame of a transform: it traces a user's function, and runs the jaxpr in its own way."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.ref import AbstractRef

from jaxops._src.programs.jaxprs import opened

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
#: Gives the results of a closed jaxpr without inputs.
Run = Callable[[Any], list[Any]]
#: Gives the result of a function without arguments, as `staged` does.
Stage = Callable[[Callable[[], Any]], Any]
_TRACED = object()


def staged(name: str, run: Run, fun: Callable[[], _Result]) -> _Result:
    """`fun()`, through its jaxpr. It may close over anything, and return any pytree."""
    leaves: list[Any] = []
    structures: list[Any] = []

    def traced_results() -> list[Any]:
        found, structure = jax.tree.flatten(fun())
        structures.append(structure)
        leaves.extend(_TRACED if isinstance(x, jax.core.Tracer) else x for x in found)
        return [x for x in found if isinstance(x, jax.core.Tracer)]

    traced = jax.make_jaxpr(traced_results)()
    if any(isinstance(v.aval, AbstractRef) for v in opened(traced)[0].constvars):
        raise TypeError(f"{name}: `fun` must not use a `jax.Ref`; pass and return arrays")
    results = iter(run(traced))
    return structures[0].unflatten(next(results) if x is _TRACED else x for x in leaves)


def _call_with_nnx(nnx: Any, stage: Stage, *call: Any) -> Any:
    """NNX lets a traced function change only copies of its objects, so this writes those back."""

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
        """The result, and those arrays of the objects that are new."""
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
