"""The transform `chunk`, which computes large intermediate arrays a few rows at a time.

Take this function of 100,000 points in each of two sets::

    def energy(x, y):
        return jnp.exp(x @ y.T).sum()

Its jaxpr, once the sum is split into one for each axis, is::

    a:f32[100000,100000] = dot_general x y    # large, since it is far larger than x and y
    b:f32[100000,100000] = exp a              # large, and of the same family
    c:f32[100000] = reduce_sum[axes=(1,)] b
    d:f32[] = reduce_sum[axes=(0,)] c

`c` is small, and reads a large array. A row of `c` needs one row of `x` and all of `y`, as the
package `rows` finds out. So the first three equations form a region, whose result is `c`. In
general a region runs in a loop, and the backward pass computes each chunk again::

    c = lax.map(jax.checkpoint(lambda row: jnp.exp(row @ y.T).sum()), x, batch_size=2500)
    d = c.sum()

This one begins with a matrix product that enters no other, as logits do, so it runs on the engine
of the fused losses. Since `d` is linear in `c`, the engine forms the gradients in the forward pass,
and computes nothing twice.

`transform`    `chunk` itself.
`plan`         Plans one jaxpr and those inside it. `interpreter` runs the plan.
`large`        Which arrays are large, and their families.
`splits`       How the automatic axes of a mesh split each array.
`choice`       Which of them to chunk, by the estimate of `memory` and `footprints`.
`regions`      The regions that can compute one result, and the best of them.
`cover`        Goes back from the outputs, and gives each result to a region or to its equation.
`reductions`   Sums and maxima over the rows, which a loop carries from chunk to chunk.
`scalar_rules` A custom rule that reduces a large array to one number.
`inside_rules` A custom rule or a library's primitive that makes one itself.
`nested`       Loops, branches and solves. `producers` lets them make a large operand themselves.
`loops`        Runs a region in a loop.
`logits`       Runs a region on the engine.
`tail`         Whether the equations after the engine's regions are linear.
`budget`       Fits a plan into a budget, by that estimate and with `checkpoints`.
`summary`      Tells `find_memory` which arrays are chunked.
`warn`         Tells the user which arrays stay whole, and why.
"""
