"""Recognises indices that only count, as in `x[arange(n), y]`, where each row reads its own row."""

import numpy as np

from jaxops._src.jaxprs.axes import indexed_axes
from jaxops._src.jaxprs.primitives import COPIES, axes
from jaxops._src.rows.graph import Equation, Variable

#: These keep the entries of an index as they are.
_KEEPING = {*COPIES, "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


def _is_index(x: Variable) -> bool:
    """A narrower integer might have wrapped around."""
    return x.aval.dtype in (np.int32, np.uint32, np.int64, np.uint64)


def _is_all(number: int, x: Variable) -> bool:
    while x.equation and x.equation.name in _KEEPING and len(x.equation.operands) == 1:
        x = x.equation.operands[0]
    return x.is_constant and x.known is not None and bool(np.all(np.asarray(x.known) == number))


def _is_false(test: Variable) -> bool:
    """Whether that is known of the `index < 0` by which JAX wraps an index around."""
    if test.equation is None or test.equation.name != "lt":
        return _is_all(0, test)
    index, bound = test.equation.operands
    return _is_all(0, bound) and _counted_axis(index) is not None


def _counted_axis(x: Variable) -> int | None:
    """The axis along which an array counts from 0, if it is constant along all others."""
    equation = x.equation
    if not _is_index(x):
        return None
    if equation is None:
        if not x.is_constant or x.known is None:
            return None
        entries, places = np.asarray(x.known), np.indices(x.shape, sparse=True)
        return next((i for i, each in enumerate(places) if (entries == each).all()), None)
    if equation.name == "iota":
        return equation.eqn.params["dimension"]
    if equation.name in ("add", "mul") and _is_all(equation.name == "mul", equation.operands[0]):
        other = equation.operands[1]  # `arange` of a symbol is `0 + 1 * iota`
        return _counted_axis(other) if other.shape == x.shape else None
    if equation.name == "select_n" and _is_false(equation.operands[0]):
        return _counted_axis(equation.operands[1])
    signature, (old, *others) = axes(equation.eqn), equation.operands or [x]
    if equation.name not in _KEEPING or others or not signature:
        return None
    axis, labels = _counted_axis(old), signature.results[0]
    if axis is None or (label := signature.operands[0][axis]) is None or label not in labels:
        return None
    return labels.index(label) if x.shape[labels.index(label)] == old.shape[axis] else None


def counting_columns(equation: Equation) -> dict[int, int]:
    """The columns of a gather's or scatter's indices that run through a whole axis of its operand.

    Beside each stands the axis of the indices along which it counts.
    """
    (x, indices), indexed = equation.operands[:2], indexed_axes(equation.eqn)
    while (
        indices.equation and indices.equation.name in COPIES and len(indices.equation.operands) == 1
    ):
        indices = indices.equation.operands[0]
    joined, columns = indices.equation, [indices]
    if (
        joined
        and joined.name == "concatenate"
        and joined.eqn.params["dimension"] == len(indices.shape) - 1
    ):
        columns = joined.operands
    if [column.shape[-1] for column in columns] != [1] * len(indexed):
        return {}
    found = enumerate(map(_counted_axis, columns))
    return {i: at for i, at in found if at is not None and indices.shape[at] == x.shape[indexed[i]]}
