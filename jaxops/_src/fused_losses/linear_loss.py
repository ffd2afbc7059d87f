"""The output layer of a model fused with any loss of each token."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Shape
from jaxops._src.core.arrays import is_static, masked, with_rank
from jaxops._src.core.dtypes import is_float, is_key, wide_type, widen_if_float
from jaxops._src.core.rule import mapped_with, public
from jaxops._src.core.sharding import gathered, invariant, vary, vary_together, varying
from jaxops._src.fused_losses.effects import run_effects
from jaxops._src.fused_losses.engine.mesh import LogitsSharding
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays, zero_rows
from jaxops._src.fused_losses.engine.run import check_chunk_size, chunked
from jaxops._src.fused_losses.heads import check_classes, check_head
from jaxops._src.fused_losses.row_loss import Outcome, upcast
from jaxops._src.fused_losses.token_program import TokenProgram
from jaxops._src.jaxprs.control_flow import has_side_effects
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, reduce_losses
from jaxops._src.rows.graph import Variable

_OP = "linear_loss"


def _check_per_token(name: str, value: Any, tokens: Shape) -> Array:
    """One leaf of `per_token`, with an axis for each axis of the tokens."""
    x = check.as_array(_OP, name, value, "real numbers")
    if not is_key(x) and not check.has_kind(x, jnp.floating, jnp.integer, jnp.bool_):
        raise TypeError(f"{_OP}: `{name}` must be an array of real numbers, got dtype {x.dtype}")
    if check.has_kind(x, jnp.integer) and not isinstance(x, Array) and not check.fits(x, x.dtype):
        raise ValueError(f"{_OP}: `{name}` must hold integers that fit JAX's 32 bits")
    leading = x.shape[: len(tokens)]
    if x.shape and not (len(leading) == len(tokens) and check.broadcasts(leading, tokens)):
        raise ValueError(
            f"{_OP}: `{name}` must be a scalar, or begin with the axes of the tokens, {tokens}, "
            f"each of which may have length 1; got shape {x.shape}"
        )
    return with_rank(jnp.asarray(x), len(tokens))


def _as_rows(x: Array, hidden: Array) -> tuple[Array, Callable[[Array], Array]]:
    """A flat row for each token, and what turns a chunk of those into the rows of `x`.

    A row that several tokens share, and that is longer than their states, is not copied for each.
    They get its number, and each chunk looks it up.
    """
    *tokens, features = hidden.shape
    leading, shape = x.shape[: len(tokens)], x.shape[len(tokens) :]
    count, length = math.prod(leading), math.prod(shape)
    is_long = not is_static(length, features) or length > max(features, 1)
    if list(leading) == tokens or not is_long or is_key(x):
        rows = jnp.broadcast_to(x, (*tokens, *shape)).reshape(*tokens, length)
        return rows, lambda rows: rows.reshape(rows.shape[0], *shape)

    table = gathered(widen_if_float(x)).reshape(count, *shape)
    table = cast(Array, vary_together([table, hidden])[0])

    def look_up(numbers: Array) -> Array:
        # On an explicit mesh, `vmap` can map a gather only if it maps the array with the indices.
        is_explicit = jax.typeof(numbers).sharding.mesh.explicit_axes
        own = mapped_with([numbers], table) if is_explicit else table
        return own.at[numbers[:, 0]].get(mode="clip", wrap_negative_indices=False)

    numbers = jnp.arange(count, dtype=jnp.int32).reshape(*leading, 1)
    return jnp.broadcast_to(numbers, (*tokens, 1)), look_up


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
    found = Outcome(jnp.asarray(losses, logits.dtype), aux)
    return jax.tree.map(lambda x: gathered(jnp.asarray(x)), found)


class _Options(NamedTuple):
    """The keywords that go on to the engine."""

    weights: Any
    reduction: Any
    num_classes: int | None
    chunk_size: int | None
    logits_sharding: LogitsSharding


def _run(fun: Callable[..., Outcome], operands: Operands[Any], options: _Options) -> Outcome:
    """Traces a function of flat rows for all tokens, and runs its row program on the engine."""
    rows, tokens = operands.rows, operands.rows.hidden.shape[:-1]
    count = math.prod(tokens) if 0 not in tokens else 1
    names = frozenset().union(*map(varying, jax.tree.leaves((operands, options.weights))))
    logits = count, options.num_classes or operands.columns.kernel.shape[1]
    # The engine upcasts the floats, so that their gradients are rounded only once.
    dtypes = ((x, wide_type(x) if is_float(x) else x.dtype) for x in rows.per_token)
    types = [jax.ShapeDtypeStruct((count, x.shape[-1]), dtype) for x, dtype in dtypes]
    trace = jax.make_jaxpr(lambda *xs: fun(*(vary(x, names) for x in xs)), return_shape=True)
    closed, shapes = trace(jax.ShapeDtypeStruct(logits, operands.dtype), *types)
    closure: dict[Variable, Array] = {}
    program = TokenProgram(closed, closure)
    if has_side_effects(closed):
        run_effects(fun, operands, logits[1], options.chunk_size)

    def per_token(i: int) -> Array:
        return gathered(upcast(rows.per_token)[i]).reshape(types[i].shape)

    params, more = program.operands(closure, per_token, tokens)
    operands = operands._replace(rows=rows._replace(per_token=rows.per_token + more), params=params)
    run = partial(chunked, _OP, program.loss(jax.tree.structure(shapes)))
    if not program.collective_axes:
        results, aux = run(operands, **options._asdict())
        return Outcome(results.losses, aux)

    # All devices must take the same tokens together, whichever of them their own masks select.
    axes, where = tuple(sorted(program.collective_axes, key=str)), rows.where
    if where is not None:
        anywhere = lax.pmax(jnp.asarray(where, jnp.int32), axes) > 0
        operands = operands._replace(rows=operands.rows._replace(where=anywhere))
    results, aux = run(operands, **options._replace(weights=None, reduction="none")._asdict())
    leaves = zip(jax.tree.leaves((results.losses, aux)), closed.out_avals, strict=True)
    found = [invariant(y, set(axes) - varying(aval)) for y, aval in leaves]
    losses, aux = jax.tree.unflatten(jax.tree.structure(shapes), found)
    where, weights = jax.tree.map(lambda x: jnp.broadcast_to(x, tokens), (where, options.weights))
    losses, aux = zero_rows((losses, aux), where)
    losses = losses if weights is None else safe_mul(masked(weights, where), losses)
    return Outcome(reduce_losses(_OP, losses, where, options.reduction, weights), aux)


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

    `fun` is traced once, for all tokens, and computed in chunks. Chunks of masked tokens are
    skipped. Gradients reach `hidden`, `kernel`, `bias`, the floats of `per_token`, and whatever
    `fun` closes over. A sum or mean takes three matrix products, or two with a frozen kernel. For
    the cross entropy itself, `linear_cross_entropy` is faster.

    Like `lax.scan` with a new function, each call outside `jax.jit` compiles anew.

    Args:
        fun: A function in ordinary JAX. It gets the logits of all `n` tokens, of shape
            `(n, classes)` and in float32 at least, and their rows of `per_token`. It returns their
            `(n,)` losses, each from its own token's rows. It may use the tokens' positions and
            their number, which count masked tokens too. A function that mixes tokens, or gives them
            to something that cannot be seen into, such as a callback, raises a `ValueError` that
            names the line.
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        *per_token: Pytrees of arrays whose shapes begin with `(...)`. Any of those axes may have
            length 1, and a scalar serves all tokens. `fun` gets each with one axis of `n` in their
            place, and its floats in float32 at least. A list of plain numbers is one array. A long
            row that tokens share is copied only for those of a chunk.
        bias: One offset for each class.
        where: Selects the tokens that count. The rows of the others may hold anything.
        weights: A number for each token, which multiplies its loss and gets its gradient.
        reduction: As in `linear_cross_entropy`.
        has_aux: `fun` returns `(losses, aux)`, where `aux` is a pytree of arrays with a row for
            each token, and so does the call. It has no gradient, is never reduced, and is 0 for a
            masked token.
        num_classes: `fun` gets only the first so many columns of the logits.
        chunk_size: The most tokens whose logits are computed at once.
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
    pairs = [_as_rows(x, head.hidden) for x in arrays]

    def of_rows(logits: Array, *rows: Array) -> Outcome:
        args = (restore(x) for x, (_, restore) in zip(upcast(rows), pairs, strict=True))
        return _check_outcome(fun(logits, *structure.unflatten(args)), logits, has_aux)

    rows = TokenArrays(head.hidden, where=check.mask(_OP, where, tokens))
    rows = rows._replace(per_token=tuple(x for x, _ in pairs))
    options = _Options(
        None if weights is None else check.fitting(_OP, "weights", weights, tokens),
        check_reduction(_OP, reduction),
        classes.if_padded,
        check_chunk_size(_OP, chunk_size),
        logits_sharding,
    )
    losses, aux = _run(of_rows, Operands(rows, ClassArrays(head.kernel, head.bias), []), options)
    return (losses, aux) if has_aux else losses
