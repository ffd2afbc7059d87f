"""Speed, memory and accuracy of jaxops beside its peers. Run `python -m benchmarks --help`."""
