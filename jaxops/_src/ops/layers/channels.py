"""The vectors of batch and group norm, which have an entry for each channel."""

from typing import Any

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import along
from jaxops._src.core.dtypes import wide_type


def per_channel(op: str, shape: check.Shape, axis_name: str, axis: int, **given: Any) -> list[Any]:
    """Checks vectors with one entry for each channel. A missing scale is 1; a bias, 0."""
    vectors = []
    for name, value in given.items():
        default = {"scale": 1.0, "bias": 0.0, "kernel_bias": 0.0}.get(name)
        x = check.real(op, name, default if value is None else value)
        meaning = f"one entry for each channel on `{axis_name}={axis}` of shape {shape}"
        matching = [str(i) for i, n in enumerate(shape) if (n,) == check.shape_of(x)]
        if matching:
            meaning += f" (did you mean {axis_name}={' or '.join(matching)}?)"
        vectors.append(check.parameter(op, name, x, (shape[axis],), meaning))
    return vectors


def spread(x: Array, axis: int, *vectors: Array) -> list[Array]:
    """Per-channel vectors in the wide dtype of `x`, laid along its channel axis."""
    return [along(v.astype(wide_type(x)), (axis,), x.ndim) for v in vectors]
