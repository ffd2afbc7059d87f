"""The engine of the fused losses, which computes a loss of `hidden @ kernel` one tile at a time.

A tile is the logits of some tokens and some classes. Take this function of 16,384 tokens, 1,024
features and 50,000 classes::

    def loss(hidden, kernel, labels):
        return jaxops.softmax_cross_entropy(hidden @ kernel, labels).mean()

In outline, the jaxpr of its value and gradients has three matrix products and two large arrays::

    logits:f32[16384,50000] = dot_general hidden kernel
    losses:f32[16384] = logsumexp(logits) - logits[labels]
    mean:f32[] = reduce_sum(losses) / 16384
    dlogits:f32[16384,50000] = (softmax(logits) - one_hot(labels)) * g / 16384  # g: the cotangent
    dhidden:f32[16384,1024] = dot_general dlogits kernel.T
    dkernel:f32[1024,50000] = dot_general hidden.T dlogits

`linear_cross_entropy(hidden, kernel, labels, reduction="mean")` is the same function as a
`custom_vjp`. The gradients are linear in the scalar `g`, so its forward pass computes them for
`g = 1`, in a `scan` over chunks of tokens. On an accelerator that is::

    for chunk in the 8 chunks of 2048 tokens:
        logits:f32[2048,50000] = hidden[chunk] @ kernel
        summary[chunk] = a few numbers for each token, from which its loss follows
        dlogits:f32[2048,50000] = (softmax(logits) - one_hot(labels[chunk])) / 16384
        dhidden[chunk] = dlogits @ kernel.T
        dkernel += hidden[chunk].T @ dlogits

The backward pass only multiplies the residuals `dhidden` and `dkernel` by `g`. That is the first of
three strategies, which are the members of `plan.Strategy`:

`SAVE_GRADIENTS`    As above. It needs a sum or mean, unless only arrays with a row for each token
                    are differentiated, as with a frozen kernel.
`SAVE_DERIVATIVES`  The loop over tokens saves each token's derivatives by all its logits, in
                    bfloat16, and the backward pass takes the last two products from them. It suits
                    bfloat16 operands with few tokens for their features.
`RECOMPUTE_LOGITS`  The forward pass saves only the summaries. The backward pass computes each tile
                    again, usually in a loop over classes. It takes four products, and always works.

A call goes down the first seven files in order. `operands` and `loss` serve them all.

`run`         The entry point `chunked`, with the weights and the reduction.
`mesh`        Gives each device its tokens and classes.
`rule`        The `custom_vjp` of one device.
`plan`        Chooses the strategy, and the size of the tiles on each platform.
`strategies`  The forward and the backward pass of each strategy.
`loops`       The loops over chunks of tokens and of classes.
`tile`        The three matrix products of one tile.
`all_logits`  Takes the place of `rule` where all logits at once are smaller, as under some `vmap`s.
`operands`    The pytree of a call's arrays, which also holds their gradients.
`loss`        `ChunkLoss`, the interface that each loss implements.
"""
