"""The error for a framework that is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(module: str, extra: str) -> Iterator[None]:
    """Surrounds the import of a framework, whose package has the name of its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} needs {extra}: run `pip install {extra}`, or install jaxops with its extra, "
            f"as `jaxops[{extra}]`",
            name=error.name,
        ) from error
