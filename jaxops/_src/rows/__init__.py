"""Finds out whether the rows of an array are independent, and builds the program for one row.

`linear_loss` and `chunk` both `vmap` that program over a chunk of the rows. Take this function::

    def losses(logits):  # f32[1000, 50]
        return jnp.exp(logits).sum(1) * jnp.arange(1000.0)

Its jaxpr is on the left. The analysis starts from one row of the result `e`, and goes back. For
each equation it asks which part of each operand that row needs::

    b:f32[1000,50] = exp a                  b:f32[1,50] = exp a         # a row of `a` is an input
    c:f32[1000] = reduce_sum[axes=(1,)] b   c:f32[1] = reduce_sum[axes=(1,)] b
    d:f32[1000] = iota[dimension=0]         d:f32[1] = the row's number  # which is an input too
    e:f32[1000] = mul c d                   e:f32[1] = mul c d

The row program is on the right. Since the function was traced for all rows, their positions and
their number come out right. With `.sum(0)[0]` in place of `.sum(1)`, a row of `e` would need all
of `b`. The caller then learns of an `Obstacle`, which names that `reduce_sum` and its line.

`graph`         A jaxpr as one list of equations, whose variables know the equation that makes them.
`views`         Which entries of an array belong to each row.
`program`       The search back from a result, and the evaluation of what it finds.
`rules`         Picks the rule for an equation from the next four files.
`primitives`    The rules for primitives. `indices` recognises `x[arange(n), y]` for them.
`equivalents`   Equations whose rows are found from an equivalent jaxpr, such as random bits.
`control_flow`  The rules for calls, branches, loops and linear solves.
`custom_rules`  The rule that keeps a `custom_jvp` or a `custom_vjp`.
`linearity`     Whether a result is linear in an input, as a backward rule may be in its cotangent.
"""
