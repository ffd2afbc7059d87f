"""Losses that never hold all their logits."""
