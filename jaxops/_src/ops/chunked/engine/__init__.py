"""Runs a loss over tiles of its logits.

A call goes down these files, and never back up: `run` takes the weights and the reduction, `mesh`
gives each device its share, `rule` asks for a `plan` and follows it with one of the `forms`, and
those are `loops` over a `tile`, which has the matrix products. All pass the same `operands` on, and
know of the loss only what `loss` says.
"""
