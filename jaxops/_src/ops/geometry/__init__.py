"""Norms, distances and directions."""
