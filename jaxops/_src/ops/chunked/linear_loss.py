"""The output layer of a model fused with any loss of each token."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Shape
from jaxops._src.core.dtypes import is_key
from jaxops._src.core.rule import public
from jaxops._src.ops.chunked.engine.devices import LogitsSharding
from jaxops._src.ops.chunked.engine.loss import Operands
from jaxops._src.ops.chunked.engine.run import chunked
from jaxops._src.ops.chunked.heads import check_classes, check_head
from jaxops._src.ops.chunked.row_loss import Outcome, RowFunction
from jaxops._src.ops.losses.reduction import Reduction

_OP = "linear_loss"


def _check_per_token(name: str, value: Any, tokens: Shape) -> Array:
    """One leaf of `per_token`, with all axes of the tokens."""
    x = check.as_array(_OP, name, value, "real numbers")
    if not is_key(x) and not check.has_kind(x, jnp.floating, jnp.integer, jnp.bool_):
        raise TypeError(f"{_OP}: `{name}` must be an array of real numbers, got dtype {x.dtype}")
    if check.has_kind(x, jnp.integer) and not isinstance(x, Array) and not check.fits(x, x.dtype):
        raise ValueError(f"{_OP}: `{name}` must hold integers that fit JAX's 32 bits")
    leading, trailing = x.shape[: len(tokens)], x.shape[len(tokens) :]
    if x.shape and not (len(leading) == len(tokens) and check.broadcasts(leading, tokens)):
        raise ValueError(
            f"{_OP}: `{name}` must be a scalar, or begin with the axes of the tokens, {tokens}, "
            f"each of which may have length 1; got shape {x.shape}"
        )
    return jnp.broadcast_to(x, (*tokens, *trailing))


def _check_outcome(found: Any, logits: Array, has_aux: bool) -> Outcome:
    """What `fun` returned."""
    n = logits.shape[0]

    def wrong(expected: str, got: Any) -> str:
        shapes = jax.tree.map(lambda x: getattr(x, "shape", x), got)
        return (
            f"{_OP}: `fun` must return {expected}, for logits of shape {logits.shape}; got {shapes}"
        )

    each = f"one loss for each token, of shape ({n},)"
    if has_aux and not (isinstance(found, tuple | list) and len(found) == 2):
        raise TypeError(wrong(f"a pair under `has_aux=True`: {each}, and a pytree", found))
    losses, aux = found if has_aux else (found, None)
    if isinstance(losses, tuple | list | dict | None):
        raise TypeError(wrong(f"{each}, and more only under `has_aux=True`", losses))
    if check.shape_of(check.real(_OP, "fun(...)", losses)) != (n,):
        raise ValueError(wrong(f"{each}, and leave their sum to `reduction=`", losses))
    if any(getattr(x, "shape", ())[:1] != (n,) for x in jax.tree.leaves(aux)):
        raise ValueError(wrong(f"auxiliary arrays with a row for each token, ({n}, ...)", aux))
    return Outcome(jnp.asarray(losses, logits.dtype), jax.tree.map(jnp.asarray, aux))


@public
def linear_loss(
    fun: Callable[..., Any],
    hidden: ArrayLike,
    kernel: ArrayLike,
    *per_token: Any,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    has_aux: bool = False,
    num_classes: int | None = None,
    chunk_size: int | None = None,
    logits_sharding: LogitsSharding = None,
) -> Any:
    """`fun(hidden @ kernel + bias, *per_token)`, for any loss, without holding all logits.

    `fun` runs on chunks of the tokens, and chunks of masked tokens are skipped. Gradients reach
    `hidden`, `kernel`, `bias`, the floats of `per_token`, and whatever `fun` closes over. A sum or
    mean takes three matrix products, or two with a frozen kernel. For the cross entropy itself,
    `linear_cross_entropy` is faster.

    Like `lax.scan` with a new function, each call outside `jax.jit` compiles anew.

    Args:
        fun: A function in ordinary JAX. It gets the logits of `n` tokens, of shape `(n, classes)`
            and in float32 at least, and those tokens' rows of `per_token`. It returns their `(n,)`
            losses. **A token's loss must depend on its own rows alone**, since `n`, the order of
            the tokens and the rows in the place of masked ones are not yours to choose.
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        *per_token: Pytrees of arrays whose shapes begin with `(...)`. Any of those axes may have
            length 1, and a scalar serves all tokens. `fun` gets each with one axis of `n` in their
            place, and its floats in float32 at least. A list of plain numbers is one array.
        bias: One offset for each class.
        where: Selects the tokens that count. The rows of the others may hold anything.
        weights: A number for each token, which multiplies its loss and gets its gradient.
        reduction: As in `linear_cross_entropy`.
        has_aux: `fun` returns `(losses, aux)`, where `aux` is a pytree of arrays with a row for
            each token, and so does the call. It has no gradient, is never reduced, and is 0 for a
            masked token.
        num_classes: `fun` gets only the first so many columns of the logits.
        chunk_size: The most tokens that `fun` gets at once.
        logits_sharding: As in `linear_cross_entropy`, but `fun` needs all classes. So the kernel
            is gathered, and the axes that would split the classes split the tokens further.

    See also:
        `linear_cross_entropy`, `linear_token_stats`, `linear_distillation_loss`

    Examples:
        >>> def focal(logits, labels):
        ...     loss = jaxops.softmax_cross_entropy(logits, labels)
        ...     return jnp.expm1(-loss) ** 2 * loss
        >>> print(jaxops.linear_loss(focal, jnp.eye(2), jnp.eye(2), [0, 0]))
        [0.0227 0.7019]
    """
    check.function(_OP, "fun", fun)
    head, has_aux = check_head(_OP, hidden, kernel, bias), check.flag(_OP, "has_aux", has_aux)
    tokens, classes = head.hidden.shape[:-1], check_classes(_OP, num_classes, head)
    structure: Any  # jaxlib's PyTreeDef has no annotations
    leaves, structure = jax.tree.flatten_with_path(tuple(map(check.listed, per_token)))
    arrays = [_check_per_token(f"per_token{jax.tree_util.keystr(k)}", x, tokens) for k, x in leaves]
    shapes = [x.shape[len(tokens) :] for x in arrays]

    def of_rows(logits: Array, rows: tuple[Array, ...]) -> Outcome:
        args = (x.reshape(x.shape[0], *shape) for x, shape in zip(rows, shapes, strict=True))
        return _check_outcome(fun(logits, *structure.unflatten(args)), logits, has_aux)

    rows = tuple(x.reshape(*tokens, math.prod(x.shape[len(tokens) :])) for x in arrays)
    results, aux = chunked(
        _OP,
        RowFunction(of_rows, classes.number),
        Operands(head, None, per_token=rows),
        where=check.mask(_OP, where, tokens),
        weights=weights,
        reduction=reduction,
        num_classes=classes.if_padded,
        chunk_size=chunk_size,
        logits_sharding=logits_sharding,
    )
    return (results.losses, aux) if has_aux else results.losses
