"""Accurate building blocks that several families of ops share."""
