"""Follows a NaN through a program, and says where it came from."""
