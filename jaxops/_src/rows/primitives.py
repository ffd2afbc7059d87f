"""How a primitive makes one row of its result: mostly by the same primitive on smaller operands."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.sharding import vary
from jaxops._src.jaxprs.axes import AxisLabels, Groups, indexed_axes, indexing
from jaxops._src.jaxprs.primitives import COPIES, PLACING, axes
from jaxops._src.rows import views
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.indices import counting_columns
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.program import Arrays, Part, Rule
from jaxops._src.rows.views import Digit, View


class Formula(NamedTuple):
    """How a part is computed from others."""

    fun: Callable[..., Array]
    operands: Sequence[Part]


class PrimitiveRule(Rule):
    """The rule of an equation that holds no control flow."""

    def __init__(self, equation: Equation) -> None:
        self._formula = functools.cache(functools.partial(_formula, equation))

    def needs(self, part: Part) -> Sequence[Part]:
        """See `Rule`."""
        return self._formula(part).operands

    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """See `Rule`. The compiler merges the copies of an equation that has several results."""
        return [fun(*(given[x] for x in operands)) for fun, operands in map(self._formula, parts)]


def bind(equation: Equation, operands: Sequence[Array], **changes: Any) -> list[Array]:
    """An equation on operands of other shapes. Whoever runs the rows decides where they lie."""
    primitive, params = equation.eqn.primitive, equation.eqn.params | changes
    if equation.name == "pvary":
        return [vary(x, params["axes"]) for x in operands]
    if equation.name in PLACING:
        return list(operands)
    params |= {name: None for name in ("sharding", "out_sharding") if name in params}
    if "vmap_method" in params:  # a callback gets the operands that it was written for
        params["vmap_method"] = "sequential"
    if "slice_sizes" in params:
        lengths = zip(
            params["slice_sizes"], equation.operands[0].shape, jnp.shape(operands[0]), strict=True
        )
        params["slice_sizes"] = tuple(new if size == old else size for size, old, new in lengths)
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def draws_other_noise(eqn: JaxprEqn) -> bool:
    """Whether it draws from a key that is not of the default kind. `vmap` changes that noise."""
    name, dtypes = eqn.primitive.name, (getattr(v.aval, "dtype", bool) for v in eqn.invars)
    if not name.startswith("random_") or name in ("random_clone", "random_unwrap"):
        return name == "rng_bit_generator"
    keys = (x for x in dtypes if jnp.issubdtype(x, jax.dtypes.prng_key))
    return any(x != jax.random.key_dtype("threefry2x32") for x in keys)


def _formula(equation: Equation, part: Part) -> Formula:
    (variable, view), name, params = part, equation.name, equation.eqn.params
    result, operands = equation.results.index(variable), equation.operands
    if name == "sharding_constraint":
        return Formula(functools.partial(_constrained, params, view), [Part(operands[0], view)])
    if name in COPIES:  # each result depends on its own operand alone
        return Formula(lambda x: bind(equation, [x])[0], [Part(operands[result], view)])
    if view is None:
        return Formula(lambda *xs: bind(equation, xs)[result], [Part(x, None) for x in operands])
    if draws_other_noise(equation.eqn):
        raise Obstacle(Reason.NOISE)
    if name in ("slice", "split"):
        bounds = _bounds(equation, result)
        own, bounds = views.before_slice(view, bounds, variable.shape, operands[0].shape)
        return Formula(lambda x: lax.slice(x, *zip(*bounds, strict=True)), [Part(operands[0], own)])
    if name == "reshape":
        own = views.before_reshape(view, variable.shape, operands[0].shape)
        return Formula(lambda x: x.reshape(part.shape), [Part(operands[0], own)])
    if name == "iota" and view.on(params["dimension"]):
        return _iota(part, view, params["dimension"])
    if name == "concatenate" and len(operands) > 1:
        axis = params["dimension"]
        if digit := views.highest_digit(view, axis, variable.shape[axis]):
            return _concatenation(operands, view, digit)
    if name == "gather" or name.startswith("scatter"):
        return _indexing(equation, part, view)

    if (signature := axes(equation.eqn)) is None:
        raise Obstacle(Reason.UNKNOWN)
    parts = _by_labels(equation, signature, part, view)
    if signature.pairwise:  # the other operands only pass through
        return Formula(lambda x: bind(equation, [x])[0], [parts[result]])
    if name == "dot_general":
        return Formula(lambda *xs: _product(equation, xs).reshape(part.shape), parts)
    changes: dict[str, Any] = {}
    if name in ("broadcast_in_dim", "empty", "iota"):
        changes = {"shape": part.shape}
    elif name == "conv_general_dilated":
        labels = signature.results[0]
        groups = math.prod(x.size for x in view.digits if isinstance(labels[x.axis], Groups))
        counts = "feature_group_count", "batch_group_count"
        changes = {key: max(1, params[key] // groups) for key in counts}
    return Formula(lambda *xs: bind(equation, xs, **changes)[result], parts)


def _constrained(params: dict[str, Any], view: View | None, x: Array) -> Array:
    """Keeps what a sharding constraint says about the axes within a row, such as its classes."""
    sharding = params["sharding"]
    is_automatic = isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto
    if not is_automatic or jax.sharding.get_abstract_mesh().manual_axes:
        return x
    kept = {i: own for i, own in enumerate(sharding.spec) if own and not (view and view.on(i))}
    spec = jax.P(*(kept.get(i, jax.P.UNCONSTRAINED) for i in range(jnp.ndim(x))))
    return lax.with_sharding_constraint(x, sharding.update(spec=spec)) if kept else x


def _product(equation: Equation, operands: Sequence[Array]) -> Array:
    """Without the free axes of length 1. With them XLA:CPU would transpose each chunk."""
    summed, batch = equation.eqn.params["dimension_numbers"]
    squeezed, kept = [], []
    for side, x in enumerate(operands):
        own = [i for i, n in enumerate(x.shape) if n != 1 or i in (*summed[side], *batch[side])]
        squeezed.append(x.reshape([x.shape[i] for i in own]))
        kept.append(own)
    numbers = tuple(
        tuple(tuple(map(own.index, axes)) for own, axes in zip(kept, pair, strict=True))
        for pair in (summed, batch)
    )
    return bind(equation, squeezed, dimension_numbers=numbers)[0]


def _by_labels(equation: Equation, signature: AxisLabels, part: Part, view: View) -> list[Part]:
    labels = signature.results[equation.results.index(part.variable)]
    if any(labels[x.axis] is None for x in view.digits):
        raise Obstacle
    return [
        Part(x, views.by_labels(view, labels, part.variable.shape, own, x.shape))
        for x, own in zip(equation.operands, signature.operands, strict=True)
    ]


def _bounds(equation: Equation, result: int) -> list[views.Bounds]:
    params, shape = equation.eqn.params, equation.operands[0].shape
    if equation.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return list(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
    lengths = [y.shape[params["axis"]] for y in equation.results]
    start, stop = sum(lengths[:result]), sum(lengths[: result + 1])
    return [(start, stop, 1) if i == params["axis"] else (0, n, 1) for i, n in enumerate(shape)]


class Positions(Variable):
    """An `arange`, whose rows tell a row program where it is."""

    def read(self, arrays: Any) -> Array:
        """It needs no other array."""
        return jnp.arange(self.size, dtype=self.aval.dtype)


@functools.lru_cache(maxsize=64)
def _positions(size: int) -> Positions:
    """All programs share it, so that a loop gets it once."""
    return Positions(jax.core.ShapedArray((size,), np.dtype(np.int32)), is_constant=True)


def _digit_of_row(view: View, digit: Digit) -> Part:
    """The part that holds one of the row's digits, in the shape `(1,)`."""
    own = [Digit(0, 1, x.size) if x == digit else None for x in view.digits]
    return Part(_positions(digit.size), views.repeated(view, own))


def _iota(part: Part, view: View, axis: int) -> Formula:
    """Puts the row's digits in among those of each entry's index within the row."""
    digits, dtype = view.on(axis), part.variable.aval.dtype

    def indices(*values: Array) -> Array:
        index = lax.iota(np.int64 if dtype.itemsize == 8 else np.int32, part.shape[axis])
        for (_, stride, size), value in zip(digits, values, strict=True):
            index = (index // stride * size + value) * stride + index % stride
        return lax.broadcast_in_dim(index.astype(dtype), part.shape, [axis])

    def whole_index(value: Array) -> Array:
        return lax.broadcast_in_dim(value.astype(dtype), part.shape, [axis])

    is_whole = len(digits) == 1 and part.shape[axis] == 1
    return Formula(whole_index if is_whole else indices, [_digit_of_row(view, x) for x in digits])


def _concatenation(operands: Sequence[Variable], view: View, digit: Digit) -> Formula:
    """Along the rows. Each row is computed from every operand, and its position selects one."""
    operands = [x for x in operands if x.size != 0]
    lengths = [x.shape[digit.axis] for x in operands]
    starts = [0, *itertools.accumulate(lengths[:-1])]

    def select(position: Array, found: Array, *others: Array) -> Array:
        for start, x in zip(starts[1:], others, strict=True):
            found = jnp.where(position[0] >= start // digit.stride, x, found)
        return found

    pieces = zip(operands, starts, lengths, strict=True)
    parts = [Part(x, views.before_concatenation(view, digit, *place)) for x, *place in pieces]
    return Formula(select, [_digit_of_row(view, digit), *parts])


def _without_single_batches(numbers: Any, x: Array) -> Any:
    """The axes of a gather or scatter, where a batch axis of length 1 is merely dropped.

    XLA would give each a column in the indices.
    """
    window, dropped, indexed, batch, index_batch = numbers
    kept = [(i, j) for i, j in zip(batch, index_batch, strict=True) if x.shape[i] != 1]
    dropped = tuple(sorted([*dropped, *(i for i in batch if x.shape[i] == 1)]))
    return type(numbers)(
        window, dropped, indexed, tuple(i for i, _ in kept), tuple(j for _, j in kept)
    )


def _indexing(equation: Equation, part: Part, view: View) -> Formula:
    """If a column of the indices counts along the rows, the axis it indexes is a batch axis."""
    indexed, counting = indexed_axes(equation.eqn), dict[int, int]()
    for column, along in counting_columns(equation).items():
        signature = indexing(equation.eqn, {indexed[column]: along})
        labels = [signature.results[0][x.axis] for x in view.digits]
        is_batch = signature.operands[0][indexed[column]] == along and along in labels
        # `x.at[arange(n), arange(n)]` has two such columns, of which only one can be a batch axis.
        if is_batch and along not in counting.values():
            counting[column] = along
    signature = indexing(equation.eqn, {indexed[column]: at for column, at in counting.items()})

    def within_the_row(x: Array, indices: Array, *updates: Array) -> Array:
        for column, along in counting.items():
            own = lax.broadcasted_iota(indices.dtype, indices.shape, along)
            is_column = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == column
            indices = jnp.where(is_column, own, indices)
        numbers = _without_single_batches(equation.eqn.params["dimension_numbers"], x)
        return bind(equation, [x, indices, *updates], dimension_numbers=numbers)[0]

    return Formula(within_the_row, _by_labels(equation, signature, part, view))
