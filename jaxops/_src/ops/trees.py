"""Ops on whole pytrees of parameters and gradients."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.lengths import Length, measure
from jaxops._src.numerics.slices import Lazy, Operand, Slices
from jaxops._src.ops.elementwise import entry_by_entry

_NonFinite = Literal["limit", "propagate"]


def _step_value(x: Array, grad: Array, rate: Array, decay: Array) -> Array:
    return -rate * grad - safe_mul(decay, x)


def _step_backward(g: Array, x: Array, grad: Array, rate: Array, decay: Array) -> list[Array]:
    return [chain(g, -derivative) for derivative in (decay, rate, grad, x)]


_step = entry_by_entry(_step_value, _step_backward)


@public
def l2_sgd_update(
    params: Any, grads: Any, learning_rate: ArrayLike, weight_decay: ArrayLike = 0.0
) -> Any:
    """The step of SGD with weight decay: `-learning_rate·grad - weight_decay·param`.

    Add the result to the parameters. As in DyNet, the decay is not multiplied by the rate.
    All four arguments get gradients.

    Args:
        params: A pytree of parameters. Each step has the dtype of its parameter.
        grads: A pytree of the same structure and shapes.
        learning_rate: A scalar.
        weight_decay: A scalar: the share of each parameter that one step removes.

    Examples:
        >>> params = {"w": jnp.array([1.0, -2.0])}
        >>> print(jaxops.l2_sgd_update(params, {"w": jnp.ones(2)}, 0.5, 0.25)["w"])
        [-0.75  0.  ]
    """
    op = "l2_sgd_update"
    rate = check.scalar(op, "learning_rate", learning_rate)
    decay = check.scalar(op, "weight_decay", weight_decay)
    if isinstance(params, list | tuple) and hasattr(grads, "shape"):
        params = check.real(op, "params", params)  # beside an array, a list is an array
    structure: Any  # jaxlib's PyTreeDef has no annotations
    found, structure = jax.tree.flatten_with_path(params)
    try:
        matching = structure.flatten_up_to(grads)
    except ValueError:
        raise ValueError(
            f"{op}: `grads` must have the structure of `params`, {structure}, "
            f"got {jax.tree.structure(grads)}"
        ) from None

    def step(place: str, x: Any, grad: Any) -> Array:
        x, grad = check.real(op, f"params{place}", x), check.real(op, f"grads{place}", grad)
        if check.shape_of(grad) != check.shape_of(x):
            raise ValueError(
                f"{op}: `grads{place}` must have the shape of its parameter, "
                f"{check.shape_of(x)}, got {check.shape_of(grad)}"
            )
        return _step(x, grad, rate, decay)

    return structure.unflatten(
        step(jax.tree_util.keystr(path), x, grad)
        for (path, x), grad in zip(found, matching, strict=True)
    )


def _sum(leaves: Sequence[Array], operands: Iterable[Operand]) -> Array:
    """The sum of all entries of the operands, one for each leaf."""
    dtype = wide_type(*leaves)
    sums = (
        Slices(x, tuple(range(x.ndim)), dtype=dtype).sum(operand).reshape(())
        for x, operand in zip(leaves, operands, strict=True)
    )
    return sum(sums, jnp.zeros((), dtype))


def _tree_length(leaves: Sequence[Array], *, saturate: bool = False) -> Length:
    return measure(lambda square: _sum(leaves, map(square, leaves)), saturate=saturate)


def _global_norm_value(*leaves: Array) -> tuple[Array, Length]:
    length = _tree_length(leaves)
    return length.value, length


def _global_norm_backward(g: Array, length: Length, *leaves: Array) -> list[Array]:
    return [chain(g, length.divide(x.astype(g.dtype))) for x in leaves]


_global_norm = differentiable(_global_norm_value, _global_norm_backward)


@public
def global_norm(tree: Any) -> Array:
    """The `l2_norm` of all the leaves of a pytree together, in float32 at least.

    See also:
        `clip_by_global_norm`, `l2_norm`

    Examples:
        >>> print(jaxops.global_norm({"w": jnp.float16([300, 400]), "b": jnp.float16(1200)}))
        1300.0
    """
    return _global_norm(*check.leaves("global_norm", "tree", tree)[0])


def _clip_value(limit: Array, *leaves: Array, propagate: bool) -> tuple[list[Array], Length]:
    length = _tree_length(leaves, saturate=not propagate)
    undefined = (length.scaled == jnp.inf) | (limit < 0)
    length = length._replace(scaled=jnp.where(undefined, jnp.nan, length.scaled))
    limit = limit.astype(length.scaled.dtype)

    def clip(x: Array) -> Array:
        (x,) = Slices(x, (), dtype=limit.dtype).read(x)
        return jnp.where(length.value <= limit, x, length.direction(x) * limit)

    return [clip(x).astype(float_type(x)) for x in leaves], length


def _clip_backward(
    gs: list[Array], length: Length, limit: Array, *leaves: Array, propagate: bool
) -> list[Array]:
    dtype = length.scaled.dtype
    kept = length.value <= limit.astype(dtype)
    limit = jnp.where(kept, 0, limit.astype(dtype))  # it may be inf
    units = [Lazy(Length.direction, length, x) for x in leaves]
    radial = _sum(leaves, map(partial(Lazy, jnp.multiply), gs, units))

    def pull_back(g: Array, unit: Lazy) -> Array:
        g, along = Slices(g, (), dtype=dtype).read(g, Lazy(jnp.multiply, unit, radial))
        return jnp.where(kept, g, length.divide(g - along) * limit)

    return [jnp.where(kept, 0, radial), *map(pull_back, gs, units)]


_clip = differentiable(_clip_value, _clip_backward)


@public
def clip_by_global_norm(
    tree: Any, max_norm: ArrayLike, *, nonfinite: _NonFinite = "propagate"
) -> Any:
    """Scales a pytree down, if need be, so that its `global_norm` is at most `max_norm`.

    A tree within the limit comes back unchanged, and each leaf keeps its dtype. A NaN spreads
    to every leaf.

    Args:
        tree: A pytree, usually of gradients.
        max_norm: The largest norm that passes unchanged.
        nonfinite: What an infinite entry does. Under `"propagate"` every leaf becomes NaN, so
            that loss scaling and `optax.apply_if_finite` see the overflow. Under `"limit"` it
            takes the whole direction, and the result is finite.

    See also:
        `global_norm`

    Examples:
        >>> print(jaxops.clip_by_global_norm(jnp.float16([300, 400]), 1.0))
        [0.6 0.8]
        >>> print(jaxops.clip_by_global_norm(jnp.array([jnp.inf, 1]), 1.0))
        [nan nan]
    """
    op = "clip_by_global_norm"
    leaves, structure = check.leaves(op, "tree", tree)
    limit = check.scalar(op, "max_norm", max_norm, 0)
    propagate = check.option(op, "nonfinite", nonfinite, get_args(_NonFinite)) == "propagate"
    return structure.unflatten(_clip(limit, *leaves, propagate=propagate))
