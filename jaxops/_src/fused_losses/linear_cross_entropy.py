"""The output layer of a language model fused with its loss."""

import numbers
from typing import Any, Literal

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.fused_losses.engine.mesh import ClassAxis, LogitsSharding
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays
from jaxops._src.fused_losses.engine.run import chunked
from jaxops._src.fused_losses.heads import check_classes, check_head
from jaxops._src.fused_losses.likelihood import Likelihood, LikelihoodParams
from jaxops._src.fused_losses.scaling import check_scaling
from jaxops._src.fused_losses.token_stats import token_stats
from jaxops._src.ops.losses.class_terms import check_factors
from jaxops._src.ops.losses.labels import index_labels
from jaxops._src.ops.losses.reduction import Reduction


@public
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    reduction: Reduction = "none",
    with_stats: bool = False,
    num_classes: int | None = None,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
    logits_sharding: LogitsSharding = None,
) -> Any:
    """`softmax_cross_entropy(hidden @ kernel + bias, labels)`, without holding all logits.

    Temporary memory grows with the tokens plus the vocabulary, not with their product, and
    chunks of masked tokens are skipped. The products accumulate in float32 at least, at JAX's
    default matmul precision.

    With few tokens it may hold a number for every logit, where that takes less memory than
    gradients of the kernel would. A `chunk_size` rules that out. "Loss strategies" in the manual's
    recipes has the conditions.

    Args:
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        labels: Class indices of shape `(...)`, as in `softmax_cross_entropy`.
        bias: One offset for each class; -inf masks a class.
        where: Selects the tokens that count.
        ignore_index: An index whose tokens are left out, as by `where`.
        weights: A number for each token, which multiplies its loss and gets its gradient. A token
            of weight 0 whose label is out of range is left out, as by `where`.
        label_smoothing: The share of the target that is spread evenly over the classes that
            are not masked.
        z_loss: Adds this multiple of `logsumexp(logits)²`.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`; -inf stays -inf.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of the selected
            tokens, or by the sum of their weights.
        with_stats: Returns `(loss, TokenStats)`. The statistics come from the same logits, and
            carry no gradient.
        num_classes: Only the first so many columns are classes. The others are padding: they may
            hold anything, and get no gradient. The kernel is not copied.
        chunk_size: At most the logits of this many tokens exist at once, on each device and in each
            batch element of a `vmap`. A chunk that has only some of the classes may have more
            tokens. It changes speed, memory and rounding only.
        vocab_axis_name: An axis of `shard_map` over which `kernel` and `bias` are split into
            equal, contiguous slices of the vocabulary. Labels count over the whole of it.
        logits_sharding: How a mesh would split the logits, such as `P("data", None, "model")`.
            Each device then computes its share. A `NamedSharding` needs no `jax.set_mesh`. By
            default, the types of `hidden` and `kernel` decide for the explicit axes of a mesh, and
            its automatic axes split the tokens, unless those are few. So pass this for tensor
            parallelism on an automatic mesh, or the kernel is gathered.

    See also:
        `softmax_cross_entropy`, `linear_token_stats`, `linear_loss`

    Examples:
        >>> hidden, kernel = jnp.ones((2, 8, 16)), jnp.zeros((16, 50_257))
        >>> labels = jnp.zeros((2, 8), int)
        >>> loss = jaxops.linear_cross_entropy(hidden, kernel, labels, reduction="mean")
        >>> print(f"{loss:.4f} {jnp.log(50_257):.4f}")
        10.8249 10.8249
    """
    op = "linear_cross_entropy"
    head, axis = check_head(op, hidden, kernel, bias), ClassAxis.named(op, vocab_axis_name)
    scaling, factors = check_scaling(op, softcap), check_factors(op, label_smoothing, z_loss)
    tokens, classes = head.hidden.shape[:-1], check_classes(op, num_classes, head, slices=axis.size)
    weights = None if weights is None else check.fitting(op, "weights", weights, tokens)
    indices, mask = index_labels(op, labels, tokens, classes.number, where, ignore_index, weights)
    smooth = not check.is_plain(label_smoothing, 0)
    settings = LikelihoodParams(
        scaling, factors if smooth or not check.is_plain(z_loss, 0) else None
    )
    statistics: Literal["logged"] | None = (
        "logged" if check.flag(op, "with_stats", with_stats) else None
    )
    # In one pass, smoothing is subtracted from derivatives that are already rounded, so the label's
    # share must outweigh it. Under a soft cap, its term is not the same for all classes.
    mild = isinstance(label_smoothing, numbers.Real) and not label_smoothing > 0.5
    in_one_pass = not smooth or (mild and softcap is None)
    results, logged = chunked(
        op,
        Likelihood(classes.number, smooth, statistics, in_one_pass),
        Operands(
            TokenArrays(head.hidden, indices, mask), ClassArrays(head.kernel, head.bias), settings
        ),
        weights=weights,
        reduction=reduction,
        num_classes=classes.if_padded,
        skips=where is not None or ignore_index is not None,
        chunk_size=chunk_size,
        axis=axis,
        logits_sharding=logits_sharding,
    )
    return results.losses if logged is None else (results.losses, token_stats(logged))
