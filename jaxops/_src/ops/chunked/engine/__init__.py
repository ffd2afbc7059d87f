"""Runs a loss over tiles of its logits.

`run` is the way in. It has `devices` give each device its own tokens and classes, and calls the
`rule` there. That follows a `plan`, and walks `by_classes` or `by_tokens`, or leaves the
exponentials `kept`. A `walk` is `loops` over a `tile`, and knows of the loss what `loss` says.
"""
