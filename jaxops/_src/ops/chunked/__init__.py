"""Losses that never hold all their logits.

Each is an `engine.loss.ChunkLoss`, which says what it does with one tile of the logits.
"""
