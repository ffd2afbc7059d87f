"""Layer norm and RMS norm."""

from typing import Any

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.rule import public
from jaxops._src.ops.layers.standardization import Statistics, standardized


def _normalise(
    op: str, x: Any, scale: Any, bias: Any, axis: Any, epsilon: Any, where: Any
) -> Array:
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axes = check.axes(op, axis, len(shape))
    features = tuple(shape[i] for i in axes)
    given = {"scale": 1.0 if scale is None else scale, "bias": 0.0 if bias is None else bias}
    given = {name: check.real(op, name, value) for name, value in given.items()}
    for name, found in zip(given, map(check.shape_of, given.values()), strict=True):
        if found != features and not check.broadcasts(found, shape):
            raise ValueError(
                f"{op}: `{name}` must have shape {features}, that of `axis={axis}`, or broadcast "
                f"to shape {shape} without enlarging it, got {found}"
            )
    return standardized(
        x,
        *given.values(),
        check.scalar(op, "epsilon", epsilon, 0),
        parameter_axes=tuple(
            axes if check.shape_of(p) == features else None for p in given.values()
        ),
        where=check.mask(op, where, shape),
        on=Statistics(axes, centered=op == "layer_norm"),
    )[0]


@public
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """Gives each vector mean 0 and variance 1, then scales and shifts it.

    With `r = 1 / √(variance + epsilon)`, `z = (x - mean)·r` and `h = g·scale`, the value is
    `z·scale + bias` and the backward rule is `r·(h - mean(h) - z·mean(h·z))`.

    Args:
        x: The input.
        scale: Factors with the shape of the normalised axes, in their order in `x`, or `None`.
            Any other shape broadcasts to `x`: `(heads, features)` for a QK norm, or
            `(examples, 1, features)` for an adaptive layer norm.
        bias: Offsets, likewise.
        axis: The axes that make up one vector.
        epsilon: Added to the variance. With 0, a constant vector gives `bias`.
        where: Selects the entries that count. The others come out as 0.

    See also:
        `rms_norm`, `group_norm`, `batch_norm`

    Examples:
        >>> print(jaxops.layer_norm([9999.0, 10000.0, 10001.0]))
        [-1.2247  0.      1.2247]
    """
    return _normalise("layer_norm", x, scale, bias, axis, epsilon, where)


@public
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """Divides each vector by its root mean square, then scales it.

    With `r = 1 / √(mean(x²) + epsilon)`, `z = x·r` and `h = g·scale`, the value is `z·scale`
    and the backward rule is `r·(h - z·mean(h·z))`. The arguments are those of `layer_norm`.

    See also:
        `layer_norm`, `normalize`

    Examples:
        >>> print(jaxops.rms_norm(jnp.float16([300, -300])))
        [ 1. -1.]
    """
    return _normalise("rms_norm", x, scale, None, axis, epsilon, where)
