"""Converts and checks what users pass. Every message names the op and the argument."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Literal, SupportsIndex, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.arrays import Axes

ArrayLike = jax.typing.ArrayLike | Sequence[Any]
Axis = int | Sequence[int] | None
Rule = Literal["corrected", "source"]
Shape = tuple[Any, ...]

_RULES = get_args(Rule)
_COMMON = frozenset(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def as_array(op: str, name: str, value: Any, expected: str) -> Any:
    """A JAX array as it is; anything else as a NumPy array, where it holds no tracer."""
    if isinstance(value, Array):
        return value
    value = jax.tree.map(partial(_unwrap, op, name), value, is_leaf=_is_entry)
    if isinstance(value, Array):
        return value
    try:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value, _is_entry)):
            with jax.numpy_dtype_promotion("standard"):
                return jnp.asarray(value)
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: `{name}` must be an array of {expected} ({error})") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{op}: `{name}` must be an array of {expected}, got {value!r:.60}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_entry(value: Any) -> bool:
    return not isinstance(value, list | tuple)


def _unwrap(op: str, name: str, value: Any) -> Any:
    """The array inside a wrapper such as `nnx.Param`. A NumPy mask is refused, not lost."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(
            f"{op}: `{name}` must not be a NumPy masked array; pass its `.data` with "
            "`where=~array.mask`, or its `.filled(value)` if the op takes no `where=`"
        )
    if isinstance(value, Array) or not hasattr(value, "__jax_array__"):
        return value
    return value.__jax_array__()


def listed(value: Any) -> Any:
    """Where pytrees are allowed: a nested list of plain numbers as one array, and else `value`."""
    plain = isinstance(value, list) and all(
        type(x) in (float, int, bool) for x in jax.tree.leaves(value)
    )
    return np.asarray(value) if plain else value


def has_kind(x: Any, *kinds: Any) -> bool:
    """Whether the dtype of `x` is of one of the kinds, such as `jnp.integer`."""
    return any(jnp.issubdtype(x.dtype, kind) for kind in kinds)


def real(op: str, name: str, value: Any) -> Any:
    """An array of floats, integers or booleans, or a Python float, ready to enter `jit`."""
    if isinstance(value, Array) and value.dtype in _COMMON:
        return value
    if type(value) in (float, int, bool):
        return float(value)  # stays weakly typed, and so takes the dtype of the data
    x = as_array(op, name, value, "real numbers")
    if not has_kind(x, jnp.floating, jnp.integer, jnp.bool_):
        raise TypeError(f"{op}: `{name}` must be an array of real numbers, got dtype {x.dtype}")
    if has_kind(x, jnp.integer) and not isinstance(x, Array) and not fits(x, x.dtype):
        return x.astype(np.float64)  # JAX would wrap it around to 32 bits
    return x


def fits(x: Any, dtype: Any) -> bool:
    """Whether the concrete integers in `x` fit `dtype`, as JAX will store it."""
    limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(dtype))
    return x.size == 0 or limits.min <= int(x.min()) <= int(x.max()) <= limits.max


def concrete(x: Any) -> Any:
    """The values of `x` as a NumPy array, or `None` if this process cannot read them."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def shape_of(x: Any) -> Shape:
    """The shape of what `real` returned."""
    return getattr(x, "shape", ())


def fitting(op: str, name: str, value: Any, shape: Shape) -> Any:
    """A real array that broadcasts to `shape` without enlarging it."""
    x = real(op, name, value)
    check_broadcast(op, name, shape_of(x), shape)
    return x


def scalar(op: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A real scalar, which may be traced. A plain number must lie in `[low, high]`."""
    x = real(op, name, value)
    if shape_of(x):
        raise ValueError(f"{op}: `{name}` must be a scalar, got shape {x.shape}")
    if isinstance(value, numbers.Real) and (x < low or x > high):
        raise ValueError(f"{op}: `{name}` must lie in [{low:g}, {high:g}], got {value}")
    return x


def is_plain(value: Any, number: float) -> bool:
    """Whether `value` is this Python number, and so needs no gradient and no place in `jit`."""
    return type(value) in (float, int) and value == number


def parameter(op: str, name: str, value: Any, shape: Shape, meaning: str) -> Any:
    """A layer's parameter: an array of exactly `shape`, or a scalar that fills it."""
    x = real(op, name, value)
    if shape_of(x) not in ((), shape):
        raise ValueError(f"{op}: `{name}` must have shape {shape}, {meaning}, got {x.shape}")
    return x


def mask(op: str, where: Any, shape: Shape) -> Any:
    """A boolean `where=` that broadcasts to `shape`, or `None`. Integers count as flags."""
    if where is None:
        return None
    x = as_array(op, "where", where, "booleans")
    if not has_kind(x, jnp.bool_, jnp.integer) and 0 not in x.shape:
        raise TypeError(
            f"{op}: `where` must be an array of booleans, got dtype {x.dtype}; "
            "it selects entries and does not weigh them. Pass `where=mask > 0`, or `weights=` to a "
            "loss that takes them"
        )
    check_broadcast(op, "where", x.shape, shape)
    return x.astype(bool)


def broadcasts(given: Shape, shape: Shape) -> bool:
    """Whether an array of the given shape broadcasts to `shape` without enlarging it."""
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and all(n in (1, m) for n, m in pairs)


def check_broadcast(op: str, name: str, given: Shape, shape: Shape) -> None:
    """Refuses a shape that does not broadcast to `shape`, or that would enlarge it."""
    if not broadcasts(given, shape):
        raise ValueError(
            f"{op}: `{name}` must broadcast to shape {shape} without enlarging it, got {given}"
        )


def pair(op: str, a: Any, b: Any, names: tuple[str, str] = ("a", "b")) -> tuple[Any, Any, Shape]:
    """Two real operands that broadcast freely, and their joint shape."""
    a, b = real(op, names[0], a), real(op, names[1], b)
    try:
        return a, b, jnp.broadcast_shapes(shape_of(a), shape_of(b))
    except (TypeError, ValueError):
        raise ValueError(
            f"{op}: `{names[0]}` and `{names[1]}` must have shapes that broadcast together, "
            f"got {shape_of(a)} and {shape_of(b)}"
        ) from None


def integer(op: str, name: str, value: Any, expected: str = "a static integer") -> int:
    """A Python integer, for an argument that decides the shape of the computation."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{op}: `{name}` must be {expected}, got {value!r:.60}")


def one_axis(op: str, name: str, axis: Any, ndim: int, expected: str = "a static integer") -> int:
    """One axis of an array of rank `ndim`, counted from the front."""
    index = integer(op, name, axis, expected)
    if not -ndim <= index < ndim:
        raise ValueError(f"{op}: `{name}` must name an axis of a rank-{ndim} array, got {index}")
    return index % ndim


def several(axis: Any) -> Sequence[Any]:
    """One axis, or a sequence or an array of them, as a sequence."""
    many = isinstance(axis, tuple | list | range) or getattr(axis, "ndim", 0) == 1
    return tuple(axis) if many else (axis,)


def axes(op: str, axis: Any, ndim: int) -> Axes:
    """The sorted axes that `axis=` names; `None` names all."""
    if axis is None:
        return tuple(range(ndim))
    given = several(axis)
    expected = "None, a static integer or a tuple of them"
    found = sorted(one_axis(op, "axis", each, ndim, expected) for each in given)
    if len(set(found)) < len(found):
        raise ValueError(f"{op}: `axis` must name each axis once, got {axis}")
    return tuple(found)


def class_axis(op: str, axis: Any, shape: Shape) -> tuple[int, Shape]:
    """The axis of the classes in logits of `shape`, and the shape of the examples."""
    index = one_axis(op, "axis", axis, len(shape))
    return index, shape[:index] + shape[index + 1 :]


def function(op: str, name: str, value: Any) -> None:
    """Refuses what cannot be called."""
    if not callable(value):
        raise TypeError(f"{op}: `{name}` must be a function, got {value!r:.60}")


def flag(op: str, name: str, value: Any) -> bool:
    """A static boolean."""
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{op}: `{name}` must be True or False, got {value!r:.60}")
    return bool(value)


def option(op: str, name: str, value: Any, choices: Collection[str]) -> str:
    """One of a few strings."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: `{name}` must be one of {listed}, got {value!r:.60}")
    return value


def follows_source(op: str, rule: Any) -> bool:
    """Whether `rule=` asks for the source's literal rule."""
    return option(op, "rule", rule, _RULES) == "source"


def leaves(op: str, name: str, tree: Any) -> tuple[list[Any], Any]:
    """The real leaves of a pytree, and its structure."""
    found, structure = jax.tree.flatten_with_path(tree)
    return [real(op, name + jax.tree_util.keystr(path), x) for path, x in found], structure


def named_axis(op: str, name: str, axis_name: Any) -> Any:
    """`None`, or the name (or names) of an axis that `shard_map` or `vmap` has bound."""
    if axis_name is None:
        return None
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        jax.lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"{op}: `{name}` must name an axis of an enclosing shard_map or vmap, got {axis_name!r}"
        ) from None
    return axis_name
