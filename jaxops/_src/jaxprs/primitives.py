"""What each of JAX's primitives is: its traits, and which axes of its operands it mixes.

The table names each primitive once, and the sets below it are derived from it. JAX exports only
some of the primitives, so the key is the name; `test_jax_internals.py` fails if JAX changes one.
Primitives that hold a jaxpr are described in `control_flow`.
"""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import partial

from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxops._src.jaxprs import axes as label
from jaxops._src.jaxprs.axes import AxisLabels


class Trait(Flag):
    """A property of a primitive. A primitive that lacks one promises nothing in that respect."""

    NONE = 0
    LINEAR = auto()
    """It is linear in all its float operands together, up to rounding and constant fills."""
    ENTRYWISE = auto()
    """Each entry of the result is linear in the same entry of the operands, on the same device."""
    MOVES = auto()
    """It only moves entries, casts them, and fills in constants."""
    SUMS = auto()
    """It adds entries up, each with a weight of 1."""
    MIXES = auto()
    """An entry of its result can depend on many entries of one operand."""
    PLACING = auto()
    """It only says where an array lies, so on one device it does nothing."""
    PARALLEL = auto()
    """It has one result for each operand, which depends on that operand alone."""
    WITHOUT_POLES = auto()
    """It is finite wherever its operands are, short of an overflow."""
    CLIPS = auto()
    """It clips an operand to bounds."""
    ORDERS = auto()
    """It tells which of two operands is the larger."""
    ZERO_DERIVATIVE = auto()
    """JAX takes its derivative to be zero everywhere."""
    OF_MATRICES = auto()
    """It factorizes or solves with each matrix of a stack, and all its operands are such stacks."""
    READS_BITS = auto()
    """Its result depends on how its operand is stored, so it cannot run in another precision."""
    CHEAP = auto()
    """XLA computes it again inside each kernel that reads it, and stores nothing."""
    BY_ITS_RESULT = auto()
    """Its derivative needs its result, and not its operand."""


_LINEAR, _NO_POLES, _MIXES = Trait.LINEAR, Trait.WITHOUT_POLES, Trait.MIXES
_CHEAP = Trait.CHEAP
_MOVES = Trait.LINEAR | Trait.MOVES
_SUMS = Trait.LINEAR | Trait.SUMS | Trait.MIXES
_ENTRYWISE = Trait.LINEAR | Trait.ENTRYWISE

_Labeller = Callable[[JaxprEqn], AxisLabels | None]

#: Each row has the names of some primitives, the function that labels their axes (or `None` if
#: there is none), and their traits.
_ROWS: list[tuple[str, _Labeller | None, Trait]] = [
    # Elementwise functions.
    ("add add_any neg sub", label.elementwise, _ENTRYWISE | _CHEAP),
    ("complex imag real", label.elementwise, _ENTRYWISE),
    ("convert_element_type", label.elementwise, _ENTRYWISE | _MOVES | _CHEAP),
    ("conj reduce_precision", label.elementwise, _ENTRYWISE | _MOVES),
    ("select_n", label.elementwise, _LINEAR | _CHEAP),
    ("max min", label.elementwise, Trait.CLIPS | _NO_POLES | _CHEAP),
    ("clamp", label.elementwise, Trait.CLIPS | _NO_POLES),
    ("ge gt le lt", label.elementwise, Trait.ORDERS | _CHEAP),
    ("sign", label.elementwise, Trait.ZERO_DERIVATIVE | _CHEAP),
    ("ceil floor round", label.elementwise, Trait.ZERO_DERIVATIVE),
    ("nextafter", label.elementwise, Trait.READS_BITS),
    ("abs mul square", label.elementwise, _NO_POLES | _CHEAP),
    ("exp expm1 logistic tanh", label.elementwise, _NO_POLES | Trait.BY_ITS_RESULT),
    (
        """asinh atan bessel_i0e bessel_i1e cos cosh cospi erf erfc exp2 fma one_minus_square
        polynomial sin sinh sinpi""",
        label.elementwise,
        _NO_POLES,
    ),
    ("and eq integer_pow is_finite ne not or shift_right_logical xor", label.elementwise, _CHEAP),
    ("rsqrt sqrt tan", label.elementwise, Trait.BY_ITS_RESULT),
    (
        """acos acosh acospi asin asinpi atan2 atan2pi atanh atanpi cbrt clz digamma div empty eq_to
        erf_inv exp2m1 fmuladd igamma igamma_grad_a igammac le_to lgamma log log1p log2 log2p1 lt_to
        mulhi philox2x32 philox4x32 platform_index polygamma population_count pow random_fold_in
        random_gamma_grad random_seed regularized_incomplete_beta rem shift_left
        shift_right_arithmetic tanpi threefry2x32 threefry4x32 zeros_like zeta""",
        label.elementwise,
        Trait.NONE,
    ),
    # Copies, which return their operands, at most on other devices or under another name.
    ("copy name xla_metadata_value", label.copy, _MOVES | _ENTRYWISE),
    ("layout_constraint sharding_constraint", label.copy, _MOVES | _ENTRYWISE | Trait.PLACING),
    ("device_put pvary", label.copy, _MOVES | Trait.PARALLEL | Trait.PLACING),
    ("optimization_barrier", label.copy, _MOVES | Trait.PARALLEL),
    ("relayout reshard", label.copy, _MOVES | Trait.PLACING),
    ("create_linear random_clone stage with_memory_space_constraint", label.copy, _MOVES),
    ("stop_gradient", label.copy, Trait.ZERO_DERIVATIVE),
    # Rearrangements.
    ("broadcast_in_dim", label.broadcast, _MOVES | _CHEAP),
    ("slice split", label.in_pieces, _MOVES | _CHEAP),
    ("concatenate tile", label.in_pieces, _MOVES),
    ("dynamic_slice dynamic_update_slice", label.dynamic, _MOVES),
    ("pad", label.pad, _MOVES),
    ("reshape", label.reshape, _MOVES | _CHEAP),
    ("rev", partial(label.along, "dimensions"), _MOVES),
    ("squeeze", partial(label.reduction, "dimensions"), _MOVES | _CHEAP),
    ("stack", label.stack, _MOVES),
    ("transpose", label.transpose, _MOVES | _CHEAP),
    ("unstack", partial(label.reduction, "axis"), _MOVES),
    # Indexing.
    ("gather", label.indexing, _MOVES),
    ("scatter", label.indexing, _MOVES | _MIXES),
    ("scatter-add", label.indexing, _SUMS),
    ("scatter-sub", label.indexing, _LINEAR | _MIXES),
    ("scatter-max scatter-min scatter-mul", label.indexing, _MIXES),
    # Reductions, cumulative reductions and sorting.
    ("reduce_sum", partial(label.reduction, "axes"), _SUMS),
    ("reduce_max reduce_min reduce_prod", partial(label.reduction, "axes"), _MIXES | _NO_POLES),
    ("argmax argmin reduce_and reduce_or reduce_xor", partial(label.reduction, "axes"), _MIXES),
    ("reduce", partial(label.reduction, "dimensions"), _MIXES),
    ("cumsum", partial(label.along, "axis"), _SUMS),
    ("cummax cummin cumprod top_k", partial(label.along, "axis"), _MIXES | _NO_POLES),
    ("cumlogsumexp", partial(label.along, "axis"), _MIXES),
    ("sort", partial(label.along, "dimension"), _MIXES | _NO_POLES),
    ("approx_top_k", partial(label.along, "reduction_dimension"), _MIXES),
    # Windows. The two derivatives of max pooling are linear in their first operand only.
    ("reduce_window_sum", label.window, _SUMS),
    ("reduce_window_max", label.window, _MIXES | _NO_POLES),
    ("reduce_window reduce_window_min select_and_scatter", label.window, _MIXES),
    ("select_and_gather_add", label.window, Trait.MOVES | _NO_POLES),
    ("select_and_scatter_add", label.window, Trait.SUMS | _MIXES | _NO_POLES),
    # Products and linear algebra.
    ("dot_general", label.dot, _MIXES | _NO_POLES),
    ("conv_general_dilated", label.convolution, _MIXES | _NO_POLES),
    ("ragged_dot_general", None, _MIXES),
    ("fft", label.fft, _LINEAR | _MIXES),
    ("cholesky eig eigh geqrf lu qr svd", partial(label.batched, 2), Trait.OF_MATRICES | _MIXES),
    (
        """cholesky_update geqp3 hessenberg householder_product ormqr schur symmetric_product
        tridiagonal""",
        partial(label.batched, 2),
        _MIXES,
    ),
    ("lu_pivots_to_permutation", partial(label.batched, 1), _MIXES),
    ("triangular_solve", label.solve, Trait.OF_MATRICES | _MIXES),
    ("tridiagonal_solve", label.solve, _MIXES),
    # Collectives.
    ("psum psum_invariant", label.collective, _SUMS | Trait.PARALLEL),
    ("ppermute", label.collective, _MOVES | Trait.PARALLEL),
    ("pbroadcast", label.collective, _LINEAR),
    ("pmax pmin", label.collective, _MIXES),
    ("all_gather all_gather_invariant", label.all_gather, _MOVES),
    ("all_to_all", None, _MOVES),
    ("reduce_scatter", None, _SUMS),
    ("axis_index", label.axis_index, Trait.NONE),
    # Casts and collectives for `reduced` and `unreduced` arrays. No device holds an entry of an
    # unreduced array, so they count neither as moving entries nor as summing them.
    (
        """preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast
        vary_unreduced_cast_p""",
        label.copy,
        _LINEAR | Trait.PLACING,
    ),
    ("all_gather_reduced", label.all_gather, _LINEAR),
    ("unreduced_psum", label.collective, _LINEAR | _MIXES),
    ("unreduced_reduce_scatter", None, _LINEAR | _MIXES),
    # Random numbers, bits, positions and effects.
    (
        "random_bits random_gamma random_poisson random_split random_unwrap raw_bits",
        partial(label.batched, 0),
        Trait.NONE,
    ),
    ("random_wrap rng_bit_generator", partial(label.batched, 1), Trait.NONE),
    ("bitcast_convert_type", label.bitcast, Trait.READS_BITS | _CHEAP),
    ("iota", label.iota, _CHEAP),
    (
        "check dce_sink debug_callback debug_print inspect_sharding rng_uniform",
        label.unrelated,
        Trait.NONE,
    ),
    ("io_callback", label.io_callback, Trait.NONE),
]
_TABLE = {name: (labeller, traits) for names, labeller, traits in _ROWS for name in names.split()}

#: The products, each with the operands in which it is linear. Any other operand is a divisor.
PRODUCTS = {
    "mul": (0, 1),
    "div": (0,),
    "dot_general": (0, 1),
    "ragged_dot_general": (0, 1),
    "conv_general_dilated": (0, 1),
    "triangular_solve": (1,),
}


def _having(wanted: Trait) -> frozenset[str]:
    """The names of the primitives that have any of these traits."""
    return frozenset(name for name, (_, traits) in _TABLE.items() if traits & wanted)


def _labelled_by(wanted: _Labeller) -> frozenset[str]:
    return frozenset(name for name, (labeller, _) in _TABLE.items() if labeller is wanted)


ELEMENTWISE = _labelled_by(label.elementwise)
COPIES = _labelled_by(label.copy)
LINEAR = _having(Trait.LINEAR)
ENTRYWISE = _having(Trait.ENTRYWISE)
MOVES = _having(Trait.MOVES)
SUMS = _having(Trait.SUMS)
MIXES = _having(Trait.MIXES)
PLACING = _having(Trait.PLACING)
PARALLEL = _having(Trait.PARALLEL)
WITHOUT_POLES = _having(Trait.WITHOUT_POLES | Trait.LINEAR)
CLIPS = _having(Trait.CLIPS)
ORDERS = _having(Trait.ORDERS)
ZERO_DERIVATIVE = _having(Trait.ZERO_DERIVATIVE)
OF_MATRICES = _having(Trait.OF_MATRICES)
CHEAP = _having(Trait.CHEAP) | COPIES
BY_THEIR_RESULT = _having(Trait.BY_ITS_RESULT)
#: The matrix products and convolutions, which take most of the time of a network.
CONTRACTIONS = _labelled_by(label.dot) | _labelled_by(label.convolution)

#: The primitives that JAX exports. Any other one may be a library's own, such as a kernel.
EXPORTED = frozenset(
    primitive.name
    for module in (primitives, lax, lax.linalg)
    for name, primitive in vars(module).items()
    if name.endswith("_p")
)
#: The primitives that compute the same function in any float dtype, unlike a callback or a kernel.
ANY_PRECISION = (EXPORTED | WITHOUT_POLES | MIXES) - _having(Trait.READS_BITS)


def is_known(eqn: JaxprEqn) -> bool:
    """Whether its primitive is one of JAX's, and not a library's own."""
    return eqn.primitive.name in _TABLE or eqn.primitive.name in EXPORTED


def axes(eqn: JaxprEqn) -> AxisLabels | None:
    """The axes of an equation that holds no jaxpr, or `None` if they are unknown."""
    labeller, _ = _TABLE.get(eqn.primitive.name, (None, None))
    return None if labeller is None else labeller(eqn)


def singular_operands(eqn: JaxprEqn, count: int) -> Sequence[int]:
    """The operands in which an equation may have a pole. An unknown primitive may in all."""
    name = eqn.primitive.name
    if name in WITHOUT_POLES or (name == "integer_pow" and eqn.params["y"] >= 0):
        return ()
    return (1,) if name == "div" else range(count)
