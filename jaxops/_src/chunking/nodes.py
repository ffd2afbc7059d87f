"""How one primitive makes a single row of its result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.chunking import views
from jaxops._src.chunking.graph import Step, Value
from jaxops._src.chunking.views import Mixed, View
from jaxops._src.programs.axes import Axes, axes, indexed_axes, indexing


class Part(NamedTuple):
    """One row of an array, or without a view all of it."""

    value: Value
    view: View | None

    @property
    def shape(self) -> tuple[int, ...]:
        """It has the rank of the array."""
        return self.value.shape if self.view is None else self.view.of_row(self.value.shape)


class Node(NamedTuple):
    """How a part is made from others."""

    fun: Callable[..., Array]
    operands: Sequence[Part]


def of_primitive(step: Step, result: int, part: Part, view: View) -> Node:
    """Raises `Mixed` if the step does not treat the rows singly."""
    shape, shapes, params = part.value.shape, [x.shape for x in step.operands], step.eqn.params
    if step.name in ("slice", "split"):
        bounds = _bounds(step, result)
        of_row = [(0, 1, 1) if i in view.axes else each for i, each in enumerate(bounds)]
        operand = Part(step.operands[0], views.before_slice(view, bounds, shapes[0]))
        return Node(lambda x: lax.slice(x, *zip(*of_row, strict=True)), [operand])
    if step.name == "iota" and params["dimension"] in view.axes:
        numbers = _numbers(shape, params["dimension"], params["dtype"])
        labels = tuple(range(len(shape)))
        (own,) = views.by_labels(Axes([labels], [labels]), 0, view, shape, [numbers.shape])
        return Node(lambda x: jnp.broadcast_to(x, part.shape), [Part(numbers, own)])

    counting = _counting_columns(step) if step.name == "gather" else {}
    aranges = {indexed_axes(step.eqn)[column]: axis for column, axis in counting.items()}
    signature = indexing(step.eqn, aranges) if aranges else axes(step.eqn)
    if signature is None:
        raise Mixed
    try:
        found = views.by_labels(signature, result, view, shape, shapes)
    except Mixed:
        if step.name != "reshape" or params["dimensions"]:
            raise
        found = [views.before_reshape(view, shape, shapes[0])]
    operands = list(map(Part, step.operands, found))
    if signature.pairwise:  # the other operands only pass through
        return Node(lambda x: bind(step, part, [x])[0], [operands[result]])
    if found and found[0] and aranges:  # a single row is the first along those axes
        columns = [axis not in found[0].axes for axis in indexed_axes(step.eqn)]

        def gather(x: Array, indices: Array) -> Array:
            kept = jnp.broadcast_to(np.array(columns), indices.shape)
            return bind(step, part, [x, jnp.where(kept, indices, 0)])[0]

        return Node(gather, operands)
    return Node(lambda *xs: bind(step, part, xs)[result], operands)


def bind(step: Step, part: Part, operands: Sequence[Array]) -> list[Array]:
    """A step on operands of other shapes. The layout of a loop's rows is the loop's own affair."""
    if step.name in ("device_put", "reshard", "sharding_constraint", "layout_constraint"):
        return list(operands)
    primitive, params = step.eqn.primitive, dict(step.eqn.params)
    params |= {name: None for name in ("sharding", "out_sharding") if name in params}
    if part.view and step.name in ("broadcast_in_dim", "empty", "iota", "reshape"):
        params["new_sizes" if step.name == "reshape" else "shape"] = part.shape
    if "slice_sizes" in params:
        params["slice_sizes"] = tuple(map(min, params["slice_sizes"], jnp.shape(operands[0])))
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def _bounds(step: Step, result: int) -> list[tuple[int, int, int]]:
    """The start, the limit and the stride of a slice along each axis."""
    params, shape = step.eqn.params, step.operands[0].shape
    if step.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return list(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
    start, stop = (int(sum(params["sizes"][:i])) for i in (result, result + 1))
    return [(start, stop, 1) if i == params["axis"] else (0, n, 1) for i, n in enumerate(shape)]


@functools.lru_cache(maxsize=64)
def _numbers(shape: tuple[int, ...], axis: int, dtype: Any) -> Value:
    """An `iota`, at length 1 along its other axes. Every program that needs it shares it."""
    return Value.of(np.indices(shape, sparse=True)[axis].astype(dtype))


def _constant(value: Value) -> Any:
    if value.step is None:
        return value.known
    operands = list(map(_constant, value.step.operands))
    with jax.ensure_compile_time_eval():
        return bind(value.step, Part(value, None), operands)[value.step.results.index(value)]


def _counting_columns(gather: Step) -> dict[int, int]:
    """The columns of the indices that are an `arange`, as in `x[arange(n), y]`, and its axis."""
    joined = gather.operands[1].step
    if joined is None or joined.name != "concatenate":
        return {}
    found = {}
    for column, value in enumerate(joined.operands):
        if value.is_constant and value.shape == (*gather.operands[1].shape[:-1], 1):
            indices, length = (
                np.asarray(_constant(value)),
                gather.operands[0].shape[indexed_axes(gather.eqn)[column]],
            )
            for axis, places in enumerate(np.indices(value.shape, sparse=True)[:-1]):
                if value.shape[axis] == length and (indices == places).all():
                    found[column] = axis
    return found if len(joined.operands) == gather.operands[1].shape[-1] else {}
