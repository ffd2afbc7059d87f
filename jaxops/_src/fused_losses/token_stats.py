"""What a language model believes at each token."""

from typing import NamedTuple, cast

from jax import Array

from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.sharding import AxisName
from jaxops._src.fused_losses.engine.mesh import ClassAxis, LogitsSharding
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays
from jaxops._src.fused_losses.engine.run import chunked
from jaxops._src.fused_losses.heads import check_classes, check_head
from jaxops._src.fused_losses.likelihood import Likelihood, LikelihoodParams, Logged
from jaxops._src.fused_losses.scaling import check_scaling
from jaxops._src.ops.losses.labels import index_labels


class TokenStats(NamedTuple):
    """What `linear_token_stats` finds. Each field has one entry for each token.

    Examples:
        >>> stats = jaxops.linear_token_stats(jnp.eye(2), jnp.eye(2), [0, 0])
        >>> print((stats.prediction == 0).mean())
        0.5
    """

    log_prob: Array
    """The log of the label's probability, or 0 for a masked token."""
    entropy: Array
    """The entropy in nats, or 0 for a masked token."""
    logsumexp: Array
    """The log of the sum of `exp(logits)`, or 0 for a masked token."""
    prediction: Array
    """The likeliest class, the first of them in a tie, or -1 for a masked token."""


TokenStats.__module__ = "jaxops"


def token_stats(logged: object) -> TokenStats:
    """What a `Likelihood` logs, as the user gets it."""
    prediction, log_prob, entropy, logsumexp = cast(Logged, logged)
    return TokenStats(log_prob, entropy, logsumexp, prediction - 1)


@public
def linear_token_stats(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    num_classes: int | None = None,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
    logits_sharding: LogitsSharding = None,
) -> TokenStats:
    """Describes `softmax((hidden @ kernel + bias) / temperature)`, without holding all logits.

    With `p` that softmax, the derivatives by the scaled logits are `one_hot(label) - p` for
    `log_prob`, `-p·(log(p) + entropy)` for `entropy`, and `p` for `logsumexp`. One backward loop
    serves all three, so DPO and its relatives are a few lines on top of this. Where only `log_prob`
    has a gradient, speed and memory are those of `linear_cross_entropy` for each token. A loss
    that is a sum over the tokens, such as GRPO's, takes one product less through `linear_loss`.

    Args:
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        labels: Class indices of shape `(...)`.
        bias: One offset for each class; -inf masks a class.
        where: Selects the tokens that count.
        ignore_index: An index whose tokens are left out, as by `where`.
        temperature: A positive number that divides the logits, after the cap.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`; -inf stays -inf.
        num_classes: As in `linear_cross_entropy`.
        chunk_size: As in `linear_cross_entropy`.
        vocab_axis_name: As in `linear_cross_entropy`.
        logits_sharding: As in `linear_cross_entropy`.

    See also:
        `linear_cross_entropy`, `linear_loss`, `softmax_entropy`

    Examples:
        >>> stats = jaxops.linear_token_stats(jnp.eye(2), jnp.eye(2), [0, -1], ignore_index=-1)
        >>> print(stats.log_prob, stats.entropy, stats.prediction)
        [-0.3133  0.    ] [0.5822 0.    ] [ 0 -1]
    """
    op = "linear_token_stats"
    head, axis = check_head(op, hidden, kernel, bias), ClassAxis.named(op, vocab_axis_name)
    settings = LikelihoodParams(check_scaling(op, softcap, temperature))
    tokens, classes = head.hidden.shape[:-1], check_classes(op, num_classes, head, slices=axis.size)
    indices, mask = index_labels(op, labels, tokens, classes.number, where, ignore_index)
    results, logged = chunked(
        op,
        Likelihood(classes.number, statistics="differentiated"),
        Operands(
            TokenArrays(head.hidden, indices, mask), ClassArrays(head.kernel, head.bias), settings
        ),
        num_classes=classes.if_padded,
        chunk_size=chunk_size,
        axis=axis,
        logits_sharding=logits_sharding,
    )
    entropy, logsumexp = cast(tuple[Array, Array], results.others)
    return TokenStats(0 - results.losses, entropy, logsumexp, token_stats(logged).prediction)
