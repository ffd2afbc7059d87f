"""Losses on whole arrays of predictions."""
