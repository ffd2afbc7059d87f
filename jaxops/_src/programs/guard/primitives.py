"""The groups of JAX's primitives that `guard` tells apart, by name."""

from collections.abc import Sequence
from typing import Any

from jaxops._src.programs import axes

ELEMENTWISE = set(axes.ELEMENTWISE.split())
#: These multiply. Beside each stand the operands in which it is linear; the other is a divisor.
PRODUCTS = {
    "mul": (0, 1),
    "div": (0,),
    "dot_general": (0, 1),
    "ragged_dot_general": (0, 1),
    "conv_general_dilated": (0, 1),
    "triangular_solve": (1,),
}
#: These have a result for each operand, and do not mix them.
PARALLEL = {"device_put", "optimization_barrier", "ppermute", "psum", "psum_invariant", "pvary"}
#: Each entry of the result comes from the same entry of the operands, on the same device.
_COPIES = {
    "conj",
    "convert_element_type",
    "copy",
    "name",
    "reduce_precision",
    "sharding_constraint",
    "layout_constraint",
    "xla_metadata_value",
}
ENTRYWISE = _COPIES | {"add", "add_any", "complex", "imag", "neg", "real", "sub"}
#: These clip, as a custom rule may do to a cotangent.
CLIPS = {"clamp", "max", "min"}
#: These only move entries, and fill in constants.
MOVES = {
    *_COPIES,
    *PARALLEL - {"psum", "psum_invariant"},
    *("all_gather", "all_gather_invariant", "all_to_all", "broadcast_in_dim", "concatenate"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "pad", "reshape", "reshard"),
    *("rev", "scatter", "select_and_gather_add", "slice", "split", "squeeze", "stack", "tile"),
    *("transpose", "unstack"),
}
#: These add entries up, each with a weight of 1.
SUMS = {
    *("cumsum", "psum", "psum_invariant", "reduce_scatter", "reduce_sum", "reduce_window_sum"),
    *("scatter-add", "select_and_scatter_add"),
}
LINEAR = ENTRYWISE | MOVES | SUMS | {"fft", "select_n"}
#: These have no tangent.
STEPS = {"ceil", "floor", "round", "sign", "stop_gradient"}
#: These are finite wherever their operands are, short of an overflow.
WITHOUT_POLES = {
    *LINEAR,
    *CLIPS,
    *("abs", "atan", "conv_general_dilated", "cos", "cosh", "dot_general", "erf", "erfc", "expm1"),
    *("logistic", "mul", "reduce_max", "reduce_min", "sin", "sinh", "sort", "square", "tanh"),
    *("asinh", "bessel_i0e", "bessel_i1e", "cospi", "cummax", "cummin", "cumprod", "fma", "sinpi"),
    *("exp", "exp2", "one_minus_square", "polynomial", "reduce_prod", "reduce_window_max", "top_k"),
}


def singular_operands(eqn: Any, count: int) -> Sequence[int]:
    """The operands in which an equation may have a pole. An unknown primitive may in all."""
    name = eqn.primitive.name
    if name in WITHOUT_POLES or (name == "integer_pow" and eqn.params["y"] >= 0):
        return ()
    return (1,) if name == "div" else range(count)
