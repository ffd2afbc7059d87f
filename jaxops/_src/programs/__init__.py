"""All that reads or rebuilds a jaxpr, the program that JAX traces from a function."""
