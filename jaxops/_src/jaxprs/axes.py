"""Which axes of an equation's operands and results correspond, and which are mixed.

This file has the functions that label axes. The table in `primitives` says which one serves which
primitive.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxops._src.core.arrays import is_static
from jaxops._src.jaxprs.rewriting import Atom

Labels = tuple[Hashable, ...]


class AxisLabels(NamedTuple):
    """A label for each axis of each operand and result, as in an einsum.

    Entry `i` along an axis of a result depends only on entry `i` along the operands' axes with the
    same label, and in the same way for every `i`. An axis of length 1 may be stretched, and a
    result is constant along an axis whose label no operand has.

    The label `None` promises nothing. Such an axis of an operand is mixed, as by a sum or a shift,
    and along such an axis of a result the entries may differ in any way.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    pairwise: bool = False
    """Whether each result depends only on the operand in the same position."""


@dataclass(frozen=True)
class Groups:
    """The label of axes whose entries correspond in so many consecutive blocks, of any length."""

    number: int


@dataclass(frozen=True)
class Period:
    """The label of axes whose entries correspond if their indices are equal modulo a length."""

    length: int
    axis: int


def shape_of(variable: Atom) -> tuple[Any, ...]:
    """The shape of a variable. A token for effects counts as a scalar."""
    return getattr(variable.aval, "shape", ())


def _shapes(variables: Sequence[Atom]) -> list[tuple[Any, ...]]:
    return list(map(shape_of, variables))


def _ranks(variables: Sequence[Atom]) -> list[int]:
    return list(map(len, _shapes(variables)))


def _all_but(rank: int, mixed: Collection[Any]) -> Labels:
    return tuple(None if i in mixed else i for i in range(rank))


def _tuple(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def elementwise(eqn: JaxprEqn) -> AxisLabels:
    """All axes correspond, counted from the last one."""
    rank = max(_ranks(eqn.outvars))
    sides = _ranks(eqn.invars), _ranks(eqn.outvars)
    operands, results = ([tuple(range(rank - n, rank)) for n in side] for side in sides)
    return AxisLabels(operands, results)


def copy(eqn: JaxprEqn) -> AxisLabels:
    """Each result has the axes of the operand in the same position."""
    labels = [tuple(range(rank)) for rank in _ranks(eqn.invars)]
    return AxisLabels(labels, labels, pairwise=True)


def _mixing(eqn: JaxprEqn, mixed: Collection[Any]) -> AxisLabels:
    """Every axis keeps its position, and the given ones are mixed."""
    sides = _ranks(eqn.invars), _ranks(eqn.outvars)
    operands, results = ([_all_but(rank, mixed) for rank in side] for side in sides)
    return AxisLabels(operands, results)


def along(param: str, eqn: JaxprEqn) -> AxisLabels:
    """The primitive mixes the axes that this parameter names, and keeps them."""
    rank = _ranks(eqn.invars)[0]
    return _mixing(eqn, [axis % rank for axis in _tuple(eqn.params.get(param, -1))])


def reduction(param: str, eqn: JaxprEqn) -> AxisLabels:
    """The primitive mixes the axes that this parameter names, and drops them."""
    operands = _mixing(eqn, _tuple(eqn.params[param])).operands
    kept = tuple(label for label in operands[0] if label is not None)
    return AxisLabels(operands, [kept] * len(eqn.outvars))


def batched(core_rank: int, eqn: JaxprEqn) -> AxisLabels:
    """The last `core_rank` axes of the first operand are mixed; all share the others."""
    ranks = _ranks([*eqn.invars, *eqn.outvars])
    return _mixing(eqn, range(ranks[0] - core_rank, max(ranks)))


def solve(eqn: JaxprEqn) -> AxisLabels:
    """The last operand holds right-hand sides, each of which is solved by itself."""
    batch = tuple(range(_ranks(eqn.outvars)[0] - 2))
    sides = (*batch, None, "side") if eqn.params.get("left_side", True) else (*batch, "side", None)
    matrices = [batch + (None,) * (rank - len(batch)) for rank in _ranks(eqn.invars[:-1])]
    return AxisLabels([*matrices, sides], [sides])


def fft(eqn: JaxprEqn) -> AxisLabels:
    """The transformed axes are the last ones."""
    return batched(len(eqn.params["fft_lengths"]), eqn)


def bitcast(eqn: JaxprEqn) -> AxisLabels:
    """A cast between dtypes of different sizes adds or drops a last axis."""
    ranks = _ranks([*eqn.invars, *eqn.outvars])
    return _mixing(eqn, range(min(ranks), max(ranks)))


def dynamic(eqn: JaxprEqn) -> AxisLabels:
    """A dynamic slice or update leaves an axis alone if all arrays have the whole of it."""
    lengths = zip(*filter(None, _shapes([*eqn.invars, *eqn.outvars])), strict=True)
    return _mixing(eqn, [i for i, each in enumerate(lengths) if len(set(each)) > 1])


def in_pieces(eqn: JaxprEqn) -> AxisLabels:
    """An axis that is cut or joined at multiples of some length keeps its indices modulo that."""
    starts, strides = eqn.params.get("start_indices"), eqn.params.get("strides")

    def label(axis: int, lengths: Sequence[Any]) -> Hashable:
        if len(set(lengths)) == 1:
            return axis
        cuts = [*lengths, starts[axis] if starts else 0]
        if not is_static(*cuts) or (strides and strides[axis] != 1) or math.gcd(*cuts) < 2:
            return None
        return Period(math.gcd(*cuts), axis)

    each = enumerate(zip(*_shapes([*eqn.invars, *eqn.outvars]), strict=True))
    labels = tuple(label(*pair) for pair in each)
    return AxisLabels([labels] * len(eqn.invars), [labels] * len(eqn.outvars))


def pad(eqn: JaxprEqn) -> AxisLabels:
    """A padded axis is shifted, which counts as mixed."""
    return _mixing(eqn, [i for i, pads in enumerate(eqn.params["padding_config"]) if any(pads)])


def window(eqn: JaxprEqn) -> AxisLabels:
    """An axis is mixed unless its window, strides and padding are all trivial."""
    names = "window_dimensions", "window_strides", "base_dilation"
    factors = zip(*(eqn.params[name] for name in names if name in eqn.params), strict=True)
    each = enumerate(zip(factors, eqn.params["padding"], strict=True))
    return _mixing(eqn, [i for i, (sizes, pads) in each if set(sizes) != {1} or any(pads)])


def stack(eqn: JaxprEqn) -> AxisLabels:
    """The new axis corresponds to no axis of the operands."""
    result = _all_but(_ranks(eqn.outvars)[0], [eqn.params["axis"]])
    return AxisLabels([tuple(x for x in result if x is not None)] * len(eqn.invars), [result])


def transpose(eqn: JaxprEqn) -> AxisLabels:
    """The labels are permuted."""
    order = tuple(eqn.params["permutation"])
    return AxisLabels([tuple(range(len(order)))], [order])


def broadcast(eqn: JaxprEqn) -> AxisLabels:
    """The result is constant along its new axes."""
    places = tuple(eqn.params["broadcast_dimensions"])
    return AxisLabels([places], [tuple(range(_ranks(eqn.outvars)[0]))])


def reshape(eqn: JaxprEqn) -> AxisLabels:
    """An axis survives if it keeps its length and the number of entries before it."""

    def labels(shape: Sequence[Any]) -> list[Hashable]:
        return [None if n == 1 else (math.prod(shape[:i]), n) for i, n in enumerate(shape)]

    old, new = _shapes([*eqn.invars, *eqn.outvars])
    order = list(eqn.params["dimensions"] or range(len(old)))
    before, after = labels([old[i] for i in order]), labels(new)
    before = [before[order.index(i)] for i in range(len(old))]
    operand, result = (
        tuple(x if x in before and x in after else None for x in side) for side in (before, after)
    )
    return AxisLabels([operand], [result])


def iota(eqn: JaxprEqn) -> AxisLabels:
    """The entries differ along one axis, and are constant along the others."""
    return _mixing(eqn, [eqn.params["dimension"]])


def unrelated(eqn: JaxprEqn) -> AxisLabels:
    """No axis corresponds to any other."""
    return _mixing(eqn, range(max(_ranks([*eqn.invars, *eqn.outvars]), default=0)))


def io_callback(eqn: JaxprEqn) -> AxisLabels | None:
    """A callback that returns nothing can change nothing. Of any other, nothing is known."""
    return None if eqn.outvars else unrelated(eqn)


def dot(eqn: JaxprEqn) -> AxisLabels:
    """The contracted axes are mixed, and each other axis goes to the result."""
    summed, batch = eqn.params["dimension_numbers"]
    result: list[Hashable] = list(range(len(batch[0])))
    operands = []
    for side, rank in enumerate(_ranks(eqn.invars)):
        free = {i: (side, i) for i in range(rank) if i not in (*summed[side], *batch[side])}
        labels = {axis: label for label, axis in enumerate(batch[side])} | free
        operands.append(tuple(map(labels.get, range(rank))))
        result += free.values()
    return AxisLabels(operands, [tuple(result)])


def convolution(eqn: JaxprEqn) -> AxisLabels:
    """The batch and the output features correspond. A `vmap` over both operands makes groups."""
    params, places = eqn.params, eqn.params["dimension_numbers"]
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    groups = Groups(by_feature * by_batch) if by_feature * by_batch > 1 else None
    batch, output = "batch" if by_batch == 1 else None, groups or "output"
    image = [batch or groups, groups if by_feature > 1 else None]
    kernel = [_shapes(eqn.invars)[1][i] for i in places.rhs_spec[2:]]
    factors = zip(kernel, params["window_strides"], params["lhs_dilation"], strict=True)
    each = enumerate(zip(factors, params["padding"], strict=True))
    spatial = [None if set(sizes) != {1} or any(pads) else i for i, (sizes, pads) in each]
    labels: list[Labels] = [
        (*image, *spatial),
        (output, None, *[None] * len(spatial)),
        (batch, output, *spatial),
    ]
    *operands, result = (
        tuple(found[order.index(i)] for i in range(len(order)))
        for found, order in zip(labels, places, strict=True)
    )
    return AxisLabels(operands, [result])


def indexed_axes(eqn: JaxprEqn) -> Sequence[int]:
    """For each column of the indices of a gather or scatter, the operand's axis that it indexes."""
    numbers = eqn.params["dimension_numbers"]
    is_gather = eqn.primitive.name == "gather"
    return numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims


def indexing(eqn: JaxprEqn, aranges: Mapping[int, int] | None = None) -> AxisLabels:
    """The axes of a gather or scatter.

    `aranges` maps an axis of the operand to one of the indices, if its index only counts along
    that one. So the first axis of `x` in `x[arange(n), y]` can be read as a batch axis.
    """
    numbers, is_gather = eqn.params["dimension_numbers"], eqn.primitive.name == "gather"
    window_axes, dropped, _, batch, index_batch = numbers
    shape, index_shape, slices = _shapes([*eqn.invars, *eqn.outvars])[:3]
    spanned = [i for i in range(len(shape)) if i not in (*dropped, *batch)]
    window = dict(zip(window_axes, spanned, strict=True))
    whole = {i: ("whole", i) for at, i in window.items() if slices[at] == shape[i]}
    sliced = [i for at, i in window.items() if slices[at] != 1]
    counted = {i: at for i, at in (aranges or {}).items() if i not in sliced}
    labels = whole | counted | dict(zip(batch, index_batch, strict=True))
    operand, places = tuple(map(labels.get, range(len(shape)))), range(len(index_shape) - 1)
    remaining = iter(places)
    of_slices = tuple(
        whole.get(window[i]) if i in window else next(remaining) for i in range(len(slices))
    )
    if is_gather:
        return AxisLabels([operand, (*places, None)], [of_slices])
    index, updates = (
        tuple(x if x in operand else None for x in side) for side in ((*places, None), of_slices)
    )
    return AxisLabels([operand, index, updates], [operand])


def collective(eqn: JaxprEqn) -> AxisLabels:
    """The primitive mixes along named axes, and after a named `vmap` along positional ones."""
    names = _tuple(eqn.params.get("axes", eqn.params.get("axis_name")))
    is_positional = any(isinstance(name, int) for name in names)  # as after a `vmap` with a name
    return reduction("axes", eqn) if is_positional else copy(eqn)


def axis_index(eqn: JaxprEqn) -> AxisLabels:
    """The result differs along a named axis."""
    return AxisLabels([], [()])


def all_gather(eqn: JaxprEqn) -> AxisLabels:
    """The named axis goes into one axis of the result."""
    result = _all_but(_ranks(eqn.outvars)[0], [eqn.params["all_gather_dimension"]])
    operand = result if eqn.params["tiled"] else tuple(x for x in result if x is not None)
    return AxisLabels([operand], [result])
