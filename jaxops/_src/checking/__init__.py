"""Checks a rule against differences, and measures and draws the error of an op."""
