"""`guard`, which cancels the NaNs of a derivative whose right value is known.

Take a function that masks the entries at which a square root has no derivative:

    def loss(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

At `x = [-1, 4]`, `jax.grad` gives `[nan, 0.25]`. The jaxpr of that gradient shows why. It is
shortened here, and the comments give the values:

    keep = gt x 0                   # [False, True]
    root = sqrt x                   # [nan, 2]
    part = div 0.5 root             # [nan, 0.25]   the partial derivative of `sqrt`
    g    = broadcast_in_dim 1       # [1, 1]        the backward pass begins
    h    = select_n keep 0 g        # [0, 1]
    dx   = mul h part               # [nan, 0.25]   0 times NaN

`guard` leaves the forward pass as it is, and runs the backward pass in an interpreter of its own:

1. While tracing, it gives each variable a *kind*. `part` is a `ROOT_POLE`, a partial derivative
   that divides by a square root. `g` and `h` are of the kind `DERIVATIVE`, and `keep` is
   `CONSTANT`.
2. Beside each tangent or cotangent it computes a mask, `live`, of the entries that the function
   does not leave out. That of `g` is `[True, True]`, and the `select_n` makes that of `h`
   `[False, True]`.
3. In each product of a cotangent with a partial derivative, it replaces the NaNs and infinities
   that the other factor cancels. The last equation becomes, in essence,

       dx = mul h (where(~live & ~isfinite(part), 0, part))      # [0, 0.25]

   together with a test that the loss is finite, since otherwise nothing is cancelled.

A *pole* is a partial derivative that is not finite although the operands of its equation are. An
entry that is left out cancels any pole. A zero that is merely computed cancels only the pole of a
square root, as in a norm at zero, or an infinity that an operand already had. The kinds exist to
tell these cases apart, and to compute no mask that is not needed.

The files, in the order in which a gradient passes through them:

| file | job |
|---|---|
| `transform` | `guard` itself, which traces the user's function |
| `primitive` | the primitive `guard`, and its rules for JVP, transposition and batching |
| `computations` | what one `guard` equation computes, and how each of those rules changes that |
| `preparation` | rewrites the function before it is differentiated |
| `corrections` | the rewrites, which keep facts that the derivative's jaxpr would not show |
| `neighbourhood` | what the rewrites ask: how a variable behaves near the given inputs |
| `hijax_rules`, `linear_pair` | keep a forward and a backward rule until the mode is known |
| `kinds` | gives each variable its kind (1) |
| `interpreter` | runs the derivative's jaxpr with masks (2) |
| `masks` | how a mask passes through a linear primitive |
| `products` | the products that cancel (3) |
"""
