"""Ops on whole pytrees of parameters and gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike
from jaxops._arrays import Axes, float_type, reread, times, wide_type
from jaxops._autodiff import chain, differentiable
from jaxops._elementwise import elementwise
from jaxops._length import Length, finite, measure

__all__ = ["l2_sgd_update"]


def _step_value(x: Array, grad: Array, rate: Array, decay: Array) -> Array:
    return -rate * grad - times(decay, x)


def _step_backward(g: Array, x: Array, grad: Array, rate: Array, decay: Array) -> list[Array]:
    return [chain(g, -slope) for slope in (decay, rate, grad, x)]


_step = elementwise(_step_value, _step_backward)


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
        return _step(None, x, grad, rate, decay)

    return structure.unflatten(
        step(jax.tree_util.keystr(path), x, grad)
        for (path, x), grad in zip(found, matching, strict=True)
    )
