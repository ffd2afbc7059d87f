"""How the results of one primitive depend on the rows, given how its operands do."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxops._src.core.arrays import is_static
from jaxops._src.programs.axes import COPIES, Axes, Groups, Period, indexed_axes, indexing, shape_of
from jaxops._src.programs.dependence import Cause, Dependence, Digit, Fault, Path, combined, varying

_Dependences = Sequence[Dependence]
_COPIES = frozenset(COPIES.split())
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_RANDOM = ("random_", "raw_bits", "rng_")


def device_axis(name: Hashable) -> Hashable:
    """The `Digit.axis` of a mesh's axis."""
    return "devices", name


def propagate(
    signature: Axes, operands: _Dependences, path: Path, allowed: Cause | None
) -> _Dependences:
    """For the last equation of the path, which has these axes."""
    eqn = path[-1]
    name = eqn.primitive.name
    if (known := _index_arithmetic(eqn, operands)) is not None:
        return known
    if name == "reshape" and is_static(*(shape := shape_of(eqn.invars[0]))):
        order = eqn.params["dimensions"] or range(len(shape))
        x = operands[0].renamed({axis: i for i, axis in enumerate(order)})
        return [x.reshaped([shape[i] for i in order], shape_of(eqn.outvars[0]), path)]
    if name == "axis_index":  # only the overlap of such digits matters, and not their size
        digits = (Digit(device_axis(each), 1, None) for each in signature.across)
        return [Dependence(varies=dict.fromkeys(digits, Cause.POSITION))]
    if name == "gather" or name.startswith("scatter"):
        signature, operands = _without_aranges(operands, path, allowed)
    if name == "dynamic_slice":
        operands = _sliced_by_turn(eqn, operands)
    results = [_result(signature, i, operands, path, allowed) for i in range(len(eqn.outvars))]
    if name == "iota" and _is_index(eqn.outvars[0]):
        return [results[0]._replace(counts=next(iter(results[0].varies), None))]
    if name == "concatenate" and _joins_columns(eqn):
        return [results[0]._replace(columns=tuple(operands))]
    return results


def _result(
    signature: Axes, i: int, operands: _Dependences, path: Path, allowed: Cause | None
) -> Dependence:
    eqn, labels = path[-1], signature.results[i]
    name, shape = eqn.primitive.name, shape_of(eqn.outvars[i])

    def moved(k: int) -> Dependence:
        def move(digit: Digit) -> list[Digit] | None:
            if not isinstance(digit.axis, int):
                return None if digit.axis in map(device_axis, signature.across) else [digit]
            label = signature.operands[k][digit.axis]
            if label is None or label not in labels:
                return None
            axis = labels.index(label)
            stride = _stride(digit, label, shape_of(eqn.invars[k])[digit.axis], shape[axis])
            if stride is None:
                return None if operands[k].row else [Digit(axis, 1, shape[axis])]
            return [Digit(axis, stride, digit.size)]

        return operands[k].moved(move, path)

    parts = [moved(k) for k in ([i] if signature.pairwise else range(len(operands)))]
    if name in _MOVES:
        return parts[0]
    is_noise = name.startswith(_RANDOM) or any(Cause.NOISE in x.varies.values() for x in operands)
    cause = Cause.NOISE if is_noise else Cause.POSITION
    new = varying(shape, cause, [axis for axis, label in enumerate(labels) if label is None])
    for axis, label in enumerate(labels):
        if isinstance(label, Groups):
            new[Digit(axis, 1, shape[axis] // label.number)] = cause
        elif isinstance(label, Period) and name != "tile":
            new[Digit(axis, label.length, shape[axis] // label.length)] = cause
    new = {digit: cause for digit in new if digit.size != 1}
    found = combined([*parts, Dependence(varies=new)], path, allowed)
    if name.startswith(_RANDOM) and found.fault == Fault(Cause.MIXED, path):
        return Dependence(fault=Fault(Cause.NOISE, path))
    return found


def _stride(digit: Digit, label: Hashable, old_length: Any, new_length: Any) -> Any:
    """A digit's stride along the result's axis with the same label, or `None` if it is mixed."""
    if isinstance(label, Groups):
        groups, rest = divmod(digit.stride * label.number, old_length)
        return None if rest else groups * new_length // label.number
    if isinstance(label, Period) and label.length % (digit.stride * digit.size):
        return None
    return digit.stride


# The rest recognises `x[arange(n), y]`, in which each row takes an entry of its own.


def _is_index(variable: Any) -> bool:
    dtype = variable.aval.dtype
    return bool(jnp.issubdtype(dtype, jnp.integer)) and dtype.itemsize >= 4


def _index_arithmetic(eqn: Any, operands: _Dependences) -> _Dependences | None:
    """The results of the steps that leave an index as it is, unless it is negative."""
    name = eqn.primitive.name
    if name in _COPIES or (name == "convert_element_type" and _is_index(eqn.outvars[0])):
        return operands
    if name == "lt" and operands[1].is_zero and (operands[0].counts or operands[0].is_zero):
        return [Dependence(is_zero=True)]
    if name == "select_n" and operands[0].is_zero:
        return [operands[1]]
    return None


def _joins_columns(eqn: Any) -> bool:
    shapes = list(map(shape_of, eqn.invars))
    is_last = eqn.params["dimension"] == len(shapes[0]) - 1
    return is_last and _is_index(eqn.outvars[0]) and all(shape[-1] == 1 for shape in shapes)


def _without_aranges(
    operands: _Dependences, path: Path, allowed: Cause | None
) -> tuple[Axes, _Dependences]:
    """A gather or scatter, with batch axes in the place of the indices that only count."""
    eqn, (x, index, *updates) = path[-1], operands
    shape, indexed = shape_of(eqn.invars[0]), indexed_axes(eqn)
    columns = index.columns or [index] * (len(indexed) == 1)
    aranges: dict[int, int] = {}
    for axis, column in zip(indexed, columns, strict=False):
        along, _, length = column.counts or (None, None, None)
        if isinstance(along, int) and length == shape[axis] and along not in aranges.values():
            aranges[axis] = along
    signature = indexing(eqn, aranges)
    taken = [axis for axis, along in aranges.items() if signature.operands[0][axis] == along]
    if taken:
        rest = [column for axis, column in zip(indexed, columns, strict=True) if axis not in taken]
        index = combined(rest, path, allowed)
    return signature, [x, index, *updates]


def _sliced_by_turn(eqn: Any, operands: _Dependences) -> _Dependences:
    """In a loop over `arange(n)`, `x[i]` is the row of this turn, as if `x` were scanned."""
    x, *starts = operands
    sizes = zip(starts, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), strict=True)
    for axis, (start, length, size) in enumerate(sizes):
        turn, taken = start.counts, [digit.axis for digit in (*x.row, *x.varies)]
        if turn and (turn.size, size) == (length, 1) and turn.axis not in taken:
            x, starts[axis] = x.renamed({axis: turn.axis}), Dependence()
    return [x, *starts]
