"""Post-trains DistilGPT2 in four ways, each with jaxops and with stock JAX, and compares.

Each sequence of the text is cut into a prompt, which no loss counts, and a response.
"""

from functools import partial

import gpt2_model
import jax
import jax.numpy as jnp
import numpy as np
import optax
import training
from flax import nnx

import jaxops


def log_probs(version, model, tokens, mask):
    hidden, kernel = model.output_layer(tokens[:, :-1])
    if version == "jaxops":
        return jaxops.linear_token_stats(hidden, kernel, tokens[:, 1:], where=mask).log_prob
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, tokens[:, 1:])
    return jnp.where(mask, -losses, 0)


def reference(model):
    """`(tokens, mask) -> log-probabilities` of the model as it is before training."""
    return partial(nnx.jit(partial(log_probs, "jaxops")), model)


def mean_over_tokens(version, fun, model, tokens, mask, *per_token):
    """The mean of `fun(logits, *per_token)` over the responses."""
    hidden, kernel = model.output_layer(tokens[:, :-1])
    if version == "jaxops":
        return jaxops.linear_loss(fun, hidden, kernel, *per_token, where=mask, reduction="mean")
    return fun(hidden @ kernel, *per_token).sum(where=mask) / jnp.maximum(mask.sum(), 1)


# Each method returns its loss, `(version, model, batch) -> scalar`, and its batches.


def distillation(args, model, sequences, masks, temperature=2.0):
    def loss(version, model, batch):
        tokens, mask, teacher = batch
        student = model.output_layer(tokens[:, :-1])
        if version == "jaxops":
            return jaxops.linear_distillation_loss(
                *student, *teacher, temperature=temperature, where=mask, reduction="mean"
            )
        p, q = (jax.nn.log_softmax(h @ kernel / temperature) for h, kernel in (teacher, student))
        return optax.losses.kl_divergence_with_log_targets(q, p).mean(where=mask)

    teacher = gpt2_model.load(args.teacher)
    states = nnx.jit(lambda model, tokens: model.output_layer(tokens)[0])
    kernel = teacher.wte.embedding[...].T
    return loss, [
        (tokens, mask, (states(teacher, tokens[:, :-1]), kernel))
        for tokens, mask in zip(sequences, masks, strict=True)
    ]


def top_k(args, model, sequences, masks, k=16):
    """Distils from the teacher's likeliest classes, which are small enough to store."""

    def likeliest(logits):
        return jnp.zeros(len(logits)), jax.lax.top_k(logits, k)

    @nnx.jit
    def store(teacher, tokens, mask):
        head = teacher.output_layer(tokens[:, :-1])
        return jaxops.linear_loss(likeliest, *head, where=mask, has_aux=True)[1]

    def kl(logits, teacher_logits, classes):
        log_p = jax.nn.log_softmax(teacher_logits)
        log_q = jnp.take_along_axis(logits, classes, -1) - jax.nn.logsumexp(logits, -1)[..., None]
        return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)

    def loss(version, model, batch):
        return mean_over_tokens(version, kl, model, *batch)

    teacher, batches = gpt2_model.load(args.teacher), zip(sequences, masks, strict=True)
    return loss, [(*batch, *store(teacher, *batch)) for batch in batches]


def dpo(args, model, sequences, masks, beta=0.1):
    """Prefers a prompt's own response to the same tokens in reverse."""

    def loss(version, model, batch):
        tokens, mask, before = batch
        log_prob = log_probs(version, model, tokens, mask)
        chosen, rejected = (log_prob - before).sum(-1).reshape(2, -1)
        return -jax.nn.log_sigmoid(beta * (chosen - rejected)).mean()

    before, batches = reference(model), []
    for chosen, mask in zip(sequences, masks, strict=True):
        rejected = chosen.copy()
        for row, counted in zip(rejected[:, 1:], mask, strict=True):
            row[counted] = row[counted][::-1]
        pairs = np.concatenate([chosen, rejected]), np.concatenate([mask, mask])
        batches.append((*pairs, before(*pairs)))
    return loss, batches


def sample(model, tokens, start):
    """The tokens, with the model's own from `start` on."""

    @nnx.jit
    def extend(model, tokens, i):
        hidden, kernel = model.output_layer(tokens[:, :-1])
        drawn = jax.random.categorical(jax.random.key(i), hidden[:, i - 1] @ kernel)
        return tokens.at[:, i].set(drawn)

    for i in range(start, tokens.shape[1]):
        tokens = extend(model, tokens, i)
    return np.asarray(tokens)


def grpo(args, model, sequences, masks, clip=0.2, kl_weight=0.04, bonus=0.01):
    """Samples one group of short responses, and rewards common tokens, which have low numbers."""

    def of_tokens(logits, labels, before, advantage):
        all_log_probs = jax.nn.log_softmax(logits)
        entropy = -(jnp.exp(all_log_probs) * all_log_probs).sum(-1)
        d = before - jnp.take_along_axis(all_log_probs, labels[..., None], -1)[..., 0]
        ratio, kl = jnp.exp(-d), jnp.expm1(d) - d
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
        return kl_weight * kl - gain - bonus * entropy

    def loss(version, model, batch):
        return mean_over_tokens(version, of_tokens, model, *batch)

    start = max(1, args.length - 15)
    tokens = sample(model, np.tile(sequences[0, 0], (args.batch, 1)), start)
    mask = np.broadcast_to(np.arange(1, args.length + 1) >= start, masks[0].shape)
    rewards = -np.log1p(tokens[:, start:]).mean(-1, keepdims=True)
    deviation = rewards.std(ddof=1) if args.batch > 1 else 0
    advantage = (rewards - rewards.mean()) / (deviation + 1e-4)
    before = reference(model)(tokens, mask)
    return loss, [(tokens, mask, tokens[:, 1:], before, advantage)] * args.steps


METHODS = {method.__name__: method for method in (distillation, top_k, dpo, grpo)}


def main():
    parser = training.options(__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="as --model")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.set_defaults(rate=1e-5)
    args, model, sequences = training.prepare(parser, gpt2_model.load)
    masks = training.response_masks(args)

    for name in args.methods:
        print(f"\n{name}", flush=True)
        loss, batches = METHODS[name](args, model, sequences, masks)
        training.compare(loss, model, batches, args.rate)


if __name__ == "__main__":
    main()
