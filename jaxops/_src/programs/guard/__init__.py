"""`guard`, which cancels the NaNs of a derivative whose right value is known."""
