"""Class indices: their checks, and which examples they select."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.dtypes import DType
from jaxops._src.core.rule import compiled
from jaxops._src.core.sharding import auto_partitioned, layout

_INT32 = np.iinfo(np.int32)


def _held(indices: Any) -> Any:
    """Integers in a dtype that JAX can hold, or `None` if there is no such dtype."""
    if isinstance(indices, Array):
        return indices.astype(jnp.int32) if indices.dtype == bool else indices
    dtypes = map(jax.dtypes.canonicalize_dtype, (np.int32, np.uint32, np.int64, np.uint64))
    return next((indices.astype(dtype) for dtype in dtypes if check.fits(indices, dtype)), None)


@compiled
def _differ(a: Array, b: Array) -> Array:
    # Neither dtype need hold the other's numbers, so they must agree in both, and in sign.
    return (a != b.astype(a.dtype)) | (a.astype(b.dtype) != b) | ((a < 0) != (b < 0))


def _not_ignored(labels: Any, ignore_index: Any) -> Any:
    if not isinstance(labels, Array) and not isinstance(ignore_index, Array):
        return labels != ignore_index
    a, b = _held(labels), _held(ignore_index)
    return np.True_ if b is None else _differ(signed(labels) if a is None else a, b)


@compiled
def _both(kept: Array, where: Array | None) -> Array:
    return kept if where is None else with_rank(kept, where.ndim) & with_rank(where, kept.ndim)


@compiled
def _counts(labels: Array, weights: Array, *, classes: int) -> Array:
    inside = (labels >= 0) & (labels < classes)
    return with_rank(inside, weights.ndim) | with_rank(weights != 0, labels.ndim)


def index_labels(
    op: str,
    labels: Any,
    examples: check.Shape,
    classes: Any,
    where: Any,
    ignore_index: Any,
    weights: Any = None,
) -> tuple[Any, Any]:
    """Signed indices that broadcast to `examples`, and the mask with `ignore_index` in it.

    Selected labels that are concrete must lie in `[0, classes)`. The mask leaves out those that do
    not and have a weight of 0.
    """
    labels = check.as_array(op, "labels", labels, "class indices")
    if not check.has_kind(labels, jnp.integer, jnp.bool_) and 0 not in labels.shape:
        raise TypeError(f"{op}: `labels` must hold integer class indices, got dtype {labels.dtype}")
    check.check_broadcast(op, "labels", labels.shape, examples)
    mask = check.mask(op, where, examples)
    if ignore_index is not None:
        ignore_index = check.as_array(op, "ignore_index", ignore_index, "one integer")
        if ignore_index.shape or not check.has_kind(ignore_index, jnp.integer):
            raise TypeError(f"{op}: `ignore_index` must be None or an integer, got {ignore_index}")

    _check_range(op, labels, classes, mask, ignore_index, weights)
    if weights is not None:
        mask = _both(_counts(signed(labels), weights, classes=classes), mask)
    if ignore_index is not None:
        mask = _both(_not_ignored(labels, ignore_index), mask)
    return signed(labels), mask


def signed(indices: Any) -> Any:
    """Indices in a signed type that JAX can hold, in which none wraps around into range."""
    if isinstance(indices, Array):
        return indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)
    return np.clip(indices.astype(np.float64), _INT32.min, _INT32.max).astype(np.int32)


def _check_range(
    op: str, labels: Any, classes: Any, mask: Any, ignore_index: Any, weights: Any
) -> None:
    if not isinstance(classes, int):
        return
    given = (labels, mask, weights, ignore_index)
    known = [check.concrete(True if x is None else x) for x in given]
    if any(x is None for x in known):
        return
    values, selected, weighed = np.broadcast_arrays(*known[:3])
    wrong = selected & (weighed != 0) & ((values < 0) | (values >= classes))
    if ignore_index is not None:
        wrong &= values != known[3]
    if wrong.any():
        raise ValueError(
            f"{op}: `labels` must lie in [0, {classes}), got {values[wrong][0]}; "
            "to skip padding, name it in `ignore_index` or leave it out with `where`"
        )


def label_weights(
    labels: Array, classes: Any, dtype: DType, where: Array | None, weights: Array | None = None
) -> Array:
    """The weight of each label. It is NaN for one that is selected and out of range."""
    inside = (labels >= 0) & (labels < classes)
    if weights is None or weights.ndim == 0:
        found = jnp.ones((), dtype) if weights is None else weights.astype(dtype)
    else:
        operands = (weights.astype(dtype), jnp.where(inside, labels, 0))
        found = auto_partitioned(lambda w, i: w[i], operands, layout(labels))
    found = jnp.where(inside, found, jnp.nan)
    return found if where is None else masked(with_rank(found, where.ndim), where, 1)
