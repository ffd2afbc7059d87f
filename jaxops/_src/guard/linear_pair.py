"""A linear function whose transpose is given, and need not be its true one.

`guard` linearizes a function before it knows whether forward or reverse mode will use the result.
This primitive holds what each mode needs. Unlike `jax.custom_derivatives.linear_call`, it can be
batched, and it traces only the function that is used, since the other may not exist.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

#: `(residuals, tangents) -> tangents of the results`, or the same for cotangents.
LinearRule = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]

linear_pair_p = Primitive("linear_pair")
linear_pair_p.multiple_results = True


def linear_pair(
    forward: LinearRule,
    backward: LinearRule,
    residuals: Sequence[Any],
    tangents: Sequence[Any],
    types: Sequence[AbstractValue],
) -> list[Any]:
    """`forward(residuals, tangents)`, whose results have these types. `backward` transposes it."""
    rules = {"forward": forward, "backward": backward}
    return linear_pair_p.bind(
        *residuals, *tangents, **rules, count=len(residuals), types=tuple(types)
    )


def _call(*operands: Any, forward: LinearRule, count: int, **_: Any) -> list[Any]:
    return list(forward(operands[:count], operands[count:]))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *operands: _call(*operands, **params), tuple(primals), tangents)


def _transpose(g: Sequence[Any], *operands: Any, backward: LinearRule, count: int, **_: Any) -> Any:
    found = backward(operands[:count], list(map(ad.instantiate_zeros, g)))
    pairs = zip(operands, [*[None] * count, *found], strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _batch(axis: Any, operands: Sequence[Any], in_axes: Sequence[Any], **params: Any) -> Any:
    count, types = params["count"], params["types"]
    if all(each is None for each in in_axes):
        return linear_pair_p.bind(*operands, **params), [None] * len(types)

    def vmap(fun: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        return jax.vmap(fun, in_axes, axis_size=axis.size, **names)

    operands = vmap(lambda *xs: xs, tuple(in_axes))(*operands)  # this puts the batch axis first
    zeros = jax.make_jaxpr(vmap(lambda *_: list(map(ad.zeros_like_aval, types))))(*operands)
    rules = vmap(params["forward"]), vmap(params["backward"])
    results = linear_pair(*rules, operands[:count], operands[count:], zeros.out_avals)
    return results, [0] * len(types)


linear_pair_p.def_impl(_call)
linear_pair_p.to_lojax = _call  # type: ignore[method-assign]  # for `subprograms`
linear_pair_p.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(linear_pair_p, mlir.lower_fun(_call, multiple_results=True))
ad.primitive_jvps[linear_pair_p] = _jvp
ad.primitive_transposes[linear_pair_p] = _transpose
batching.fancy_primitive_batchers[linear_pair_p] = _batch
