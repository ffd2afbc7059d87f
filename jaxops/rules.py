"""Builds ops from rules of your own, with the machinery of the library's ops."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core import linearity
from jaxops._src.core.dtypes import float_type, is_float, is_key, wide_type
from jaxops._src.core.rule import differentiable, mapped_with, take_selectors
from jaxops._src.guard.interpreter import guarded
from jaxops._src.ops import elementwise as frame

__all__ = ["define", "elementwise"]


def _named(op: Callable[..., Any], after: Any) -> Callable[..., Any]:
    """The op, under the name of the function that it was made from."""
    op.__name__ = op.__qualname__ = _name(after)
    op.__doc__ = getattr(after, "__doc__", None)
    return jax.named_scope(op.__name__)(op)


def _name(fun: Any) -> str:
    name = getattr(fun, "__name__", "")
    return name if name.isidentifier() else "rule"


def elementwise(value: Callable[..., Any], *slopes: Callable[..., Any]) -> Callable[..., Array]:
    """An elementwise op, from its value and its derivative by each argument.

    All the functions take all the arguments, as floats of one dtype, float32 at least. The op
    broadcasts them, rounds its result once, and keeps only its inputs for the backward pass. A zero
    cotangent gives a zero gradient, even where a derivative is not finite. Higher derivatives
    differentiate the derivatives. The op is jitted, so the functions must not close over anything
    that is traced or changes: make that an argument.

    Args:
        value: `(*args) -> y`.
        *slopes: For each argument, `(*args) -> dy/darg`.

    See also:
        `rules.define`, `testing.check_rule`

    Examples:
        >>> cbrt = jaxops.rules.elementwise(jnp.cbrt, lambda x: 1 / (3 * jnp.cbrt(x) ** 2))
        >>> print(jax.grad(lambda x: jnp.where(x > 0, cbrt(x), 0).sum())(jnp.array([0.0, 8.0])))
        [0.     0.0833]
    """
    check.function("elementwise", "value", value)
    for i, slope in enumerate(slopes):
        check.function("elementwise", f"slopes[{i}]", slope)
    if not slopes:
        raise TypeError("elementwise: `slopes` must hold one function for each argument, got none")
    name = _name(value)

    def checked(label: str, fun: Callable[..., Any], *args: Array) -> Array:
        y, shape = jnp.asarray(fun(*args)), jnp.broadcast_shapes(*(x.shape for x in args))
        if not check.broadcasts(y.shape, shape) or (label == "value" and y.shape != shape):
            raise ValueError(
                f"{name}: `{label}` must be elementwise, and give shape {shape}, got {y.shape}"
            )
        y = y.astype(args[0].dtype)
        return mapped_with(args, y) if label == "value" else y

    each = (partial(checked, f"slopes[{i}]", slope) for i, slope in enumerate(slopes))
    rule = frame.elementwise(partial(checked, "value", value), *each)

    def op(*args: Any) -> Array:
        if len(args) != len(slopes):
            raise TypeError(
                f"{name}: `args` must be {len(slopes)}, one for each derivative, got {len(args)}"
            )
        arrays = [check.real(name, f"args[{i}]", x) for i, x in enumerate(args)]
        for i, x in enumerate(arrays):
            for k in range(i):
                check.pair(name, arrays[k], x, (f"args[{k}]", f"args[{i}]"))
        return rule(*arrays)

    return _named(op, value)


class _Static(NamedTuple):
    """The keywords of a call, as a key for `jit`."""

    items: tuple[tuple[str, Any], ...]
    spelling: str
    """It tells apart what Python calls equal, such as 3 and 3.0."""


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if is_float(x) else jnp.asarray(x), tree)


def _for_each_leaf(cotangent: Any, arg: Any) -> Any:
    """One `None` may stand for a whole pytree."""
    return jax.tree.map(lambda _: None, arg) if cotangent is None else cotangent


def _check_cotangents(name: str, found: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    found = tuple(found) if isinstance(found, tuple | list) else (found,)
    leaves, structure = jax.tree.flatten_with_path(args)
    try:
        found = jax.tree.map(_for_each_leaf, found, args, is_leaf=lambda x: x is None)
        cotangents = structure.flatten_up_to(found)  # type: ignore[attr-defined]
    except ValueError:
        raise TypeError(
            f"{name}: `backward` must return one cotangent for each argument, {structure}, got "
            f"{jax.tree.structure(found)}"
        ) from None
    for (path, x), cotangent in zip(leaves, cotangents, strict=True):
        if cotangent is not None and not check.broadcasts(x.shape, jnp.shape(cotangent)):
            raise ValueError(
                f"{name}: `backward` must give `args{jax.tree_util.keystr(path)}` a cotangent of "
                f"shape {x.shape}, or of one that it broadcasts to, got {jnp.shape(cotangent)}"
            )
    return found


def define(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Any op, from its forward function and its backward rule.

    Both get their floats in one dtype, float32 at least, and the op rounds its results once.
    Integers and random keys stay as they are, and have no gradient. Keywords go to both functions
    and are static, except that `where=` and `labels=` may be arrays. The op is jitted, so pass it
    whatever is traced or changes: the functions must not close over that.

    Where the rule multiplies or divides something that comes from the cotangent, a zero stays zero,
    in matrix products and loops too.

    A rule that is not linear in its cotangent, such as one that clips, works in reverse mode. Under
    `forward_mode` it is an error, or NaN if it only adds something. Any comparison of the
    cotangent counts as not linear.

    Args:
        forward: `(*args) -> (y, saved)`. Arguments, `y` and `saved` are arrays or pytrees. The
            arguments are kept for you, so `saved` is often `None`.
        backward: `(g, saved, *args) -> cotangents`, a tuple with one for each argument, or `None`
            for no gradient. One of a broadcast shape is summed to its argument's.

    See also:
        `rules.elementwise`, `testing.check_rule`, `guard`

    Examples:
        >>> clip_gradient = jaxops.rules.define(
        ...     lambda x: (x, None), lambda g, saved, x: (jnp.clip(g, -1, 1),)
        ... )
        >>> print(jax.grad(lambda x: 5 * clip_gradient(x))(3.0))
        1.0
    """
    check.function("define", "forward", forward)
    check.function("define", "backward", backward)
    name = _name(forward)

    def wide_forward(*args: Any, static: _Static, **selectors: Any) -> tuple[Any, Any]:
        data = jax.tree.leaves(args)
        found = forward(*_cast(args, wide_type(*data)), **dict(static.items), **selectors)
        if not isinstance(found, tuple) or len(found) != 2:
            raise TypeError(f"{name}: `forward` must return a pair `(y, saved)`, got {found!r:.60}")
        if not all(map(is_float, jax.tree.leaves(found[0]))):
            raise TypeError(f"{name}: `forward` must return floats in `y`, got {found[0]!r:.60}")
        return _cast(found[0], float_type(*data)), found[1]

    def plain_backward(g: Any, saved: Any, *args: Any, static: _Static, **selectors: Any) -> Any:
        g, args = _cast((g, args), wide_type(*jax.tree.leaves(args)))
        found = backward(g, saved, *args, **dict(static.items), **selectors)
        return _check_cotangents(name, found, args)

    def guarded_backward(g: Any, *rest: Any, **options: Any) -> tuple[Any, ...]:
        of_cotangent = partial(guarded, lambda g: plain_backward(g, *rest, **options))
        return of_cotangent(linearity.without_derivative_if_it_adds(of_cotangent, g))

    def transposes(in_forward_mode: bool, g: Any, *rest: Any, **options: Any) -> bool:
        found = linearity.transposes(lambda g: plain_backward(g, *rest, **options), g)
        if in_forward_mode and not found:
            raise TypeError(
                f"{name}: `backward` must be linear in its cotangent for forward mode, which "
                "transposes it; differentiate in reverse mode, outside `forward_mode`"
            )
        return found

    rule = differentiable(
        wide_forward, guarded_backward, unguarded=plain_backward, transposes=transposes
    )

    def op(*args: Any, **options: Any) -> Any:
        def array(path: Any, x: Any) -> Any:
            label = f"args{jax.tree_util.keystr(path)}"
            return x if type(x) in (int, bool) or is_key(x) else check.real(name, label, x)

        selectors = take_selectors(options)
        for key, value in options.items():
            if isinstance(value, Array) or not isinstance(value, Hashable):
                raise TypeError(
                    f"{name}: `{key}` must be hashable, since keywords are static, got "
                    f"{value!r:.60}; pass an array by position"
                )
        arrays = jax.tree.map_with_path(array, tuple(map(check.listed, args)))
        return rule(*arrays, static=_Static(tuple(options.items()), repr(options)), **selectors)

    return _named(op, forward)
