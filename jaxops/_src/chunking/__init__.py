"""The transform `chunk`.

A `program` reads a jaxpr as a `graph`, finds its `wide` arrays, and covers those with `regions`.
A region computes single `rows`, from `nodes` that follow the `views` of each step. It runs in
`loops`, or on the engine of the chunked losses, where `linearity` saves a matrix product.
"""
