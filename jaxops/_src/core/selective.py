"""A `custom_vjp` that tells its rule which inputs are differentiated and which results are used."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jaxops._src.core.dtypes import is_float
from jaxops._src.core.scans import keep_rules

#: The indices of the differentiated inputs, among an op's flattened inputs.
Argnums = tuple[int, ...]
#: The `checkpoint_name` of a selective rule's residuals, by which a checkpoint policy can save
#: them.
RESIDUALS = "jaxops.saved"

_Value = Callable[[Sequence[Array | None], Argnums], tuple[Any, Any]]
_Function = Callable[..., Any]
_ABSENT = (0, 0, 0)

# JAX stores one pytree structure of residuals for each traced `custom_vjp`, even if it is
# differentiated by several sets of inputs. So whatever depends on that set is encoded in the shapes
# of empty arrays.


def _packed(tree: Any) -> Any:
    absent = jnp.zeros(_ABSENT, bool)
    return jax.tree.map(
        lambda x: absent if x is None else checkpoint_name(x, RESIDUALS),
        tree,
        is_leaf=lambda x: x is None,
    )


def _unpacked(tree: Any) -> Any:
    return jax.tree.map(lambda x: None if jnp.shape(x) == _ABSENT else x, tree)


def differentiated_as(fun: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, with the derivatives of a function that has the same values."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        leaves, structure = jax.tree.flatten(primals)
        given = enumerate(jax.tree.leaves(tangents))
        nonzero = {i: t for i, t in given if not isinstance(t, SymbolicZero)}

        def of_differentiated(differentiated: dict[int, Any]) -> Any:
            return twin(
                *jax.tree.unflatten(structure, (dict(enumerate(leaves)) | differentiated).values())
            )

        return jax.jvp(of_differentiated, ({i: leaves[i] for i in nonzero},), (nonzero,))

    joined = jax.custom_jvp(lambda *args: fun(*args))
    joined.defjvp(jvp, symbolic_zeros=True)
    return joined


@jax.custom_jvp
def with_derivatives_of(other: Array, x: Array) -> Array:
    """`x`, whose derivatives are those of the other array."""
    return x


@with_derivatives_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_derivatives_of(*primals), tangents[0].astype(primals[1].dtype)


def _argnums(flags: Sequence[Array]) -> Argnums:
    return tuple(i for i, flag in enumerate(flags) if flag.shape[1])


def _unmarked(marked: Sequence[CustomVJPPrimal | None]) -> tuple[list[Array | None], list[Array]]:
    """The inputs of a forward rule, and a flag for each: whether it is differentiated."""
    flags = [x is not None and x.perturbed and is_float(x.value) for x in marked]
    empty = {flag: jnp.zeros((0, int(flag)), bool) for flag in sorted(set(flags))}
    return [None if x is None else x.value for x in marked], [empty[flag] for flag in flags]


def plain_vjp(primal: _Function, value: _Value, followed: _Value, backward: _Function) -> Any:
    """As `selective_vjp`, but only `backward` gets the argnums, and `g` has zeros for `None`."""

    def forward(*marked: CustomVJPPrimal | None) -> tuple[Any, Any]:
        inputs, flags = _unmarked(marked)
        y, residuals = keep_rules(lambda: followed(inputs, ()))
        return y, (residuals, inputs, flags)

    def pull_back(packed: Any, g: Any) -> Any:
        residuals, inputs, flags = packed
        g = jax.tree.map(
            lambda x: ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x, g
        )
        return backward(g, residuals, inputs, _argnums(flags))

    op = jax.custom_vjp(primal)
    op.defvjp(forward, pull_back, symbolic_zeros=True)
    return op


def selective_vjp(primal: _Function, value: _Value, followed: _Value, backward: _Function) -> Any:
    """The op, as a function of its flattened inputs.

    Args:
        primal: `(*inputs) -> y`, for a call that is not differentiated.
        value: `(inputs, argnums) -> (y, residuals)`. With `None` taken for a leaf, the structure of
            `residuals` must not depend on `argnums`.
        followed: The same, as higher derivatives should differentiate it. First derivatives do
            not run it, because it would keep unused results from being pruned.
        backward: `(g, residuals, inputs, argnums) -> cotangents`. `g` is `None` for unused results.
    """

    def forward(*marked: CustomVJPPrimal | None) -> tuple[Any, Any]:
        inputs, flags = _unmarked(marked)
        argnums = _argnums(flags)
        both = differentiated_as(lambda *x: value(x, argnums), lambda *x: followed(x, argnums))
        y, residuals = keep_rules(lambda: both(*inputs))
        return y, (_packed(residuals), inputs, flags)

    def pull_back(packed: Any, g: Any) -> Any:
        residuals, inputs, flags = packed
        g = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, g)
        return backward(g, _unpacked(residuals), inputs, _argnums(flags))

    op = jax.custom_vjp(primal)
    op.defvjp(forward, pull_back, symbolic_zeros=True)
    return op


@jax.custom_jvp
def is_differentiated(x: Array) -> Any:
    """Whether `x` is differentiated, for code outside a rule. The compiler sees a constant."""
    return jnp.zeros((), bool)


is_differentiated.defjvp(lambda x, dx: (jnp.ones((), bool), np.zeros((), jax.dtypes.float0)))


def is_seen_differentiated(*arrays: object) -> bool:
    """Whether one of the arrays is differentiated. A `jit` or a loop in between hides that."""
    calls: list[None] = []
    probe = jax.custom_jvp(lambda *_: ())

    @probe.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[tuple[()], tuple[()]]:
        calls.append(None)
        return (), ()

    probe(*(x for x in arrays if isinstance(x, jax.core.Tracer)))
    return bool(calls)
