"""Functions of matrices that stay smooth where eigenvalues or singular values repeat."""
