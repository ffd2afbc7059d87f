"""Which axes of an equation's operands and results correspond, and which are mixed."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jaxops._src.core.arrays import is_static

Labels = tuple[Hashable, ...]


class Axes(NamedTuple):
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
    """Whether each result depends only on the operand in the same place."""
    across: Labels = ()
    """The named axes, such as those of a mesh, along which it mixes."""


@dataclass(frozen=True)
class Groups:
    """The label of axes whose entries correspond in so many consecutive blocks, of any length."""

    number: int


@dataclass(frozen=True)
class Period:
    """The label of axes whose entries correspond if their indices are equal modulo a length."""

    length: int
    axis: int


def shape_of(variable: Any) -> tuple[Any, ...]:
    """That of a jaxpr's variable. A token for effects counts as a scalar."""
    return getattr(variable.aval, "shape", ())


def _shapes(variables: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(map(shape_of, variables))


def _ranks(variables: Sequence[Any]) -> list[int]:
    return list(map(len, _shapes(variables)))


def _all_but(rank: int, mixed: Collection[Any]) -> Labels:
    return tuple(None if i in mixed else i for i in range(rank))


def _tuple(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def _elementwise(eqn: Any) -> Axes:
    rank = max(_ranks(eqn.outvars))
    sides = _ranks(eqn.invars), _ranks(eqn.outvars)
    operands, results = ([tuple(range(rank - n, rank)) for n in side] for side in sides)
    return Axes(operands, results)


def _pairwise(eqn: Any) -> Axes:
    labels = [tuple(range(rank)) for rank in _ranks(eqn.invars)]
    return Axes(labels, labels, pairwise=True)


def _mixing(eqn: Any, mixed: Collection[Any]) -> Axes:
    """The axes stay in their places, and some of them are mixed."""
    sides = _ranks(eqn.invars), _ranks(eqn.outvars)
    operands, results = ([_all_but(rank, mixed) for rank in side] for side in sides)
    return Axes(operands, results)


def _along(param: str, eqn: Any) -> Axes:
    rank = _ranks(eqn.invars)[0]
    return _mixing(eqn, [axis % rank for axis in _tuple(eqn.params.get(param, -1))])


def _reduction(param: str, eqn: Any) -> Axes:
    operands = _mixing(eqn, _tuple(eqn.params[param])).operands
    kept = tuple(label for label in operands[0] if label is not None)
    return Axes(operands, [kept] * len(eqn.outvars))


def _batched(core_rank: int, eqn: Any) -> Axes:
    """The first operand has so many axes of its own, after the batch axes that all share."""
    ranks = _ranks([*eqn.invars, *eqn.outvars])
    return _mixing(eqn, range(ranks[0] - core_rank, max(ranks)))


def _solve(eqn: Any) -> Axes:
    """The last operand holds right-hand sides, each of which is solved by itself."""
    batch = tuple(range(_ranks(eqn.outvars)[0] - 2))
    sides = (*batch, None, "side") if eqn.params.get("left_side", True) else (*batch, "side", None)
    matrices = [batch + (None,) * (rank - len(batch)) for rank in _ranks(eqn.invars[:-1])]
    return Axes([*matrices, sides], [sides])


def _fft(eqn: Any) -> Axes:
    return _batched(len(eqn.params["fft_lengths"]), eqn)


def _bitcast(eqn: Any) -> Axes:
    ranks = _ranks([*eqn.invars, *eqn.outvars])
    return _mixing(eqn, range(min(ranks), max(ranks)))


def _dynamic(eqn: Any) -> Axes:
    """A slice or an update leaves an axis alone if all arrays have the whole of it."""
    lengths = zip(*filter(None, _shapes([*eqn.invars, *eqn.outvars])), strict=True)
    return _mixing(eqn, [i for i, each in enumerate(lengths) if len(set(each)) > 1])


def _in_pieces(eqn: Any) -> Axes:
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
    return Axes([labels] * len(eqn.invars), [labels] * len(eqn.outvars))


def _pad(eqn: Any) -> Axes:
    return _mixing(eqn, [i for i, pads in enumerate(eqn.params["padding_config"]) if any(pads)])


def _window(eqn: Any) -> Axes:
    names = "window_dimensions", "window_strides", "base_dilation"
    steps = zip(*(eqn.params[name] for name in names if name in eqn.params), strict=True)
    each = enumerate(zip(steps, eqn.params["padding"], strict=True))
    return _mixing(eqn, [i for i, (sizes, pads) in each if set(sizes) != {1} or any(pads)])


def _stack(eqn: Any) -> Axes:
    result = _all_but(_ranks(eqn.outvars)[0], [eqn.params["axis"]])
    return Axes([tuple(x for x in result if x is not None)] * len(eqn.invars), [result])


def _transpose(eqn: Any) -> Axes:
    order = tuple(eqn.params["permutation"])
    return Axes([tuple(range(len(order)))], [order])


def _broadcast(eqn: Any) -> Axes:
    places = tuple(eqn.params["broadcast_dimensions"])
    return Axes([places], [tuple(range(_ranks(eqn.outvars)[0]))])


def _reshape(eqn: Any) -> Axes:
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
    return Axes([operand], [result])


def _iota(eqn: Any) -> Axes:
    return _mixing(eqn, [eqn.params["dimension"]])


def _unrelated(eqn: Any) -> Axes:
    return _mixing(eqn, range(max(_ranks([*eqn.invars, *eqn.outvars]), default=0)))


def _io_callback(eqn: Any) -> Axes | None:
    """One that returns nothing can change nothing."""
    return None if eqn.outvars else _unrelated(eqn)


def _dot(eqn: Any) -> Axes:
    summed, batch = eqn.params["dimension_numbers"]
    result: list[Hashable] = list(range(len(batch[0])))
    operands = []
    for side, rank in enumerate(_ranks(eqn.invars)):
        free = {i: (side, i) for i in range(rank) if i not in (*summed[side], *batch[side])}
        labels = {axis: label for label, axis in enumerate(batch[side])} | free
        operands.append(tuple(map(labels.get, range(rank))))
        result += free.values()
    return Axes(operands, [tuple(result)])


def _convolution(eqn: Any) -> Axes:
    """A `vmap` over both operands makes its lanes the groups."""
    params, places = eqn.params, eqn.params["dimension_numbers"]
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    groups = Groups(by_feature * by_batch) if by_feature * by_batch > 1 else None
    batch, output = "batch" if by_batch == 1 else None, groups or "output"
    image = [batch or groups, groups if by_feature > 1 else None]
    window = [_shapes(eqn.invars)[1][i] for i in places.rhs_spec[2:]]
    steps = zip(window, params["window_strides"], params["lhs_dilation"], strict=True)
    each = enumerate(zip(steps, params["padding"], strict=True))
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
    return Axes(operands, [result])


def indexed_axes(eqn: Any) -> Sequence[int]:
    """For each column of the indices of a gather or scatter, the operand's axis that it indexes."""
    numbers = eqn.params["dimension_numbers"]
    is_gather = eqn.primitive.name == "gather"
    return numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims


def indexing(eqn: Any, aranges: Mapping[int, int] | None = None) -> Axes:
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
    wide = [i for at, i in window.items() if slices[at] != 1]
    counted = {i: at for i, at in (aranges or {}).items() if i not in wide}
    labels = whole | counted | dict(zip(batch, index_batch, strict=True))
    operand, places = tuple(map(labels.get, range(len(shape)))), range(len(index_shape) - 1)
    remaining = iter(places)
    of_slices = tuple(
        whole.get(window[i]) if i in window else next(remaining) for i in range(len(slices))
    )
    if is_gather:
        return Axes([operand, (*places, None)], [of_slices])
    index, updates = (
        tuple(x if x in operand else None for x in side) for side in ((*places, None), of_slices)
    )
    return Axes([operand, index, updates], [operand])


def _collective(eqn: Any) -> Axes:
    names = _tuple(eqn.params.get("axes", eqn.params.get("axis_name")))
    is_positional = any(isinstance(name, int) for name in names)  # as after a `vmap` with a name
    return (_reduction("axes", eqn) if is_positional else _pairwise(eqn))._replace(across=names)


def _axis_index(eqn: Any) -> Axes:
    return Axes([], [()], across=_tuple(eqn.params["axis_name"]))


def _all_gather(eqn: Any) -> Axes:
    result = _all_but(_ranks(eqn.outvars)[0], [eqn.params["all_gather_dimension"]])
    operand = result if eqn.params["tiled"] else tuple(x for x in result if x is not None)
    return Axes([operand], [result], across=_tuple(eqn.params["axis_name"]))


#: The primitives that return their operands, at most on other devices or under another name.
COPIES = """copy create_linear device_put layout_constraint name optimization_barrier pvary
    random_clone reduced_vary_cast reduced_vary_cast_p preduced relayout reshard sharding_constraint
    stage stop_gradient vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint
    xla_metadata_value"""

ELEMENTWISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh
    cospi digamma div empty eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
    igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or philox2x32
    philox4x32 platform_index polygamma polynomial population_count pow random_fold_in
    random_gamma_grad random_seed real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    sub tan tanh tanpi threefry2x32 threefry4x32 xor zeros_like zeta"""

_TABLE: dict[str, Callable[[Any], Axes | None]] = {
    ELEMENTWISE: _elementwise,
    COPIES: _pairwise,
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor": (
        partial(_reduction, "axes")
    ),
    "reduce squeeze": partial(_reduction, "dimensions"),
    "unstack": partial(_reduction, "axis"),
    "cumlogsumexp cummax cummin cumprod cumsum top_k": partial(_along, "axis"),
    "sort": partial(_along, "dimension"),
    "rev": partial(_along, "dimensions"),
    "approx_top_k": partial(_along, "reduction_dimension"),
    "random_bits random_gamma random_poisson random_split random_unwrap raw_bits": partial(
        _batched, 0
    ),
    "lu_pivots_to_permutation random_wrap rng_bit_generator": partial(_batched, 1),
    """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr
    schur svd symmetric_product tridiagonal""": partial(_batched, 2),
    "triangular_solve tridiagonal_solve": _solve,
    "fft": _fft,
    "bitcast_convert_type": _bitcast,
    "dynamic_slice dynamic_update_slice": _dynamic,
    "concatenate slice split tile": _in_pieces,
    "pad": _pad,
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add""": _window,
    "stack": _stack,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "iota": _iota,
    "check dce_sink debug_callback debug_print inspect_sharding rng_uniform": _unrelated,
    "io_callback": _io_callback,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": indexing,
    "pbroadcast pmax pmin ppermute psum psum_invariant unreduced_psum": _collective,
    "axis_index": _axis_index,
    "all_gather all_gather_invariant all_gather_reduced": _all_gather,
}
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}


def axes(eqn: Any) -> Axes | None:
    """The axes of an equation without `subprograms`, or `None` if they are unknown."""
    rule = _RULES.get(eqn.primitive.name)
    return None if rule is None else rule(eqn)
