"""Measures and draws the error of an op."""
