"""Losses that never hold all their logits.

A loss is a `chunk.ChunkLoss`, which says what it does with one chunk. `engine` chooses among
three ways to run it: `token_walk`, `class_walk` and `plain_form`.
"""
