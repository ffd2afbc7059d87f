"""The errors for a framework that is not installed, and for a model of another one."""

import contextlib
from collections.abc import Iterable, Iterator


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


def check_model(module: str, model: object, nodes: Iterable[object], base: type) -> None:
    """Refuses a model of which `convert` would silently switch nothing."""
    if not any(isinstance(node, base) for node in nodes):
        raise TypeError(
            f"{module}.convert: `model` must be or hold a Module of that framework, got "
            f"{type(model).__name__}; in Flax Linen, write the classes of `jaxops.linen`"
        )
