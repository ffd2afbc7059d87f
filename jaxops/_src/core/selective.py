"""A `custom_vjp` that tells its rule which inputs are differentiated and which results are used."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops._src.core.dtypes import is_float
from jaxops._src.core.scans import keep_rules

#: The places, among an op's flattened inputs, of those that are differentiated.
Live = tuple[int, ...]
#: The name by which a `jax.checkpoint` can keep what such a rule saves.
SAVED = "jaxops.saved"

_Value = Callable[[Sequence[Any], Live], tuple[Any, Any]]
_ABSENT = (0, 0, 0)

# JAX stores one structure of residuals for each traced `custom_vjp`, even if that is differentiated
# in several ways. So whatever differs between those ways is written in the shapes of empty arrays.


def _packed(tree: Any) -> Any:
    absent = jnp.zeros(_ABSENT, bool)
    return jax.tree.map(
        lambda x: absent if x is None else checkpoint_name(x, SAVED),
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
        moving = {i: t for i, t in given if not isinstance(t, SymbolicZero)}

        def of_moving(moved: dict[int, Any]) -> Any:
            return twin(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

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


def _live(flags: Sequence[Array]) -> Live:
    return tuple(i for i, flag in enumerate(flags) if flag.shape[1])


def _unmarked(marked: Sequence[Any]) -> tuple[list[Any], list[Array]]:
    """The inputs of a forward rule, and a flag for each: whether it is differentiated."""
    flags = [x is not None and x.perturbed and is_float(x.value) for x in marked]
    empty = {flag: jnp.zeros((0, int(flag)), bool) for flag in sorted(set(flags))}
    return [x and x.value for x in marked], [empty[flag] for flag in flags]


def plain_vjp(value: _Value, followed: _Value, backward: Callable[..., Any]) -> Any:
    """As `selective_vjp`, but only `backward` learns what is differentiated, and `g` is whole."""

    def forward(*marked: Any) -> tuple[Any, Any]:
        inputs, flags = _unmarked(marked)
        y, saved = keep_rules(lambda: followed(inputs, ()))
        return y, (saved, inputs, flags)

    def pull_back(kept: Any, g: Any) -> Any:
        saved, inputs, flags = kept
        g = jax.tree.map(
            lambda x: ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x, g
        )
        return backward(g, saved, inputs, _live(flags))

    op = jax.custom_vjp(lambda *inputs: value(inputs, ())[0])
    op.defvjp(forward, pull_back, symbolic_zeros=True)
    return op


def selective_vjp(value: _Value, followed: _Value, backward: Callable[..., Any]) -> Any:
    """The op, as a function of its flattened inputs.

    Args:
        value: `(inputs, live) -> (y, saved)`. With `None` taken for a leaf, the structure of
            `saved` must not depend on `live`.
        followed: The same, in the form that higher derivatives differentiate. First derivatives
            do not run it, because it would keep unused results from being pruned.
        backward: `(g, saved, inputs, live) -> cotangents`, where `g` is `None` for unused results.
    """

    def forward(*marked: Any) -> tuple[Any, Any]:
        inputs, flags = _unmarked(marked)
        live = _live(flags)
        both = differentiated_as(lambda *x: value(x, live), lambda *x: followed(x, live))
        y, saved = keep_rules(lambda: both(*inputs))
        return y, (_packed(saved), inputs, flags)

    def pull_back(kept: Any, g: Any) -> Any:
        saved, inputs, flags = kept
        g = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, g)
        return backward(g, _unpacked(saved), inputs, _live(flags))

    op = jax.custom_vjp(lambda *inputs: value(inputs, ())[0])
    op.defvjp(forward, pull_back, symbolic_zeros=True)
    return op


@jax.custom_jvp
def is_differentiated(x: Array) -> Any:
    """Whether `x` is, for code outside a rule. The compiler sees a constant."""
    return jnp.zeros((), bool)


is_differentiated.defjvp(lambda x, dx: (jnp.ones((), bool), np.zeros((), jax.dtypes.float0)))


def is_seen_differentiated(*arrays: Any) -> bool:
    """Whether one of the arrays is, as far as that is in sight. A `jit` or a loop hides it."""
    calls: list[None] = []
    probe = jax.custom_jvp(lambda *_: ())

    @probe.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        calls.append(None)
        return (), ()

    probe(*(x for x in arrays if isinstance(x, jax.core.Tracer)))
    return bool(calls)
